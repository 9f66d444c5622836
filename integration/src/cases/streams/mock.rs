//! A peer that is written from the wire format alone, and says whatever a case tells it to.

use std::net::SocketAddr;

use anyhow::{Context, bail};
use bytes::{Buf, BufMut};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Address, Connection, Domain, Endpoint, ReceiveBuffers};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::support::*;
use crate::harness::{End, Link, Outcome, Row, connected};

pub(super) const PREAMBLE: &[u8] = b"\x8aFABSTRM\x01\x00";
/// The least window that the protocol allows, and the frames that a mock asks for.
pub(super) const WINDOW: usize = 4 * KIB;
pub(super) const FRAME_SIZE: usize = 3 * KIB;

/// The first byte of each message of the handshake.
pub(super) mod step {
    pub(crate) const HELLO: u8 = 0;
    pub(crate) const PROPOSE: u8 = 1;
    pub(crate) const READY: u8 = 2;
    pub(crate) const GO: u8 = 3;
    pub(crate) const CONFIRM: u8 = 4;
    pub(crate) const STAY: u8 = 6;
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Data,
    Finish,
    Close,
    Status,
    Reset,
}

#[derive(Clone, Default)]
pub(super) struct Frame {
    pub(super) token: u64,
    pub(super) sequence: u32,
    pub(super) received: u32,
    pub(super) consumed: u32,
    pub(super) returned: u16,
    pub(super) kind: u8,
    pub(super) wants_answer: bool,
    pub(super) payload: Vec<u8>,
}

/// Makes mock clients on a row. They share an endpoint, where the row has no connections.
pub(super) struct Mocks {
    hello: Vec<u8>,
    domain: Option<Domain>,
    endpoint: Option<Endpoint>,
    count: u64,
}

/// A client that has finished its handshake.
pub(super) struct Mock {
    pub(super) socket: TcpStream,
    end: Option<End>,
    own_token: u64,
    /// What the server wants to find in its frames.
    pub(super) token: u64,
}

/// Puts the length in front, as for a message of the handshake and for a field within one.
pub(super) fn prefixed(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u16).to_le_bytes()[..], &body].concat()
}

pub(super) async fn read_prefixed(from: &mut (impl AsyncRead + Unpin)) -> std::io::Result<Vec<u8>> {
    let mut body = vec![0; from.read_u16_le().await?.into()];
    from.read_exact(&mut body).await.map(|_| body)
}

pub(super) async fn expect_preamble(from: &mut (impl AsyncRead + Unpin)) -> Outcome {
    let mut preamble = [0; PREAMBLE.len()];
    from.read_exact(&mut preamble).await?;
    assert_eq!(preamble, PREAMBLE);
    Ok(())
}

pub(super) fn terms(token: u64, window: usize) -> Vec<u8> {
    let mut bytes = token.to_le_bytes().to_vec();
    bytes.put_u32_le(window as u32);
    bytes.put_u32_le(FRAME_SIZE as u32);
    bytes.put_u32_le(AMPLE.as_millis() as u32);
    bytes
}

/// The address in a proposal, and the terms after it.
pub(super) fn split_proposal(proposal: &[u8]) -> anyhow::Result<(Address, &[u8])> {
    let mut rest = &proposal[2..];
    let len = rest.get_u16_le().into();
    Ok((Address::from_bytes(&rest[..len])?, &rest[len..]))
}

impl Frame {
    pub(super) fn new(kind: Kind, sequence: u32, payload: &[u8]) -> Self {
        Self {
            kind: kind as u8,
            sequence,
            payload: payload.to_vec(),
            ..Self::default()
        }
    }

    pub(super) fn encode(&self, token: u64) -> Vec<u8> {
        let mut bytes = token.to_le_bytes().to_vec();
        for count in [self.sequence, self.received, self.consumed] {
            bytes.put_u32_le(count);
        }
        bytes.put_u16_le(self.returned);
        [
            &bytes[..],
            &[self.kind, self.wants_answer.into()],
            &self.payload,
        ]
        .concat()
    }

    fn decode(mut bytes: &[u8]) -> Self {
        Self {
            token: bytes.get_u64_le(),
            sequence: bytes.get_u32_le(),
            received: bytes.get_u32_le(),
            consumed: bytes.get_u32_le(),
            returned: bytes.get_u16_le(),
            kind: bytes.get_u8(),
            wants_answer: bytes.get_u8() & 1 != 0,
            payload: bytes.to_vec(),
        }
    }
}

impl Mocks {
    pub(super) async fn new(row: Row) -> anyhow::Result<Self> {
        let mut mocks = Self {
            hello: Vec::new(),
            domain: None,
            endpoint: None,
            count: 0,
        };
        if fabric(&row) {
            let domain = row.domain()?;
            mocks.hello = overhear_hello(row, &domain).await?;
            if !connected(&row) {
                mocks.endpoint = Some(Link::on(domain.clone()).endpoint().await?);
            }
            mocks.domain = Some(domain);
        }
        Ok(mocks)
    }

    /// A new mock client, and the server's end of its stream.
    pub(super) async fn join(
        &mut self,
        listener: &FabricListener,
    ) -> anyhow::Result<(Mock, FabricStream)> {
        self.count += 1;
        let own = terms(self.count, WINDOW);
        let hello = match self.domain {
            Some(_) => prefixed(&[&self.hello]),
            None => prefixed(&[&[step::HELLO, 0, 1], &own]),
        };
        let mut socket = TcpStream::connect(listener.local_addr()?).await?;
        socket.set_nodelay(true)?;
        socket.write_all(&[PREAMBLE, &hello].concat()).await?;
        expect_preamble(&mut socket).await?;
        let answer = read_prefixed(&mut socket).await?;
        let (end, token) = match answer[0] {
            step::STAY => (None, (&answer[1..]).get_u64_le()),
            step::PROPOSE => {
                let (address, mut theirs) = split_proposal(&answer)?;
                let token = theirs.get_u64_le();
                (
                    Some(self.attach(&mut socket, &address, &own, token).await?),
                    token,
                )
            }
            _ => bail!("the server said {}", answer.escape_ascii()),
        };
        let mock = Mock {
            socket,
            end,
            own_token: self.count,
            token,
        };
        Ok((mock, listener.accept().await?.0))
    }

    /// Knocks at a passive endpoint.
    pub(super) async fn knock(
        &self,
        gate: SocketAddr,
        token: u64,
    ) -> fabric_async::Result<Connection> {
        let builder = Connection::builder().domain(self.domain.as_ref().expect("it is a fabric"));
        let builder = builder.receive_buffers(ReceiveBuffers::pooled(FRAME_SIZE, 64));
        builder
            .max_send_size(MIB)
            .handshake_data(token.to_le_bytes())
            .connect(gate)
            .await
    }

    async fn attach(
        &self,
        socket: &mut TcpStream,
        address: &Address,
        own: &[u8],
        token: u64,
    ) -> anyhow::Result<End> {
        let own_address = self
            .endpoint
            .as_ref()
            .map(|endpoint| endpoint.address().to_bytes());
        let own_address = prefixed(&[&own_address.unwrap_or_default()]);
        socket
            .write_all(&prefixed(&[&[step::READY], &own_address, own]))
            .await?;
        assert_eq!(read_prefixed(socket).await?, [step::GO]);
        let end = match &self.endpoint {
            Some(endpoint) => End::of_endpoint(endpoint, address)?,
            None => {
                let gate = address.socket_addr().context("a gate has a port")?;
                End::of_connection(self.knock(gate, token).await?)
            }
        };
        let probe = Frame {
            wants_answer: true,
            ..Frame::new(Kind::Status, 0, &[])
        };
        end.peer.send(probe.encode(token)).await?;
        while Frame::decode(&end.message().await?).token != self.count {}
        socket.write_all(&prefixed(&[&[step::CONFIRM]])).await?;
        Ok(end)
    }
}

/// An offer describes the host and its library, so the mock repeats that of a real client. Like a client
/// from release 0.1, it leaves out where its socket began.
async fn overhear_hello(row: Row, domain: &Domain) -> anyhow::Result<Vec<u8>> {
    let listener = TcpListener::bind(row.any_port()).await?;
    let (client, address) = (any_client().domain(domain), listener.local_addr()?);
    let listening = async {
        let (mut socket, caller) = listener.accept().await?;
        expect_preamble(&mut socket).await?;
        let mut hello = read_prefixed(&mut socket).await?;
        hello.truncate(hello.len() - prefixed(&[caller.to_string().as_bytes()]).len() - 2);
        anyhow::Ok(hello)
    };
    tokio::join!(listening, client.connect(address)).0
}

impl Mock {
    pub(super) async fn send(&mut self, frame: &Frame) -> Outcome {
        self.send_bytes(frame.encode(self.token)).await
    }

    pub(super) async fn send_bytes(&mut self, frame: Vec<u8>) -> Outcome {
        match &self.end {
            Some(end) => drop(end.peer.send(frame).await?),
            None => {
                let len = (frame.len() as u32).to_le_bytes();
                self.socket.write_all(&[&len[..], &frame].concat()).await?;
            }
        }
        Ok(())
    }

    /// The next frame of this kind.
    pub(super) async fn next(&mut self, kind: Kind) -> anyhow::Result<Frame> {
        loop {
            let frame = match &self.end {
                Some(end) => Frame::decode(&end.message().await?),
                None => {
                    let mut bytes = vec![0; self.socket.read_u32_le().await? as usize];
                    self.socket.read_exact(&mut bytes).await?;
                    Frame::decode(&bytes)
                }
            };
            if (frame.token, frame.kind) == (self.own_token, kind as u8) {
                return Ok(frame);
            }
        }
    }

    pub(super) async fn expect_reset(&mut self, reason: &str) -> Outcome {
        let given = String::from_utf8(self.next(Kind::Reset).await?.payload)?;
        assert!(given.contains(reason), "{reason:?} is not in: {given}");
        Ok(())
    }

    pub(super) fn peer(&self) -> &fabric_async::Peer {
        &self.end.as_ref().expect("it is on a fabric").peer
    }

    /// The passive endpoint that let it in.
    pub(super) fn gate(&self) -> SocketAddr {
        self.end
            .as_ref()
            .expect("it is on a fabric")
            .connection()
            .peer_addr()
    }
}
