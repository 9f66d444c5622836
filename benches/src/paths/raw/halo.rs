//! The limit for a halo step: one write with immediate data each way, into alternating buffers.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::Wait;
use super::endpoint::Endpoint;
use super::link::Link;
use super::memory::Remote;
use crate::case::{BLANK, Case, PAYLOAD};
use crate::paths::Side;

/// Gives the transport, and the nanoseconds of a step in each batch but the first.
pub(crate) fn run(
    case: &Case,
    side: &Side,
    has_ready: bool,
    batches: u16,
) -> Result<(String, Vec<f64>)> {
    let mut link = Link::new(Endpoint::open(case, side, Wait::Fd)?, case, side.role)?;
    let (buffers, ours) = link.endpoint.exposed(2, case.size, BLANK)?;
    let theirs: Remote = side.control.exchange(&ours)?;
    let source = link.endpoint.local(1, case.size, PAYLOAD)?;
    let ready = link.endpoint.local(1, 1, PAYLOAD)?;

    let (mut times, mut buffer) = (Vec::new(), 0);
    for batch in 0..=batches {
        let start = Instant::now();
        for _ in 0..case.iters {
            if has_ready {
                link.send(&ready, 0)?;
                link.wait(1)?;
            }
            link.write_with_data(&source, &theirs, buffer)?;
            link.wait_for_write()?;
            buffer ^= 1;
        }
        let step = start.elapsed().as_nanos() as f64 / case.iters as f64;
        times.extend((batch > 0).then_some(step));
    }
    // The last injected write may need progress to leave.
    side.control.barrier_with(|| drop(link.poll()))?;
    // SAFETY: every write of the peer's has been seen to land.
    let arrived = unsafe { buffers.hold(PAYLOAD) };
    ensure!(arrived, "the writes arrived without their data");
    Ok((link.endpoint.description.clone(), times))
}
