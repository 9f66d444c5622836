//! The user's memory: buffers that are lent to a provider, and regions that are exposed to peers.

mod lend;
mod region;
mod region_memory;
mod registrable;
mod remote;
mod staging;

pub(crate) use lend::Part;
pub use lend::{Source, Target};
pub use region::{Region, Revocation};
pub use region_memory::{ForeignMemory, RegionMemory};
pub use registrable::Registrable;
pub(crate) use registrable::Site;
pub(crate) use remote::within;
pub use remote::{Access, RemoteRegion};
pub(crate) use staging::Staging;
