//! A port that stays free while nothing is bound to it.

use std::net::{SocketAddr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use anyhow::Context;

use super::Row;

/// Below those that Linux gives to whoever asks for any port.
const PORTS: Range<u16> = 22_000..32_000;

pub(crate) struct KeptPort {
    pub(crate) address: SocketAddr,
    /// Its name keeps the other processes of the suite off the port.
    _lock: UnixDatagram,
}

impl KeptPort {
    pub(crate) fn new(row: Row) -> anyhow::Result<Self> {
        let keep = |port| {
            let name = net::SocketAddr::from_abstract_name(format!("fabric-test-port-{port}"));
            let _lock = UnixDatagram::bind_addr(&name.ok()?).ok()?;
            let address = SocketAddr::new(row.ip(), port);
            TcpListener::bind(address).ok()?;
            Some(Self { address, _lock })
        };
        // At random, because the peers of a port's last owner may still be trying it.
        let mut candidates = (0..100).map(|_| fastrand::u16(PORTS));
        candidates.find_map(keep).context("no port is free")
    }
}
