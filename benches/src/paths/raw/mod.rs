//! The limit: the tightest loop on the bindings, with the buffers, wait object and acknowledgements
//! of the paths that it is compared with.
//!
//! The `unsafe` blocks here cite these rules:
//!
//! 1. An [`Object`](object::Object) is open until it is dropped, and only one thread uses it.
//! 2. Buffers and contexts are never freed or moved, since the process makes only one run. No
//!    reference to them exists while an operation may use them.
//! 3. A buffer and its context are posted again only after their completion has been read.

mod echo;
mod endpoint;
pub(super) mod halo;
mod info;
mod link;
mod memory;
mod object;
mod queue;

use anyhow::{Result, ensure};

use self::endpoint::Endpoint;
use self::link::Link;
use self::memory::{Buffers, Remote};
use super::Side;
use crate::case::{ATOMIC_SIZE, BLANK, Case, Mode, Op, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

/// The completion queue's wait object. Nothing here sleeps on it, but having one has a price: tcp
/// on 1.17 then progresses through `epoll` in place of `poll`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wait {
    /// An fd where the provider has one that works, as a runtime needs.
    Fd,
    None,
}

pub(super) fn run(case: &Case, side: &Side, wait: Wait) -> Result<Samples> {
    let endpoint = Endpoint::open(case, side, wait)?;
    if case.mode == Mode::Echo {
        return echo::run(endpoint, case, side);
    }
    let mut link = Link::new(endpoint, case, side.role)?;
    let samples = match (case.op.is_one_sided(), side.role) {
        (false, Role::Initiator) => send(case, side, &mut link),
        (false, Role::Target) => reply(case, side, &mut link),
        (true, Role::Initiator) => access(case, side, &mut link),
        (true, Role::Target) => expose(case, side, &mut link),
    }?;
    // The last injected message may need progress to leave. Errors now only mean that the peer has
    // passed the barrier and closed.
    side.control.barrier_with(|| drop(link.poll()))?;
    Ok(samples)
}

fn send(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let window = case.window();
    let slots = if link.injects(case.size) { 1 } else { window };
    let messages = link.endpoint.local(slots, case.size, PAYLOAD)?;
    let samples = time(case, side, link, |link| {
        for slot in 0..window {
            link.send(&messages, slot)?;
        }
        link.wait(1)
    })?;
    link.expect_bytes(all_rounds(case) * case.reply_size() as u64)?;
    Ok(samples)
}

fn reply(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let window = case.window();
    let reply = link.endpoint.local(1, case.reply_size(), PAYLOAD)?;
    let mut meter = Meter::new(case, side.role);
    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            link.wait(window)?;
            link.send(&reply, 0)?;
        }
    }
    link.wait(0)?;
    let samples = meter.finish(&link.endpoint.description);
    link.expect_bytes(all_rounds(case) * (window * case.size) as u64)?;
    Ok(samples)
}

fn access(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let window = case.window();
    let remote: Remote = side.control.recv()?;
    match case.op {
        Op::Write => {
            let slots = if link.injects(case.size) { 1 } else { window };
            let sources = link.endpoint.local(slots, case.size, PAYLOAD)?;
            time(case, side, link, |link| {
                (0..window).try_for_each(|slot| link.write(&sources, slot, &remote))?;
                link.wait(0)
            })
        }
        Op::Read => {
            let destinations = link.endpoint.local(window, case.size, BLANK)?;
            let samples = time(case, side, link, |link| {
                (0..window).try_for_each(|slot| link.read(&destinations, slot, &remote))?;
                link.wait(0)
            })?;
            // SAFETY: every read has completed.
            let arrived = unsafe { destinations.hold(PAYLOAD) };
            ensure!(arrived, "the reads completed without bringing the data");
            Ok(samples)
        }
        _ => {
            let results = link.endpoint.local(window, ATOMIC_SIZE, BLANK)?;
            let one = link.endpoint.local(1, ATOMIC_SIZE, 0)?;
            // SAFETY: a slot is aligned, this one is as large as a `u64`, and nothing uses it yet.
            unsafe { one.slot(0).cast::<u64>().write(1) };
            time(case, side, link, |link| {
                (0..window).try_for_each(|slot| link.fetch_add(&one, &results, slot, &remote))?;
                link.wait(0)
            })
        }
    }
}

fn expose(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let (region, remote) = match case.op {
        Op::Write => link.endpoint.exposed(case.window(), case.size, BLANK),
        Op::Read => link.endpoint.exposed(case.window(), case.size, PAYLOAD),
        _ => link.endpoint.exposed(1, ATOMIC_SIZE, 0),
    }?;
    side.control.send(&remote)?;
    let mut meter = Meter::new(case, side.role);
    side.control.barrier()?;
    for _ in case.phases() {
        meter.start();
        link.wait(1)?;
    }
    let samples = meter.finish(&link.endpoint.description);
    // SAFETY: the initiator sent its last message after all its operations had completed here.
    unsafe { verify(case, &region) }?;
    Ok(samples)
}

/// Times the initiator's rounds.
#[inline(always)]
fn time(
    case: &Case,
    side: &Side,
    link: &mut Link,
    mut round: impl FnMut(&mut Link) -> Result<()>,
) -> Result<Samples> {
    let signal = link.endpoint.local(1, 1, PAYLOAD)?;
    let end_phase = |link: &mut Link| {
        if case.op.is_one_sided() {
            link.send(&signal, 0)?;
        }
        link.wait(0)
    };
    let mut meter = Meter::new(case, side.role);
    side.control.barrier()?;
    for (phase, rounds) in case.phases().into_iter().enumerate() {
        if phase > 0 {
            end_phase(link)?;
        }
        meter.start();
        for _ in 0..rounds {
            round(link)?;
            meter.lap();
        }
    }
    // Before the samples are worked through, which the target would count as its own CPU time.
    end_phase(link)?;
    Ok(meter.finish(&link.endpoint.description))
}

/// Checks the target's region, since some providers report success for work that they did not do.
///
/// # Safety
///
/// No operation on the region is in flight.
unsafe fn verify(case: &Case, region: &Buffers) -> Result<()> {
    if case.op == Op::Atomic {
        // SAFETY: the slot is an aligned `u64` that nothing else uses now.
        let sum = unsafe { region.slot(0).cast::<u64>().read() };
        let expected = all_rounds(case) * case.window() as u64;
        ensure!(
            sum == expected,
            "the provider's atomics are wrong: adding one {expected} times gave {sum}"
        );
    } else {
        // SAFETY: the caller's promise.
        let arrived = unsafe { region.hold(PAYLOAD) };
        ensure!(arrived, "the writes completed without bringing the data");
    }
    Ok(())
}

fn all_rounds(case: &Case) -> u64 {
    case.phases().iter().sum()
}
