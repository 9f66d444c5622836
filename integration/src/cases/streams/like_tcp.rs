//! However a stream is closed, its peer sees what it would see on a `TcpStream`.
//!
//! A child closes its ends in each way, over TCP, over the row's transport and as a plain client's server.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use fabric_async::net::{Channel, FabricStream};
use futures::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use self::Step::*;
use super::support::*;
use crate::harness::{Child, Outcome, Row, cases, forget, reliable, roles};

cases! {
    reliable => [every_way_to_close_agrees_with_tcp],
}

roles![close_in_every_way];

/// What the closing side is sent. To a channel it is two messages.
const REQUEST: &[u8] = b"FABCHN\x01\x00\x01\0\0\0a\x01\0\0\0b";
const MESSAGE_LEN: usize = 5;
const REPLY: &[u8] = b"last words";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    ReadAll,
    ReadPart,
    /// Waits for the request, and leaves it unread.
    Peek,
    Reply,
    Shutdown,
    // Each of the rest is a last step.
    Drop,
    DropReaderFirst,
    DropWriterFirst,
    Reset,
    Exit,
    /// Makes a channel, receives this many messages and drops it.
    DropChannel(usize),
}

/// What the other side does once it has sent the request.
#[derive(Clone, Copy, Debug)]
enum Observer {
    Reads,
    ShutsDownAndReads,
    /// It writes all the while, so the closing side must be one that leaves bytes unread anyway.
    Writes,
}

/// Linux reports a reset once, to the first call that meets it, so only the first failure has its kind.
#[derive(Debug, PartialEq)]
struct Seen {
    bytes: Vec<u8>,
    is_end_of_file_first: bool,
    first_failure: io::ErrorKind,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sized + 'static {
    async fn wait_for_bytes(&mut self) -> io::Result<usize>;
    fn halves(self) -> [Box<dyn Any>; 2];
    fn abort(self) -> io::Result<()>;
    async fn receive_and_drop(self, messages: usize) -> io::Result<()>;
}

impl Socket for TcpStream {
    async fn wait_for_bytes(&mut self) -> io::Result<usize> {
        self.peek(&mut [0]).await
    }

    fn halves(self) -> [Box<dyn Any>; 2] {
        let (reader, writer) = self.into_split();
        [Box::new(reader), Box::new(writer)]
    }

    fn abort(self) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_socket_linger(
            &self,
            Some(Duration::ZERO),
        )?)
    }

    async fn receive_and_drop(mut self, messages: usize) -> io::Result<()> {
        let len = REQUEST.len() - (2 - messages) * MESSAGE_LEN;
        self.read_exact(&mut vec![0; len]).await.map(drop)
    }
}

impl Socket for FabricStream {
    async fn wait_for_bytes(&mut self) -> io::Result<usize> {
        self.peek(&mut [0]).await
    }

    fn halves(self) -> [Box<dyn Any>; 2] {
        let (reader, writer) = self.into_split();
        [Box::new(reader), Box::new(writer)]
    }

    fn abort(self) -> io::Result<()> {
        self.reset("on purpose");
        Ok(())
    }

    async fn receive_and_drop(self, messages: usize) -> io::Result<()> {
        let mut channel = Channel::new(self);
        for _ in 0..messages {
            channel.recv().await?;
        }
        Ok(())
    }
}

fn scenarios() -> Vec<(Vec<Step>, Observer)> {
    let mut scripts = vec![vec![DropChannel(1)], vec![DropChannel(2)]];
    for first in [ReadAll, ReadPart, Peek] {
        for last in [Drop, Exit] {
            scripts.extend([vec![first, Reply, last], vec![first, Reply, Shutdown, last]]);
        }
        scripts.extend([DropReaderFirst, DropWriterFirst].map(|last| vec![first, Reply, last]));
    }
    scripts.extend([vec![ReadAll, Reset], vec![ReadAll, Reply, Shutdown, Reset]]);
    let observers = |script: &[Step]| match script {
        [Peek, ..] | [.., Reset] => vec![Observer::Reads, Observer::Writes],
        [_, Reply, Drop | Exit] => vec![Observer::Reads, Observer::ShutsDownAndReads],
        _ => vec![Observer::Reads],
    };
    let with_observers = |script: Vec<Step>| {
        (observers(&script).into_iter()).map(move |observer| (script.clone(), observer))
    };
    scripts.into_iter().flat_map(with_observers).collect()
}

async fn play(mut socket: impl Socket, script: &[Step]) -> io::Result<()> {
    let (last, steps) = script.split_last().expect("a script has steps");
    for step in steps {
        match step {
            ReadAll => _ = socket.read_exact(&mut [0; REQUEST.len()]).await?,
            ReadPart => _ = socket.read_u8().await?,
            Peek => _ = socket.wait_for_bytes().await?,
            Reply => socket.write_all(REPLY).await.and(socket.flush().await)?,
            Shutdown => socket.shutdown().await?,
            _ => unreachable!("{step:?} is a last step"),
        }
    }
    match *last {
        Drop => drop(socket),
        DropReaderFirst => socket.halves().into_iter().for_each(drop),
        DropWriterFirst => socket.halves().into_iter().rev().for_each(drop),
        Reset => socket.abort()?,
        Exit => forget(socket),
        DropChannel(messages) => socket.receive_and_drop(messages).await?,
        _ => unreachable!("{last:?} is no last step"),
    }
    Ok(())
}

async fn close_in_every_way(row: Row) -> Outcome {
    let tcp = TcpListener::bind(row.any_port()).await?;
    let ours = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    println!("{}\n{}", tcp.local_addr()?, ours.local_addr()?);
    for (script, _) in scenarios() {
        play(tcp.accept().await?.0, &script).await?;
        for _each_transport in 0..2 {
            play(ours.accept().await?.0, &script).await?;
            println!("played");
        }
    }
    std::process::exit(0)
}

async fn observe(mut socket: impl Socket, observer: Observer) -> io::Result<Seen> {
    let write_until_it_fails = async |socket: &mut (dyn AsyncWrite + Unpin + Send)| loop {
        match socket.write_all(b"more").await {
            Ok(()) => tokio::time::sleep(BRIEF).await,
            Err(error) => break error.kind(),
        }
    };
    let mut bytes = Vec::new();
    if let Observer::Writes = observer {
        let first_failure = write_until_it_fails(&mut socket).await;
        let _ = socket.read_to_end(&mut bytes).await;
        return Ok(Seen {
            bytes,
            is_end_of_file_first: false,
            first_failure,
        });
    }
    let read = socket.read_to_end(&mut bytes).await;
    let of_writing = write_until_it_fails(&mut socket).await;
    Ok(Seen {
        bytes,
        is_end_of_file_first: read.is_ok(),
        first_failure: read.map_or_else(|error| error.kind(), |_| of_writing),
    })
}

/// Sends the request, and watches from then on.
async fn begin(
    mut socket: impl Socket,
    observer: Observer,
) -> io::Result<impl Future<Output = io::Result<Seen>> + 'static> {
    socket.write_all(REQUEST).await?;
    if let Observer::ShutsDownAndReads = observer {
        // It may be the first to report the peer's reset, which a read does too.
        let _ = socket.shutdown().await;
    }
    Ok(observe(socket, observer))
}

async fn every_way_to_close_agrees_with_tcp(row: Row) -> Outcome {
    let mut child = Child::start(row, "close_in_every_way")?;
    let tcp: SocketAddr = child.read_line().await?.parse()?;
    let ours: SocketAddr = child.read_line().await?.parse()?;
    let (client, mut comparisons) = (client(row)?, Vec::new());
    for (script, observer) in scenarios() {
        let on_tcp = begin(TcpStream::connect(tcp).await?, observer).await?;
        let on_row = begin(client.connect(ours).await?, observer).await?;
        child.read_line().await?;
        let on_plain = begin(TcpStream::connect(ours).await?, observer).await?;
        child.read_line().await?;
        comparisons.push(async move {
            let (on_tcp, on_row, on_plain) = tokio::try_join!(on_tcp, on_row, on_plain)?;
            assert_eq!(on_row, on_tcp, "{script:?}, seen by one that {observer:?}");
            assert_eq!(
                on_plain, on_tcp,
                "plain: {script:?}, seen by one that {observer:?}"
            );
            io::Result::Ok(on_tcp.is_end_of_file_first)
        });
    }
    let ends = try_join_all(comparisons).await?;
    assert!(ends.contains(&true) && ends.contains(&false));
    child.finish().await
}
