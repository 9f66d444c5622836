//! Atomics, against a model.

use std::any::type_name;
use std::sync::atomic::Ordering;

use bytemuck::{cast_slice, cast_slice_mut};
use fabric_async::AtomicCall::{self, Apply, Compare, Fetch, Load};
use fabric_async::ErrorKind::{
    Closed, InvalidInput, MessageTooLarge, PermissionDenied, Unsupported,
};
use fabric_async::{Access, AtomicOp, CompareOp, Peer, Policy, Region, RemoteAtomic, Result};
use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};

use super::model::{self, Number};
use super::{TABLE, assert_fails, exposed, has_atomics};
use crate::harness::{End, Link, Outcome, Row, cases, connected, rma};

cases! {
    rma => [every_atomic_matches_the_model_or_is_refused],
    has_atomics => [floats_are_exchanged_by_their_bits, limits_are_reachable_and_enforced_locally, concurrent_adders_lose_nothing, a_sleeper_sees_a_word_reach_its_threshold],
}

/// One call of each form, among those that every provider has.
const FORMS: [AtomicCall; 4] = [
    Load,
    Apply(AtomicOp::Write),
    Fetch(AtomicOp::Sum),
    Compare(CompareOp::Equal),
];

async fn floats_are_exchanged_by_their_bits(row: Row) -> Outcome {
    let (a, _b, region) = exposed(row, 8).await?;
    let (target, bits) = (a.peer.atomic::<f64>(region.remote()), region.atomic_u64(0)?);
    bits.store((-0.0_f64).to_bits(), Ordering::SeqCst);
    assert!(target.compare_exchange(0.0, 1.0).await?.is_err());
    assert!(target.compare_exchange(-0.0, f64::NAN).await?.is_ok());
    assert!(target.compare_exchange(f64::NAN, 2.0).await?.is_ok());
    assert_eq!(f64::from_bits(bits.load(Ordering::SeqCst)), 2.0);
    Ok(())
}

async fn a_sleeper_sees_a_word_reach_its_threshold(row: Row) -> Outcome {
    let target = row.domain_builder().policy(Policy::Sleeping).build()?;
    let (a, b) = row
        .join(&Link::on(row.domain()?), &Link::on(target))
        .await?;
    let region = b.register(16, Access::READ_WRITE).await?;
    let word = a.peer.atomic::<u64>(region.remote().slice(8..)?);
    assert_fails(region.wait_u64(4, 0).await, InvalidInput);

    // Unlike this task, the set is not polled again unless the wait itself is woken.
    let mut waits = FuturesUnordered::from_iter([2, 3].map(|least| region.wait_u64(8, least)));
    for _ in 0..2 {
        assert!(futures::poll!(waits.next()).is_pending());
        word.fetch_add(1).await?;
    }
    assert_eq!(waits.next().await.transpose()?, Some(2));
    b.domain().shutdown().await;
    assert_fails(waits.select_next_some().await, Closed);
    Ok(())
}

async fn every_atomic_matches_the_model_or_is_refused(row: Row) -> Outcome {
    let (a, _b, region) = exposed(row, 1024).await?;
    let (mut types, mut wrong) = (Vec::new(), Vec::new());
    macro_rules! check {
        ($($Type:ty),*) => {$(
            let calls = check_type::<$Type>(&a.peer, &region, &mut wrong).await?;
            if !calls.is_empty() {
                types.push(type_name::<$Type>());
                assert_eq!(calls, row.cell(TABLE, "Atomic calls"), "{types:?} {wrong:#?}");
            }
        )*};
    }
    check!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, f32, f64);
    assert!(wrong.is_empty(), "{wrong:#?}");
    let types = match types.len() {
        0 => "-".into(),
        10 if !types.contains(&"u128") && !types.contains(&"i128") => "up to 64 bits".into(),
        12 => "all".into(),
        _ => types.join(", "),
    };
    assert_eq!(types, row.cell(TABLE, "Atomic types"));
    Ok(())
}

/// Names the calls that exist for `T`, as the book does.
async fn check_type<T: Number>(
    peer: &Peer,
    region: &Region,
    wrong: &mut Vec<String>,
) -> anyhow::Result<String> {
    let (mut present, mut has_all) = (Vec::new(), true);
    for call in model::all_calls() {
        let [zero, ..] = T::SAMPLES;
        let Some(limit) = peer.atomic_limit::<T>(call) else {
            let refused = run(&peer.atomic(region.remote()), call, &[zero], &[zero]).await;
            assert_fails(refused, Unsupported);
            has_all &= model::outcome(call, zero, zero, zero).is_none();
            continue;
        };
        present.push(format!("{call:?}"));
        // Every pair of samples, in slices as long as can be, and then one element alone.
        let starts = (0..25).step_by(limit.min(25));
        let slices = starts.map(|start| start..25.min(start + limit.min(25)));
        for pairs in slices.chain(std::iter::once(22..23)) {
            wrong.extend(check_call::<T>(peer, region, call, pairs).await?);
        }
    }
    Ok(if has_all {
        "all".into()
    } else {
        present.join(", ")
    })
}

/// Runs `call` on the pairs of samples with these numbers, and says what it got wrong.
async fn check_call<T: Number>(
    peer: &Peer,
    region: &Region,
    call: AtomicCall,
    pairs: std::ops::Range<usize>,
) -> anyhow::Result<Option<String>> {
    let column = |pick: fn(usize) -> usize| -> Vec<T> {
        (pairs.clone().map(|pair| T::SAMPLES[pick(pair) % 5])).collect()
    };
    let (before, operands) = (column(|pair| pair / 5), column(|pair| pair));
    let new = column(|pair| pair / 5 + 2);
    let expected =
        (0..pairs.len()).map(|at| model::outcome(call, before[at], operands[at], new[at]));
    let expected: Option<Vec<T>> = expected.collect();

    // The elements on either side must stay as they are.
    let framed = |middle: &[T]| [&T::SAMPLES[4..], middle, &T::SAMPLES[4..]].concat();
    let mut memory = framed(&before);
    region.copy_from(0, cast_slice(&memory))?;
    let atomic = peer.atomic(region.remote().slice(size_of::<T>()..)?);
    let fetched = run(&atomic, call, &operands, &new).await?;
    region.copy_to(0, cast_slice_mut(&mut memory))?;

    let is_right = expected.is_some_and(|expected| memory == framed(&expected))
        && fetched.as_ref().is_none_or(|fetched| *fetched == before);
    Ok((!is_right).then(|| {
        let (name, len) = (type_name::<T>(), pairs.len());
        let [before, operands, memory] = [&before, &operands, &memory].map(|all| &all[..all.len().min(9)]);
        let fetched = fetched.as_ref().map(|all| &all[..len.min(9)]);
        format!("{call:?} on {len} {name}: {before:?} with {operands:?} left {memory:?} and gave {fetched:?}")
    }))
}

/// Makes `call` through the method for one element or for a slice, and gives what it fetched.
async fn run<T: Number>(
    atomic: &RemoteAtomic<T>,
    call: AtomicCall,
    operands: &[T],
    new: &[T],
) -> Result<Option<Vec<T>>> {
    Ok(Some(match (call, operands) {
        (Load, [_]) => vec![atomic.load().await?],
        (Load, _) => atomic.load_slice(operands.len()).await?,
        (Apply(op), &[one]) => return atomic.apply(op, one).await.map(|()| None),
        (Apply(op), _) => return atomic.apply_slice(op, operands).await.map(|()| None),
        (Fetch(op), &[one]) => vec![atomic.fetch(op, one).await?],
        (Fetch(op), _) => atomic.fetch_slice(op, operands).await?,
        (Compare(op), &[one]) => vec![atomic.compare(op, one, new[0]).await?],
        (Compare(op), _) => atomic.compare_slice(op, operands, new).await?,
        _ => unreachable!("{call:?} has no method"),
    }))
}

async fn limits_are_reachable_and_enforced_locally(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, 1 << 20).await?;
    let (peer, remote) = (&a.peer, region.remote());
    let read_only = b.register(8, Access::READ).await?;
    let write_only = b.register(8, Access::WRITE).await?;

    let must_fetch = row.says_yes(TABLE, "Apply needs READ");
    for call in FORMS {
        let on = async |at, count| {
            let ones = vec![1_u64; count];
            run(&peer.atomic(at), call, &ones, &ones).await
        };
        let limit = peer.atomic_limit::<u64>(call).expect("all have these");
        assert_eq!(
            check_call::<u64>(peer, &region, call, 0..limit).await?,
            None
        );
        let before = region.to_vec();
        assert_fails(on(remote, limit + 1).await, MessageTooLarge);
        assert_fails(on(remote.slice(4..)?, 1).await, InvalidInput);
        assert_fails(on(remote.slice(..7)?, 1).await, InvalidInput);
        assert_fails(on(remote.slice(..15)?, 2).await, InvalidInput);
        assert!(
            on(remote, 0)
                .await?
                .is_none_or(|fetched| fetched.is_empty())
        );
        assert!(region.to_vec() == before);

        for (region, suffices) in [
            (
                &read_only,
                call == Load && !row.says_yes(TABLE, "Load needs WRITE"),
            ),
            (&write_only, matches!(call, Apply(_))),
        ] {
            match on(region.remote(), 1).await {
                outcome if suffices && call != Load && must_fetch => {
                    assert_fails(outcome, Unsupported)
                }
                outcome if suffices => drop(outcome?),
                outcome => assert_fails(outcome, PermissionDenied),
            }
        }
    }
    let atomic = peer.atomic::<u64>(remote);
    assert_fails(
        atomic.compare_slice(CompareOp::Equal, &[1], &[]).await,
        InvalidInput,
    );
    assert_fails(atomic.load_slice(usize::MAX).await, InvalidInput);
    Ok(())
}

async fn concurrent_adders_lose_nothing(row: Row) -> Outcome {
    const TASKS: usize = 8;
    let rounds = row.repeats(100);
    let (a, b, region) = exposed(row, 16).await?;
    let link = Link::on(row.domain()?);
    let (c, _accepted) = match connected(&row) {
        true => row.join(&link, &Link::on(b.domain().clone())).await?,
        false => (
            End::of_endpoint(&link.endpoint().await?, b.endpoint().address())?,
            b.clone(),
        ),
    };

    let (first, second) = (region.remote(), region.remote().slice(8..)?);
    let adders = [&a, &c].repeat(TASKS / 2).into_iter().map(|end| {
        let [added, swapped] = [first, second].map(|at| end.peer.atomic::<u64>(at));
        tokio::spawn(async move {
            let mut tickets = Vec::new();
            for _ in 0..rounds {
                tickets.push(added.fetch_add(1).await?);
            }
            let mut guess = 0;
            while let Err(found) = swapped.compare_exchange(guess, guess + 1).await? {
                guess = found;
            }
            Result::Ok(tickets)
        })
    });
    let tickets: Result<Vec<_>> = try_join_all(adders).await?.into_iter().collect();
    let mut tickets = tickets?.concat();
    tickets.sort_unstable();
    assert_eq!(tickets, Vec::from_iter(0..(TASKS * rounds) as u64));
    assert_eq!(region.atomic_u64(8)?.load(Ordering::Acquire), TASKS as u64);
    Ok(())
}
