//! How far a network card is from a device on the PCI tree, or from the cores of this process.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Provider;

/// The address of a device on the PCI tree. The library uses it to find the network card that is nearest to a
/// GPU.
///
/// ```
/// use fabric_async::device::PciAddress;
///
/// assert_eq!(PciAddress::new(0, 0x1b, 0, 1).to_string(), "0000:1b:00.1");
/// ```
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
    /// Creates the address that `lspci -D` prints as `domain:bus:device.function`.
    pub fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        Self {
            domain,
            bus,
            device,
            function,
        }
    }

    fn find(self, sysfs: &Path) -> Option<PathBuf> {
        fs::canonicalize(sysfs.join(format!("bus/pci/devices/{self}"))).ok()
    }
}

/// What the kernel says of this host, and the cores that the process may use.
pub(super) struct Topology {
    sysfs: PathBuf,
    cpus: Vec<usize>,
    nodes: OnceCell<Vec<u32>>,
}

/// The NUMA nodes that have cores which this process may use, in order. It blocks.
pub fn numa_nodes() -> Vec<u32> {
    Topology::of_process().nodes().to_vec()
}

impl Topology {
    pub(super) fn of_process() -> Self {
        let allowed = sched_getaffinity(Some(getpid())).unwrap_or_default();
        Self::at(
            Path::new("/sys"),
            (0..CpuSet::MAX_CPU)
                .filter(|&cpu| allowed.is_set(cpu))
                .collect(),
        )
    }

    pub(super) fn at(sysfs: &Path, cpus: Vec<usize>) -> Self {
        Self {
            sysfs: sysfs.into(),
            cpus,
            nodes: OnceCell::new(),
        }
    }

    /// From the provider's card to `device`, or without one to the process's cores.
    pub(super) fn distance(&self, device: Option<PciAddress>, provider: &Provider) -> Distance {
        let card = find_card(&self.sysfs, provider.pci_address, provider.domain_name());
        if let Some(device) = device {
            return distance(device.find(&self.sysfs), card);
        }
        match card.as_deref().and_then(node_of) {
            Some(node) if !self.nodes().contains(&node) => Distance::OtherNumaNode,
            _ => Distance::SameNumaNode,
        }
    }

    /// Its place among the host's devices of the same model, whichever of them the process can see.
    pub(super) fn index_among_alike(&self, device: PciAddress) -> Option<usize> {
        let model = |path: &Path| ["vendor", "device"].map(|file| fs::read(path.join(file)).ok());
        let (own, name) = (model(&device.find(&self.sysfs)?), device.to_string());
        let all = fs::read_dir(self.sysfs.join("bus/pci/devices"))
            .ok()?
            .flatten();
        Some(
            all.filter(|other| {
                other.file_name().as_encoded_bytes() < name.as_bytes()
                    && model(&other.path()) == own
            })
            .count(),
        )
    }

    fn nodes(&self) -> &[u32] {
        self.nodes.get_or_init(|| {
            let all = fs::read_dir(self.sysfs.join("devices/system/node"));
            let mut nodes =
                Vec::from_iter(all.into_iter().flatten().flatten().filter_map(|node| {
                    let number = node
                        .file_name()
                        .to_str()?
                        .strip_prefix("node")?
                        .parse()
                        .ok()?;
                    let has = |cpu| node.path().join(format!("cpu{cpu}")).exists();
                    self.cpus.iter().any(has).then_some(number)
                }));
            nodes.sort_unstable();
            nodes
        })
    }
}

fn node_of(device: &Path) -> Option<u32> {
    let read = |path: &Path| fs::read_to_string(path.join("numa_node")).ok();
    device.ancestors().find_map(read)?.trim().parse().ok()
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
    match node_of(&device) == node_of(&card) {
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
