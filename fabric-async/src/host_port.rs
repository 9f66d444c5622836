//! Host names and IP addresses, as people type them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};

use fabric_rt::{Error, ErrorKind, Result};

/// A host and a port: text such as `"localhost:7471"` or `"[::1]:7471"`, a socket address, or a pair.
///
/// Spaces around the text and its letter case do not matter. A name is looked up on another thread,
/// and its addresses are tried in turn. The trait is sealed.
pub trait HostPort: sealed::Text + Send + Sync {}

mod sealed {
    pub trait Text {
        fn text(&self) -> String;
    }
}

macro_rules! host_ports {
    ($($($Type:ty),+ => |$value:pat_param| $text:expr;)*) => {$($(
        impl HostPort for $Type {}

        impl sealed::Text for $Type {
            fn text(&self) -> String {
                let $value = self;
                $text
            }
        }
    )+)*};
}

host_ports! {
    str, String => |text| text.trim().to_owned();
    SocketAddr, SocketAddrV4, SocketAddrV6 => |address| address.to_string();
    (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16) => |pair| SocketAddr::from(*pair).to_string();
    (&str, u16), (String, u16) => |(host, port)| join(host.trim(), *port);
}

impl<T: HostPort + ?Sized> HostPort for &T {}

impl<T: HostPort + ?Sized> sealed::Text for &T {
    fn text(&self) -> String {
        (**self).text()
    }
}

fn join(host: &str, port: u16) -> String {
    match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}

pub(crate) fn text_of(address: impl HostPort) -> String {
    address.text()
}

/// The host and the port of a text whose host is to be looked up.
pub(crate) fn split_name(text: &str) -> Option<(String, u16)> {
    let is_name = |host: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        host.chars().all(is_allowed) && host.chars().any(|c| c.is_ascii_alphabetic())
    };
    let (host, port) = text.rsplit_once(':')?;
    // In brackets, it may be a link-local address with its interface's name.
    let bracketed = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'));
    let scoped = bracketed.filter(|host| {
        let is_blank = |c: char| c.is_control() || c.is_whitespace();
        host.split_once('%').is_some_and(|(ip, interface)| {
            ip.parse::<Ipv6Addr>().is_ok() && !interface.is_empty() && !interface.contains(is_blank)
        })
    });
    let host = scoped
        .map(str::to_owned)
        .or_else(|| is_name(host).then(|| host.to_ascii_lowercase()))?;
    Some((host, port.parse().ok()?))
}

/// The addresses that `text` stands for; never none.
pub(crate) async fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    if let Ok(address) = text.parse() {
        return Ok(vec![address]);
    }
    let Some((host, port)) = split_name(text) else {
        let cause = "that is not HOST:PORT, such as localhost:7471, 10.0.0.1:7471 or [::1]:7471";
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    };
    let unknown = |reason: String| Error::new(ErrorKind::AddrNotAvailable, reason);
    let found = blocking::unblock(move || (host, port).to_socket_addrs()).await;
    let addresses: Vec<_> = found.map_err(|error| unknown(error.to_string()))?.collect();
    match addresses.is_empty() {
        true => Err(unknown("the host has no address".into())),
        false => Ok(addresses),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plausible_interface_is_looked_up() {
        assert_eq!(split_name("[fe80::1%lo]:1"), Some(("fe80::1%lo".into(), 1)));
        for text in ["[fe80::1%l\0o]:1", "[fe80::1%l o]:1", "[fe80::1%]:1"] {
            assert_eq!(split_name(text), None, "{text:?}");
        }
    }
}
