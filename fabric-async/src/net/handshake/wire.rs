//! The messages of the handshake, and their encoding.

use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::framing::read_frame;
use crate::net::proto::{Terms, broke_protocol, printable};
use crate::{Address, EndpointKind, Error, ErrorKind, Result};

/// No text protocol and no TLS record starts like this, so plain clients are told at their first byte.
pub(super) const MAGIC: [u8; 8] = *b"\x8aFABSTRM";
const VERSION: u16 = 1;
/// The magic number and the version, which each side sends first.
pub(super) const PREAMBLE_LEN: usize = MAGIC.len() + 2;
const LONGEST_MESSAGE: usize = 4096;
const LONGEST_REASON: usize = 2048;
pub(super) const MOST_OFFERS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    /// From the client. With `socket`, it would use the socket itself on those terms.
    Hello {
        offers: Vec<Offer>,
        socket: Option<Terms>,
        /// Release 0.1 sends none.
        client: Option<ClientView>,
    },
    /// From the server: try the offer at this position.
    Propose {
        offer: u8,
        address: Address,
        terms: Terms,
        /// Where the socket arrived, as the server sees it. Release 0.1 does not say.
        server: Option<SocketAddr>,
    },
    /// From the client, with the address of its endpoint if that has no connections.
    Ready {
        address: Option<Address>,
        terms: Terms,
    },
    /// From the server: it can take the client's first frame.
    Go,
    /// From the client: the stream is open.
    Confirm,
    /// From either: this provider does not work. The client repeats the server's.
    Decline(String),
    /// From the server: the stream is open, on the socket or connection that carries this message.
    Stay(Terms),
    /// From the server: there is nothing left to try.
    Refuse(String),
}

/// What lets a server tell whether a proxy is between, and act on that.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ClientView {
    /// Where the socket began, as the client sees it.
    pub(super) address: SocketAddr,
    pub(super) bypasses_proxies: bool,
    /// From a client that has more offers to come back with: its terms for the socket, if none could be of use.
    pub(super) reserve: Option<Terms>,
}

/// A provider that the client could use.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Offer {
    pub(super) provider: String,
    pub(super) kind: EndpointKind,
    pub(super) library_version: (u8, u8),
    /// Who shares memory with the client, for a provider that needs that.
    pub(super) host: String,
    /// The same in all of a process's offers.
    pub(super) process: u64,
    pub(super) device_address: Option<IpAddr>,
}

pub(super) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub(super) fn check_preamble(preamble: &[u8]) -> Result<()> {
    let cause = match preamble.strip_prefix(&MAGIC) {
        Some(&[low, high]) => match u16::from_le_bytes([low, high]) {
            VERSION => return Ok(()),
            other => format!(
                "the peer speaks version {other} of the stream protocol, and this side {VERSION}"
            ),
        },
        _ => format!(
            "the peer does not speak the stream protocol: it began with \"{}\"",
            preamble.escape_ascii()
        ),
    };
    Err(Error::new(ErrorKind::InvalidData, cause))
}

pub(super) async fn send(socket: &mut TcpStream, step: &Step) -> Result<()> {
    Ok(socket.write_all(&step.encode()).await?)
}

/// Reads no byte beyond the message, since frames may follow it.
pub(super) async fn receive(socket: &mut TcpStream) -> Result<Step> {
    let body = read_frame::<2>(socket, LONGEST_MESSAGE).await;
    Step::decode(&body.map_err(explain)?)
}

pub(super) async fn read_exact(socket: &mut TcpStream, bytes: &mut [u8]) -> Result<()> {
    let read = socket.read_exact(bytes).await;
    read.map(drop).map_err(|error| explain(error.into()))
}

fn explain(error: Error) -> Error {
    if error.kind() == ErrorKind::InvalidData {
        return broke_protocol(error);
    }
    let cause = format!(
        "the peer hung up during the handshake ({error}); \
         a `FabricStream` and a `FabricListener` talk only to each other"
    );
    Error::new(ErrorKind::ConnectionLost, cause)
}

pub(super) fn out_of_order() -> Error {
    broke_protocol("a handshake message came out of turn")
}

impl Step {
    /// The message after its length.
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; 2];
        let out = &mut bytes;
        match self {
            Self::Hello {
                offers,
                socket,
                client,
            } => {
                out.extend([0, offers.len() as u8]);
                offers.iter().for_each(|offer| offer.encode(out));
                put_terms(out, socket);
                if let Some(client) = client {
                    put_field(out, client.address.to_string().as_bytes());
                    out.put_u8(client.bypasses_proxies.into());
                    put_terms(out, &client.reserve);
                }
            }
            Self::Propose {
                offer,
                address,
                terms,
                server,
            } => {
                out.extend([1, *offer]);
                put_field(out, &address.to_bytes());
                terms.encode(out);
                (server.iter()).for_each(|server| put_field(out, server.to_string().as_bytes()));
            }
            Self::Ready { address, terms } => {
                out.put_u8(2);
                put_field(out, &address.as_ref().map_or(Vec::new(), Address::to_bytes));
                terms.encode(out);
            }
            Self::Go => out.put_u8(3),
            Self::Confirm => out.put_u8(4),
            Self::Decline(reason) | Self::Refuse(reason) => {
                out.put_u8(if matches!(self, Self::Decline(_)) {
                    5
                } else {
                    7
                });
                put_field(out, &reason.as_bytes()[..reason.len().min(LONGEST_REASON)]);
            }
            Self::Stay(terms) => {
                out.put_u8(6);
                terms.encode(out);
            }
        }
        let len = (bytes.len() - 2) as u16;
        bytes[..2].copy_from_slice(&len.to_le_bytes());
        bytes
    }

    /// Reads a message without its length. Bytes after its last field are for later releases.
    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let rest = &mut bytes;
        Ok(match take_byte(rest)? {
            0 => {
                let count = usize::from(take_byte(rest)?);
                if count > MOST_OFFERS {
                    return Err(broke_protocol(format!("it offers {count} providers")));
                }
                let offers = (0..count)
                    .map(|_| Offer::decode(rest))
                    .collect::<Result<_>>()?;
                let socket = take_terms(rest)?;
                let client = take_socket_address(rest)?.map(|address| {
                    Result::Ok(ClientView {
                        address,
                        bypasses_proxies: take_byte(rest)? != 0,
                        reserve: take_terms(rest)?,
                    })
                });
                Self::Hello {
                    offers,
                    socket,
                    client: client.transpose()?,
                }
            }
            1 => Self::Propose {
                offer: take_byte(rest)?,
                address: Address::from_bytes(take_field(rest)?).map_err(broke_protocol)?,
                terms: Terms::decode(rest)?,
                server: take_socket_address(rest)?,
            },
            2 => Self::Ready {
                address: match take_field(rest)? {
                    [] => None,
                    address => Some(Address::from_bytes(address).map_err(broke_protocol)?),
                },
                terms: Terms::decode(rest)?,
            },
            3 => Self::Go,
            4 => Self::Confirm,
            5 => Self::Decline(printable(take_field(rest)?)),
            6 => Self::Stay(Terms::decode(rest)?),
            7 => Self::Refuse(printable(take_field(rest)?)),
            other => {
                return Err(broke_protocol(format!(
                    "there is no handshake message {other}"
                )));
            }
        })
    }
}

impl Offer {
    fn encode(&self, out: &mut Vec<u8>) {
        put_field(out, self.provider.as_bytes());
        let (major, minor) = self.library_version;
        out.extend([(self.kind == EndpointKind::Reliable).into(), major, minor]);
        put_field(out, self.host.as_bytes());
        out.put_u64_le(self.process);
        let address = self.device_address.map(|address| address.to_string());
        put_field(out, address.unwrap_or_default().as_bytes());
    }

    fn decode(rest: &mut &[u8]) -> Result<Self> {
        Ok(Self {
            provider: printable(take_field(rest)?),
            kind: match take_byte(rest)? {
                0 => EndpointKind::Connected,
                _ => EndpointKind::Reliable,
            },
            library_version: (take_byte(rest)?, take_byte(rest)?),
            host: printable(take_field(rest)?),
            process: rest.try_get_u64_le().map_err(|_| cut_short())?,
            device_address: printable(take_field(rest)?).parse().ok(),
        })
    }
}

fn put_terms(out: &mut Vec<u8>, terms: &Option<Terms>) {
    out.put_u8(terms.is_some().into());
    terms.iter().for_each(|terms| terms.encode(out));
}

fn take_terms(rest: &mut &[u8]) -> Result<Option<Terms>> {
    (take_byte(rest)? != 0)
        .then(|| Terms::decode(rest))
        .transpose()
}

/// `None` if the message ends here.
fn take_socket_address(rest: &mut &[u8]) -> Result<Option<SocketAddr>> {
    if rest.is_empty() {
        return Ok(None);
    }
    (printable(take_field(rest)?).parse().map(Some)).map_err(broke_protocol)
}

fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    out.put_u16_le(field.len() as u16);
    out.extend_from_slice(field);
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = rest.try_get_u16_le().map_err(|_| cut_short())?;
    rest.split_off(..usize::from(len)).ok_or_else(cut_short)
}

fn take_byte(rest: &mut &[u8]) -> Result<u8> {
    rest.try_get_u8().map_err(|_| cut_short())
}

fn cut_short() -> Error {
    broke_protocol("a handshake message is cut short")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn what_each_side_sees_of_the_socket_comes_back_whole() {
        let terms = Terms::new(1 << 20, 1 << 16, Duration::from_secs(3)).unwrap();
        let seen: SocketAddr = "[fe80::1%2]:7471".parse().unwrap();
        let client = Some(ClientView {
            address: seen,
            bypasses_proxies: true,
            reserve: Some(terms),
        });
        for step in [
            Step::Hello {
                offers: Vec::new(),
                socket: Some(terms),
                client,
            },
            Step::Propose {
                offer: 0,
                address: "127.0.0.1:1".parse().unwrap(),
                terms,
                server: Some(seen),
            },
        ] {
            let body = &step.encode()[2..];
            assert_eq!(Step::decode(body).unwrap(), step);
            assert!(Step::decode(&body[..body.len() - 2]).is_err());
        }
    }

    #[test]
    fn every_message_comes_back_whole_and_no_part_of_one_passes() {
        let terms = Terms::new(1 << 20, 1 << 16, Duration::from_secs(3)).unwrap();
        let mut encoded_terms = Vec::new();
        terms.encode(&mut encoded_terms);
        let address: Address = "127.0.0.1:7471".parse().unwrap();
        let offer = Offer {
            provider: "verbs;ofi_rxm".into(),
            kind: EndpointKind::Reliable,
            library_version: (2, 6),
            host: "here".into(),
            process: 7,
            device_address: Some([127, 0, 0, 2].into()),
        };
        let steps = [
            Step::Hello {
                offers: vec![offer; MOST_OFFERS],
                socket: Some(terms),
                client: None,
            },
            Step::Hello {
                offers: Vec::new(),
                socket: None,
                client: None,
            },
            Step::Propose {
                offer: 3,
                address: address.clone(),
                terms,
                server: None,
            },
            Step::Ready {
                address: Some(address),
                terms,
            },
            Step::Ready {
                address: None,
                terms,
            },
            Step::Go,
            Step::Confirm,
            Step::Decline("no".into()),
            Step::Stay(terms),
            Step::Refuse("never".into()),
        ];
        for step in steps {
            let body = &step.encode()[2..];
            assert_eq!(Step::decode(body).unwrap(), step);
            // Without their last byte, terms are those of version 1.
            let has_terms = body.ends_with(&encoded_terms);
            if has_terms {
                let older = Step::decode(&body[..body.len() - 1]).unwrap().encode();
                assert_eq!(older[2..], [&body[..body.len() - 1], &[1]].concat());
            }
            for len in 0..body.len() - usize::from(has_terms) {
                let error = Step::decode(&body[..len]).unwrap_err();
                assert_eq!(
                    error.kind(),
                    ErrorKind::InvalidData,
                    "{step:?} cut to {len}"
                );
            }
        }
    }
}
