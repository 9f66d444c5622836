//! Finds providers, describes them, and chooses one.

mod annotate;
mod description;
mod info;
mod interfaces;
pub(crate) mod library;
mod pci;
mod preference;
mod quirks;
mod selection;
mod workarounds;

pub use annotate::Annotate;
pub(crate) use description::MAX_PARTS;
pub use description::{Capabilities, EndpointKind, Ordering, Provider, TrafficClass};
pub(crate) use info::{Info, hold_off_discovery};
pub use interfaces::{LocalAddress, LocalAddresses, Scope};
pub use pci::{PciAddress, numa_nodes};
pub(crate) use quirks::{Injects, Quirks, Truncation};
pub(crate) use selection::{AuthKey, Offer, Selection};
pub(crate) use workarounds::{Liveness, Workarounds, explain_listen_error, is_lost, open_endpoint};

/// Lists every provider that this library can use, best first.
///
/// A provider appears once for each kind of endpoint and each address. The list includes the providers that
/// are used only when you name them, such as sockets. The environment variable `FI_PROVIDER` narrows the
/// list. To filter it by other criteria, use [`DomainBuilder::providers`].
///
/// The first call loads libfabric, which can block for a few tenths of a second.
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// let providers = fabric_async::providers()?;
/// for provider in &providers {
///     println!("{provider}: {}", provider.capabilities());
/// }
/// assert!(providers.iter().any(|provider| provider.name() == "tcp"));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Returns [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded.
///
/// [`DomainBuilder::providers`]: crate::DomainBuilder::providers
#[doc(alias("fi_getinfo", "fi_info"))]
pub fn providers() -> crate::base::error::Result<Vec<Provider>> {
    Selection::everything().providers()
}
