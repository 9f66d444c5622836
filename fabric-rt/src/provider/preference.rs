//! The order in which providers, cards and addresses are preferred.

use std::collections::BTreeSet;

use super::pci::{Distance, PciAddress, Topology};
use super::{EndpointKind, LocalAddresses, Provider};

/// What is known of the process that will use the domain.
pub(super) struct Preference<'a> {
    /// The provider's name that was asked for, in canonical form.
    pub(super) name: Option<&'a str>,
    pub(super) near: Option<PciAddress>,
    /// Which of several cards to take, if they are equally good.
    pub(super) card_index: Option<usize>,
    pub(super) topology: &'a Topology,
    pub(super) addresses: &'a LocalAddresses,
}

/// The variables in which launchers give a process its number on its host.
const LOCAL_RANKS: [&str; 5] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];

impl Preference<'_> {
    /// Puts the best provider first, then its nearest card, and then the address that peers are likeliest to reach.
    pub(super) fn sort<T>(&self, offers: &mut [T], provider_of: fn(&T) -> &Provider) {
        let identity = |provider: &Provider| (provider.name().to_owned(), provider.endpoint_kind());
        let listed = Vec::from_iter(offers.iter().map(|offer| identity(provider_of(offer))));
        let key = |offer: &T| {
            let (provider, own) = (provider_of(offer), identity(provider_of(offer)));
            let position = listed.iter().position(|other| *other == own);
            let address = provider.address().map(|ip| self.addresses.order_of(ip));
            // An RDMA device is no better for having the default route.
            let address = address.map(|(scope, preference)| {
                (scope, (!provider.is_hardware()).then_some(preference))
            });
            (
                self.rank(provider),
                self.distance(provider),
                position,
                address,
            )
        };
        offers.sort_by_cached_key(key);

        let Some(best) = offers
            .first()
            .filter(|best| provider_of(best).is_hardware())
            .map(key)
        else {
            return;
        };
        let tied = offers.iter().take_while(|offer| key(offer) == best).count();
        let card_of = |offer: &T| provider_of(offer).domain_name().to_owned();
        let mut seen = BTreeSet::new();
        let cards = Vec::from_iter(
            offers[..tied]
                .iter()
                .map(card_of)
                .filter(|card| seen.insert(card.clone())),
        );
        let chosen = &cards[self.card_index() % cards.len()];
        offers[..tied].sort_by_key(|offer| card_of(offer) != *chosen);
    }

    /// Lower is better: the very name, then reliable before unreliable, then the provider.
    fn rank(&self, provider: &Provider) -> (bool, bool, u8) {
        let name = provider.name();
        let order = match name.split_once(';').unwrap_or((name, "")) {
            (_, "ofi_rxd") => 10,
            ("efa", _) => 0,
            ("cxi", _) => 1,
            // On Omni-Path, verbs is emulated in the kernel.
            ("opx", _) => 2,
            ("psm2", _) => 3,
            ("verbs", _) if provider.address().is_some() => 4,
            ("psm3", _) if provider.is_hardware() => 5,
            // InfiniBand without IPoIB.
            ("verbs", _) => 6,
            ("tcp", _) if !provider.quirks.yields_to_rxm => 7,
            ("tcp", _) => 8,
            _ => 9,
        };
        (
            self.name
                .is_some_and(|wanted| !wanted.eq_ignore_ascii_case(name)),
            provider.endpoint_kind() == EndpointKind::Datagram,
            order,
        )
    }

    fn distance(&self, provider: &Provider) -> Option<Distance> {
        (self.near.is_some() || provider.is_hardware())
            .then(|| self.topology.distance(self.near, provider))
    }

    /// Processes that are told nothing all take the first card, so that they are on one network.
    fn card_index(&self) -> usize {
        let local_rank = |name| std::env::var(name).ok()?.trim().parse().ok();
        (self.card_index)
            .or_else(|| self.topology.index_among_alike(self.near?))
            .or_else(|| LOCAL_RANKS.into_iter().find_map(local_rank))
            .unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::Path;

    use super::super::selection::may_be_chosen;
    use super::super::{Quirks, Selection};
    use super::*;

    /// Each entry is `PROVIDER FABRIC DOMAIN [ADDRESS]`, for reliable endpoints.
    fn providers(entries: &[&str]) -> Vec<Provider> {
        let model = Selection::default().offers().unwrap().remove(0).provider;
        let describe = |entry: &&str| {
            let words = Vec::from_iter(entry.split(' '));
            let mut provider = model.clone();
            [provider.name, provider.fabric, provider.domain] =
                [0, 1, 2].map(|at| words[at].to_owned());
            provider.address = words.get(3).map(|ip| ip.parse().unwrap());
            provider.kind = EndpointKind::Reliable;
            provider.quirks =
                Quirks::of(words[0], words[1], provider.kind, fabric_sys::version(2, 6));
            provider
        };
        entries.iter().map(describe).collect()
    }

    fn sorted(
        mut providers: Vec<Provider>,
        topology: &Topology,
        near: Option<PciAddress>,
        card_index: Option<usize>,
    ) -> Vec<Provider> {
        let addresses = &LocalAddresses::default();
        Preference {
            name: None,
            near,
            card_index,
            topology,
            addresses,
        }
        .sort(&mut providers, |provider| provider);
        providers
    }

    /// The lists are in libfabric's order, and are derived from its source.
    #[test]
    fn real_machines_get_the_right_provider() {
        let (rxm, rxd, tcp) = (
            "verbs;ofi_rxm IB-0xfe80 mlx5_0 10.1.0.1",
            "verbs;ofi_rxd IB-0xfe80 mlx5_0-dgram",
            "tcp 10.0.0.0/24 eth0 10.0.0.1",
        );
        let (bare_rxm, psm3) = (
            "verbs;ofi_rxm IB-0xfe80 mlx5_0",
            "psm3 IB/OPA-0xfe80 mlx5_0",
        );
        for (machine, entries, expected) in [
            (
                "InfiniBand",
                &[psm3, rxm, bare_rxm, rxd, tcp][..],
                "verbs;ofi_rxm psm3 verbs;ofi_rxm tcp verbs;ofi_rxd",
            ),
            (
                "no IPoIB",
                &[psm3, bare_rxm, rxd, tcp],
                "psm3 verbs;ofi_rxm tcp verbs;ofi_rxd",
            ),
            (
                "RoCE",
                &[
                    "psm3 autoselect_one:RoCE-10.1.0.0/16 autoselect_one",
                    rxm,
                    rxd,
                    tcp,
                ],
                "verbs;ofi_rxm psm3 tcp verbs;ofi_rxd",
            ),
            ("EFA", &["efa efa rdmap16s27-rdm", tcp], "efa tcp"),
            (
                "Slingshot",
                &["cxi cxi cxi0", rxm, tcp],
                "cxi verbs;ofi_rxm tcp",
            ),
            (
                "Omni-Path",
                &["psm2 psm2 hfi1_0", "opx OPX hfi1_0", psm3, rxm, tcp],
                "opx psm2 verbs;ofi_rxm psm3 tcp",
            ),
            (
                "Ethernet",
                &[
                    "psm3 autoselect_one:TCP-10.0.0.0/24;TCP-10.2.0.0/24 autoselect_one",
                    "psm3 TCP-10.0.0.0/24 eth0",
                    "psm3 shm loopback",
                    tcp,
                ],
                "tcp psm3 psm3 psm3",
            ),
        ] {
            let all = sorted(
                providers(entries),
                &Topology::at(Path::new("/nonexistent"), vec![0]),
                None,
                None,
            );
            assert_eq!(
                Vec::from_iter(all.iter().map(Provider::name)).join(" "),
                expected,
                "{machine}"
            );
            let default = all
                .iter()
                .find(|provider| may_be_chosen(provider, None, ""));
            let first = expected.split(' ').find(|name| !name.starts_with("psm"));
            assert_eq!(default.map(Provider::name), first, "{machine}");
        }
    }

    /// Two sockets of two CPUs, each with two PCI switches that hold two GPUs and two cards.
    fn build_host(sysfs: &Path) -> Vec<Provider> {
        let mut entries = Vec::new();
        for at in 0..8 {
            let (node, switch) = (
                at / 4,
                sysfs.join(format!("devices/pci0000:{:02x}/switch", at / 2)),
            );
            let gpu = format!("bus/pci/devices/0000:{:02x}:00.0", 0x10 + at);
            for (link, kind) in [
                (gpu, "gpu"),
                (format!("class/infiniband/mlx5_{at}/device"), "card"),
            ] {
                let (link, place) = (
                    sysfs.join(link),
                    switch.join(format!("port-{kind}-{at}/{kind}")),
                );
                fs::create_dir_all(&place).unwrap();
                fs::create_dir_all(link.parent().unwrap()).unwrap();
                for (file, text) in [
                    ("numa_node", &*format!("{node}\n")),
                    ("vendor", kind),
                    ("device", kind),
                ] {
                    fs::write(place.join(file), text).unwrap();
                }
                symlink(place, link).unwrap();
            }
            fs::create_dir_all(sysfs.join(format!("devices/system/node/node{node}/cpu{}", at / 2)))
                .unwrap();
            entries.push(format!("verbs;ofi_rxm IB-0xfe80 mlx5_{at} 10.1.0.{at}"));
        }
        providers(&Vec::from_iter(entries.iter().map(String::as_str)))
    }

    #[test]
    fn gpus_and_cores_spread_over_their_nearest_cards() {
        let sysfs = tempfile::tempdir().unwrap();
        let cards = build_host(sysfs.path());
        let chosen = |cpus: &[usize], near, index| {
            let best = sorted(
                cards.clone(),
                &Topology::at(sysfs.path(), cpus.to_vec()),
                near,
                index,
            )
            .remove(0);
            best.domain_name()
                .strip_prefix("mlx5_")
                .unwrap()
                .parse::<u8>()
                .unwrap()
        };
        let gpus = [0, 1, 2, 3, 4, 5, 6, 7];
        assert_eq!(
            gpus.map(|gpu| chosen(&[0], Some(PciAddress::new(0, 0x10 + gpu, 0, 0)), None)),
            gpus
        );
        assert_eq!(
            [0, 1, 2, 3, 4].map(|index| chosen(&[3], None, Some(index))),
            [4, 5, 6, 7, 4]
        );
        assert_eq!(
            [0, 3, 5].map(|index| chosen(&[0, 1, 2, 3], None, Some(index))),
            [0, 3, 5]
        );
    }
}
