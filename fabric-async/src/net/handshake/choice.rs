//! Which providers a side may use, in which order, and which of them match the peer's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use fabric_rt::internal;
use tokio::sync::Mutex;

use super::shared_endpoint;
use super::wire::{MOST_OFFERS, Offer};
use crate::setup::Place;
use crate::{
    Address, Capabilities, Domain, EndpointKind, Error, ErrorKind, Provider, Result, host,
};

/// Devices that are offered for each hardware provider. Each can cost a failed attempt.
const DEVICES_PER_PROVIDER: usize = 2;

const TRANSPORT_VARIABLE: &str = "FABRIC_ASYNC_TRANSPORT";

/// What the user allows.
#[derive(Clone, Debug, Default)]
pub(in crate::net) struct Choice {
    only: Only,
    excluded: Vec<String>,
    requires_rdma: bool,
    is_from_environment: bool,
    interface: Option<String>,
    ports: Option<RangeInclusive<u16>>,
    /// The number of shared domains that streams take in turn.
    domain_count: usize,
}

#[derive(Clone, Debug, Default)]
enum Only {
    #[default]
    TheBest,
    Provider(String),
    /// With the count of the streams that have taken one.
    Domains(Arc<(Vec<Domain>, AtomicUsize)>),
    Socket,
}

/// A provider that is allowed, and its domain if the user gave one.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub(super) provider: Provider,
    pub(super) domain: Option<Domain>,
    /// The user has chosen its interface.
    pub(super) is_placed: bool,
    /// A server takes it if asked, but a client does not ask for it by itself.
    is_reserve: bool,
    /// A client offers it last, and a server takes it only from a client that has no other way.
    is_last_resort: bool,
}

/// The two addresses of the socket on which the ends meet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
}

/// Where an endpoint is, or would be. Streams with the same site share it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Site {
    pub(super) provider: String,
    pub(super) domain: Option<Domain>,
    /// Which of the shared domains it is on, if none was given.
    pub(super) index: usize,
    pub(super) address: SocketAddr,
    ports: RangeInclusive<u16>,
    /// The largest frame, if the endpoint is shared.
    pub(super) frame_size: usize,
    /// The one process that it talks to, if a peer that stops taking transfers would hold up those to every
    /// other, or only closing the endpoint ends that peer's reads.
    pub(super) partner: Option<String>,
}

impl Choice {
    pub(in crate::net) fn force_provider(&mut self, name: String) {
        self.only = Only::Provider(name);
    }

    pub(in crate::net) fn force_domains(&mut self, domains: Vec<Domain>) {
        self.only = Only::Domains(Arc::new((domains, AtomicUsize::new(0))));
    }

    pub(in crate::net) fn force_socket(&mut self) {
        self.only = Only::Socket;
    }

    pub(in crate::net) fn exclude(&mut self, name: &str) {
        let name = name.trim().to_lowercase();
        // Its callers mean shared memory of any kind.
        self.excluded
            .extend((name == "shm").then(|| host::PROVIDER.to_owned()));
        self.excluded.push(name);
    }

    pub(in crate::net) fn require_rdma(&mut self) {
        self.requires_rdma = true;
    }

    /// Takes the operator's transport, unless the program has chosen one or ruled that one out.
    pub(super) fn take_from_environment(&mut self) -> Result<()> {
        if !matches!(self.only, Only::TheBest) || self.requires_rdma {
            return Ok(());
        }
        let lower = |text: &str| Ok::<_, String>(text.to_lowercase());
        match internal::variable(TRANSPORT_VARIABLE, lower)?.as_deref() {
            None | Some("auto") => return Ok(()),
            Some(name) if self.excludes(name) => return Ok(()),
            Some("socket") => self.force_socket(),
            Some("rdma") => self.require_rdma(),
            Some(name) => self.force_provider(name.to_owned()),
        }
        self.is_from_environment = true;
        Ok(())
    }

    pub(super) fn place(
        &mut self,
        interface: Option<String>,
        ports: Option<RangeInclusive<u16>>,
        domain_count: usize,
    ) {
        self.domain_count =
            domain_count.min(ports.as_ref().map_or(usize::MAX, ExactSizeIterator::len));
        (self.interface, self.ports) = (interface, ports);
    }

    /// Fails if the settings allow nothing. It loads libfabric only if they rule out the socket.
    pub(in crate::net) async fn check(&self) -> Result<()> {
        if !self.allows_socket() {
            self.candidates().await?;
        }
        Ok(())
    }

    /// The same for a caller that cannot await. It blocks meanwhile.
    pub(in crate::net) fn check_blocking(&self) -> Result<()> {
        let name = match &self.only {
            Only::Provider(name) => Some(name.as_str()),
            Only::TheBest if self.requires_rdma => None,
            _ => return Ok(()),
        };
        let listed = discover(name, self.interface.as_deref());
        self.choose(listed, Vec::new()).map(drop)
    }

    pub(super) fn allows_only_socket(&self) -> bool {
        matches!(self.only, Only::Socket)
    }

    /// Where a new stream's endpoint is to be. `partner` tells the peer's process from others, and `turn`
    /// counts the streams that have taken a shared domain.
    pub(super) fn site(
        &self,
        candidate: &Candidate,
        ends: Ends,
        partner: impl ToString,
        turn: &AtomicUsize,
    ) -> Site {
        let provider = &candidate.provider;
        let mut address = match provider.address() {
            Some(own) if candidate.has_devices() || candidate.is_placed => (own, 0).into(),
            Some(_) => ends.local,
            None => (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        address.set_port(0);
        let needs_own_endpoint =
            internal::shares_transmit_queue(provider) || internal::serves_reads_in_order(provider);
        let turn = match &self.only {
            Only::Domains(given) => &given.1,
            _ => turn,
        };
        let turn = turn.fetch_add(1, Ordering::Relaxed);
        Site {
            provider: provider.name().to_owned(),
            domain: candidate.domain.clone(),
            index: match candidate.domain {
                Some(_) => 0,
                None => turn % self.domain_count,
            },
            address,
            ports: (self.ports.clone().filter(|_| provider.address().is_some())).unwrap_or(0..=0),
            frame_size: shared_endpoint::frame_size(provider),
            partner: needs_own_endpoint.then(|| partner.to_string()),
        }
    }

    fn excludes(&self, provider: &str) -> bool {
        let core = provider.split(';').next();
        (self.excluded.iter()).any(|name| name == provider || Some(&**name) == core)
    }

    pub(super) fn allows_socket(&self) -> bool {
        matches!(self.only, Only::TheBest | Only::Socket) && !self.requires_rdma
    }

    /// The provider that is built in, if it would be the first choice and libfabric need not be loaded yet.
    pub(super) async fn built_in(&self) -> Option<Candidate> {
        let is_first = matches!(self.only, Only::TheBest)
            && !self.requires_rdma
            && !self.excludes(host::PROVIDER)
            && !HAS_LISTED_ALL.load(Ordering::Relaxed);
        let listed = list(Some(is_first.then_some(host::PROVIDER)?), None).await;
        Some(Candidate {
            provider: listed.ok()?.pop()?,
            domain: None,
            is_placed: false,
            is_reserve: false,
            is_last_resort: false,
        })
    }

    /// Everything that is allowed, best first. It is empty only if the socket is allowed.
    pub(super) async fn candidates(&self) -> Result<Vec<Candidate>> {
        let mut given = Vec::new();
        let interface = self.interface.as_deref();
        let listed = match &self.only {
            Only::TheBest if self.requires_rdma => list(None, interface).await,
            Only::TheBest => list_all(interface).await,
            Only::Provider(name) => list(Some(name), interface).await,
            Only::Domains(domains) => {
                given.clone_from(&domains.0);
                let first = domains.1.load(Ordering::Relaxed).checked_rem(given.len());
                given.rotate_left(first.unwrap_or(0));
                Ok(Vec::from_iter(
                    given.iter().map(|domain| domain.provider().clone()),
                ))
            }
            Only::Socket => Ok(Vec::new()),
        };
        self.choose(listed, given)
    }

    /// The candidates among the `listed` providers, which are those of the `given` domains if there are any.
    fn choose(&self, listed: Result<Vec<Provider>>, given: Vec<Domain>) -> Result<Vec<Candidate>> {
        let listed = listed.map_err(|error| self.blame_environment(error));
        let providers = match listed {
            Err(error) if self.allows_socket() => {
                tracing::info!(%error, "streams stay on their TCP sockets");
                Vec::new()
            }
            listed => listed?,
        };
        let is_automatic = matches!(self.only, Only::TheBest);
        let has_built_in = providers.iter().any(internal::is_built_in);
        let is_last_resort = |provider: &Provider| {
            has_built_in && provider.is_host_local() && !internal::is_built_in(provider)
        };
        let domains = given.into_iter().map(Some).chain(std::iter::repeat(None));
        let mut providers = Vec::from_iter(providers.into_iter().zip(domains));
        providers.retain(|(provider, _)| {
            provider.endpoint_kind() != EndpointKind::Datagram
                && (provider.is_hardware() || !self.requires_rdma)
                && (internal::suits_streams(provider) || !is_automatic)
                && !self.excludes(provider.name())
        });
        if providers.is_empty() && !self.allows_socket() {
            let cause = match self.requires_rdma {
                true => "RDMA is required, and no hardware provider is there and allowed",
                false => "the settings leave no reliable provider",
            };
            return Err(self.blame_environment(Error::new(ErrorKind::NoProvider, cause)));
        }
        // On hardware, reliable endpoints come first because streams can share them. In software that
        // costs more than it saves.
        providers.sort_by_key(|(provider, _)| {
            let is_connected = provider.endpoint_kind() == EndpointKind::Connected;
            (
                is_last_resort(provider),
                !provider.is_host_local(),
                !provider.is_hardware(),
                is_connected == provider.is_hardware(),
            )
        });
        let candidate = |(provider, domain): (Provider, _)| Candidate {
            is_reserve: is_automatic
                && !provider.is_hardware()
                && !provider.is_host_local()
                && provider.endpoint_kind() == EndpointKind::Reliable,
            is_last_resort: is_last_resort(&provider),
            is_placed: self.interface.is_some() && !matches!(self.only, Only::Domains(_)),
            provider,
            domain,
        };
        Ok(providers.into_iter().map(candidate).collect())
    }

    fn blame_environment(&self, error: Error) -> Error {
        match self.is_from_environment {
            true => error.with_hint(&format!(
                "{TRANSPORT_VARIABLE} asks for that, and takes auto, socket, rdma or a provider"
            )),
            false => error,
        }
    }
}

/// What a client offers: each provider once, or once for each of a few devices.
pub(super) fn shortlist(mut candidates: Vec<Candidate>, ends: Ends) -> Vec<Candidate> {
    candidates.retain(|one| {
        !one.is_reserve && (!one.provider.is_host_local() || ends.share_an_address())
    });
    let mut chosen: Vec<Candidate> = Vec::new();
    for first in &candidates {
        if chosen.iter().any(|other| other.is_like(first)) {
            continue;
        }
        let mut devices: Vec<_> = candidates.iter().filter(|one| one.is_like(first)).collect();
        devices.sort_by_key(|one| {
            // Domains that were given are in the order of their turn.
            let address = one.provider.address().filter(|_| one.domain.is_none());
            (
                address != Some(ends.local.ip()),
                address.is_some_and(|ip| ip.is_ipv6()),
            )
        });
        let most = if first.has_devices() {
            DEVICES_PER_PROVIDER
        } else {
            1
        };
        let mut names = Vec::new();
        for device in devices {
            let name = device.provider.domain_name();
            if names.len() < most && !names.contains(&name) {
                names.push(name);
                chosen.push(device.clone());
            }
        }
    }
    chosen.truncate(MOST_OFFERS);
    chosen
}

/// The server's candidate for `offer`, or why it has none. `allows_socket` is the client's setting.
pub(super) fn counterpart<'a>(
    candidates: &'a [Candidate],
    offer: &Offer,
    ends: Ends,
    allows_socket: bool,
) -> std::result::Result<&'a Candidate, String> {
    let alike = candidates.iter().rev().filter(|one| {
        one.provider.name() == offer.provider && one.provider.endpoint_kind() == offer.kind
    });
    // The device whose address is most like the client's is the likeliest to reach it.
    let nearest = alike.max_by_key(|one| {
        let own = one.provider.address();
        let shared_bits = own
            .zip(offer.device_address)
            .and_then(|(a, b)| host::common_prefix_len(a, b));
        let is_usual = |own: IpAddr| {
            (
                own == ends.local.ip(),
                own.is_ipv4() == ends.local.is_ipv4(),
            )
        };
        (
            shared_bits,
            own.filter(|_| one.domain.is_none()).map(is_usual),
        )
    });
    let candidate = nearest.ok_or("the server lacks it, or does not allow it")?;
    if candidate.is_last_resort && allows_socket {
        return Err("neither side has asked for it by name".into());
    }
    let own = candidate.offer();
    let (ours, theirs) = (own.library_version, offer.library_version);
    let is_host_local = candidate.provider.is_host_local();
    if is_host_local && (!ends.share_an_address() || offer.host != own.host) {
        return Err("the two sides share no memory".into());
    }
    // Wire formats change with the major version, and a layout in shared memory at any time.
    if ours.0 != theirs.0 || is_host_local && ours != theirs {
        let ((a, b), (c, d)) = (ours, theirs);
        return Err(format!(
            "the server has libfabric {a}.{b}, and the client {c}.{d}"
        ));
    }
    Ok(candidate)
}

impl Candidate {
    pub(super) fn offer(&self) -> Offer {
        let (major, minor) = self.provider.library_version();
        Offer {
            provider: self.provider.name().to_owned(),
            kind: self.provider.endpoint_kind(),
            library_version: (major as u8, minor as u8),
            host: match &self.provider {
                provider if internal::is_built_in(provider) => NETWORK.clone(),
                provider if provider.is_host_local() => HOST.clone(),
                _ => String::new(),
            },
            process: *PROCESS,
            device_address: self.provider.address().filter(|_| self.has_devices()),
        }
    }

    /// Refuses an address that would send us to a third party, as far as that can be told. With `may_differ`, the
    /// peer has a reason to be at another address than its socket seems to be.
    pub(super) fn check_peer(&self, address: &Address, ends: Ends, may_differ: bool) -> Result<()> {
        let is_routed = |ip: IpAddr| match ip.to_canonical() {
            ip if ip.is_loopback() || ip.is_unspecified() => false,
            IpAddr::V4(ip) => !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        };
        let is_plausible = match address.socket_addr() {
            _ if self.provider.is_hardware() => true,
            Some(address) => {
                address.ip() == ends.peer.ip()
                    || may_differ && (is_routed(address.ip()) || ends.peer.ip().is_loopback())
            }
            None => internal::could_have_named(&self.provider, address),
        };
        if is_plausible {
            return Ok(());
        }
        let cause = format!(
            "the peer's endpoint is at {address}, but its socket at {}; a proxy may be between",
            ends.peer.ip()
        );
        Err(Error::new(ErrorKind::AddrNotAvailable, cause))
    }

    pub(super) fn is_connected(&self) -> bool {
        self.provider.endpoint_kind() == EndpointKind::Connected
    }

    fn is_like(&self, other: &Self) -> bool {
        self.provider.name() == other.provider.name() && self.is_connected() == other.is_connected()
    }

    fn has_devices(&self) -> bool {
        self.provider.is_hardware() && self.provider.address().is_some()
    }
}

impl Site {
    pub(super) fn place(&self) -> Place {
        match &self.domain {
            Some(domain) => Place::Domain(domain.clone()),
            None => Place::Spread(self.provider.clone(), self.index),
        }
    }

    /// Runs `bind` for the site's ports, until one is free.
    pub(super) async fn bind<T, F: Future<Output = Result<T>>>(
        &self,
        bind: impl Fn(SocketAddr) -> F,
    ) -> Result<T> {
        let (mut address, mut ports) = (self.address, self.ports.clone());
        loop {
            address.set_port(ports.next().unwrap_or(0));
            match bind(address).await {
                Err(error) if error.kind() == ErrorKind::AddrInUse && !ports.is_empty() => {}
                bound => return bound,
            }
        }
    }

    /// The same site without its domain, which must not stay open for the sake of a list.
    pub(super) fn key(&self) -> Self {
        Self {
            domain: None,
            ..self.clone()
        }
    }
}

impl Ends {
    /// Takes IPv4 addresses out of the form in which a dual-stack socket gives them.
    pub(super) fn canonical(mut self) -> Self {
        for address in [&mut self.local, &mut self.peer] {
            address.set_ip(address.ip().to_canonical());
        }
        self
    }

    fn share_an_address(self) -> bool {
        self.peer.ip().is_loopback() || self.peer.ip() == self.local.ip()
    }
}

/// What must be equal for a host-local provider to work. It lets in only processes of the same user.
static HOST: LazyLock<String> =
    LazyLock::new(|| format!("{} {}", host::id(), rustix::process::geteuid().as_raw()));

/// The same for the provider that is built in, which works across PID and mount namespaces. It checks the
/// user itself.
static NETWORK: LazyLock<String> = LazyLock::new(host::network_id);

/// Whether this process has paid for loading libfabric, or has found that it cannot.
static HAS_LISTED_ALL: AtomicBool = AtomicBool::new(false);

/// Random, so that no client can ask for the endpoint that a server keeps for another.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

async fn list_all(interface: Option<&str>) -> Result<Vec<Provider>> {
    let all = list(None, interface).await;
    HAS_LISTED_ALL.store(true, Ordering::Relaxed);
    let built_in = list(Some(host::PROVIDER), None);
    match all {
        Err(error) if error.kind() == ErrorKind::NoLibrary => {
            tracing::info!(%error, "streams to other hosts stay on their TCP sockets");
            built_in.await.or(Err(error))
        }
        // The interface is for streams that leave the host.
        Ok(all) if interface.is_some() && !all.iter().any(internal::is_built_in) => {
            Ok([built_in.await.unwrap_or_default(), all].concat())
        }
        all => all,
    }
}

/// The providers of this name, or all. Asking libfabric takes too long to do for each stream.
async fn list(name: Option<&str>, interface: Option<&str>) -> Result<Vec<Provider>> {
    type Lists = BTreeMap<[Option<String>; 2], Vec<Provider>>;
    // The built-in provider has a list of its own, so that it does not wait while libfabric is loaded.
    static LISTS: [Mutex<Lists>; 2] = [const { Mutex::const_new(BTreeMap::new()) }; 2];
    let mut lists = LISTS[usize::from(name == Some(host::PROVIDER))]
        .lock()
        .await;
    let key = [name, interface].map(|part| part.map(str::to_owned));
    if let Some(known) = lists.get(&key) {
        return Ok(known.clone());
    }
    let [name, interface] = key.clone();
    let found = crate::background::unblock(move || discover(name.as_deref(), interface.as_deref()));
    let found = found.await??;
    Ok(lists.entry(key).or_insert(found).clone())
}

/// It blocks while libfabric is loaded and asked.
fn discover(name: Option<&str>, interface: Option<&str>) -> Result<Vec<Provider>> {
    let mut builder = Domain::builder().capabilities(Capabilities::MSG);
    if let Some(name) = name {
        builder = builder.provider(name);
    }
    if let Some(interface) = interface.filter(|_| name != Some(host::PROVIDER)) {
        builder = builder.interface(interface);
    }
    match builder.providers()? {
        // Its error lists what there is instead.
        none if none.is_empty() => builder.build().map(|_| none),
        found => Ok(found),
    }
}
