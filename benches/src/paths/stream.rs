//! A byte stream: Tokio's `TcpStream`, which is what a service has without libfabric, or ours.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::{Side, service};
use crate::case::{BLANK, Case, MIN_RECEIVE_SIZE, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

pub(super) async fn over_tcp(case: Case, side: Side) -> Result<(Samples, Side, impl Send)> {
    let stream = connect(&side).await?;
    // One read may bring many small messages, as in any real service. Large reads bypass this.
    let mut stream = BufReader::with_capacity(MIN_RECEIVE_SIZE, stream);
    let samples = measure(&case, &side, &mut stream)
        .await?
        .finish("kernel TCP");
    Ok((samples, side, stream))
}

pub(super) async fn over_fabric(case: Case, side: Side) -> Result<(Samples, Side, impl Send)> {
    let mut stream = service::stream(&case, &side).await?;
    let meter = measure(&case, &side, &mut stream).await?;
    Ok((
        meter.finish(&service::describe(stream.link())),
        side,
        stream,
    ))
}

pub(crate) async fn connect(side: &Side) -> Result<TcpStream> {
    let stream = match side.role {
        Role::Initiator => TcpStream::connect(side.control.recv::<SocketAddr>()?).await,
        Role::Target => listen(side).await?.accept().await.map(|(stream, _)| stream),
    };
    let stream = stream.context("cannot make the TCP connection")?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Listens on TCP, and tells the initiator where.
pub(super) async fn listen(side: &Side) -> Result<TcpListener> {
    let listener = TcpListener::bind((side.source, 0)).await?;
    side.control.send(&listener.local_addr()?)?;
    Ok(listener)
}

async fn measure(
    case: &Case,
    side: &Side,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<Meter> {
    let ((sends, send_size), (_, receive_size)) = case.traffic(side.role);
    let outgoing = vec![vec![PAYLOAD; send_size]; sends];
    let mut incoming = vec![vec![BLANK; receive_size]; case.receive_buffers(side.role).0];
    let mut turn = 0;
    let mut next = |count| {
        turn += 1;
        turn % count
    };
    let mut meter = Meter::new(case, side.role);

    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            if side.role == Role::Target {
                for _ in 0..case.window() {
                    let slot = next(incoming.len());
                    stream.read_exact(&mut incoming[slot]).await?;
                }
            }
            for message in &outgoing {
                stream.write_all(message).await?;
            }
            if side.role == Role::Initiator {
                let slot = next(incoming.len());
                stream.read_exact(&mut incoming[slot]).await?;
                meter.lap();
            }
        }
    }
    Ok(meter)
}
