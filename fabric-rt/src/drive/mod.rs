//! Who turns the reactor.
//!
//! A future polled on the domain's thread only registers its waker, and that thread's loop does the
//! rest. A future polled anywhere else may take the [`Lease`] and turn the reactor itself for a
//! while, which saves two changes of thread for each completion. The domain's thread is the backstop.

mod backoff;
pub(crate) mod budget;
mod lease;
mod wait;

pub(crate) use backoff::Backoff;
pub(crate) use lease::{Lease, TICK, Watch};
pub(crate) use wait::{Pace, Wait};
