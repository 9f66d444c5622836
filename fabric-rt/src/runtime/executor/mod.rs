//! The progress thread: it runs the domain's tasks, and makes progress whenever nobody else does.

mod join;
mod progress;
mod tasks;
mod thread;
mod unparker;

pub use join::{JoinError, JoinHandle};
pub(super) use progress::TICK;
pub(crate) use tasks::Tasks;
pub use tasks::spawn_local;
pub(crate) use thread::{ThreadSettings, start_thread};
pub use thread::{default_parallelism, own_runtime};
pub(super) use unparker::Readable;
