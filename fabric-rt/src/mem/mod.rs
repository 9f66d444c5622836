//! Memory that a provider may touch: mappings, the pool of buffers, and the messages in those.

mod buffer;
mod hmem;
mod mapping;
mod message;
mod pool;
mod quarantine;
mod span;

pub use buffer::Buffer;
pub(crate) use hmem::Hmem;
pub use hmem::Interface;
pub(crate) use mapping::{Mapping, fault_in, overflow_area, page_size};
pub(crate) use message::{Body, INLINE_CAPACITY};
pub use message::{Envelope, Filter, Message, PeerId};
pub(crate) use pool::{Pool, Registrar, SlabRegistration};
pub(crate) use quarantine::{Backing, Quarantine};
pub(crate) use span::{Binding, Direction, Memory, Place, Span};
