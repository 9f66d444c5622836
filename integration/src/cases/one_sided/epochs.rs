//! Epochs with several origins, cancellation, bad input and dropped ends.

use anyhow::{Context, ensure};
use fabric_async::Access;
use fabric_async::ErrorKind::{ConnectionLost, InvalidInput};
use fabric_async::job::{Landing, Origin, Protocol, Ready, Window};
use futures::future::try_join_all;

use super::{assert_fails, attempt, elements, round_trips, sample_of_protocols, two_ranks, window};
use crate::harness::{Outcome, Row, Suite, cases, grouped, on_each};

cases! {
    grouped => [
        every_rank_puts_into_every_window,
        neither_side_runs_ahead,
        cancelled_and_forgotten_calls_lose_nothing,
        bad_puts_are_refused_and_the_epoch_goes_on,
        each_end_learns_that_the_other_was_dropped,
    ],
    // verbs pins the pages for as long as they are registered.
    |row| grouped(row) && row.suite != Suite::Verbs => [a_dropped_window_gives_its_pages_back],
}

/// Each rank has a window with three origins, itself among them, and prepares its puts once.
async fn every_rank_puts_into_every_window(row: Row) -> Outcome {
    const SHARE: usize = 2000;
    let ranks = row.group(3).await?;
    let mut protocols = sample_of_protocols(&ranks[0]);
    for landing in [Landing::CqData, Landing::Counter] {
        protocols.push(Protocol::without_close(Ready::Tag, landing, 1)?);
    }
    protocols.retain(|protocol| protocol.check(ranks[0].domain().provider()).is_ok());
    for protocol in protocols {
        let ran = on_each(&ranks, |group| async move {
            let rank = group.rank();
            let window = Window::<u32>::builder(&group, 5, 3 * SHARE)
                .origins(0..3)
                .protocol(protocol);
            let origins = [0, 1, 2].map(|target| Origin::<u32>::builder(&group, 5, target));
            let origins = try_join_all(origins.iter().map(|origin| origin.open()));
            let (mut window, mut origins) = tokio::try_join!(window.open(), origins)?;
            let source = group
                .endpoint()
                .register(SHARE * 4, Access::empty())
                .await?;
            let puts = origins
                .iter()
                .map(|origin| origin.prepare(source.clone(), rank * SHARE));
            let puts = puts.collect::<Result<Vec<_>, _>>()?;

            for step in 0..2 + row.repeats(20) {
                source.copy_from(0, bytemuck::cast_slice(&elements(step * 3 + rank, SHARE)))?;
                let exposure = window.post();
                let epochs = origins.iter_mut().zip(&puts).map(async |(origin, put)| {
                    let mut epoch = origin.start().await?;
                    epoch.put_prepared(put)?;
                    epoch.complete().await
                });
                let epochs: Vec<_> = epochs.collect();
                (window, _) = tokio::try_join!(exposure.wait(), try_join_all(epochs))?;
                let expected = [0, 1, 2].map(|origin| elements(step * 3 + origin, SHARE));
                ensure!(*window == expected.concat(), "step {step} on rank {rank}");
            }
            Ok(())
        });
        ran.await.context(protocol)?;
    }
    Ok(())
}

async fn neither_side_runs_ahead(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    for protocol in sample_of_protocols(&ranks[0]) {
        let (mut origin, mut window) = window(&ranks, protocol, 1).await?;
        for value in 1..3 {
            round_trips(&ranks).await?;
            assert!(attempt(origin.start()).await.is_none(), "{protocol}");
            let mut exposure = window.post();
            let mut epoch = origin.start().await?;
            epoch.put_slice(&[value], 0)?;
            round_trips(&ranks).await?;
            assert!(attempt(exposure.landed()).await.is_none(), "{protocol}");
            epoch.complete().await?;
            window = exposure.wait().await?;
            assert_eq!(*window, [value]);
        }
    }
    Ok(())
}

async fn cancelled_and_forgotten_calls_lose_nothing(row: Row) -> Outcome {
    const LEN: usize = 50_000;
    let ranks = two_ranks(row).await?;
    for protocol in sample_of_protocols(&ranks[0]) {
        let (mut origin, mut window) = window(&ranks, protocol, LEN).await?;
        for step in 0..2 + row.repeats(20) {
            let data = elements(step, LEN);
            let mut exposure = window.post();
            while attempt(origin.start()).await.transpose()?.is_none() {}
            // Each start gives the same epoch, until one is completed.
            origin.start().await?.put_slice(&data[1..], 1)?;
            crate::harness::forget(origin.start().await?.complete());
            origin.start().await?.put_slice(&data[..1], 0)?;
            while attempt(origin.start().await?.complete())
                .await
                .transpose()?
                .is_none()
            {
                // The target may have its window back by now.
                let late = origin.start().await?.put_slice(&[0], 0);
                assert_fails(late, InvalidInput, "being completed");
                attempt(exposure.landed()).await.transpose()?;
            }
            while attempt(exposure.landed()).await.transpose()?.is_none() {}
            window = exposure.wait().await?;
            ensure!(*window == data, "step {step} of {protocol}");
        }
    }
    Ok(())
}

async fn bad_puts_are_refused_and_the_epoch_goes_on(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let protocol = Protocol::without_close(Ready::Tag, Landing::CqData, 2)?;
    let (other, _other_window) = window(&ranks, protocol, 4).await?;
    let (mut origin, window) = window(&ranks, protocol, 4).await?;
    let source = ranks[0].endpoint().register(8, Access::empty()).await?;
    assert_fails(
        origin.prepare(source.clone(), 3),
        InvalidInput,
        "do not fit",
    );
    let foreign = other.prepare(source, 0)?;

    let exposure = window.post();
    let mut epoch = origin.start().await?;
    assert_fails(
        epoch.put_slice(&[1; 5], 0),
        InvalidInput,
        "do not fit a window of 4",
    );
    assert_fails(
        epoch.put_slice(&[1], usize::MAX),
        InvalidInput,
        "do not fit",
    );
    assert_fails(
        epoch.put_slice(&[], 0),
        InvalidInput,
        "one or more elements",
    );
    assert_fails(epoch.put("seven b", 0), InvalidInput, "7 bytes are not");
    assert_fails(epoch.put_prepared(&foreign), InvalidInput, "another window");
    epoch.put(b"\x01\x01\x01\x01", 3)?;
    assert_fails(epoch.complete().await, InvalidInput, "needs 2 puts, not 1");

    let mut epoch = origin.start().await?;
    epoch.put_slice(&[5, 6], 0)?;
    // The target needs no more, so a third put would land in what it is reading.
    let window = exposure.wait().await?;
    assert_fails(epoch.put_slice(&[9], 2), InvalidInput, "allows 2 puts");
    epoch.complete().await?;
    assert_eq!(*window, [5, 6, 0, 0x0101_0101]);
    Ok(())
}

async fn a_dropped_window_gives_its_pages_back(row: Row) -> Outcome {
    const LEN: usize = 1 << 18;
    let ranks = two_ranks(row).await?;
    let protocol = Protocol::best(ranks[0].domain().provider())?;
    let (_origin, mut window) = window(&ranks, protocol, LEN).await?;
    window.fill(1);
    let start = window.as_mut_ptr().cast();
    let resident = || {
        let mut pages = vec![0_u8; 4 * LEN / 4096];
        // SAFETY: it only writes a byte for each page, and no page is smaller than that.
        let code = unsafe { libc::mincore(start, 4 * LEN, pages.as_mut_ptr()) };
        assert_eq!(code, 0);
        pages.iter().filter(|&&page| page & 1 == 1).count()
    };
    assert!(resident() > 0);
    drop(window);
    assert_eq!(resident(), 0, "the origin keeps only the addresses");
    Ok(())
}

async fn each_end_learns_that_the_other_was_dropped(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    let mut protocols = sample_of_protocols(&ranks[0]);
    let counted = Protocol::without_close(Ready::Tag, Landing::Counter, 1)?;
    protocols.extend(
        counted
            .check(ranks[0].domain().provider())
            .map(|()| counted),
    );
    for protocol in protocols {
        let (mut origin, window) = self::window(&ranks, protocol, 1).await?;
        let exposure = window.post();
        let mut epoch = origin.start().await?;
        epoch.put_slice(&[3], 0)?;
        epoch.complete().await?;
        drop(origin);
        let window = exposure.wait().await?;
        assert_eq!(*window, [3]);
        let dropped = "has dropped its end of window 0";
        assert_fails(window.post().wait().await, ConnectionLost, dropped);

        // The put meets a window that is gone, and must not break the link that the group shares.
        let (mut origin, window) = self::window(&ranks, protocol, 1).await?;
        let exposure = window.post();
        let mut epoch = origin.start().await?;
        drop(exposure);
        round_trips(&ranks).await?;
        epoch.put_slice(&[4], 0)?;
        epoch.complete().await.context(protocol)?;
        assert_fails(origin.start().await, ConnectionLost, dropped);
    }
    round_trips(&ranks).await
}
