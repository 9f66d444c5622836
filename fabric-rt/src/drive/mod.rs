//! Who turns the reactor.
//!
//! A future that is not ready may turn the reactor itself for a while, which saves two changes of
//! thread for each completion. Away from the domain's thread it needs the [`Lease`] for that. The
//! domain's thread is the backstop.

mod assist;
mod backoff;
pub(crate) mod budget;
mod glance;
mod lease;
mod manners;
mod spin;
mod wait;

pub use assist::Assist;
pub(crate) use backoff::Backoff;
pub(crate) use lease::{Lease, TICK, Watch};
pub(crate) use wait::{Pace, Wait};
