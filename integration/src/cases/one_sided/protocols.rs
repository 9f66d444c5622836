//! The book's table of epochs is true: each protocol moves checked data, or is refused.

use anyhow::{Context, ensure};
use fabric_async::job::{Group, Landing, Origin, Protocol, Ready, Window};
use fabric_async::{Access, Capabilities, ErrorKind};

use super::{assert_fails, elements, two_ranks, window};
use crate::harness::{Outcome, Row, cases, grouped, join_all};

cases! {
    grouped => [each_works_or_is_refused_as_the_book_says, the_default_is_what_the_book_says],
    needs_other_domains => [order_works_on_a_domain_without_atomics],
}

const TABLE: &str = include_str!("../../../../book/src/tables/epochs.md");
const WITHOUT_ATOMICS: &str = ", without atomics";

/// The lengths of each epoch's puts. Large ones come before small ones, which could overtake them.
const EPOCHS: [&[usize]; 5] = [
    &[1],
    &[],
    &[70_001, 3, 1025, 1],
    &[5; 300],
    &[17, 300_000, 2],
];
const FIXED_EPOCHS: [&[usize]; 3] = [&[70_001, 3, 1], &[1, 1, 1], &[17, 300_000, 2]];
const LEN: usize = 300_100;

fn cell(row: &Row, landing: Landing) -> &'static str {
    row.cell(TABLE, &format!("`{landing}`"))
}

fn needs_other_domains(row: &Row) -> bool {
    grouped(row) && cell(row, Landing::Order).ends_with(WITHOUT_ATOMICS)
}

/// Whether a cell lists this way of being ready.
fn lists(cell: &str, ready: Ready) -> bool {
    match cell {
        "all" => true,
        "no" => false,
        names => {
            (names.split(", ")).any(|name| name.parse::<Ready>().expect("it is a name") == ready)
        }
    }
}

/// The 27, and the six that have no close.
fn all() -> impl Iterator<Item = Protocol> {
    let fixed = [Ready::Am, Ready::Tag, Ready::Atomic]
        .into_iter()
        .flat_map(|ready| {
            [Landing::CqData, Landing::Counter]
                .map(|landing| Protocol::without_close(ready, landing, 3))
        });
    Protocol::all().chain(fixed.map(Result::unwrap))
}

async fn each_works_or_is_refused_as_the_book_says(row: Row) -> Outcome {
    let ranks = two_ranks(row).await?;
    for protocol in all() {
        let cell = cell(&row, protocol.landing());
        let works = !cell.ends_with(WITHOUT_ATOMICS) && lists(cell, protocol.ready());
        check(&ranks, protocol, works).await?;
    }
    Ok(())
}

async fn order_works_on_a_domain_without_atomics(row: Row) -> Outcome {
    let domain = row
        .domain_builder()
        .capabilities(Capabilities::RMA | Capabilities::TAGGED);
    let builders =
        [domain.build()?, domain.build()?].map(|domain| Group::builder().domain(&domain));
    let ranks: [Group; 2] = join_all(builders.into())
        .await?
        .try_into()
        .expect("there are two");
    let cell = cell(&row, Landing::Order).trim_end_matches(WITHOUT_ATOMICS);
    for protocol in all().filter(|protocol| protocol.landing() == Landing::Order) {
        check(&ranks, protocol, lists(cell, protocol.ready())).await?;
    }
    Ok(())
}

async fn the_default_is_what_the_book_says(row: Row) -> Outcome {
    let ranks = row.group(1).await?;
    let window = Window::<u8>::builder(&ranks[0], 0, 1).open().await?;
    assert_eq!(window.protocol().to_string(), row.cell(TABLE, "Default"));
    // With no origins there is nothing to wait for.
    assert_eq!(*window.post().wait().await?, [0]);
    Ok(())
}

async fn check(ranks: &[Group; 2], protocol: Protocol, works: bool) -> Outcome {
    if !works {
        let builder = Window::<u32>::builder(&ranks[1], 0, 1).origins([0]);
        let provider = ranks[1].domain().provider().name();
        let reason = format!("{protocol} does not work on this {provider} domain: it needs");
        assert_fails(
            builder.protocol(protocol).open().await,
            ErrorKind::Unsupported,
            &reason,
        );
        return Ok(());
    }
    let moved = async {
        let (origin, window) = window(ranks, protocol, LEN).await?;
        assert_eq!((origin.protocol(), origin.window_len()), (protocol, LEN));
        let epochs = protocol.fixed_puts().map_or(&EPOCHS[..], |_| &FIXED_EPOCHS);
        // In another task, so that the target looks as soon as it may.
        let putting = tokio::spawn(put_all(ranks[0].clone(), origin, epochs));
        tokio::try_join!(check_all(window, epochs), async { putting.await? })
    };
    moved.await.map(drop).context(protocol)
}

async fn put_all(group: Group, mut origin: Origin<u32>, epochs: &[&[usize]]) -> Outcome {
    let source = group.endpoint().register(LEN * 4, Access::empty()).await?;
    for (seed, lens) in epochs.iter().enumerate() {
        let data = elements(seed, lens.iter().sum());
        source.copy_from(0, bytemuck::cast_slice(&data))?;
        let mut at = 0;
        let mut prepared = Vec::new();
        for &len in *lens {
            prepared.push((
                at..at + len,
                origin.prepare(source.slice(at * 4..(at + len) * 4)?, at)?,
            ));
            at += len;
        }
        let mut epoch = origin.start().await?;
        for (number, (range, put)) in prepared.into_iter().enumerate() {
            match number % 2 {
                0 => epoch.put_prepared(&put)?,
                _ => epoch.put_slice(&data[range.clone()], range.start)?,
            }
        }
        epoch.complete().await?;
    }
    Ok(())
}

async fn check_all(mut window: Window<u32>, epochs: &[&[usize]]) -> Outcome {
    for (seed, lens) in epochs.iter().enumerate() {
        let expected = elements(seed, lens.iter().sum());
        window[expected.len()] = 7;
        window = window.post().wait().await?;
        // The end of a large put lands last.
        let (put, rest) = window.split_at(expected.len());
        let is_whole = put.chunks(1024).rev().eq(expected.chunks(1024).rev());
        ensure!(is_whole && rest[0] == 7, "epoch {seed} is wrong");
    }
    Ok(())
}
