//! Epochs of puts into a window: post and wait at the target, and start, put and complete at each origin.

mod builder;
mod device;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod mailboxes;
mod origin;
mod protocol;
mod signal;
mod tally;
mod window;

pub use self::builder::{OriginBuilder, WindowBuilder};
pub use self::device::{DeviceExposure, DeviceWindow};
pub(crate) use self::mailboxes::Mailboxes;
pub use self::origin::{Epoch, Origin, PreparedPut};
pub use self::protocol::{Close, Landing, Protocol, Ready};
pub(crate) use self::tally::Landed;
pub use self::window::{Exposure, Window};
