//! The address of an endpoint: as text, as portable bytes, and as a provider takes it.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use fabric_sys as sys;

use crate::base::error::{Error, Result};

/// The first byte of [`Address::to_bytes`].
const FORMAT_VERSION: u8 = 1;
/// Opens the text of an address that only its provider understands. The digit is a version.
const OPAQUE_PREFIX: &str = "fi1:";
const LOCALHOST_PREFIX: &str = "localhost:";
/// The way `fi_info` prints an IP address.
const SOCKET_PREFIXES: [&str; 2] = ["fi_sockaddr_in://", "fi_sockaddr_in6://"];
/// Longer than any provider's address, and short enough for shm's fixed name buffers.
pub(crate) const MAX_ADDRESS_LEN: usize = 200;

/// The address at which a connectionless endpoint can be reached.
///
/// An address can be printed and parsed. Its text looks like `127.0.0.1:7471` on providers that use IP
/// addresses, like `fi_shm://…` on providers that use names, and like `fi1:FORMAT:HEX` on all others. Both
/// the text and the output of [`to_bytes`](Self::to_bytes) are stable across releases and architectures.
///
/// With the `serde` feature, an address can also be serialised.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::Address;
///
/// let address: Address = "127.0.0.1:7471".parse()?;
/// assert_eq!(Address::from_bytes(&address.to_bytes())?, address);
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Form);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Form {
    Socket(SocketAddr),
    Name(Box<str>),
    Opaque { format: u32, bytes: Box<[u8]> },
}

impl Address {
    /// Returns the IP address and the port, or `None` if this is another kind of address.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Address;
    ///
    /// let address: Address = "127.0.0.1:7471".parse()?;
    /// assert_eq!(address.socket_addr().unwrap().port(), 7471);
    /// assert_eq!("fi_shm://7:0:0".parse::<Address>()?.socket_addr(), None);
    /// # Ok(()) }
    /// ```
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match self.0 {
            Form::Socket(address) => Some(address),
            _ => None,
        }
    }

    /// Serialises the address as a version byte followed by the address's text.
    /// [`from_bytes`](Self::from_bytes) reads it back.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[FORMAT_VERSION], self.to_string().as_bytes()].concat()
    }

    /// Reads an address that [`to_bytes`](Self::to_bytes) has serialised.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are malformed, or have an
    /// unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [FORMAT_VERSION, text @ ..] => String::from_utf8_lossy(text).parse(),
            [version, ..] => Err(Error::invalid(format!("unknown format version {version}"))),
            [] => Err(Error::invalid("there are no bytes")),
        }
        .map_err(|error| error.with_call("read an address".into()))
    }

    /// Converts an address from libfabric's own form, as `fi_getname` returns it to a C program.
    ///
    /// `format` is the `addr_format` field of that program's `fi_info`.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are not a valid address in that
    /// format.
    pub fn from_native(format: u32, bytes: &[u8]) -> Result<Self> {
        let form = match format {
            sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6 => {
                decode_sockaddr(bytes).map(Form::Socket)
            }
            sys::FI_ADDR_STR => {
                let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
                str::from_utf8(name).ok().and_then(name_form)
            }
            _ => (1..=MAX_ADDRESS_LEN).contains(&bytes.len()).then(|| {
                let bytes = bytes.into();
                Form::Opaque { format, bytes }
            }),
        };
        let malformed = || format!("{} bytes are no address of format {format}", bytes.len());
        form.map(Self).ok_or_else(|| Error::invalid(malformed()))
    }

    /// Converts the address to libfabric's own form. Returns the `addr_format`, and the bytes that a C
    /// program passes to `fi_av_insert`.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Address;
    /// use fabric_async::raw::sys::FI_SOCKADDR_IN;
    ///
    /// let address: Address = "127.0.0.1:7471".parse()?;
    /// let (format, bytes) = address.to_native();
    /// assert_eq!(format, FI_SOCKADDR_IN);
    /// assert_eq!(Address::from_native(format, &bytes)?, address);
    /// # Ok(()) }
    /// ```
    pub fn to_native(&self) -> (u32, Vec<u8>) {
        match &self.0 {
            Form::Socket(address) => encode_sockaddr(*address),
            Form::Name(name) => (sys::FI_ADDR_STR, [name.as_bytes(), &[0]].concat()),
            Form::Opaque { format, bytes } => (*format, bytes.to_vec()),
        }
    }

    /// Another name for the same file, if this is an shm endpoint of this process.
    pub(crate) fn alias_within_process(&self) -> Option<Self> {
        let Form::Name(name) = &self.0 else {
            return None;
        };
        let (scheme, file) = name.split_once("://")?;
        let is_ours = file.split_once(':')?.0.parse() == Ok(std::process::id());
        is_ours.then(|| Self(Form::Name(format!("{scheme}:///{file}").into())))
    }

    /// Whether a provider that gave out `self` can read `other`. It is told no length, so it would
    /// run past the end of a shorter address.
    pub(crate) fn has_shape_of(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Form::Socket(ours), Form::Socket(theirs)) => ours.is_ipv4() == theirs.is_ipv4(),
            (Form::Name(_), Form::Name(_)) => true,
            (
                Form::Opaque { format, bytes },
                Form::Opaque {
                    format: f,
                    bytes: b,
                },
            ) => format == f && bytes.len() == b.len(),
            _ => false,
        }
    }
}

fn name_form(name: &str) -> Option<Form> {
    let (scheme, rest) = name.split_once("://")?;
    let well_formed = name.len() < MAX_ADDRESS_LEN
        && !rest.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_graphic());
    let name = format!("{}://{rest}", scheme.to_lowercase());
    // Its text would be read back as another form.
    let is_ambiguous = (SOCKET_PREFIXES
        .iter()
        .chain([&OPAQUE_PREFIX, &LOCALHOST_PREFIX]))
    .any(|prefix| name.starts_with(prefix));
    (well_formed && !is_ambiguous).then(|| Form::Name(name.into()))
}

fn encode_sockaddr(address: SocketAddr) -> (u32, Vec<u8>) {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => {
            let family = (libc::AF_INET as u16).to_ne_bytes();
            let fields: [&[u8]; 4] = [&family, &port, &v4.ip().octets(), &[0; 8]];
            (sys::FI_SOCKADDR_IN, fields.concat())
        }
        SocketAddr::V6(v6) => {
            let family = (libc::AF_INET6 as u16).to_ne_bytes();
            let scope = v6.scope_id().to_ne_bytes();
            let fields: [&[u8]; 5] = [&family, &port, &[0; 4], &v6.ip().octets(), &scope];
            (sys::FI_SOCKADDR_IN6, fields.concat())
        }
    }
}

fn decode_sockaddr(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => Some((Ipv4Addr::from(*rest.first_chunk::<4>()?), port).into()),
        libc::AF_INET6 => {
            let (ip, rest) = rest.get(4..)?.split_first_chunk::<16>()?;
            let scope = u32::from_ne_bytes(*rest.first_chunk()?);
            Some(SocketAddrV6::new(Ipv6Addr::from(*ip), port, 0, scope).into())
        }
        _ => None,
    }
}

fn parse(text: &str) -> Option<Address> {
    let lower = text.to_ascii_lowercase();
    if let Some(rest) = lower.strip_prefix(OPAQUE_PREFIX) {
        let (format, bytes) = rest.split_once(':')?;
        return Address::from_native(format.parse().ok()?, &hex::decode(bytes).ok()?).ok();
    }
    if let Some(port) = lower.strip_prefix(LOCALHOST_PREFIX) {
        return Some(SocketAddr::from((Ipv4Addr::LOCALHOST, port.parse().ok()?)).into());
    }
    let form = match (SOCKET_PREFIXES.iter()).find_map(|prefix| lower.strip_prefix(prefix)) {
        Some(rest) => Form::Socket(rest.parse().ok()?),
        None if text.contains("://") => name_form(text)?,
        None => Form::Socket(text.parse().ok()?),
    };
    Some(Address(form))
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is none of IP:PORT, SCHEME://NAME and {OPAQUE_PREFIX}FORMAT:HEX"
            ))
            .with_call("parse an address".into())
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(Form::Socket(address))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Socket(address) => address.fmt(f),
            Form::Name(name) => name.fmt(f),
            Form::Opaque { format, bytes } => {
                write!(f, "{OPAQUE_PREFIX}{format}:{}", hex::encode(bytes))
            }
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn every_form_survives_text_bytes_and_native() {
        for text in [
            "10.1.2.3:80",
            "[fe80::1%3]:9",
            "fi_shm://7:0:A",
            "fi1:12:00ff",
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), text);
            assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
            let (format, native) = address.to_native();
            assert_eq!(Address::from_native(format, &native).unwrap(), address);
        }
    }

    #[test]
    fn version_1_bytes_stay_readable() {
        let address = Address::from_bytes(b"\x01127.0.0.1:7471").unwrap();
        assert_eq!(address.socket_addr(), "127.0.0.1:7471".parse().ok());
    }

    #[test]
    fn takes_text_as_people_type_it() {
        for text in [" LocalHost:80\n", "FI_SOCKADDR_IN://127.0.0.1:80"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "127.0.0.1:80");
        }
    }

    #[test]
    fn refuses_a_name_that_would_not_survive_as_text() {
        for name in ["fi1://a", "LocalHost:1://a", "fi_sockaddr_in://127.0.0.1:1"] {
            let error = Address::from_native(sys::FI_ADDR_STR, name.as_bytes()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{name}");
        }
    }

    #[test]
    fn refuses_what_is_malformed() {
        let long = format!("fi_shm://{}", "x".repeat(MAX_ADDRESS_LEN));
        let texts = [
            "",
            "1.2.3.4",
            "1.2.3.4:70000",
            "fi_shm://",
            "a://b\0c",
            &long,
        ];
        for text in texts.into_iter().chain(["fi1:12:", "fi1:12:0", "fi1:2:00"]) {
            let error = text.parse::<Address>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{text}");
        }
        for bytes in [&b""[..], b"\x02127.0.0.1:1", b"\x01\xff"] {
            assert!(Address::from_bytes(bytes).is_err());
        }
    }
}
