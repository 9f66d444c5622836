//! What flows do, and how it is checked.

mod dialogue;
mod dice;
mod exchange;
mod inlet;
mod memory;
mod outlet;
mod payload;

pub(super) use self::dialogue::{Dialogue, Role};
pub(super) use self::dice::Dice;
pub(super) use self::exchange::Exchange;
pub(super) use self::memory::Memory;
pub(super) use self::payload::Fault;
