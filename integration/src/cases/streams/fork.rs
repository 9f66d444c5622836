//! A forked child can neither use nor harm the streams and listeners that it inherits.

use anyhow::ensure;
use fabric_async::net::{Channel, FabricListener};
use futures::FutureExt;
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::apart::{alone, cases_apart};
use super::support::*;
use crate::harness::{Outcome, Row};

cases_apart! {
    each_carrier, alone => [a_forked_child_fails_at_once_and_harms_no_stream],
}

fn fails_at_once<T>(call: impl Future<Output = std::io::Result<T>>) -> bool {
    matches!(call.now_or_never(), Some(Err(error)) if error.to_string().contains("fork"))
}

async fn a_forked_child_fails_at_once_and_harms_no_stream(row: Row) -> Outcome {
    let listener = server(row)?.plain_tcp(AMPLE).bind(row.any_port()).await?;
    let (client, address) = (client(row)?, listener.local_addr()?);
    let (mut a, mut b) = connect_pair(&listener, &client).await?;
    let (c, d) = connect_pair(&listener, &client).await?;
    let (mut c, mut d) = (Channel::new(c), Channel::new(d));
    c.send(pattern(1, MIB / 2)).await?;
    let mut tcp = TcpStream::connect(address).await?;
    tcp.write_all(b"hello").await?;
    let (mut plain, _) = listener.accept().await?;

    // SAFETY: the child makes only calls that are meant to be safe after a fork, and then exits.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let failures = [
            fails_at_once(a.write(b"x")),
            fails_at_once(b.read(&mut [0])),
            fails_at_once(a.shutdown()),
            fails_at_once(c.send("x")),
            fails_at_once(d.recv()),
            fails_at_once(plain.read(&mut [0])),
            fails_at_once(listener.accept()),
            fails_at_once(client.connect(address)),
            fails_at_once(FabricListener::bind(row.any_port())),
        ];
        a.reset("by the child");
        drop((b.into_split(), c, d, plain.into_split(), listener));
        std::process::exit(
            (1..)
                .zip(failures)
                .find(|(_, fails)| !fails)
                .map_or(0, |(call, _)| call),
        );
    };
    let status =
        waitpid(Some(child), WaitOptions::empty())?.map(|(_, status)| status.exit_status());
    ensure!(status == Some(Some(0)), "the child ended with {status:?}");

    exchange(&mut a, &mut b).await?;
    expect_message(&mut d, &pattern(1, MIB / 2)).await?;
    plain.read_exact(&mut [0; 5]).await?;
    pass(&mut plain, &mut tcp, KIB).await?;
    pass(&mut tcp, &mut plain, KIB).await?;
    let (mut e, mut f) = connect_pair(&listener, &client).await?;
    exchange(&mut e, &mut f).await
}
