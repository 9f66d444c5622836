//! A plain TCP connection that carries addresses, keys and results, as length-prefixed JSON.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Far above any real message, and below the length that stray text would announce.
const MAX_MESSAGE: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Control(TcpStream);

/// The other end closed the connection. The reason, if there is one, is known over there.
#[derive(Debug)]
pub(crate) struct PeerGone;

impl Control {
    pub(crate) fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        // A host that vanishes becomes an error in about 20 s.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
        sockopt::set_tcp_keepcnt(&stream, 5)?;
        Ok(Self(stream))
    }

    pub(crate) fn stream(&self) -> &TcpStream {
        &self.0
    }

    pub(crate) fn send(&self, message: &impl Serialize) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        let frame = [&u32::try_from(body.len())?.to_be_bytes(), &body[..]].concat();
        self.stream().write_all(&frame).map_err(explain)
    }

    pub(crate) fn recv<T: DeserializeOwned>(&self) -> Result<T> {
        const FOREIGN: &str = "the peer is not this version of fabric-bench";
        let mut length = [0; 4];
        self.stream().read_exact(&mut length).map_err(explain)?;
        let length = u32::from_be_bytes(length) as usize;
        ensure!(length <= MAX_MESSAGE, FOREIGN);
        let mut body = vec![0; length];
        self.stream().read_exact(&mut body).map_err(explain)?;
        serde_json::from_slice(&body).context(FOREIGN)
    }

    /// Sends this side's value and returns the other side's.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, ours: &T) -> Result<T> {
        self.send(ours)?;
        self.recv()
    }

    /// Returns once both sides have reached a barrier.
    pub(crate) fn barrier(&self) -> Result<()> {
        self.exchange(&())
    }

    /// A barrier that calls `progress` while it waits, for providers that only advance when polled.
    pub(crate) fn barrier_with(&self, mut progress: impl FnMut()) -> Result<()> {
        self.send(&())?;
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        while rustix::net::recv(&self.0, &mut [0; 1], flags) == Err(Errno::AGAIN) {
            progress();
        }
        self.recv()
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    use io::ErrorKind::*;
    match error.kind() {
        UnexpectedEof | BrokenPipe | ConnectionReset => PeerGone.into(),
        WouldBlock | TimedOut => anyhow!("the peer does not answer"),
        _ => anyhow!(error).context("the control connection failed"),
    }
}

impl fmt::Display for PeerGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the peer went away")
    }
}

impl error::Error for PeerGone {}
