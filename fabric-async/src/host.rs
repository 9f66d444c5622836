//! What makes two processes neighbours: one host, one network stack, or one subnet.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

pub(crate) use fabric_rt::internal::numa_nodes;

/// The provider that is built in. Asking for it by name leaves libfabric unloaded.
pub(crate) const PROVIDER: &str = "local";

/// Equal for processes on the same host, which is to say that they share memory and process ids. So a
/// container is a host. A stream's handshake carries this text.
pub(crate) fn id() -> String {
    let processes = fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
    let files = fs::metadata("/dev/shm").map_or(0, |file| file.dev());
    format!("{} {processes} {files}", boot_id())
}

/// Equal for threads that share their interfaces, loopback included.
pub(crate) fn network_id() -> String {
    let interfaces = fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    format!("{} {interfaces}", boot_id())
}

/// Whether this network stack has the address.
pub(crate) fn has_address(ip: IpAddr) -> bool {
    ip.is_loopback() || std::net::UdpSocket::bind((ip, 0)).is_ok()
}

/// The number of leading bits that two addresses share, if they are of one family.
pub(crate) fn common_prefix_len(one: IpAddr, other: IpAddr) -> Option<u32> {
    match (one, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}

fn boot_id() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.trim().to_owned()
}
