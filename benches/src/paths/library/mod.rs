//! fabric-async through its public API, in the shape of [`raw`](super::raw).

mod device;
mod link;

use anyhow::{Context, Result, ensure};
use fabric_async::{Access, Buffer, RemoteRegion, Source, Transfer};
use futures::future::try_join_all;

use self::link::Link;
pub(super) use self::link::{describe, domain, domain_with};
use super::Side;
use crate::case::{ATOMIC_SIZE, BLANK, Case, Memory, Op, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

/// Runs the measurement as a task on the domain's thread.
pub(super) fn on_executor(case: Case, side: Side) -> Result<Samples> {
    let domain = link::domain(&case, &side)?;
    let link = domain.block_on(Link::open(&domain, &case, &side))?;
    let (samples, side, _link) = domain.block_on(domain.spawn(measure(case, side, link)))??;
    side.control.barrier()?;
    Ok(samples)
}

/// Runs the measurement as a task on Tokio's default runtime.
pub(super) fn on_tokio(case: Case, side: Side) -> Result<Samples> {
    let runtime = super::runtime(&case)?;
    let domain = runtime.block_on(async { link::domain(&case, &side) })?;
    let link = runtime.block_on(Link::open(&domain, &case, &side))?;
    let (samples, side, _link) = runtime.block_on(runtime.spawn(measure(case, side, link)))??;
    side.control.barrier()?;
    Ok(samples)
}

/// Runs only the copies that staging would make.
pub(super) fn copies(case: Case, side: Side) -> Result<Samples> {
    // A domain that is not built for the GPU stages its memory.
    let case = Case {
        memory: [Memory::Host; 2],
        ..case
    };
    let domain = link::domain(&case, &side)?;
    let link = domain.block_on(Link::open(&domain, &case, &side))?;
    let samples = domain.block_on(device::copy(&case, &side, &link))?;
    side.control.barrier()?;
    Ok(samples)
}

/// The last barrier is left to the caller, since it would block a thread that the peer may need.
async fn measure(case: Case, side: Side, mut link: Link) -> Result<(Samples, Side, Link)> {
    let samples = match (case.op.is_one_sided(), side.role) {
        _ if case.has_gpu() => device::measure(&case, &side, &mut link).await,
        (false, _) => exchange(&case, &side, &mut link).await,
        (true, Role::Initiator) => access(&case, &side, &link).await,
        (true, Role::Target) => expose(&case, &side, &mut link).await,
    }?;
    Ok((samples, side, link))
}

async fn exchange(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let ((sends, send_size), (receives, receive_size)) = case.traffic(side.role);
    let mut outgoing = Window::filled(link, sends, send_size, PAYLOAD).await?;
    let injects = send_size <= link.peer.domain().provider().inject_size();
    let mut meter = Meter::new(case, side.role);

    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            if side.role == Role::Target {
                link.receive(receives, receive_size).await?;
            }
            if injects && case.op == Op::Send {
                for _ in 0..sends {
                    link.peer.send_slice(&outgoing.idle[0]).await?;
                }
            } else if injects {
                // Each completes at once, so one buffer serves them all.
                let mut buffer = outgoing.idle.pop().context("no buffer")?;
                for _ in 0..sends {
                    buffer = link.send(buffer).await?;
                }
                outgoing.idle.push(buffer);
            } else {
                outgoing.round(|buffer, _| link.send(buffer)).await?;
            }
            if side.role == Role::Initiator {
                link.receive(receives, receive_size).await?;
                meter.lap();
            }
        }
    }
    Ok(meter.finish(&link.description()))
}

async fn access(case: &Case, side: &Side, link: &Link) -> Result<Samples> {
    let whole: RemoteRegion = side.control.recv()?;
    let slots = slots_of(whole, case.size)?;
    let fill = if case.op == Op::Write { PAYLOAD } else { BLANK };
    let mut local = Window::filled(link, case.window(), case.size, fill).await?;
    let (peer, counter) = (&link.peer, link.peer.atomic::<u64>(whole));
    let mut meter = Meter::new(case, side.role);

    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            match (case.op, case.window()) {
                (Op::Write, _) => {
                    local
                        .round(|buffer, slot| peer.write(buffer, slots[slot]))
                        .await?
                }
                (Op::Read, _) => {
                    local
                        .round(|buffer, slot| peer.read(buffer, slots[slot]))
                        .await?
                }
                (_, 1) => _ = counter.fetch_add(1).await?,
                (_, window) => _ = try_join_all((0..window).map(|_| counter.fetch_add(1))).await?,
            }
            meter.lap();
        }
        peer.send_slice(&[PAYLOAD]).await?;
    }
    let samples = meter.finish(&link.description());
    let arrived = local.idle.iter().all(|buffer| is_payload(buffer));
    ensure!(
        case.op != Op::Read || arrived,
        "the reads completed without bringing the data"
    );
    Ok(samples)
}

async fn expose(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let contents = match case.op {
        Op::Write => vec![BLANK; case.window() * case.size],
        Op::Read => vec![PAYLOAD; case.window() * case.size],
        _ => vec![0; ATOMIC_SIZE],
    };
    let region = link.register(contents.len(), Access::READ_WRITE).await?;
    region.copy_from(0, &contents)?;
    side.control.send(&region.remote())?;
    let mut meter = Meter::new(case, side.role);

    side.control.barrier()?;
    for _ in case.phases() {
        meter.start();
        link.receive(1, 1).await?;
    }
    let samples = meter.finish(&link.description());
    let operations = case.phases().iter().sum::<u64>() * case.window() as u64;
    let is_right = match case.op {
        Op::Atomic => region.to_vec() == operations.to_ne_bytes(),
        _ => is_payload(&region.to_vec()),
    };
    ensure!(
        is_right,
        "the operations completed without leaving the right data"
    );
    Ok(samples)
}

fn slots_of(whole: RemoteRegion, size: usize) -> Result<Vec<RemoteRegion>> {
    let slot = |slot| Ok(whole.slice(slot * size..(slot + 1) * size)?);
    (0..whole.len() / size).map(slot).collect()
}

fn is_payload(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == PAYLOAD)
}

/// The buffers of one round.
struct Window<B: Source> {
    idle: Vec<B>,
    in_flight: Vec<Transfer<B>>,
}

impl Window<Buffer> {
    async fn filled(link: &Link, count: usize, size: usize, byte: u8) -> Result<Self> {
        let mut idle = Vec::new();
        for _ in 0..count {
            let mut buffer = link.peer.domain().buffer(size).await?;
            buffer.fill(byte);
            idle.push(buffer);
        }
        Ok(Self::of(idle))
    }
}

impl<B: Source> Window<B> {
    fn of(idle: Vec<B>) -> Self {
        Self {
            in_flight: Vec::with_capacity(idle.len()),
            idle,
        }
    }

    /// Starts a transfer with each buffer, and waits for all of them.
    async fn round(&mut self, transfer: impl Fn(B, usize) -> Transfer<B>) -> Result<()> {
        let buffers = self.idle.drain(..).enumerate();
        self.in_flight
            .extend(buffers.map(|(slot, buffer)| transfer(buffer, slot).start()));
        for transfer in &mut self.in_flight {
            self.idle.push(transfer.await?);
        }
        self.in_flight.clear();
        Ok(())
    }
}
