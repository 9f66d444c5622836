//! The domain's thread: it runs tasks, and turns the reactor whenever nobody else does.

mod backstop;
mod bell;
mod join;
mod tasks;
mod thread;

pub use join::{JoinError, JoinHandle};
pub(crate) use tasks::Tasks;
pub use tasks::spawn_local;
pub use thread::own_runtime;
pub(crate) use thread::{ThreadSettings, start_thread};
