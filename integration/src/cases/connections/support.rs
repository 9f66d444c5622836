//! What the cases of this subject share.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::Context;
use fabric_async::{
    CompletionLevel, Connection, ConnectionBuilder, Domain, Error, ErrorKind, Listener,
    ReceiveBuffers, Request,
};
use futures::future::BoxFuture;
use tokio::sync::oneshot;

use crate::harness::{Link, Outcome, Row};

/// A time limit that is meant to run out.
pub(crate) const BRIEF: Duration = Duration::from_millis(50);

/// A listener, and a builder of its clients, on a domain each.
pub(super) async fn service(row: Row) -> anyhow::Result<(Listener, ConnectionBuilder)> {
    let listener = Link::on(row.domain()?).listen(row).await?;
    Ok((listener, Connection::builder().domain(&row.domain()?)))
}

/// The client's end and the server's.
pub(super) async fn connect_pair(
    listener: &Listener,
    client: &ConnectionBuilder,
) -> anyhow::Result<(Connection, Connection)> {
    let (a, (b, _)) = tokio::try_join!(client.connect(listener.local_addr()), listener.accept())?;
    Ok((a, b))
}

/// A `connect` that waits for its answer, and its request.
pub(super) async fn unanswered<'a>(
    listener: &Listener,
    client: &'a ConnectionBuilder,
) -> anyhow::Result<(BoxFuture<'a, fabric_async::Result<Connection>>, Request)> {
    let mut connecting = Box::pin(client.connect(listener.local_addr()));
    tokio::select! {
        request = listener.request() => Ok((connecting, request?)),
        made = &mut connecting => anyhow::bail!("nobody answered, yet it gave {made:?}"),
    }
}

pub(super) async fn pair(row: Row) -> anyhow::Result<(Connection, Connection)> {
    pair_with(row, |_| {}).await
}

pub(super) async fn pair_with(
    row: Row,
    adjust: impl Fn(&mut Link),
) -> anyhow::Result<(Connection, Connection)> {
    let (a, b) = row.pair_with(adjust).await?;
    Ok((a.connection().clone(), b.connection().clone()))
}

/// Proves that the two are ends of one working link.
pub(super) async fn exchange(a: &Connection, b: &Connection) -> Outcome {
    for (from, to) in [(a, b), (b, a)] {
        from.send("hello").await?;
        assert_eq!(to.recv().await?.as_deref(), Some(&b"hello"[..]));
    }
    Ok(())
}

/// A message that repeats its number. Every hundredth is too large to be injected.
pub(super) fn numbered(number: usize) -> Vec<u8> {
    let words = if number % 100 == 99 {
        600
    } else {
        1 + number % 8
    };
    (number as u64).to_le_bytes().repeat(words)
}

pub(super) async fn send_numbered(to: &Connection, count: usize) -> Outcome {
    for number in 0..count {
        to.send(numbered(number)).await?;
    }
    Ok(())
}

pub(super) async fn expect_numbered(from: &Connection, count: usize) -> Outcome {
    for number in 0..count {
        let message = from.recv().await?;
        let message = message.with_context(|| format!("only {number} of {count} came"))?;
        assert_eq!(*message, numbered(number));
    }
    Ok(())
}

pub(super) async fn expect_end(connection: &Connection) -> Outcome {
    assert_eq!(connection.recv().await?.as_deref(), None);
    Ok(())
}

/// Checks the error's kind and that its text has each of `parts`, also as an [`io::Error`].
#[track_caller]
pub(crate) fn assert_fails<T, E: Into<Error>>(
    result: Result<T, E>,
    kind: ErrorKind,
    parts: &[&dyn fmt::Display],
) -> Error {
    let Err(error) = result.map_err(Into::<Error>::into) else {
        panic!("it succeeded, but {kind:?} was expected");
    };
    assert_eq!(error.kind(), kind, "{error}");
    let converted = io::Error::from(error.clone());
    let expected = match kind {
        ErrorKind::NoLibrary | ErrorKind::NoProvider => io::ErrorKind::NotFound,
        ErrorKind::Unsupported => io::ErrorKind::Unsupported,
        ErrorKind::Cancelled | ErrorKind::Other => io::ErrorKind::Other,
        ErrorKind::WouldBlock => io::ErrorKind::WouldBlock,
        ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
        ErrorKind::InvalidInput | ErrorKind::MessageTooLarge => io::ErrorKind::InvalidInput,
        ErrorKind::InvalidData => io::ErrorKind::InvalidData,
        ErrorKind::AddrInUse => io::ErrorKind::AddrInUse,
        ErrorKind::AddrNotAvailable => io::ErrorKind::AddrNotAvailable,
        ErrorKind::ConnectionRefused => io::ErrorKind::ConnectionRefused,
        ErrorKind::ConnectionLost => io::ErrorKind::ConnectionReset,
        ErrorKind::Closed => io::ErrorKind::NotConnected,
        ErrorKind::TimedOut => io::ErrorKind::TimedOut,
        _ => panic!("no io::ErrorKind is listed for {kind:?}"),
    };
    assert_eq!(converted.kind(), expected);
    for part in parts {
        let is_there = converted.to_string().contains(&part.to_string());
        assert!(is_there, "\"{part}\" is not in: {converted}");
    }
    error
}

/// How an error names a call and the row's provider.
pub(super) fn call_on(call: impl fmt::Display, row: Row) -> String {
    format!("{call} on {}: ", row.provider)
}

/// Waits for something that has no event of its own.
pub(crate) async fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// The directory in which the kernel describes the domain's thread.
pub(super) async fn thread_of(domain: &Domain) -> anyhow::Result<PathBuf> {
    let own = domain.spawn(async { std::fs::canonicalize("/proc/thread-self") });
    Ok(own.await??)
}

/// Keeps the domain's thread from its queues, until the result is dropped.
pub(crate) async fn block_thread_of(domain: &Domain) -> anyhow::Result<mpsc::Sender<()>> {
    let ((blocker, blocked), (start, started)) = (mpsc::channel(), oneshot::channel());
    domain.spawn(async move { (start.send(()), blocked.recv()) });
    started.await?;
    Ok(blocker)
}

/// A link whose reader posts no receive and makes no progress, until it is told to catch up.
pub(super) struct Stalled {
    pub(super) writer: Connection,
    reader: Connection,
    blocker: Option<mpsc::Sender<()>>,
}

impl Stalled {
    /// `limit` is the writer's time limit.
    pub(super) async fn new(row: Row, limit: Option<Duration>) -> anyhow::Result<Self> {
        let (mut writing, mut reading) = (Link::on(row.domain()?), Link::on(row.domain()?));
        writing.timeout = limit.unwrap_or(writing.timeout);
        reading.receives = ReceiveBuffers::caller_posted();
        let (writer, reader) = row.join(&writing, &reading).await?;
        reader.peer.ready().await?;

        let blocker = block_thread_of(reader.domain()).await?;
        Ok(Self {
            writer: writer.connection().clone(),
            reader: reader.connection().clone(),
            blocker: Some(blocker),
        })
    }

    /// Sends numbered messages until one would have to wait, and counts them.
    pub(super) fn fill_window(&self) -> usize {
        let is_refused = |&number: &usize| {
            let send = self.writer.send(numbered(number));
            let sent = send.completion(CompletionLevel::Delivered).try_detach();
            sent.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}"))
                .is_err()
        };
        (0..100_000).find(is_refused).expect("sends are bounded")
    }

    /// Lets the reader go on, and checks its next message.
    pub(super) async fn expect(&mut self, message: Option<&[u8]>) -> Outcome {
        self.blocker = None;
        let room = vec![0; message.map_or(0, <[u8]>::len) + 8];
        let received = self.reader.recv_into(room).await?;
        assert!(
            received.as_ref().map(|got| &got.buffer()[..]) == message,
            "another message came"
        );
        Ok(())
    }

    pub(super) async fn expect_numbered(&mut self, count: usize) -> Outcome {
        for number in 0..count {
            self.expect(Some(&numbered(number))).await?;
        }
        Ok(())
    }
}
