//! What flows do, and how it is checked.

mod endpoint;
mod memory;
mod messages;
mod payload;
mod random;
mod receiver;
mod sender;

pub(super) use self::endpoint::SharedEndpoint;
pub(super) use self::memory::MemoryFlow;
pub(super) use self::messages::{MessageFlow, Role};
pub(super) use self::payload::DataError;
pub(super) use self::random::Random;
