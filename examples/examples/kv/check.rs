//! Reads a few keys while they are being replaced and deleted, and checks every value.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;

use crate::client::{Client, Path};

const KEYS: u64 = 3;
const WRITERS: u64 = 2;
const READERS: u64 = 3;
/// A value is its key's number and its stamp, repeated.
const UNIT: usize = 16;
const SIZES: [usize; 4] = [UNIT, 128 << 10, 256 << 10, 512 << 10];

/// Any number of clients can run this at once, on the same keys. Each writer writes `rounds` times.
pub(crate) async fn check(client: Client, rounds: u64) -> Result<()> {
    let link = client.link();
    // So that no two writers, here or elsewhere, write the same value.
    let stamps = |writer: u64| link.id().wrapping_add(writer << 32);
    let writers = (0..WRITERS).map(|writer| write(client.clone(), stamps(writer), rounds));
    let readers = (0..READERS).map(|reader| read(client.clone(), reader, 2 * rounds));
    let (_, paths) = tokio::try_join!(try_join_all(writers), try_join_all(readers))?;

    let count = |path| paths.iter().flatten().filter(|one| **one == path).count();
    let (by_rma, by_rpc) = (count(Path::Rma), count(Path::Rpc));
    let transport = link.transport();
    println!("{transport}: {by_rma} values by RMA and {by_rpc} by RPC, all whole");
    ensure!(client.link().id() == link.id(), "the link broke meanwhile");
    Ok(())
}

async fn write(mut client: Client, first_stamp: u64, rounds: u64) -> Result<()> {
    for stamp in (0..rounds).map(|round| first_stamp.wrapping_add(round)) {
        let key = stamp % KEYS;
        if stamp % 5 == 0 {
            client.delete(&name(key)).await?;
        }
        client.put(&name(key), value(key, stamp)).await?;
    }
    Ok(())
}

/// Gives how each value came.
async fn read(mut client: Client, first_key: u64, rounds: u64) -> Result<Vec<Path>> {
    let mut paths = Vec::new();
    for key in (first_key..)
        .map(|number| number % KEYS)
        .take(rounds as usize)
    {
        if let Some((found, path)) = client.get(&name(key)).await? {
            let stamp = found.last_chunk().context("a value is cut short")?;
            let expected = value(key, u64::from_le_bytes(*stamp));
            ensure!(
                found == expected,
                "a value that came by {path} is torn, or another key's"
            );
            paths.push(path);
        }
    }
    Ok(paths)
}

fn name(key: u64) -> String {
    format!("check/{key}")
}

fn value(key: u64, stamp: u64) -> Bytes {
    let size = SIZES[stamp as usize % SIZES.len()];
    let unit = [key, stamp].map(u64::to_le_bytes).concat();
    unit.repeat(size / UNIT).into()
}
