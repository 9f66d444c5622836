//! Groups of ranks.

use fabric_async::Result;
use fabric_async::job::{Group, Reduction};

pub(crate) async fn join() -> Result<()> {
    // ANCHOR: join
    let group = Group::join().await?;
    let (rank, size) = (group.rank(), group.size());
    println!(
        "rank {rank} of {size}, number {} on its host",
        group.local_rank()
    );
    group.barrier().await?;
    group.leave().await?;
    // ANCHOR_END: join
    Ok(())
}

pub(crate) async fn collectives() -> Result<()> {
    on_three_ranks(async |group| {
        // ANCHOR: collectives
        let mut seed = [if group.rank() == 0 { 42_u64 } else { 0 }];
        group.broadcast(&mut seed, 0).await?;
        assert_eq!(seed, [42]);

        let ranks = group.all_gather(&[group.rank()]).await?;
        assert_eq!(ranks, Vec::from_iter(0..group.size()));

        let mut gradient = vec![0.5_f32; 1000];
        group.all_reduce(&mut gradient, Reduction::Sum).await?;
        assert_eq!(gradient[0], 0.5 * group.size() as f32);
        // ANCHOR_END: collectives
        Ok(())
    })
    .await
}

pub(crate) async fn links() -> Result<()> {
    on_three_ranks(async |group| {
        // ANCHOR: links
        let (rank, size) = (group.rank(), group.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        // A send does not wait for its receive, so every rank may begin with one.
        const TAG: u16 = 7;
        group.send(next, TAG, &[rank as f64; 1000]).await?;
        let mut row = [0.0; 1000];
        let len = group.recv(previous, TAG, &mut row).await?;
        assert_eq!(row[..len], [previous as f64; 1000]);
        // ANCHOR_END: links
        Ok(())
    })
    .await
}

pub(crate) async fn own_all_gather() -> Result<()> {
    let (rank, size) = (0, 1);
    let my_all_gather = |own: Vec<u8>| async { Result::Ok(vec![own]) };
    // ANCHOR: own_all_gather
    // `my_all_gather` takes this rank's bytes, and gives every rank's.
    let group = Group::builder()
        .join_with(rank, size, my_all_gather)
        .await?;
    // ANCHOR_END: own_all_gather
    assert_eq!(group.size(), size);
    group.leave().await
}

pub(crate) async fn on_three_ranks(work: impl AsyncFn(&Group) -> Result<()>) -> Result<()> {
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let run = async |rank| {
        let group = Group::builder().join_at(rank, 3, address).await?;
        work(&group).await?;
        group.leave().await
    };
    tokio::try_join!(run(0), run(1), run(2)).map(drop)
}
