//! How far a network card is from a device on the PCI tree.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::Provider;

/// A device's place on the PCI tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

/// Less is nearer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Distance {
    /// They share a host bridge, with this many links between them.
    Links(usize),
    SameNumaNode,
    OtherNumaNode,
    Unknown,
}

impl PciAddress {
    /// The address that is written `domain:bus:device.function`.
    pub fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        Self {
            domain,
            bus,
            device,
            function,
        }
    }

    pub(super) fn distance_to(self, provider: &Provider) -> Distance {
        let sysfs = Path::new("/sys");
        let card = find_card(sysfs, provider.pci_address, provider.domain_name());
        distance(self.find(sysfs), card)
    }

    fn find(self, sysfs: &Path) -> Option<PathBuf> {
        fs::canonicalize(sysfs.join(format!("bus/pci/devices/{self}"))).ok()
    }
}

/// Not every provider tells its card's address, but most name their domains after it.
fn find_card(sysfs: &Path, address: Option<PciAddress>, domain: &str) -> Option<PathBuf> {
    let by_name =
        |class| fs::canonicalize(sysfs.join(format!("class/{class}/{domain}/device"))).ok();
    (address.and_then(|address| address.find(sysfs)))
        .or_else(|| ["infiniband", "net"].into_iter().find_map(by_name))
}

/// A device's directory lies within those of the bridges above it.
fn distance(device: Option<PathBuf>, card: Option<PathBuf>) -> Distance {
    let (Some(device), Some(card)) = (device, card) else {
        return Distance::Unknown;
    };
    let shared: PathBuf = (device.iter().zip(&card))
        .map_while(|(one, other)| (one == other).then_some(one))
        .collect();
    if shared
        .iter()
        .any(|name| name.as_encoded_bytes().starts_with(b"pci"))
    {
        let below = |path: &Path| path.iter().count() - shared.iter().count();
        return Distance::Links(below(&device) + below(&card));
    }
    let node =
        |path: &Path| (path.ancestors()).find_map(|path| fs::read(path.join("numa_node")).ok());
    match node(&device) == node(&card) {
        true => Distance::SameNumaNode,
        false => Distance::OtherNumaNode,
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            domain,
            bus,
            device,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_switch_is_nearer_than_a_bridge_and_that_than_a_socket() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = root.path();
        let add = |link: &str, place: &str, node: &str| {
            let (link, place) = (sysfs.join(link), sysfs.join("devices").join(place));
            fs::create_dir_all(&place).unwrap();
            fs::write(place.join("numa_node"), node).unwrap();
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(place, link).unwrap();
        };
        add(
            "bus/pci/devices/0000:1b:00.0",
            "pci0000:16/port/switch/a/gpu",
            "0",
        );
        add(
            "bus/pci/devices/0000:1c:00.1",
            "pci0000:16/port/switch/b/card",
            "0",
        );
        add(
            "class/infiniband/mlx5_1/device",
            "pci0000:16/other/card",
            "0",
        );
        add(
            "class/infiniband/mlx5_2/device",
            "pci0000:38/port/card",
            "0",
        );
        add("class/net/eth3/device", "pci0000:98/port/card", "1");

        let gpu = PciAddress::new(0, 0x1b, 0, 0).find(sysfs);
        let cards = [
            (Some(PciAddress::new(0, 0x1c, 0, 1)), "rdmap28s0-rdm"),
            (None, "mlx5_1"),
            (None, "mlx5_2"),
            (None, "eth3"),
            (None, "lo"),
        ];
        let distances =
            cards.map(|(address, name)| distance(gpu.clone(), find_card(sysfs, address, name)));
        use Distance::*;
        assert_eq!(
            distances,
            [Links(4), Links(6), SameNumaNode, OtherNumaNode, Unknown]
        );
        assert!(distances.is_sorted());
    }
}
