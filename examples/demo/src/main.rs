//! Runs a service and a paged transfer between two processes on this host, each beside Tokio TCP.

use std::io::{self, BufRead};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::transfer::{Pages, Pool, RemoteLease, Session, SessionListener};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const CALLS: u32 = 20_000;
const PAGE_SIZE: usize = 32 << 10;
const PAGES: usize = 2048;
const TRANSFERS: u32 = 8;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let run = async {
        match std::env::args().nth(1).as_deref() {
            Some("server") => serve().await,
            _ => measure().await,
        }
    };
    tokio::time::timeout(Duration::from_secs(120), run).await?
}

async fn serve() -> io::Result<()> {
    let tcp = TcpListener::bind("127.0.0.1:0").await?;
    let fabric = FabricListener::bind("127.0.0.1:0").await?;
    let sessions = SessionListener::bind("127.0.0.1:0").await?;
    println!(
        "{} {} {}",
        tcp.local_addr()?,
        fabric.local_addr()?,
        sessions.local_addr()
    );

    let (mut socket, _) = tcp.accept().await?;
    socket.set_nodelay(true)?;
    answer(&mut socket).await?;
    answer(&mut fabric.accept().await?.0).await?;

    let mut pages = scattered_pages().await?;
    for round in 0..=TRANSFERS {
        for page in 0..PAGES {
            socket.read_exact(pages.page_mut(0, page)?).await?;
        }
        check(&pages, round)?;
        socket.write_u8(0).await?;
    }
    let session = sessions.accept().await?;
    for round in 0..=TRANSFERS {
        // The client may write the pages until the lease gives them back.
        let lease = session.lease(pages);
        session.send(&lease.remote()?.to_bytes()).await?;
        pages = lease.await?;
        check(&pages, round)?;
    }
    session.closed().await;
    Ok(())
}

async fn measure() -> io::Result<()> {
    let mut server = Command::new(std::env::current_exe()?)
        .arg("server")
        .stdout(Stdio::piped())
        .spawn()?;
    let mut line = String::new();
    io::BufReader::new(server.stdout.take().expect("it is piped")).read_line(&mut line)?;
    let [tcp, fabric, sessions] = Vec::from_iter(line.split_whitespace())[..] else {
        return Err(io::Error::other("the server did not start"));
    };

    println!("A service that answers calls of 64 bytes. The code is the same for both streams.");
    let mut socket = TcpStream::connect(tcp).await?;
    socket.set_nodelay(true)?;
    println!(
        "  {:<32} {:>6.1?} for a call",
        "tokio::net::TcpStream",
        call(&mut socket).await?
    );
    let mut stream = FabricStream::connect(fabric).await?;
    let name = format!("FabricStream, on {}", stream.transport());
    println!("  {name:<32} {:>6.1?} for a call", call(&mut stream).await?);

    println!("A KV cache of {PAGES} scattered pages of 32 KiB, moved to the other process.");
    let mut pages = scattered_pages().await?;
    let rate = transfer_rate(&mut pages, async |pages| {
        for page in 0..PAGES {
            socket.write_all(pages.page(0, page)?).await?;
        }
        socket.read_u8().await.map(drop)
    });
    println!(
        "  {:<32} {:>6.1} GB/s",
        "tokio::net::TcpStream",
        rate.await?
    );
    let session = Session::connect(sessions).await?;
    let rate = transfer_rate(&mut pages, async |pages| {
        let lease = RemoteLease::from_bytes(&session.recv().await?.unwrap_or_default())?;
        Ok(session.write(pages, lease).await?)
    });
    let name = format!("transfer::Session, on {}", stream.transport());
    println!("  {name:<32} {:>6.1} GB/s", rate.await?);

    session.close();
    // The session needs this thread in order to say goodbye.
    match tokio::task::spawn_blocking(move || server.wait()).await?? {
        status if status.success() => Ok(()),
        status => Err(io::Error::other(format!("the server ended with {status}"))),
    }
}

async fn answer(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    let mut request = [0; 64];
    for _ in 0..CALLS {
        stream.read_exact(&mut request).await?;
        stream.write_all(&request).await?;
    }
    Ok(())
}

/// Gives the mean time of a call.
async fn call(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Duration> {
    let (start, mut answer) = (Instant::now(), [0; 64]);
    for _ in 0..CALLS {
        stream.write_all(&[7; 64]).await?;
        stream.read_exact(&mut answer).await?;
    }
    Ok(start.elapsed() / CALLS)
}

/// Every other page of a pool, in reverse.
async fn scattered_pages() -> io::Result<Pages> {
    let pool = Pool::new(PAGE_SIZE, 2 * PAGES).await?;
    Ok(pool.try_take((0..PAGES).rev().map(|page| 2 * page))?)
}

/// Gives gigabytes a second. The first round is not timed, since it faults the pages in.
async fn transfer_rate(
    pages: &mut Pages,
    mut transfer: impl AsyncFnMut(&Pages) -> io::Result<()>,
) -> io::Result<f64> {
    let mut time = Duration::ZERO;
    for round in 0..=TRANSFERS {
        for page in 0..PAGES {
            pages.page_mut(0, page)?.fill(mark(page, round));
        }
        let start = Instant::now();
        transfer(pages).await?;
        time += start.elapsed() * round.min(1);
    }
    Ok((PAGES * PAGE_SIZE) as f64 * f64::from(TRANSFERS) / time.as_secs_f64() / 1e9)
}

fn check(pages: &Pages, round: u32) -> io::Result<()> {
    match (0..PAGES).find(|&page| {
        !pages
            .page(0, page)
            .is_ok_and(|bytes| bytes.ends_with(&[mark(page, round)]))
    }) {
        Some(page) => Err(io::Error::other(format!("page {page} is wrong"))),
        None => Ok(()),
    }
}

fn mark(page: usize, round: u32) -> u8 {
    (page + round as usize) as u8
}
