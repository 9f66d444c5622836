//! Finds providers, describes them, and chooses one.

mod annotate;
mod description;
mod info;
mod interfaces;
pub(crate) mod library;
mod pci;
mod quirks;
mod selection;
mod workarounds;

pub use annotate::Annotate;
pub(crate) use description::MAX_PARTS;
pub use description::{Capabilities, EndpointKind, Ordering, Provider, TrafficClass};
pub(crate) use info::{Info, hold_off_discovery};
pub use interfaces::{LocalAddress, LocalAddresses, Scope};
pub use pci::PciAddress;
pub(crate) use quirks::{Injects, Quirks, Truncation};
pub(crate) use selection::{Offer, Selection};
pub(crate) use workarounds::{Liveness, Workarounds, explain_listen_error, is_lost, open_endpoint};

/// Lists every provider that this library can use, once for each endpoint kind and address, best
/// first. The list includes those that are used only when they are named, such as sockets.
/// `FI_PROVIDER` narrows it; so does [`DomainBuilder::providers`].
///
/// The first call loads libfabric, which can block for some tenths of a second.
///
/// # Errors
///
/// Fails if libfabric cannot be loaded.
///
/// [`DomainBuilder::providers`]: crate::DomainBuilder::providers
pub fn providers() -> crate::base::error::Result<Vec<Provider>> {
    Selection::everything().providers()
}
