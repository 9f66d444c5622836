//! Finds the address at which the other ranks can reach this one, from what all tell of their hosts.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use bytes::BufMut;

use crate::job::wire::{self, Reader};
use crate::{Result, host, process};

/// As many as fit what a launcher carries.
const MOST_ADDRESSES: usize = 16;

/// A rank's view of the IP network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Network {
    /// Equal for ranks that share their interfaces.
    namespace: u64,
    /// This rank's end and rank 0's end of their TCP connection, if they have one.
    route: Option<(IpAddr, IpAddr)>,
    /// Those that another host might reach, best first, each with the length of its subnet's prefix.
    addresses: Vec<(IpAddr, u8)>,
}

impl Network {
    /// It blocks.
    pub(crate) fn read(route: Option<(IpAddr, IpAddr)>) -> Self {
        let mut addresses = process::local_addresses();
        addresses.truncate(MOST_ADDRESSES);
        // Machines that were cloned while running differ in nothing but their addresses.
        let namespace = format!("{} {:?}", host::network_id(), addresses.first());
        Self {
            namespace: wire::digest(namespace.as_bytes()),
            route: route.filter(|(own, _)| super::leads_off_host(*own)),
            addresses,
        }
    }

    /// Every rank comes to an address of the same family, if their hosts have one in common.
    pub(crate) fn reachable_address(&self, by_rank: &[&Self]) -> Option<IpAddr> {
        self.on_route(by_rank).or_else(|| {
            let mut seen = HashSet::new();
            let mut hosts = by_rank.to_vec();
            hosts.retain(|one| seen.insert(one.namespace));
            self.in_common(&hosts)
        })
    }

    /// The address that the rendezvous has shown to work, if all hosts came to it over one family.
    fn on_route(&self, by_rank: &[&Self]) -> Option<IpAddr> {
        // The ranks beside rank 0 may have come over loopback, which shows nothing.
        let first_host = by_rank.first()?.namespace;
        let remote = by_rank.iter().filter(|one| one.namespace != first_host);
        let routes = remote.map(|one| one.route).collect::<Option<Vec<_>>>()?;
        let (example, _) = *routes.first()?;
        let is_alike = |ip: IpAddr| ip.is_ipv4() == example.is_ipv4();
        if !routes.iter().all(|(from, _)| is_alike(*from)) {
            return None;
        }
        if self.namespace != first_host {
            return self.route.map(|(own, _)| own);
        }
        // What the others dialled is not this host's if something forwards the port.
        let own = self.addresses.iter().filter(|(ip, _)| is_alike(*ip));
        let best = own.min_by_key(|&&(ip, prefix_len)| {
            let was_dialled = routes.iter().any(|(_, to)| *to == ip);
            (!was_dialled, !is_in_subnet(example, ip, prefix_len))
        });
        best.map(|(ip, _)| *ip)
    }

    /// The address in a subnet that all `hosts` are in, or else the best of a family that all have.
    fn in_common(&self, hosts: &[&Self]) -> Option<IpAddr> {
        let mut owners = HashMap::<IpAddr, HashSet<u64>>::new();
        for host in hosts {
            for (ip, _) in &host.addresses {
                owners.entry(*ip).or_default().insert(host.namespace);
            }
        }
        // An address that two hosts have leads each of them to itself.
        let is_unique = |ip: &IpAddr| owners.get(ip).is_none_or(|owners| owners.len() == 1);
        let best_in = |host: &Self, (subnet, prefix_len): (IpAddr, u8)| {
            let mut own = host.addresses.iter().map(|(ip, _)| *ip);
            own.find(|ip| is_unique(ip) && is_in_subnet(*ip, subnet, prefix_len))
        };
        let of_first_host = || hosts.iter().take(1).flat_map(|host| host.addresses.clone());
        // Link-local addresses look alike whether or not they are on one cable.
        let subnets =
            of_first_host().filter(|(ip, _)| !matches!(ip, IpAddr::V4(ip) if ip.is_link_local()));
        let families = of_first_host().filter(|(ip, _)| is_unique(ip));
        let common = (subnets.chain(families.map(|(ip, _)| (ip, 0))))
            .find(|subnet| hosts.iter().all(|host| best_in(host, *subnet).is_some()));
        let chosen = common.and_then(|subnet| best_in(self, subnet));
        chosen.or(self.addresses.first().map(|(ip, _)| *ip))
    }

    pub(crate) fn put(&self, message: &mut Vec<u8>) {
        message.put_u64_le(self.namespace);
        message.put_u8(self.route.is_some().into());
        if let Some((own, rank_0)) = self.route {
            wire::put_ip(message, own);
            wire::put_ip(message, rank_0);
        }
        message.put_u8(self.addresses.len() as u8);
        for &(ip, prefix_len) in &self.addresses {
            wire::put_ip(message, ip);
            message.put_u8(prefix_len);
        }
    }

    pub(crate) fn take(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            namespace: reader.u64()?,
            route: match reader.u8()? {
                0 => None,
                _ => Some((reader.ip()?, reader.ip()?)),
            },
            addresses: (0..reader.u8()?)
                .map(|_| Ok((reader.ip()?, reader.u8()?)))
                .collect::<Result<_>>()?,
        })
    }
}

fn is_in_subnet(ip: IpAddr, subnet: IpAddr, prefix_len: u8) -> bool {
    host::common_prefix_len(ip, subnet) >= Some(prefix_len.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank is its host's addresses, and perhaps `; FROM TO` for its route to rank 0.
    fn chosen(ranks: &[&str]) -> String {
        let network = |text: &&str| {
            let (addresses, route) = text.split_once("; ").unwrap_or((text, ""));
            let address = |text: &str| {
                let (ip, prefix_len) = text.split_once('/').unwrap();
                (ip.parse().unwrap(), prefix_len.parse().unwrap())
            };
            Network {
                namespace: wire::digest(addresses.as_bytes()),
                route: (route.split_once(' '))
                    .map(|(from, to)| (from.parse().unwrap(), to.parse().unwrap())),
                addresses: addresses.split(' ').map(address).collect(),
            }
        };
        let all = Vec::from_iter(ranks.iter().map(network));
        let by_rank = Vec::from_iter(&all);
        let each = (all.iter()).map(|own| own.reachable_address(&by_rank).unwrap().to_string());
        Vec::from_iter(each).join(" ")
    }

    #[test]
    fn the_first_host_takes_the_address_that_the_others_dialled() {
        let first = "10.1.0.1/24 10.2.0.1/24";
        let beside = format!("{first}; 10.1.0.1 10.1.0.1");
        let ranks = [first, &beside, "10.3.0.2/24; 10.3.0.2 10.2.0.1"];
        assert_eq!(chosen(&ranks), "10.2.0.1 10.2.0.1 10.3.0.2");
        let forwarded = [first, "10.2.0.2/24; 10.2.0.2 10.96.0.7"];
        assert_eq!(chosen(&forwarded), "10.2.0.1 10.2.0.2");
    }

    #[test]
    fn hosts_that_came_over_different_families_agree_on_one() {
        let ranks = [
            "10.0.0.1/24 fd00::1/64",
            "10.0.0.2/24 fd00::2/64; 10.0.0.2 10.0.0.1",
            "fd01::3/64; fd01::3 fd00::1",
        ];
        assert_eq!(chosen(&ranks), "fd00::1 fd00::2 fd01::3");
    }

    #[test]
    fn without_a_route_a_shared_subnet_wins_unless_it_only_looks_shared() {
        for (first, second, expected) in [
            ("10.1.0.9/24", "10.2.0.9/24", "10.0.0.1 10.0.0.2"),
            ("10.0.2.15/24", "10.0.2.15/24", "10.0.0.1 10.0.0.2"),
            ("169.254.0.1/16", "169.254.0.2/16", "10.0.0.1 10.0.0.2"),
            ("10.1.0.1/24", "10.1.0.2/24", "10.1.0.1 10.1.0.2"),
        ] {
            let ranks = [first, second].into_iter().zip(1..);
            let ranks = Vec::from_iter(ranks.map(|(best, n)| format!("{best} 10.0.0.{n}/24")));
            assert_eq!(chosen(&[&ranks[0], &ranks[1]]), expected);
        }
        let routed = ["10.1.0.1/24 172.17.0.1/16", "10.2.0.1/24 172.17.0.1/16"];
        assert_eq!(chosen(&routed), "10.1.0.1 10.2.0.1");
    }

    #[test]
    fn the_largest_survives_the_wire_and_leaves_room_for_the_rest_of_the_rank_info() {
        let ip: IpAddr = "fd00::1".parse().unwrap();
        let network = Network {
            namespace: 7,
            route: Some((ip, ip)),
            addresses: vec![(ip, 64); MOST_ADDRESSES],
        };
        let mut bytes = Vec::new();
        network.put(&mut bytes);
        assert!(bytes.len() < 400);
        assert_eq!(Network::take(&mut Reader(&bytes)).unwrap(), network);
    }
}
