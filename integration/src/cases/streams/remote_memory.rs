//! Reads and writes of the peer's memory, beside a stream's bytes.

use fabric_async::{Access, CompletionLevel, ErrorKind, RemoteRegion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::support::*;
use crate::harness::{Outcome, Row, cases};

cases! {
    fabric => [each_side_reaches_the_memory_of_the_other],
    socket => [the_socket_has_no_remote_memory],
}

async fn each_side_reaches_the_memory_of_the_other(row: Row) -> Outcome {
    let (mut a, mut b) = pair(row).await?;
    let [before, after] = [1, 2].map(|seed| pattern(seed, 300 * KIB));
    for _ in 0..2 {
        let region = a.link().register(before.len(), Access::READ_WRITE).await?;
        region.copy_from(0, &before)?;
        a.write_all(&region.remote().to_bytes()).await?;

        let mut handle = [0; RemoteRegion::ENCODED_LEN];
        b.read_exact(&mut handle).await?;
        let (remote, peer) = (RemoteRegion::from_bytes(&handle)?, b.link().peer()?);
        assert_same(&peer.read(vec![0; before.len()], remote).await?, &before);
        peer.write(after.clone(), remote)
            .completion(CompletionLevel::Delivered)
            .await?;
        exchange(&mut b, &mut a).await?;
        assert_same(&region.to_vec(), &after);
        (a, b) = (b, a);
    }
    Ok(())
}

async fn the_socket_has_no_remote_memory(row: Row) -> Outcome {
    let (a, _b) = pair(row).await?;
    let (kind, reason) = (ErrorKind::Unsupported, "no remote memory access");
    assert_fails(a.link().peer(), kind, &[&reason]);
    assert_fails(a.link().register(1, Access::READ).await, kind, &[&reason]);
    Ok(())
}
