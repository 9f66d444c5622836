//! Chooses a rank's provider and interface, from where the job's ranks run.

mod network;

use std::net::{IpAddr, Ipv4Addr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{env, fs};

pub(crate) use self::network::Network;
use crate::job::wire;
use crate::{
    Capabilities, Domain, DomainBuilder, EndpointKind, Error, ErrorKind, Ordering, Provider,
    Result, host,
};

const INTERFACES_VARIABLE: &str = "FABRIC_ASYNC_INTERFACES";

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Preferences {
    pub(crate) domain: Option<Domain>,
    pub(crate) provider: Option<String>,
    pub(crate) interfaces: Vec<String>,
    pub(crate) capabilities: Option<Capabilities>,
    /// A builder that has been given the device. It is never changed, so a panic cannot spoil it.
    pub(crate) near_device: Option<Arc<AssertUnwindSafe<DomainBuilder>>>,
    /// The domain of the group that this one is made from.
    pub(crate) inherited: Option<Domain>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    pub(crate) size: usize,
    pub(crate) local_rank: usize,
    /// Its number among the ranks of its host that have the same cards nearby.
    pub(crate) card_index: usize,
    pub(crate) is_one_host: bool,
    /// The address of this host's that the other ranks are likeliest to reach.
    pub(crate) reached_at: Option<IpAddr>,
}

/// A domain that could be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Offer {
    provider: String,
    domain: String,
    address: Option<IpAddr>,
    is_hardware: bool,
    is_host_local: bool,
    max_peers: Option<usize>,
}

/// Equal for ranks that are on the same host and also share loopback, on which they then listen.
pub(crate) fn host_id() -> u64 {
    // Machines that were cloned while running have the same boot id.
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    wire::digest([host::id(), host::network_id(), name].concat().as_bytes())
}

impl Preferences {
    /// Gives the rank's domain, and the address for its failure detector. It blocks.
    pub(crate) fn place(&self, situation: Situation) -> Result<(Domain, IpAddr)> {
        let domain = match self.domain.as_ref().or(self.inherited.as_ref()) {
            Some(domain) => domain.clone(),
            None => self.open(situation)?,
        };
        check(domain.provider(), situation)?;
        if let Some(wanted) = self
            .capabilities
            .filter(|&wanted| !domain.provider().capabilities().contains(wanted))
        {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the group's domain lacks some of {wanted:?}"),
            ));
        }
        let address = match domain.provider().address() {
            Some(address) => Some(address),
            None if situation.is_one_host => Some(Ipv4Addr::LOCALHOST.into()),
            None => situation.reached_at,
        };
        let cause = "ranks watch each other over IP, and this host has only loopback";
        let address = address.ok_or_else(|| Error::new(ErrorKind::AddrNotAvailable, cause))?;
        Ok((domain, address))
    }

    /// The domain on which the ranks of one host talk in collectives, unless the user has made another choice. It blocks.
    pub(crate) fn open_nearby(&self) -> Result<Option<Domain>> {
        let builder = Domain::builder()
            .endpoint_kind(EndpointKind::Reliable)
            .provider(host::PROVIDER);
        let is_allowed =
            self.domain.is_none() && self.provider.is_none() && !builder.providers()?.is_empty();
        is_allowed.then(|| builder.build()).transpose()
    }

    fn open(&self, situation: Situation) -> Result<Domain> {
        let mut builder = self
            .near_device
            .as_ref()
            .map_or_else(
                || Domain::builder().card_index(situation.card_index),
                |builder| builder.0.clone(),
            )
            .ordering(Ordering::SEND_AFTER_SEND | Ordering::WRITE_AFTER_WRITE)
            .endpoint_kind(EndpointKind::Reliable);
        let needs = self.capabilities.unwrap_or(Capabilities::empty()) | Capabilities::TAGGED;
        if self.capabilities.is_some() {
            builder = builder.capabilities(needs | Capabilities::MSG);
        }
        if let Some(name) = &self.provider {
            builder = builder.provider(name);
        }
        let interface = self.interface(situation.local_rank);
        if let Some(name) = &interface {
            builder = builder.interface(name);
        }
        if self.provider.is_none() && situation.is_one_host {
            let built_in = builder.clone().provider(host::PROVIDER);
            if !built_in.providers()?.is_empty() {
                return built_in.build();
            }
        }
        let providers = builder.clone().capabilities(needs).providers()?;
        let offers: Vec<_> = providers.iter().map(Offer::of).collect();
        let is_named = self.provider.is_some();
        // With nothing to choose from, building or checking the best there is says why.
        if let Some(offer) = choose(&offers, is_named, situation) {
            builder = builder.provider(&offer.provider).domain_name(&offer.domain);
            if let Some(address) = offer.address {
                builder = builder.address(address);
            }
        }
        builder.build()
    }

    fn interface(&self, local_rank: usize) -> Option<String> {
        let listed = env::var(INTERFACES_VARIABLE).unwrap_or_default();
        let names: Vec<&str> = match &self.interfaces[..] {
            [] => listed
                .split([',', ' '])
                .filter(|name| !name.is_empty())
                .collect(),
            names => names.iter().map(String::as_str).collect(),
        };
        Some(names[local_rank.checked_rem(names.len())?].to_owned())
    }
}

impl Offer {
    fn of(provider: &Provider) -> Self {
        Self {
            provider: provider.name().to_owned(),
            domain: provider.domain_name().to_owned(),
            address: provider.address(),
            is_hardware: provider.is_hardware(),
            is_host_local: provider.is_host_local(),
            max_peers: provider.max_peers(),
        }
    }

    /// Why it cannot carry this job, if it cannot.
    fn objection(&self, situation: Situation) -> Option<String> {
        let stays_on_host =
            self.is_host_local || self.address.is_some_and(|ip| !leads_off_host(ip));
        if stays_on_host && !situation.is_one_host {
            return Some(format!(
                "the ranks are on several hosts, and {} on {} reaches only this one; choose another \
                 provider, or an interface with {INTERFACES_VARIABLE}",
                self.provider, self.domain
            ));
        }
        let most = self.max_peers.filter(|&most| situation.size > most)?;
        Some(format!(
            "{} takes {most} ranks at most; choose another provider",
            self.provider
        ))
    }
}

/// `offers` come best first.
fn choose(offers: &[Offer], is_named: bool, situation: Situation) -> Option<&Offer> {
    let mut usable: Vec<_> = offers.iter().collect();
    usable.retain(|offer| offer.objection(situation).is_none());
    let local = usable.iter().find(|offer| offer.is_host_local && !is_named);
    let best = *local.or(usable.first())?;
    usable.retain(|offer| offer.provider == best.provider);
    // Peers must agree on the family, and nearly every host has IPv4.
    usable.sort_by_key(|offer| offer.address.is_some_and(|ip| ip.is_ipv6()));
    if best.is_hardware {
        return Some(usable[0]);
    }
    // A host's other IP interfaces are often bridges and tunnels, which lead to no other rank.
    let wanted = match situation.is_one_host {
        true => Some(Ipv4Addr::LOCALHOST.into()),
        false => situation.reached_at,
    };
    // It may be ruled out, as by a choice of interfaces. Its family is still the one that all ranks have.
    let family = |address: Option<IpAddr>| address.map(|ip| ip.is_ipv4());
    let misfit = |offer: &&Offer| {
        (
            offer.address != wanted,
            family(offer.address) != family(wanted),
        )
    };
    usable.into_iter().min_by_key(misfit)
}

fn check(provider: &Provider, situation: Situation) -> Result<()> {
    if provider.endpoint_kind() != EndpointKind::Reliable
        || !provider.capabilities().contains(Capabilities::TAGGED)
    {
        let cause = format!(
            "a group needs reliable endpoints with tags, and the domain is {provider:?}; build it \
             with EndpointKind::Reliable"
        );
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    let objection = Offer::of(provider).objection(situation);
    objection.map_or(Ok(()), |cause| {
        Err(Error::new(ErrorKind::Unsupported, cause))
    })
}

fn leads_off_host(ip: IpAddr) -> bool {
    let is_ipv6_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(ip.is_loopback() || ip.is_unspecified() || is_ipv6_link_local)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offers() -> Vec<Offer> {
        let offer = |provider: &str, domain: &str, address: &str| Offer {
            provider: provider.into(),
            domain: domain.into(),
            address: address.parse().ok(),
            is_hardware: provider == "verbs",
            is_host_local: address.is_empty(),
            max_peers: address.is_empty().then_some(256),
        };
        vec![
            offer("verbs", "mlx5_0", "fd00::1"),
            offer("verbs", "mlx5_0", "10.1.0.1"),
            offer("verbs", "mlx5_1", "10.1.0.2"),
            offer("tcp", "docker0", "172.17.0.1"),
            offer("tcp", "eth0", "10.0.0.1"),
            offer("tcp", "lo", "127.0.0.1"),
            offer("shm", "shm", ""),
        ]
    }

    fn chosen(offers: &[Offer], size: usize, is_one_host: bool) -> Option<&str> {
        let situation = Situation {
            size,
            local_rank: 0,
            card_index: 0,
            is_one_host,
            reached_at: "10.0.0.1".parse().ok(),
        };
        let offer = choose(offers, false, situation)?;
        assert!(offer.address.is_none_or(|ip| ip.is_ipv4()));
        Some(&offer.domain)
    }

    #[test]
    fn one_host_uses_shm_for_as_many_ranks_as_it_takes() {
        assert_eq!(chosen(&offers(), 256, true), Some("shm"));
        assert_eq!(chosen(&offers(), 257, true), Some("mlx5_0"));
        assert_eq!(chosen(&offers()[3..], 257, true), Some("lo"));
    }

    #[test]
    fn tcp_between_hosts_takes_the_interface_that_is_known_to_work() {
        assert_eq!(chosen(&offers()[3..], 8, false), Some("eth0"));
        assert_eq!(chosen(&offers()[5..], 8, false), None);
    }
}
