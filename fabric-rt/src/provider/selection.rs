//! Chooses among the providers, and asks the chosen one for as much as it will grant.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fabric_sys as sys;

use super::quirks::BARE_FABRIC;
use super::{
    Capabilities, EndpointKind, Info, Injects, LocalAddresses, Ordering, PciAddress, Provider,
    TrafficClass,
};
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;

/// Every mode that the runtime can meet on any kind of endpoint.
const MODES: u64 = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
/// Every way of registering memory that the runtime can meet.
const MR_MODES: u32 = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_MMU_NOTIFY
    | sys::FI_MR_RMA_EVENT
    | sys::FI_MR_ENDPOINT
    | sys::FI_MR_HMEM;

/// What the user asked for. Names are as typed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub(crate) provider: Option<String>,
    pub(crate) fabric: Option<String>,
    pub(crate) domain: Option<String>,
    pub(crate) interface: Option<String>,
    pub(crate) address: Option<IpAddr>,
    pub(crate) kind: Option<EndpointKind>,
    pub(crate) capabilities: Option<Capabilities>,
    pub(crate) traffic_class: Option<TrafficClass>,
    /// Of providers that are otherwise alike, the one whose card is nearest to this comes first.
    pub(crate) near: Option<PciAddress>,
    pub(crate) wants_hmem: bool,
    /// Providers that must be named match without that. It is for lists, and never for choosing.
    pub(crate) takes_unnamed: bool,
}

/// One entry of the library's list.
pub(crate) struct Offer {
    pub(crate) provider: Provider,
    pub(crate) info: Info,
}

/// The hints of one query.
#[derive(Clone, Copy)]
struct Request {
    kind: EndpointKind,
    capabilities: Capabilities,
    ordering: Ordering,
}

impl Selection {
    /// Matches every provider that there is.
    pub(crate) fn everything() -> Self {
        Self {
            takes_unnamed: true,
            ..Self::default()
        }
    }

    /// Whether the user chose the local address, rather than leaving it to the routing table.
    pub(crate) fn fixes_address(&self) -> bool {
        self.address.is_some() || self.interface.is_some() || self.domain.is_some()
    }

    /// Everything that matches, best first.
    pub(crate) fn offers(&self) -> Result<Vec<Offer>> {
        self.offers_ranked_by(&match self.address {
            Some(_) => LocalAddresses::default(),
            None => LocalAddresses::read(),
        })
    }

    /// Like [`offers`](Self::offers), with `local` saying which of a provider's addresses are better.
    pub(crate) fn offers_ranked_by(&self, local: &LocalAddresses) -> Result<Vec<Offer>> {
        let name = self.provider.as_deref().map(canonical_name).transpose()?;
        // Without them providers go missing, and a library that fails to load is not tried again.
        crate::base::descriptors::check()?;
        let interface_addresses = self.interface_addresses()?;
        let (mut offers, listed) = (Vec::new(), std::env::var("FI_PROVIDER").unwrap_or_default());
        // libfabric does not list the provider that is built in.
        let names = match name.as_deref() {
            None => vec![Some(fabric_local::NAME), None],
            named => vec![named],
        };
        for name in names {
            for kind in EndpointKind::ALL {
                if self.kind.is_none_or(|wanted| wanted == kind) {
                    let infos = self.hints(name, self.request(kind), None)?.query()?;
                    offers.extend(infos.into_iter().map(|info| Offer::new(info, kind)));
                }
            }
        }
        offers.retain(|offer| !offer.provider.quirks.built_in || allows_built_in(&listed));
        offers.retain(|offer| self.accepts(&offer.provider, &interface_addresses));
        if !self.takes_unnamed {
            offers.retain(|offer| may_be_chosen(&offer.provider, name.as_deref(), &listed));
        }
        self.sort(&mut offers, name.as_deref(), local);
        let mut seen = BTreeSet::new();
        offers.retain(|offer| seen.insert(offer.provider.to_string()));
        Ok(offers)
    }

    /// Everything that matches, best first, with all that it will grant.
    pub(crate) fn providers(&self) -> Result<Vec<Provider>> {
        let offers = self.offers().during("list providers")?;
        let granted = (offers.iter()).filter_map(|offer| self.negotiate(&offer.provider).ok());
        Ok(granted.map(|offer| offer.provider).collect())
    }

    /// The best match, with all that it will grant.
    pub(crate) fn choose(&self) -> Result<Offer> {
        match self.offers()?.first() {
            Some(best) => self.negotiate(&best.provider),
            None => Err(self.nothing_matches()),
        }
    }

    /// Asks `provider` for one more capability or ordering at a time, and keeps those it grants.
    pub(crate) fn negotiate(&self, provider: &Provider) -> Result<Offer> {
        let ask = |request: Request| -> Result<Option<Offer>> {
            let hints = self.hints(Some(provider.name()), request, Some(provider))?;
            let infos = hints.query()?.into_iter();
            let mut offers = infos.map(|info| Offer::new(info, request.kind));
            Ok(offers.find(|offer| offer.provider.is_same_place(provider)))
        };
        let mut request = self.request(provider.endpoint_kind());
        let mut granted = ask(request)?.ok_or_else(|| self.nothing_matches())?;

        let mut optional = match self.capabilities {
            Some(_) => Capabilities::empty(),
            None => Capabilities::all(),
        };
        // It slows host memory down: shm, for one, stops copying straight between processes.
        optional.set(Capabilities::HMEM, self.wants_hmem);
        if provider.quirks.injects == Injects::FlushedByEmptyWrite {
            optional |= Capabilities::RMA;
        }
        // Remote counters are the only sign of a peer's RMA where there is no descriptor.
        if !provider.quirks.wait_fd {
            optional |= Capabilities::RMA_EVENT;
        }
        optional -= provider.quirks.broken | request.capabilities;

        let (no_capability, no_ordering) = (Capabilities::empty(), Ordering::empty());
        let wishes = [(no_capability, Ordering::SEND_AFTER_SEND)]
            .into_iter()
            .chain(optional.iter().map(|capability| (capability, no_ordering)))
            .chain(
                Ordering::all()
                    .iter()
                    .skip(1)
                    .map(|order| (no_capability, order)),
            );
        for (capability, order) in wishes {
            let mut larger = request;
            larger.capabilities |= capability;
            larger.ordering |= order;
            if let Some(offer) = ask(larger)? {
                (request, granted) = (larger, offer);
            }
        }
        // Most providers leave the hint out of their answer, yet read it when an endpoint opens.
        if let Some(class) = self.traffic_class {
            granted.info.transmit_mut().tclass = class.to_raw()?;
        }
        Ok(granted)
    }

    /// Says what was asked for, and what there is.
    pub(crate) fn nothing_matches(&self) -> Error {
        let quoted = |what, name: &Option<String>| Some(format!("{what} {:?}", name.as_ref()?));
        let wanted = [
            quoted("name", &self.provider),
            self.kind.map(|kind| format!("{kind} endpoints")),
            self.capabilities.map(|all| format!("capabilities {all}")),
            quoted("fabric", &self.fabric),
            quoted("domain", &self.domain),
            quoted("interface", &self.interface),
            self.address.map(|address| format!("address {address}")),
            quoted("FI_PROVIDER", &std::env::var("FI_PROVIDER").ok()),
        ];
        let wanted: Vec<_> = wanted.into_iter().flatten().collect();
        let cause = format!(
            "no provider matches {}{}; available: {}",
            join_or(wanted, ", ", "this library's needs"),
            self.unnamed_matches().unwrap_or_default(),
            join_or(inventory(), ", ", "none"),
        );
        Error::new(ErrorKind::NoProvider, cause)
    }

    /// The part of an error that tells of providers which would match if they were named.
    fn unnamed_matches(&self) -> Option<String> {
        let widened = Self {
            takes_unnamed: true,
            ..self.clone()
        };
        let offers = widened.offers().ok()?;
        let names = BTreeSet::from_iter(offers.iter().map(|offer| offer.provider.name()));
        (!names.is_empty()).then(|| {
            format!(
                ", except {}, which is untested or can hang, and so must be named with the \
                 builder's `provider` or with FI_PROVIDER",
                Vec::from_iter(names).join(" or ")
            )
        })
    }

    /// Puts the best provider first, and of each provider the address that peers are likeliest to reach.
    fn sort(&self, offers: &mut [Offer], name: Option<&str>, local: &LocalAddresses) {
        let identity = |provider: &Provider| (provider.name().to_owned(), provider.endpoint_kind());
        let listed = Vec::from_iter(offers.iter().map(|offer| identity(&offer.provider)));
        offers.sort_by_cached_key(|Offer { provider, .. }| {
            let distance = self.near.map(|device| device.distance_to(provider));
            let own = identity(provider);
            let position = listed.iter().position(|other| *other == own);
            let address = provider.address().map(|ip| local.order_of(ip));
            // An RDMA device is no better for having the default route.
            let address = address.map(|(scope, preference)| {
                (scope, (!provider.is_hardware()).then_some(preference))
            });
            // verbs also offers each device under an InfiniBand address, which sorts last.
            (rank(provider, name), distance, position, address.ok_or(()))
        });
    }

    fn request(&self, kind: EndpointKind) -> Request {
        Request {
            kind,
            capabilities: self.capabilities.unwrap_or(Capabilities::MSG) | Capabilities::MSG,
            ordering: Ordering::empty(),
        }
    }

    fn hints(
        &self,
        name: Option<&str>,
        request: Request,
        known: Option<&Provider>,
    ) -> Result<Info> {
        let mut hints = Info::hints(name)?;
        if let Some(name) = name {
            hints.set_provider_name(name)?;
        }
        hints.general_mut().caps = request.capabilities.bits();
        hints.general_mut().mode = MODES;
        // efa takes up the offer on reliable endpoints too, and then misplaces data.
        if request.kind == EndpointKind::Datagram {
            hints.general_mut().mode |= sys::FI_MSG_PREFIX;
        }
        if known.is_some_and(|provider| provider.quirks.needs_writedata) {
            hints.transmit_mut().op_flags = sys::FI_DELIVERY_COMPLETE;
        }
        hints.endpoint_mut().type_ = request.kind.to_raw();
        hints.transmit_mut().msg_order = request.ordering.bits();
        hints.receive_mut().msg_order = request.ordering.bits();
        if let Some(class) = self.traffic_class {
            hints.transmit_mut().tclass = class.to_raw()?;
        }
        let (mut mr_modes, mut progress) = (MR_MODES, sys::FI_PROGRESS_UNSPEC);
        if known.is_some_and(|provider| !provider.quirks.virtual_addresses) {
            mr_modes &= !sys::FI_MR_VIRT_ADDR;
        }
        if known.is_some_and(|provider| provider.quirks.ask_for_manual_progress) {
            progress = sys::FI_PROGRESS_MANUAL;
        }
        hints.ask_of_domain(mr_modes, progress);
        Ok(hints)
    }

    fn interface_addresses(&self) -> Result<Vec<IpAddr>> {
        if self.interface.is_none() {
            return Ok(Vec::new());
        }
        let all = if_addrs::get_if_addrs().map_err(|error| Error::from_io("getifaddrs", error))?;
        let named = all
            .iter()
            .filter(|one| is_named(&self.interface, &one.name));
        Ok(named.map(if_addrs::Interface::ip).collect())
    }

    fn accepts(&self, provider: &Provider, interface_addresses: &[IpAddr]) -> bool {
        let has_address = |address: &IpAddr| {
            provider.address() == Some(*address)
                || provider.quirks.local_only && address.is_loopback()
        };
        let on_interface = is_named(&self.interface, provider.domain_name())
            || interface_addresses.iter().any(has_address);
        on_interface
            && is_named(&self.fabric, provider.fabric_name())
            && (self.fabric.is_some() || provider.fabric_name() != BARE_FABRIC)
            && is_named(&self.domain, provider.domain_name())
            && self.address.as_ref().is_none_or(has_address)
            && self
                .capabilities
                .is_none_or(|all| !all.intersects(provider.quirks.broken))
    }
}

impl Offer {
    fn new(info: Info, kind: EndpointKind) -> Self {
        let provider = Provider::describe(&info, kind);
        Self { provider, info }
    }
}

/// Lower case without spaces, and with the prefix that people leave off the layers' names.
fn canonical_name(typed: &str) -> Result<String> {
    if typed.trim().is_empty() || typed.contains('\0') {
        return Err(Error::invalid(format!("{typed:?} is no provider's name")));
    }
    let parts = typed
        .split(';')
        .map(|part| match part.trim().to_lowercase() {
            layer if layer == "rxm" || layer == "rxd" => format!("ofi_{layer}"),
            part => part,
        });
    Ok(parts.collect::<Vec<_>>().join(";"))
}

fn is_named(wanted: &Option<String>, name: &str) -> bool {
    let wanted = wanted.as_deref();
    wanted.is_none_or(|wanted| wanted.trim().eq_ignore_ascii_case(name))
}

/// Whether `provider` is one of the defaults, or the user named it: as `name`, which is canonical and
/// has already narrowed the offers, or in `listed`, which is the value of `FI_PROVIDER`.
///
/// The other software providers are untested, or known to hang or crash.
fn may_be_chosen(provider: &Provider, name: Option<&str>, listed: &str) -> bool {
    let own = provider.name().to_lowercase();
    let (core, layer) = own.split_once(';').unwrap_or((&own, ""));
    // A list that starts with a caret says what to leave out.
    let listed = Some(listed.to_lowercase()).filter(|list| !list.starts_with('^'));
    let is_named = |part: &str| {
        let mut words =
            (name.into_iter().chain(listed.as_deref())).flat_map(|list| list.split([',', ';']));
        words.any(|word| word.trim() == part)
    };
    match (core, layer) {
        // udp has no other reliable endpoints, so whoever names it means these.
        (_, "ofi_rxd") => is_named(layer) || !provider.is_hardware() && is_named(core),
        ("tcp" | "shm" | "udp" | fabric_local::NAME, _) => true,
        _ => provider.is_hardware() || name.is_some() || is_named(core),
    }
}

/// Lower is better: the very name, then reliable before unreliable, then hardware, tcp and the rest.
/// Applies `FI_PROVIDER` as libfabric would. Whoever leaves shm out means shared memory of any kind.
fn allows_built_in(listed: &str) -> bool {
    let listed = listed.trim().to_lowercase();
    let has = |list: &str, name| list.split(',').any(|word| word.trim() == name);
    match listed.strip_prefix('^') {
        Some(excluded) => !has(excluded, fabric_local::NAME) && !has(excluded, "shm"),
        None => listed.is_empty() || has(&listed, fabric_local::NAME),
    }
}

fn rank(provider: &Provider, name: Option<&str>) -> impl Ord + use<> {
    let (core, layer) = provider
        .name()
        .split_once(';')
        .unwrap_or((provider.name(), ""));
    (
        name.is_some_and(|name| !name.eq_ignore_ascii_case(provider.name())),
        provider.endpoint_kind() == EndpointKind::Datagram,
        !provider.is_hardware(),
        core != "tcp",
        layer == "ofi_rxd",
    )
}

/// One line for each provider and endpoint kind, with its capabilities and domains.
fn inventory() -> Vec<String> {
    let everything = Selection::everything();
    let offers = everything.offers().unwrap_or_default();
    let providers: Vec<_> = offers.into_iter().map(|offer| offer.provider).collect();
    let identity =
        |provider: &Provider| (provider.name().to_owned(), provider.endpoint_kind() as u8);
    let mut seen = BTreeSet::new();
    let firsts = providers
        .iter()
        .filter(|first| seen.insert(identity(first)));
    let line = |first: &Provider| {
        let alike = providers
            .iter()
            .filter(|other| identity(other) == identity(first));
        let domains: BTreeSet<_> = alike.map(Provider::domain_name).collect();
        let domains = Vec::from_iter(domains).join(" ");
        let capabilities = everything.negotiate(first).ok()?.provider.capabilities();
        let (name, kind) = (first.name(), first.endpoint_kind());
        Some(format!("{name} ({kind}; {capabilities}; on {domains})"))
    };
    firsts.filter_map(line).collect()
}

fn join_or(parts: Vec<String>, separator: &str, empty: &str) -> String {
    match parts.is_empty() {
        true => empty.to_owned(),
        false => parts.join(separator),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_provider() -> Provider {
        Selection::default().offers().unwrap().remove(0).provider
    }

    #[test]
    fn the_bare_fabric_of_efa_is_chosen_only_by_name() {
        let mut provider = any_provider();
        assert!(Selection::default().accepts(&provider, &[]));
        provider.fabric = BARE_FABRIC.to_owned();
        assert!(!Selection::default().accepts(&provider, &[]));
        let by_name = Selection {
            fabric: Some(BARE_FABRIC.to_owned()),
            ..Selection::default()
        };
        assert!(by_name.accepts(&provider, &[]));
    }

    #[test]
    fn untested_providers_and_those_that_hang_are_chosen_only_by_name() {
        for (own, is_hardware, name, listed, expected) in [
            ("tcp;ofi_rxm", false, None, "", true),
            ("udp", false, None, "", true),
            ("verbs;ofi_rxm", true, None, "", true),
            ("sockets", false, None, "", false),
            ("sockets", false, None, "^tcp,sockets", false),
            ("sockets", false, None, "tcp,Sockets", true),
            ("sockets", false, Some("sockets"), "", true),
            ("net;ofi_rxm", false, None, "ofi_rxm", false),
            ("psm3", false, None, "", false),
            ("udp;ofi_rxd", false, None, "", false),
            ("udp;ofi_rxd", false, Some("udp"), "", true),
            ("verbs;ofi_rxd", true, Some("verbs"), "verbs", false),
            ("verbs;ofi_rxd", true, Some("verbs;ofi_rxd"), "", true),
        ] {
            let mut provider = any_provider();
            (provider.name, provider.quirks.hardware) = (own.into(), is_hardware);
            let actual = may_be_chosen(&provider, name, listed);
            assert_eq!(actual, expected, "{own} {name:?} {listed}");
        }
    }

    #[test]
    fn the_built_in_provider_follows_the_list_in_the_environment() {
        for allowed in ["", " ", "tcp, Local", "^tcp"] {
            assert!(allows_built_in(allowed), "{allowed}");
        }
        for refused in ["tcp", "shm", "^shm", "^tcp,local"] {
            assert!(!allows_built_in(refused), "{refused}");
        }
    }

    #[test]
    fn discovery_sets_what_providers_read_as_they_load() {
        any_provider();
        assert!(std::env::var_os("FI_EFA_ENABLE_SHM_TRANSFER").is_some());
        assert!(std::env::var_os("FI_CXI_ENABLE_WRITEDATA").is_some());
    }
}
