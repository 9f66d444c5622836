//! What every other module uses: errors, addresses, owned libfabric objects, and the system.

pub(crate) mod address;
pub(crate) mod descriptors;
pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod fid;
mod for_ever;
pub(crate) mod foreign;
pub(crate) mod fork;
pub(crate) mod ids;
pub(crate) mod list;
#[cfg_attr(all(test, fabric_loom), path = "../models/platform.rs")]
pub(crate) mod platform;

pub(crate) use for_ever::keep_for_ever;
