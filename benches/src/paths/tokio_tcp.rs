//! What a service has without libfabric: a task on Tokio's default runtime, with a `TcpStream`.

use std::net::{self, SocketAddr};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

use super::Side;
use crate::case::{BLANK, Case, MIN_RECEIVE_SIZE, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

pub(super) fn run(case: Case, side: Side) -> Result<Samples> {
    let stream = connect(&side).context("cannot make the TCP connection")?;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    let runtime = Runtime::new()?;
    // A spawned task runs on the worker that polls the sockets; `block_on` would add a thread hop.
    runtime.block_on(runtime.spawn(measure(case, side, stream)))?
}

fn connect(side: &Side) -> Result<net::TcpStream> {
    Ok(match side.role {
        Role::Initiator => net::TcpStream::connect(side.control.recv::<SocketAddr>()?)?,
        Role::Target => {
            let listener = net::TcpListener::bind((side.source, 0))?;
            side.control.send(&listener.local_addr()?)?;
            listener.accept()?.0
        }
    })
}

async fn measure(case: Case, side: Side, stream: net::TcpStream) -> Result<Samples> {
    // One read may bring many small messages, as in any real service. Large reads bypass this.
    let mut stream = BufReader::with_capacity(MIN_RECEIVE_SIZE, TcpStream::from_std(stream)?);
    let (window, reply) = ((case.window(), case.size), (1, case.reply_size()));
    let ((sends, send_size), (_, receive_size)) = match side.role {
        Role::Initiator => (window, reply),
        Role::Target => (reply, window),
    };
    let outgoing = vec![vec![PAYLOAD; send_size]; sends];
    let mut incoming = vec![vec![BLANK; receive_size]; case.receives(side.role).0];
    let mut turn = 0;
    let mut next = |count| {
        turn += 1;
        turn % count
    };
    let mut meter = Meter::new(&case, side.role);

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
    let samples = meter.finish("kernel TCP");
    side.control.barrier()?;
    Ok(samples)
}
