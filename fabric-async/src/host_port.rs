//! Host names and IP addresses, as people type them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::time::Duration;

use fabric_rt::internal::{LocalAddresses, unblock};
use fabric_rt::{Error, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;

/// How long an address may be silent before the next is tried beside it, as RFC 8305 recommends.
pub(crate) const CONNECT_STAGGER: Duration = Duration::from_millis(250);

/// Stands between the addresses of a slice.
const SEPARATOR: &str = " or ";

/// A host and a port, in any of the forms that Tokio's `ToSocketAddrs` accepts.
///
/// You can pass text such as `"localhost:7471"` or `"[::1]:7471"`, a socket address, a slice of socket
/// addresses, or a pair of a host and a port. Letter case and spaces around the text do not matter.
///
/// A host name is resolved on another thread, and its addresses are tried in turn. Loopback, link-local and
/// container-bridge addresses are tried last. This trait is sealed, so you cannot implement it.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::net::Ipv4Addr;
///
/// use fabric_async::{ErrorKind, Listener};
///
/// let from_text = Listener::bind("127.0.0.1:0").await?;
/// let from_pair = Listener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
/// assert_eq!(from_text.local_addr().ip(), from_pair.local_addr().ip());
///
/// let without_port = Listener::bind("127.0.0.1").await;
/// assert_eq!(without_port.unwrap_err().kind(), ErrorKind::InvalidInput);
/// # Ok(()) }
/// ```
#[doc(alias = "ToSocketAddrs")]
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
    [SocketAddr] => |all| Vec::from_iter(all.iter().map(SocketAddr::to_string)).join(SEPARATOR);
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

/// The addresses that `text` stands for, with those first that work between hosts; never none.
pub(crate) async fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    if let Ok(addresses) = text.split(SEPARATOR).map(str::parse).collect() {
        return Ok(addresses);
    }
    let Some((host, port)) = split_name(text) else {
        let cause = "that is not HOST:PORT, such as localhost:7471, 10.0.0.1:7471 or [::1]:7471";
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    };
    let unknown = |reason: String| Error::new(ErrorKind::AddrNotAvailable, reason);
    let found = unblock(move || {
        let mut addresses = Vec::from_iter((host, port).to_socket_addrs()?);
        if addresses.len() > 1 {
            let local = LocalAddresses::read();
            addresses.sort_by_key(|address| local.scope_of(address.ip()));
        }
        std::io::Result::Ok(addresses)
    });
    let addresses = found.await?.map_err(|error| unknown(error.to_string()))?;
    match addresses.is_empty() {
        true => Err(unknown("the host has no address".into())),
        false => Ok(addresses),
    }
}

/// Connects to the first of `addresses` that answers, so that a silent one does not hide the rest. It
/// must run in the background.
pub(crate) async fn connect(addresses: &[SocketAddr]) -> Result<TcpStream> {
    let (mut untried, mut attempts) = (addresses.iter(), FuturesUnordered::new());
    let mut failure = Error::new(ErrorKind::AddrNotAvailable, "there is no address to try");
    loop {
        if let Some(address) = untried.next() {
            attempts.push(TcpStream::connect(*address));
        }
        tokio::select! {
            outcome = attempts.next() => match outcome {
                Some(Ok(stream)) => return Ok(stream),
                // A refusal comes from the host itself, and so says more than any other failure.
                Some(Err(_)) if failure.kind() == ErrorKind::ConnectionRefused => {}
                Some(Err(error)) => failure = error.into(),
                None => return Err(failure),
            },
            () = tokio::time::sleep(CONNECT_STAGGER), if untried.len() > 0 => {}
        }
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
