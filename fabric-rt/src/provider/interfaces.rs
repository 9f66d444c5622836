//! Ranks this host's IP addresses by how likely another host is to reach them.
//!
//! libfabric lists addresses by link speed and then by number, which often puts a container bridge first.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// How the names of the interfaces that lead to this host's containers and virtual machines begin.
const GUEST_INTERFACES: &[&str] = &[
    "cali", "cilium", "cni", "docker", "flannel", "incusbr", "kube-", "lxcbr", "lxdbr", "podman",
    "tunl", "vboxnet", "virbr", "vmnet", "weave",
];

/// `IFA_F_TEMPORARY` and `IFA_F_DEPRECATED`: the address will go away.
const SHORT_LIVED: u32 = 0x01 | 0x20;
/// `IFA_F_DADFAILED` and `IFA_F_TENTATIVE`: the address cannot be bound.
const NOT_READY: u32 = 0x08 | 0x40;

/// Who can be expected to reach an address, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Other hosts.
    Network,
    /// It is on a bridge that has no gateway, which may or may not lead to other hosts.
    Bridge,
    /// The other end of a cable, in 169.254.0.0/16.
    Ipv4LinkLocal,
    /// This host's containers and virtual machines. Other hosts often have the same address.
    Guests,
    /// The other end of a cable, in fe80::/10, if it adds the number of its own interface.
    Ipv6LinkLocal,
    /// This host.
    Loopback,
    /// Nobody, because the interface has no carrier or the address is not ready.
    Down,
}

/// One of this host's addresses.
#[derive(Clone, Debug)]
pub struct LocalAddress {
    /// The address.
    pub ip: IpAddr,
    /// The number of leading bits that its subnet shares.
    pub prefix_len: u8,
    /// Who can be expected to reach it.
    pub scope: Scope,
    preference: Preference,
}

/// This host's addresses, best first. IPv6 link-local ones are left out.
#[derive(Debug, Default)]
pub struct LocalAddresses(Vec<LocalAddress>);

/// Orders the addresses of one scope. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Preference {
    has_no_gateway: bool,
    /// The best route of its interface.
    route: RouteRank,
    is_ipv6: bool,
    is_short_lived: bool,
    is_off_gateways_subnet: bool,
    /// Among the addresses of its interface and family. The kernel lists the primary one first.
    position: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct RouteRank {
    is_specific: bool,
    is_ipv6: bool,
    metric: u32,
}

/// A default route, or one through a gateway.
struct Route {
    interface: String,
    gateway: IpAddr,
    rank: RouteRank,
}

/// What the kernel says about an address.
struct Assigned {
    interface: String,
    ip: IpAddr,
    prefix_len: u8,
    /// `IFA_F_*`.
    flags: u32,
    is_running: bool,
    is_bridge: bool,
}

impl LocalAddresses {
    /// The names of the interfaces that have an address, each once.
    pub fn interface_names() -> Vec<String> {
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        Vec::from_iter(std::collections::BTreeSet::from_iter(
            all.into_iter().map(|one| one.name),
        ))
    }

    /// Asks the kernel, and sends nothing. What cannot be read is left out. It blocks briefly.
    pub fn read() -> Self {
        let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
        let [ipv4, ipv6, flags] =
            ["route", "ipv6_route", "if_inet6"].map(|name| table(name).unwrap_or_default());
        let routes = (ipv4.lines().filter_map(Route::parse_ipv4))
            .chain(ipv6.lines().filter_map(Route::parse_ipv6));
        let flags: Vec<_> = flags.lines().filter_map(parse_flags).collect();
        let describe = |one: if_addrs::Interface| {
            // A further address may have a label such as `eth0:1`.
            let interface = one.name.split(':').next().unwrap_or_default().to_owned();
            let own_flags = flags.iter().find(|(ip, _)| *ip == one.ip());
            Assigned {
                ip: one.ip(),
                prefix_len: match &one.addr {
                    if_addrs::IfAddr::V4(address) => address.prefixlen,
                    if_addrs::IfAddr::V6(address) => address.prefixlen,
                },
                flags: own_flags.map_or(0, |(_, flags)| *flags),
                is_running: one.is_oper_up(),
                is_bridge: fs::metadata(format!("/sys/class/net/{interface}/bridge")).is_ok(),
                interface,
            }
        };
        let assigned = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        Self::rank(
            &Vec::from_iter(assigned.map(describe)),
            &Vec::from_iter(routes),
        )
    }

    /// The addresses, best first.
    pub fn iter(&self) -> impl Iterator<Item = &LocalAddress> {
        self.0.iter()
    }

    /// The scope of `ip`. If it is not this host's, only its form counts.
    pub fn scope_of(&self, ip: IpAddr) -> Scope {
        self.order_of(ip).0
    }

    /// Lower is better. Addresses that nothing tells apart are equal.
    pub(super) fn order_of(&self, ip: IpAddr) -> (Scope, Preference) {
        match self.iter().find(|own| own.ip == ip) {
            Some(own) => (own.scope, own.preference),
            None => (Scope::of_form(ip), Preference::default()),
        }
    }

    fn rank(assigned: &[Assigned], routes: &[Route]) -> Self {
        let rank = |(at, one): (usize, &Assigned)| {
            let routes = || (routes.iter()).filter(|route| route.interface == one.interface);
            let route = routes().map(|route| route.rank).min();
            let siblings = assigned[..at].iter().filter(|other| {
                other.interface == one.interface && other.ip.is_ipv4() == one.ip.is_ipv4()
            });
            LocalAddress {
                ip: one.ip,
                prefix_len: one.prefix_len,
                scope: one.scope(route),
                preference: Preference {
                    has_no_gateway: route.is_none(),
                    route: route.unwrap_or_default(),
                    is_ipv6: one.ip.is_ipv6(),
                    is_short_lived: one.flags & SHORT_LIVED != 0,
                    is_off_gateways_subnet: !routes()
                        .any(|route| is_in_subnet(route.gateway, one.ip, one.prefix_len)),
                    position: siblings.count(),
                },
            }
        };
        let mut addresses: Vec<_> = assigned.iter().enumerate().map(rank).collect();
        addresses.sort_by_key(|address| (address.scope, address.preference));
        Self(addresses)
    }
}

/// Whether `ip` has the first `prefix_len` bits of `subnet`.
fn is_in_subnet(ip: IpAddr, subnet: IpAddr, prefix_len: u8) -> bool {
    let shared_bits = match (ip, subnet) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    shared_bits >= prefix_len.into()
}

impl Scope {
    /// The scope of an address, as far as the address alone shows it.
    pub fn of_form(ip: IpAddr) -> Self {
        match ip {
            _ if ip.is_loopback() || ip.is_unspecified() => Self::Loopback,
            IpAddr::V4(ip) if ip.is_link_local() => Self::Ipv4LinkLocal,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::Ipv6LinkLocal,
            _ => Self::Network,
        }
    }
}

impl Assigned {
    /// `route` is the best of its interface.
    fn scope(&self, route: Option<RouteRank>) -> Scope {
        let name = &self.interface;
        // Docker names the bridge of a user's network after the network's id.
        let is_dockers = (name.strip_prefix("br-"))
            .is_some_and(|id| id.len() == 12 && id.chars().all(|c| c.is_ascii_hexdigit()));
        let is_for_guests =
            is_dockers || GUEST_INTERFACES.iter().any(|start| name.starts_with(start));
        match Scope::of_form(self.ip) {
            _ if !self.is_running || self.flags & NOT_READY != 0 => Scope::Down,
            scope @ (Scope::Loopback | Scope::Ipv6LinkLocal) => scope,
            scope if route.is_some_and(|route| !route.is_specific) => scope,
            _ if is_for_guests => Scope::Guests,
            Scope::Network if self.is_bridge && route.is_none() => Scope::Bridge,
            scope => scope,
        }
    }
}

impl Route {
    /// A line of `/proc/net/route`, whose addresses are numbers in the host's byte order.
    fn parse_ipv4(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [interface, _, gateway, _, _, _, metric, mask, ..] = fields[..] else {
            return None;
        };
        let gateway = Ipv4Addr::from(u32::from_str_radix(gateway, 16).ok()?.to_ne_bytes());
        let is_default = mask == "00000000";
        Self::new(interface, gateway.into(), is_default, metric.parse().ok()?)
    }

    /// A line of `/proc/net/ipv6_route`.
    fn parse_ipv6(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, prefix_len, _, _, gateway, metric, _, _, _, interface] = fields[..] else {
            return None;
        };
        let metric = u32::from_str_radix(metric, 16).ok()?;
        Self::new(interface, parse_ipv6(gateway)?, prefix_len == "00", metric)
    }

    fn new(interface: &str, gateway: IpAddr, is_default: bool, metric: u32) -> Option<Self> {
        // The kernel files its routes that refuse traffic under loopback.
        let leads_on = interface != "lo" && (is_default || !gateway.is_unspecified());
        leads_on.then(|| Self {
            interface: interface.to_owned(),
            gateway,
            rank: RouteRank {
                is_specific: !is_default,
                is_ipv6: gateway.is_ipv6(),
                metric,
            },
        })
    }
}

/// A line of `/proc/net/if_inet6`.
fn parse_flags(line: &str) -> Option<(IpAddr, u32)> {
    let mut fields = line.split_whitespace();
    let ip = parse_ipv6(fields.next()?)?;
    Some((ip, u32::from_str_radix(fields.nth(3)?, 16).ok()?))
}

fn parse_ipv6(digits: &str) -> Option<IpAddr> {
    Some(Ipv6Addr::from_bits(u128::from_str_radix(digits, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Addresses are `interface address/bits [state]`, and routes `interface gateway default|specific metric`.
    fn best(addresses: &[&str], routes: &[&str]) -> String {
        let address = |text: &&str| {
            let words: Vec<_> = text.split([' ', '/']).collect();
            let state = words.get(3).copied().unwrap_or_default();
            Assigned {
                interface: words[0].into(),
                ip: words[1].parse().unwrap(),
                prefix_len: words[2].parse().unwrap(),
                flags: u32::from_str_radix(state, 16).unwrap_or(0),
                is_running: state != "down",
                is_bridge: state == "bridge",
            }
        };
        let route = |text: &&str| {
            let words: Vec<_> = text.split(' ').collect();
            let (gateway, metric) = (words[1].parse().unwrap(), words[3].parse().unwrap());
            Route::new(words[0], gateway, words[2] == "default", metric)
        };
        let ranked = LocalAddresses::rank(
            &Vec::from_iter(addresses.iter().map(address)),
            &Vec::from_iter(routes.iter().filter_map(route)),
        );
        ranked.0[0].ip.to_string()
    }

    #[test]
    fn an_ordinary_interface_beats_every_special_one_without_any_route() {
        for special in [
            "lo 127.0.0.1/8",
            "docker0 172.17.0.1/16",
            "br-0123456789ab 172.18.0.1/16",
            "private 10.1.0.1/16 bridge",
            "usb0 169.254.0.2/16",
            "eth1 10.2.0.1/16 down",
            "eth1 fd01::1/64 40",
        ] {
            assert_eq!(best(&[special, "eth0 fd00::1/64"], &[]), "fd00::1");
        }
    }

    #[test]
    fn routes_choose_between_interfaces() {
        let addresses = ["eth0 10.0.0.1/24", "br0 10.1.0.1/24 bridge"];
        for routes in [
            &["br0 10.1.0.9 specific 0"][..],
            &["eth0 10.0.0.9 specific 0", "br0 10.1.0.9 default 9"],
            &["eth0 10.0.0.9 default 600", "br0 10.1.0.9 default 100"],
            &["eth0 0.0.0.0 specific 0", "br0 0.0.0.0 default 0"],
        ] {
            assert_eq!(best(&addresses, routes), "10.1.0.1", "{routes:?}");
        }
        let overlay = ["flannel.1 10.244.0.0/32", "eth0 10.0.0.1/24"];
        let route = "flannel.1 10.244.1.0 specific 0";
        assert_eq!(best(&overlay, &[route]), "10.0.0.1");
    }

    #[test]
    fn one_interface_gives_ipv4_then_its_lasting_address_then_its_primary_one() {
        let ipv6 = ["eth0 fd00::7/64 01", "eth0 fd00::1/64"];
        assert_eq!(best(&ipv6, &[]), "fd00::1");
        let all = ["eth0 fd00::1/64", "eth0 10.5.0.1/24", "eth0 10.0.0.1/24"];
        assert_eq!(best(&all, &["eth0 fd00::9 default 0"]), "10.5.0.1");
        assert_eq!(best(&all, &["eth0 10.0.0.9 default 0"]), "10.0.0.1");
    }
}
