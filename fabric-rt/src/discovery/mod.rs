//! Finds providers, describes them, and chooses one.

mod info;
mod pci;
mod provider;
mod quirks;
mod selection;

pub(crate) use info::{Info, hold_off_discovery};
pub use pci::PciAddress;
pub(crate) use provider::MAX_PARTS;
pub use provider::{Capabilities, EndpointKind, Ordering, Provider, TrafficClass};
pub(crate) use quirks::{Injects, Quirks, Truncation};
pub(crate) use selection::{Offer, Selection};

/// Lists every provider that this library can use, once for each endpoint kind and address, best
/// first. `FI_PROVIDER` narrows the list; so does [`DomainBuilder::providers`].
///
/// The first call loads libfabric, which can block for some tenths of a second.
///
/// # Errors
///
/// Fails if libfabric cannot be loaded.
///
/// [`DomainBuilder::providers`]: crate::DomainBuilder::providers
pub fn providers() -> crate::Result<Vec<Provider>> {
    crate::Domain::builder().providers()
}
