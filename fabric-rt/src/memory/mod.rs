//! Memory that a provider may touch: pooled buffers, exposed regions, and the user's own buffers.

mod buffer;
mod held_back;
mod lend;
mod mapping;
mod pool;
mod region;
mod registration;
mod remote;
mod staging;

pub use buffer::Buffer;
pub(crate) use held_back::{Backing, HeldBack};
pub(crate) use lend::{Memory, Part, Span};
pub use lend::{Source, Target};
pub(crate) use mapping::{Mapping, overflow_area};
pub(crate) use pool::Pool;
pub use region::{ForeignMemory, Region, RegionMemory};
pub(crate) use registration::{Binding, Registration};
pub use remote::{Access, RemoteRegion};
pub(crate) use staging::{Direction, Staging};
