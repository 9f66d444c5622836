//! Runs the examples as a user would: as processes, on loopback, and against C programs.

mod echo;
mod frameworks;
mod gateway;
mod grpc;
mod jacobi;
mod kv;
mod memory;
mod param_server;
mod pingpong;
mod process;
mod tour;
mod transports;
