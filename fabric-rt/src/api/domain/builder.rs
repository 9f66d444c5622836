//! Chooses a provider, and opens a domain on it.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Domain;
use crate::api::device::{Device, DeviceRegion, Interface};
use crate::api::memory::Access;
use crate::base::environment::{parse_duration, variable};
use crate::base::error::{Error, Result};
use crate::mem::{Pool, page_size};
use crate::provider::{
    Annotate, AuthKey, Capabilities, EndpointKind, Offer, Ordering, Provider, Selection,
    TrafficClass,
};
use crate::reactor::Reactor;
use crate::runtime::{Policy, Shared, ThreadSettings, start_thread};

/// Configures a [`Domain`].
///
/// By default, the builder makes these choices:
///
/// - It uses RDMA hardware if there is any, and tcp otherwise. The environment variable `FI_PROVIDER` narrows
///   the choice.
/// - It uses a provider that is untested or can hang, such as sockets, only if you name that provider.
/// - If there are several network cards, it uses one on the same NUMA node as the process's cores.
/// - If the provider has several addresses, it uses the one that other hosts are most likely to reach.
///
/// Letter case and surrounding spaces do not matter in the names of providers, fabrics, domains and
/// interfaces.
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// use std::net::Ipv4Addr;
///
/// use fabric_async::{Capabilities, Domain, EndpointKind};
///
/// // Take any provider on loopback that has tagged messages and atomics.
/// let needs = Capabilities::TAGGED | Capabilities::ATOMIC;
/// let domain = Domain::builder()
///     .endpoint_kind(EndpointKind::Reliable)
///     .capabilities(needs)
///     .address(Ipv4Addr::LOCALHOST)
///     .build()?;
/// assert!(domain.provider().capabilities().contains(needs));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct DomainBuilder {
    pub(super) selection: Selection,
    pub(super) thread: ThreadSettings,
    policy: Option<Policy>,
    spin_window: Option<Duration>,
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
            policy: None,
            spin_window: None,
            pool_limit: 1 << 30,
            held_back_limit: 1 << 40,
            device: None,
        }
    }
}

impl DomainBuilder {
    /// Uses the provider with this name, such as `tcp`, `verbs;ofi_rxm` or `local`. It may also be a provider
    /// that was built outside libfabric's source tree.
    #[doc(alias = "prov_name")]
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.selection.provider = Some(name.into());
        self
    }

    /// Uses a domain on the network with this [name](Provider::fabric_name).
    pub fn fabric_name(mut self, name: impl Into<String>) -> Self {
        self.selection.fabric = Some(name.into());
        self
    }

    /// Uses the device or interface with this [name](Provider::domain_name), such as `mlx5_0`.
    pub fn domain_name(mut self, name: impl Into<String>) -> Self {
        self.selection.domain = Some(name.into());
        self
    }

    /// Uses a domain on this network interface, such as `ib0`. The providers local and shm count as being on
    /// the loopback interface.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.selection.interface = Some(name.into());
        self
    }

    /// Uses the domain that has this local IP address. The providers local and shm match any loopback
    /// address.
    pub fn address(mut self, address: impl Into<IpAddr>) -> Self {
        self.selection.address = Some(address.into());
        self
    }

    /// Sets the kind of endpoint that the domain serves.
    ///
    /// By default, the domain serves connections if the provider has them. Otherwise it serves reliable
    /// endpoints, or failing that, datagram endpoints.
    pub fn endpoint_kind(mut self, kind: EndpointKind) -> Self {
        self.selection.kind = Some(kind);
        self
    }

    /// Uses a provider that has these capabilities, and asks it for no others.
    ///
    /// By default, a domain asks for every capability that its provider has, which can cost some speed or
    /// some [ordering guarantees](Provider::ordering).
    #[doc(alias = "caps")]
    pub fn capabilities(mut self, capabilities: Capabilities) -> Self {
        self.selection.capabilities = Some(capabilities);
        self
    }

    /// Prepares the domain for transfers to and from the memory of `device`, such as a GPU.
    ///
    /// The domain uses the network card that is nearest to the device on the PCI tree. If libfabric can
    /// access the device's memory, the domain also asks for the capability that the [direct
    /// path](crate::device::Path::Direct) needs.
    #[doc(alias = "FI_HMEM")]
    pub fn for_device(mut self, device: impl Device) -> Self {
        self.selection.near = device.pci_address();
        self.selection.wants_hmem = device.interface().is_some();
        self.device = Some(Probe(Arc::new(device)));
        self
    }

    /// Chooses among RDMA cards that are equally near. The index is taken modulo the number of such cards.
    ///
    /// By default, each [device](Self::for_device) in a host gets its own card, if there are enough cards.
    /// Without a device, the default index is the local rank that a launcher has set in the environment, or 0
    /// if there is none.
    pub fn card_index(mut self, index: usize) -> Self {
        self.selection.card_index = Some(index);
        self
    }

    /// Limits the ordering guarantees that the domain asks for.
    ///
    /// By default, a domain asks for every guarantee that its provider has, which makes writes slower on cxi.
    /// The provider may grant more or less than you ask for, and [`Provider::ordering`] returns what it
    /// granted.
    #[doc(alias = "msg_order")]
    pub fn ordering(mut self, ordering: Ordering) -> Self {
        self.selection.ordering = Some(ordering);
        self
    }

    /// Sets the authorisation key that admits this domain to a partition of the network. Only providers that
    /// use such a key then match.
    ///
    /// On cxi, the key is a `cxi_auth_key`: the service id as a `u32`, the VNI as a `u16` and two bytes of
    /// padding, in the host's byte order. On psm2 and psm3, it is a UUID of 16 bytes.
    pub fn auth_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.selection.auth_key = Some(AuthKey(key.into()));
        self
    }

    /// Sets the class with which the domain's traffic is marked. Providers without traffic classes ignore it.
    #[doc(alias = "tclass")]
    pub fn traffic_class(mut self, class: TrafficClass) -> Self {
        self.selection.traffic_class = Some(class);
        self
    }

    /// Sets whether the domain spins or sleeps while it waits. This overrides the environment variable
    /// `FABRIC_ASYNC_SPIN`.
    ///
    /// The default is [`Adaptive`](Policy::Adaptive). Under a cgroup quota of less than two processors, the
    /// default is [`Sleeping`](Policy::Sleeping), because spinning would get the whole process throttled.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Sets how long a waiting future may spin before it sleeps. This overrides the environment variable
    /// `FABRIC_ASYNC_SPIN_WINDOW`.
    ///
    /// The default is 100 µs. A value above one second is treated as one second.
    pub fn spin_window(mut self, window: Duration) -> Self {
        self.spin_window = Some(window);
        self
    }

    /// Sets the name of the domain's thread. The default is `fabric-` followed by the provider's name.
    pub fn thread_name(mut self, name: impl Into<String>) -> Self {
        self.thread.name = Some(name.into());
        self
    }

    /// Pins the domain's thread to this CPU. The thread that calls [`build`](Self::build) must itself be
    /// allowed to run on that CPU, or else `build` fails.
    pub fn pin_to_cpu(mut self, cpu: usize) -> Self {
        self.thread.cpu = Some(cpu);
        self
    }

    /// Limits how many bytes of the buffer pool can be in use at once. The default is 1 GiB.
    ///
    /// Buffers from [`Domain::buffer`] and received messages count towards the limit, and posted receives do
    /// not. In addition, the pool keeps up to about the same amount of idle memory for reuse.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.pool_limit = bytes;
        self
    }

    /// Limits how many bytes of dropped regions the domain holds back. The default is 1 TiB.
    ///
    /// On some providers, a peer could still be accessing a region after you have dropped it. The library
    /// then keeps the memory allocated until that is no longer possible. While the total is above this limit,
    /// registering more memory for peers fails with [`Exhausted`](crate::ErrorKind::Exhausted).
    pub fn held_back_limit(mut self, bytes: usize) -> Self {
        self.held_back_limit = bytes;
        self
    }

    /// Lists the providers that match the builder's settings, best first. [`build`](Self::build) uses the
    /// first one. The list is empty if nothing matches.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Domain;
    ///
    /// let builder = Domain::builder().address([127, 0, 0, 1]);
    /// let providers = builder.providers()?;
    /// assert_eq!(builder.build()?.provider(), &providers[0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is malformed.
    #[doc(alias = "fi_getinfo")]
    pub fn providers(&self) -> Result<Vec<Provider>> {
        self.selection.providers()
    }

    /// Opens the domain and starts its thread.
    ///
    /// This blocks for a few milliseconds, or for a few tenths of a second if it has to load libfabric.
    ///
    /// # Errors
    ///
    /// - [`NoLibrary`](crate::ErrorKind::NoLibrary) if libfabric cannot be loaded.
    /// - [`NoProvider`](crate::ErrorKind::NoProvider) if no provider matches the settings. The error lists
    ///   the providers that are available.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting, or the environment variable that
    ///   supplies it, is malformed.
    #[doc(alias("fi_fabric", "fi_domain"))]
    pub fn build(&self) -> Result<Domain> {
        let open = |selection: &Selection| self.open(selection.choose().during("open a domain")?);
        let domain = open(&self.selection)?;
        let Some(reason) = self
            .device
            .as_ref()
            .and_then(|probe| probe.refusal(&domain))
        else {
            if let Some(Probe(device)) = self.device.clone() {
                drop(domain.spawn(async move { device.bind_thread() }));
            }
            return Ok(domain);
        };
        tracing::debug!(%reason, "libfabric cannot reach the device");
        open(&Selection {
            wants_hmem: false,
            ..self.selection.clone()
        })
    }

    pub(crate) fn open(&self, Offer { provider, info }: Offer) -> Result<Domain> {
        let (provider, spinning) = (Arc::new(provider), self.spinning()?);
        let start = || {
            let reactor = Reactor::open(Arc::clone(&provider), &info, self.held_back_limit)?;
            let shared = Shared::new(
                (Arc::clone(&provider), info, self.selection.fixes_address()),
                spinning,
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
        tracing::debug!(id, ?provider, policy = ?spinning.0, "opened a domain");
        Ok(domain)
    }

    /// The policy and the spin window.
    fn spinning(&self) -> Result<(Policy, Duration)> {
        let policy = match self.policy {
            None => variable("FABRIC_ASYNC_SPIN", str::parse)?,
            given => given,
        };
        let window = match self.spin_window {
            None => variable("FABRIC_ASYNC_SPIN_WINDOW", parse_duration)?,
            given => given,
        };
        let window = window.unwrap_or(Duration::from_micros(100));
        Ok((
            policy.unwrap_or_else(default_policy),
            window.min(Duration::from_secs(1)),
        ))
    }
}

/// The standard library counts the smaller of the affinity mask and the quota. A process that is only pinned to
/// one processor has that to itself, and may spin.
fn default_policy() -> Policy {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(1, |mask| mask.count());
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 if allowed > 1 => Policy::Sleeping,
        _ => Policy::Adaptive,
    }
}

impl Probe {
    /// Why the domain cannot register the device's memory though it has `FI_HMEM`, if that can be told.
    fn refusal(&self, domain: &Domain) -> Option<Error> {
        let provider = domain.provider();
        if !provider.capabilities().contains(Capabilities::HMEM) {
            return None;
        }
        // Under the domain's lock, a call of CUDA's could wait for a kernel that waits for a transfer.
        if provider.quirks.can_avoid_cuda
            && matches!(self.0.interface(), Some(Interface::Cuda(_)))
            && let Err(error) = domain
                .shared()
                .lock()
                .check_avoids_cuda(&domain.shared().info)
        {
            return Some(error);
        }
        if provider.demands(fabric_sys::FI_MR_ENDPOINT) {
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
