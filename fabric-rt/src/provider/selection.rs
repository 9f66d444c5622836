//! Chooses among the providers, and asks the chosen one for as much as it will grant.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use fabric_sys as sys;

use super::pci::Topology;
use super::preference::Preference;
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
    pub(crate) card_index: Option<usize>,
    pub(crate) wants_hmem: bool,
    /// The most ordering to ask for.
    pub(crate) ordering: Option<Ordering>,
    pub(crate) auth_key: Option<AuthKey>,
    /// Providers that must be named match without that. It is for lists, and never for choosing.
    pub(crate) takes_unnamed: bool,
    /// `FI_PROVIDER` does not rule the built-in provider out.
    pub(crate) ignores_environment: bool,
}

#[derive(Clone)]
pub(crate) struct AuthKey(pub(crate) Vec<u8>);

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
        let takes_built_in = self.ignores_environment || allows_built_in(&listed);
        offers.retain(|offer| !offer.provider.quirks.built_in || takes_built_in);
        offers.retain(|offer| self.accepts(&offer.provider, &interface_addresses));
        if !self.takes_unnamed {
            offers.retain(|offer| may_be_chosen(&offer.provider, name.as_deref(), &listed));
        }
        let preference = Preference {
            name: name.as_deref(),
            near: self.near,
            card_index: self.card_index,
            topology: &Topology::of_process(),
            addresses: local,
        };
        preference.sort(&mut offers, |offer| &offer.provider);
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
            Ok(offers.find(|offer| offer.provider == *provider))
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
        if provider.quirks.needs_sources {
            optional |= Capabilities::SOURCE;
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
        let wanted = self.ordering.unwrap_or(Ordering::all());
        for (capability, order) in wishes.filter(|&(_, order)| wanted.contains(order)) {
            let mut larger = request;
            larger.capabilities |= capability;
            larger.ordering |= order;
            if let Some(offer) = ask(larger)? {
                (request, granted) = (larger, offer);
            }
        }
        if provider.quirks.orders_at_a_cost {
            // It answers with all that it has, and goes by that answer.
            let unwanted = (Ordering::all() - wanted).bits();
            granted.info.transmit_mut().msg_order &= !unwanted;
            granted.info.receive_mut().msg_order &= !unwanted;
            granted = Offer::new(granted.info, request.kind);
        }
        // With RMA, it gives the limit of that alone, and messages have a lower one.
        if provider.fabric_name() == BARE_FABRIC
            && let Some(plain) = ask(Request {
                capabilities: Capabilities::MSG,
                ..request
            })?
        {
            granted.provider.max_message_size = plain.provider.max_message_size;
        }
        if let Some(AuthKey(key)) = &self.auth_key {
            let (given, size) = (key.len(), provider.quirks.auth_key_size);
            if given != size {
                let name = provider.name();
                return Err(Error::invalid(format!(
                    "an authorization key of {name} has {size} bytes, not {given}"
                )));
            }
            granted.info.set_auth_key(key)?;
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
            (self.auth_key.as_ref())
                .map(|_| "an authorization key, which cxi, psm2 and psm3 take".into()),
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
                ", except {}, which is untested or can hang or crash, and so must be named with the \
                 builder's `provider` or with FI_PROVIDER",
                Vec::from_iter(names).join(" or ")
            )
        })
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
        let immediate_size = known.map_or(0, |provider| provider.quirks.ask_for_immediate_size);
        hints.ask_of_domain(mr_modes, progress, immediate_size);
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
            && (self.auth_key.is_none() || provider.quirks.auth_key_size > 0)
            && is_named(&self.fabric, provider.fabric_name())
            && (self.fabric.is_some() || provider.fabric_name() != BARE_FABRIC)
            && is_named(&self.domain, provider.domain_name())
            && self.address.as_ref().is_none_or(has_address)
            && self
                .capabilities
                .is_none_or(|all| !all.intersects(provider.quirks.broken))
    }
}

impl fmt::Debug for AuthKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a key of {} bytes", self.0.len())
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
/// The other software providers are untested, or known to hang or crash. psm2 and psm3 abort the process
/// when they cannot reach a peer.
pub(super) fn may_be_chosen(provider: &Provider, name: Option<&str>, listed: &str) -> bool {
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
        ("psm2" | "psm3", _) => name.is_some() || is_named(core),
        _ => provider.is_hardware() || name.is_some() || is_named(core),
    }
}

/// Applies `FI_PROVIDER` as libfabric would. Whoever leaves shm out means shared memory of any kind.
fn allows_built_in(listed: &str) -> bool {
    let listed = listed.trim().to_lowercase();
    let has = |list: &str, name| list.split(',').any(|word| word.trim() == name);
    match listed.strip_prefix('^') {
        Some(excluded) => !has(excluded, fabric_local::NAME) && !has(excluded, "shm"),
        None => listed.is_empty() || has(&listed, fabric_local::NAME),
    }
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
    fn discovery_leaves_alone_the_variables_that_it_can() {
        let has_option = any_provider().library_version() >= (1, 21);
        assert_eq!(
            std::env::var_os("FI_EFA_ENABLE_SHM_TRANSFER").is_none(),
            has_option
        );
        let has_card = std::path::Path::new("/sys/class/cxi").exists();
        assert!(has_card || std::env::var_os("FI_CXI_ENABLE_WRITEDATA").is_none());
    }
}
