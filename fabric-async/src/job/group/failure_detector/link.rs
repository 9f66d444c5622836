//! One TCP connection of the failure detector.

use std::io::{self, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::Detector;
use super::notice::{Hello, Notice};
use super::ring::Event;
use crate::framing::read_frame;
use crate::job::wire;
use crate::{Error, ErrorKind, Result, background};

/// The sending half of a link, which any thread can use without waiting. Dropping it ends the link.
pub(super) struct Outbox {
    socket: std::net::TcpStream,
    /// It stays small, since a link that takes nothing for the time limit is closed.
    unsent: Vec<u8>,
}

impl Outbox {
    pub(super) fn push(&mut self, notice: &Notice) {
        notice.encode(&mut self.unsent);
    }

    /// Errors are left to the reader, which must first see whether the other end said goodbye.
    pub(super) fn flush(&mut self) {
        if !self.unsent.is_empty()
            && let Ok(len) = self.socket.write(&self.unsent)
        {
            self.unsent.drain(..len);
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.flush();
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Links to `rank` within `limit`, and reads until the link ends.
pub(super) async fn dial(detector: Arc<Detector>, rank: usize, limit: Duration) {
    let address = detector.roster.addresses[rank];
    let greeting = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(&own_hello(&detector)).await?;
        if read_hello(&detector, &mut stream).await? != rank {
            return Err(wire::malformed("another rank answered"));
        }
        Ok(split(stream, Vec::new())?)
    };
    match background::within(limit, "an answer", greeting).await {
        Ok((stream, outbox)) => read(&detector, stream, outbox, rank, true).await,
        Err(error) if shows_absence(&error) => detector.handle(Event::Refused),
        Err(error) => {
            let own = detector.roster.rank;
            let subject = format!("rank {rank} cannot be reached from rank {own} at {address}");
            detector.handle(Event::Unreachable(wire::about(subject, &error)));
        }
    }
}

/// Takes a link from another rank, and reads until it ends. An unknown client is dropped.
pub(super) async fn answer(detector: Arc<Detector>, mut stream: TcpStream) {
    let greeting = async {
        let rank = read_hello(&detector, &mut stream).await?;
        // The answer waits in the outbox, so that no rank is answered and then not told of a goodbye.
        Ok((rank, split(stream, own_hello(&detector))?))
    };
    match background::within(detector.roster.join_limit, "a greeting", greeting).await {
        Ok((rank, (stream, outbox))) => read(&detector, stream, outbox, rank, false).await,
        Err(error) => {
            tracing::debug!(%error, "dropped an unknown client at the failure detector's port")
        }
    }
}

async fn read(
    detector: &Detector,
    stream: TcpStream,
    outbox: Outbox,
    rank: usize,
    is_dialled: bool,
) {
    let link = detector.add(outbox, rank, is_dialled);
    let mut stream = BufReader::with_capacity(512, stream);
    while let Ok(body) = read_frame::<2>(&mut stream, usize::MAX).await {
        let broken = |error| Notice::Failed(wire::about(format_args!("rank {rank}"), &error));
        detector.handle(Event::Heard(
            link,
            Notice::decode(&body).unwrap_or_else(broken),
        ));
    }
    detector.handle(Event::Broke(link));
}

fn own_hello(detector: &Detector) -> Vec<u8> {
    let (group, rank) = (detector.roster.group, detector.roster.rank);
    Hello { group, rank }.encode()
}

async fn read_hello(detector: &Detector, stream: &mut TcpStream) -> Result<usize> {
    let mut bytes = [0; Hello::LEN];
    stream.read_exact(&mut bytes).await?;
    let Hello { group, rank } = Hello::decode(&bytes)?;
    if group != detector.roster.group || rank >= detector.roster.addresses.len() {
        return Err(wire::malformed("it belongs to another group"));
    }
    Ok(rank)
}

fn split(stream: TcpStream, unsent: Vec<u8>) -> io::Result<(TcpStream, Outbox)> {
    stream.set_nodelay(true)?;
    let socket = stream.into_std()?;
    let stream = TcpStream::from_std(socket.try_clone()?)?;
    Ok((stream, Outbox { socket, unsent }))
}

/// Whether the rank's host answered, and the rank did not. Something else may have its port by now.
fn shows_absence(error: &Error) -> bool {
    let code = error.code().map(io::Error::from_raw_os_error);
    let is_hang_up = code.is_none_or(|code| {
        matches!(
            code.kind(),
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
        )
    });
    match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::InvalidData => true,
        ErrorKind::ConnectionLost => is_hang_up,
        _ => false,
    }
}
