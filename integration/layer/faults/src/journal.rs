//! What really happened.

use crate::Fault;

/// What the program posted, and what was done to it.
#[derive(Clone, Debug, Default)]
pub struct Journal {
    /// Every transmit that got an answer other than `EAGAIN`, in order.
    pub transmits: Vec<Transmit>,
    /// The labels of the messages whose receives were made to fail.
    pub cut_off: Vec<u64>,
    /// How many receives were refused with an error.
    pub refused_receives: usize,
    /// How many posts were refused with `EAGAIN`.
    pub refusals: usize,
    /// How many entries were late.
    pub delays: usize,
    /// Each time that the program reused or released what the provider still had.
    pub breaches: Vec<String>,
}

/// One send, read, write or atomic.
#[derive(Clone, Copy, Debug)]
pub struct Transmit {
    /// A message's first eight bytes in little-endian order, or else the remote address, if it has either.
    pub label: Option<u64>,
    /// What was done to it.
    pub fault: Option<Fault>,
    /// The provider copied its bytes at once.
    pub is_injected: bool,
    /// The provider accepted it.
    pub is_posted: bool,
    /// The provider reported its success, whatever the program was told.
    pub has_succeeded: bool,
    /// The program has yet to read its entry.
    pub is_outstanding: bool,
}
