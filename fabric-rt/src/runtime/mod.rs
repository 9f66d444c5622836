//! The domain's lock, and who makes progress on the reactor behind it.
//!
//! A future that is not ready may make progress itself for a while, which saves two changes of thread for
//! each completion. The domain's *progress thread* does it whenever nobody else does.

pub(crate) mod budget;
mod contention;
mod deferred;
mod executor;
mod exit;
mod policy;
mod registration;
pub(crate) mod registry;
mod shared;
mod spin;
mod wait;
mod watcher;

pub use deferred::postpone_wakes;
pub use executor::{JoinError, JoinHandle, default_parallelism, own_runtime, spawn_local};
pub(crate) use executor::{Tasks, ThreadSettings, start_thread};
pub use exit::before_exit;
pub(crate) use policy::Pace;
pub use policy::Policy;
pub(crate) use registration::Registration;
pub(crate) use shared::{Locked, Shared};
pub(crate) use wait::Wait;
pub use watcher::{Supervision, is_readable, may_have_io_driver, register};
