//! Chooses a provider, and opens a domain on it.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Domain;
use crate::api::device::{Device, DeviceRegion};
use crate::api::memory::Access;
use crate::base::error::{Error, Result};
use crate::mem::{Pool, page_size};
use crate::provider::{
    Annotate, Capabilities, EndpointKind, Offer, Provider, Selection, TrafficClass,
};
use crate::reactor::Reactor;
use crate::runtime::{Policy, Shared, ThreadSettings, start_thread};

/// Configures a [`Domain`].
///
/// With nothing chosen it takes RDMA hardware if there is any, and else tcp. `FI_PROVIDER` narrows
/// the choice. Providers that are untested or can hang, such as sockets, match only when they are named.
/// Of a provider's addresses it takes the one that other hosts are likeliest to reach. Names may be in any
/// letter case, with spaces around them.
#[derive(Clone, Debug)]
#[must_use]
pub struct DomainBuilder {
    pub(super) selection: Selection,
    pub(super) thread: ThreadSettings,
    policy: Policy,
    spin_window: Duration,
    pool_limit: usize,
    held_back_limit: usize,
    device: Option<Probe>,
}

/// A device, with which to try whether a provider's `FI_HMEM` is of any use.
#[derive(Clone)]
struct Probe(Arc<dyn Device>);

impl Default for DomainBuilder {
    fn default() -> Self {
        Self {
            selection: Selection::default(),
            thread: ThreadSettings::default(),
            policy: Policy::default(),
            spin_window: Duration::from_micros(100),
            pool_limit: 1 << 30,
            held_back_limit: 1 << 40,
            device: None,
        }
    }
}

impl DomainBuilder {
    /// Takes this provider, such as `tcp`, `verbs;ofi_rxm` or one built outside libfabric's tree.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.selection.provider = Some(name.into());
        self
    }

    /// Takes a domain on the network of this [name](Provider::fabric_name).
    pub fn fabric_name(mut self, name: impl Into<String>) -> Self {
        self.selection.fabric = Some(name.into());
        self
    }

    /// Takes the domain of this [name](Provider::domain_name), such as `mlx5_0`.
    pub fn domain_name(mut self, name: impl Into<String>) -> Self {
        self.selection.domain = Some(name.into());
        self
    }

    /// Takes a domain on this network interface, such as `ib0`. local and shm count as being on loopback.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.selection.interface = Some(name.into());
        self
    }

    /// Takes the domain that has this local address. local and shm count as being on loopback.
    pub fn address(mut self, address: impl Into<IpAddr>) -> Self {
        self.selection.address = Some(address.into());
        self
    }

    /// Serves this kind of endpoint. The default is the first that the provider has of connected,
    /// reliable and datagram.
    pub fn endpoint_kind(mut self, kind: EndpointKind) -> Self {
        self.selection.kind = Some(kind);
        self
    }

    /// Takes a provider that has these capabilities, and asks it for no others. By default a domain
    /// asks for all that its provider has, which can cost some speed or [ordering](Provider::ordering).
    pub fn capabilities(mut self, capabilities: Capabilities) -> Self {
        self.selection.capabilities = Some(capabilities);
        self
    }

    /// Takes the network card that is nearest to `device` on the PCI tree, and asks for what the
    /// [direct path](crate::api::device::Path::Direct) needs if libfabric can reach that device.
    pub fn for_device(mut self, device: impl Device) -> Self {
        self.selection.near = device.pci_address();
        self.selection.wants_hmem = device.interface().is_some();
        self.device = Some(Probe(Arc::new(device)));
        self
    }

    /// Marks the domain's traffic.
    pub fn traffic_class(mut self, class: TrafficClass) -> Self {
        self.selection.traffic_class = Some(class);
        self
    }

    /// Sets when to spin and when to sleep.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Sets how long a waiter may spin before it sleeps: 100 µs by default, and at most a second.
    pub fn spin_window(mut self, window: Duration) -> Self {
        self.spin_window = window.min(Duration::from_secs(1));
        self
    }

    /// Names the domain's thread. The default is `fabric-` and the provider's name.
    pub fn thread_name(mut self, name: impl Into<String>) -> Self {
        self.thread.name = Some(name.into());
        self
    }

    /// Pins the domain's thread to this CPU, which must be one that the building thread may run on.
    pub fn pin_to_cpu(mut self, cpu: usize) -> Self {
        self.thread.cpu = Some(cpu);
        self
    }

    /// Caps the bytes that [`Domain::buffer`] and received messages have out of the pool, 1 GiB by
    /// default. The pool keeps about as much again for reuse. Posted receives do not count.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.pool_limit = bytes;
        self
    }

    /// Caps the dropped regions that are quarantined because a peer could still be using them,
    /// 1 TiB by default. Above it, exposing more memory fails.
    pub fn held_back_limit(mut self, bytes: usize) -> Self {
        self.held_back_limit = bytes;
        self
    }

    /// Lists the providers that match, best first. [`build`](Self::build) takes the first.
    ///
    /// # Errors
    ///
    /// Fails if libfabric cannot be loaded, or a setting is malformed.
    pub fn providers(&self) -> Result<Vec<Provider>> {
        self.selection.providers()
    }

    /// Opens the domain and starts its thread.
    ///
    /// This blocks for some milliseconds, and for some tenths of a second if it has to load libfabric.
    ///
    /// # Errors
    ///
    /// [`NoLibrary`](crate::ErrorKind::NoLibrary), [`NoProvider`](crate::ErrorKind::NoProvider) with
    /// a list of what there is, or [`InvalidInput`](crate::ErrorKind::InvalidInput) for a setting.
    pub fn build(&self) -> Result<Domain> {
        let open = |selection: &Selection| self.open(selection.choose().during("open a domain")?);
        let domain = open(&self.selection)?;
        let Some(reason) = self
            .device
            .as_ref()
            .and_then(|probe| probe.refusal(&domain))
        else {
            return Ok(domain);
        };
        tracing::debug!(%reason, "libfabric cannot reach the device");
        open(&Selection {
            wants_hmem: false,
            ..self.selection.clone()
        })
    }

    pub(crate) fn open(&self, Offer { provider, info }: Offer) -> Result<Domain> {
        let provider = Arc::new(provider);
        let start = || {
            let reactor = Reactor::open(Arc::clone(&provider), &info, self.held_back_limit)?;
            let shared = Shared::new(
                (Arc::clone(&provider), info, self.selection.fixes_address()),
                (self.policy, self.spin_window),
                Pool::new(self.pool_limit),
                reactor,
            )?;
            let tokio = start_thread(&shared, &self.thread)?;
            Ok(Domain::from_parts(shared, tokio))
        };
        let domain = start()
            .map_err(crate::base::descriptors::explain)
            .during("open a domain")
            .on(&provider)?;
        let id = domain.shared().id;
        tracing::debug!(id, ?provider, policy = ?self.policy, "opened a domain");
        Ok(domain)
    }
}

impl Probe {
    /// Why the domain cannot register the device's memory though it has `FI_HMEM`, if that can be told.
    fn refusal(&self, domain: &Domain) -> Option<Error> {
        let provider = domain.provider();
        if !provider.capabilities().contains(Capabilities::HMEM)
            || provider.demands(fabric_sys::FI_MR_ENDPOINT)
        {
            return None;
        }
        let memory = self.0.allocate(page_size()).ok()?;
        DeviceRegion::register_direct(domain.shared(), None, &memory, Access::empty()).err()
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.interface().fmt(f)
    }
}
