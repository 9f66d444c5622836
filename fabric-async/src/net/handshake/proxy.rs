//! Tells a proxy from address translation.
//!
//! A Service address changes only where a connection goes, so the server sees the client's own address and port.
//! A proxy makes a connection of its own, from another.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bytes::BufMut;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::choice::Ends;

pub(super) const PROXY_REASON: &str = "a proxy or a translation of the client's address is between the two sides, \
     and only `bypass_proxies` on both would skip it";

/// For the server: whether the connection comes from where the client says that it began.
pub(super) fn begins_at(ends: Ends, client: SocketAddr) -> bool {
    is_same(ends.peer, client)
}

/// For the client: whether its own connection is the one that arrived at `server`.
///
/// A proxy on this host can be given the same port as we have, since its destination differs.
pub(super) fn ends_at(ends: Ends, server: SocketAddr) -> bool {
    is_same(ends.peer, server) || has_connection(ends.local, server).is_ok_and(|has_one| !has_one)
}

/// Scope ids and the form of an IPv4 address differ between hosts.
fn is_same(one: SocketAddr, other: SocketAddr) -> bool {
    (one.ip().to_canonical(), one.port()) == (other.ip().to_canonical(), other.port())
}

/// Asks the kernel for one TCP socket, as `sock_diag(7)` describes.
fn has_connection(from: SocketAddr, to: SocketAddr) -> io::Result<bool> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const TCP: u8 = 6;
    const ESTABLISHED: u8 = 1;
    const REQUEST_LEN: u32 = 72;
    let family = if from.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let mut request = Vec::new();
    request.put_u32_ne(REQUEST_LEN);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(NLM_F_REQUEST);
    request.put_u64_ne(0);
    request.extend([family.as_raw() as u8, TCP, 0, 0]);
    request.put_u32_ne(u32::MAX);
    request.put_u16(from.port());
    request.put_u16(to.port());
    for address in [from, to] {
        match address.ip() {
            IpAddr::V4(ip) => request.extend(ip.octets().into_iter().chain([0; 12])),
            IpAddr::V6(ip) => request.extend(ip.octets()),
        }
    }
    // Any interface, and no cookie.
    request.put_u32_ne(0);
    request.put_u64_ne(u64::MAX);

    let (kind, flags) = (
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
    );
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        kind,
        flags,
        Some(netlink::SOCK_DIAG),
    )?;
    net::send(&socket, &request, SendFlags::empty())?;
    let mut answer = [0; 32];
    net::recv(&socket, &mut answer, RecvFlags::empty())?;
    // Anything else is the error that there is no such socket.
    Ok(answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && answer[17] == ESTABLISHED)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_proxy_that_was_given_the_clients_own_port_is_found() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let server_address = server.local_addr().unwrap();
        let proxy = TcpStream::connect(server_address).unwrap();
        let service = "127.0.0.2:80".parse().unwrap();
        let from = |local| Ends {
            local,
            peer: service,
        };
        assert!(!ends_at(from(proxy.local_addr().unwrap()), server_address));
        assert!(ends_at(
            from("127.0.0.1:1".parse().unwrap()),
            server_address
        ));
    }
}
