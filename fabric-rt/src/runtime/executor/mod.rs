//! The progress thread: it runs the domain's tasks, and makes progress whenever nobody else does.

mod join;
mod progress;
mod tasks;
mod thread;
mod unparker;

pub use join::{JoinError, JoinHandle};
pub(crate) use tasks::Tasks;
pub use tasks::spawn_local;
pub use thread::own_runtime;
pub(crate) use thread::{ThreadSettings, start_thread};
