//! The gRPC services of the examples and the benchmarks. Nothing here knows what carries them.

#![allow(missing_docs, reason = "generated code")]

/// A service that returns what it is sent.
pub mod echo {
    tonic::include_proto!("echo");
}

/// A key-value store whose large values can be read by RMA.
pub mod kv {
    tonic::include_proto!("kv");
}
