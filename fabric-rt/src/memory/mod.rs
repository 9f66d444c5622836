//! Memory that a provider may touch: pooled buffers, exposed regions, and the user's own buffers.

mod buffer;
mod for_ever;
mod held_back;
mod hmem;
mod lend;
mod mapping;
mod pool;
mod region;
mod region_memory;
mod registrable;
mod registration;
mod remote;
mod staging;

pub use buffer::Buffer;
pub(crate) use for_ever::keep_for_ever;
pub(crate) use held_back::{Backing, HeldBack};
pub(crate) use hmem::Hmem;
pub(crate) use lend::{Direction, Memory, Part, Place, Span};
pub use lend::{Source, Target};
pub(crate) use mapping::{Mapping, overflow_area, page_size};
pub(crate) use pool::Pool;
pub use region::Region;
pub use region_memory::{ForeignMemory, RegionMemory};
pub use registrable::Registrable;
pub(crate) use registrable::Site;
pub(crate) use registration::{Binding, Registration};
pub(crate) use remote::within;
pub use remote::{Access, RemoteRegion};
pub(crate) use staging::Staging;
