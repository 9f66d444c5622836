//! A group is `Clone`, `Send` and `Sync`, and its futures are `Send`. Compiling this is the test.

#![allow(dead_code, reason = "nothing here has to run")]

use fabric_async::Result;
use fabric_async::job::{Group, GroupBuilder, Reduction};

fn handles_are_shareable(
    handles: (Group, GroupBuilder),
) -> impl Clone + Send + Sync + std::fmt::Debug {
    handles
}

/// An `async` block is `Send` only if all that it awaits is.
fn futures_are_send(builder: GroupBuilder) -> impl Future<Output = Result<()>> + Send {
    let alone = |own| async { Result::Ok(vec![own]) };
    async move {
        builder.join_at(0, 1, "").await?;
        builder.join_with(0, 1, alone).await?;
        let group = Group::join().await?;
        group.barrier().await?;
        group.broadcast(&mut [0], 0).await?;
        group.all_gather(&[0]).await?;
        group.all_reduce(&mut [0], Reduction::Sum).await?;
        group.all_to_all_uneven(&[[0]]).await?;
        group.reduce(&[0], u8::max, 0).await?;
        group.recv_any::<u8>(0).await?;
        group.duplicate().await?.shrink().await?;
        group.send(0, 0, &[0]).await?;
        group.recv(0, 0, &mut [0]).await?;
        group.wait_on(0, group.failed()).await?;
        group.leave().await
    }
}
