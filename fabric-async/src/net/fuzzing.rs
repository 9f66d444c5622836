//! Leads to the checks of the streams' parsers.

pub use super::channel::fuzzing::channel;
pub use super::meet::fuzzing::handshake;
pub use super::pipe::fuzzing::{frames, stream};
