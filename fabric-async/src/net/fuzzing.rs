//! Leads to the checks of the streams' parsers.

pub use super::channel::fuzzing::channel;
pub use super::handshake::fuzzing::handshake;
pub use super::proto::fuzzing::{frames, stream};
