//! Reads and writes of which one side or both are in a GPU's memory.

use anyhow::{Result, ensure};
use fabric_async::cuda::{CudaBuffer, Gpu};
use fabric_async::{Access, Region, RemoteRegion, Target};
use futures::future::try_join_all;

use super::link::Link;
use super::{Window, slots_of};
use crate::case::{BLANK, Case, Memory, Op, PAYLOAD, Role};
use crate::meter::{Meter, Samples};
use crate::paths::Side;

/// All of one side's slots.
enum Store {
    Host(Region),
    Cuda(CudaBuffer<u8>),
}

/// The GPU, if this side's memory is on it.
pub(super) fn gpu(case: &Case, role: Role) -> Result<Option<Gpu>> {
    Ok((case.memory(role) == Memory::Cuda)
        .then(|| Gpu::open(0))
        .transpose()?)
}

pub(super) async fn measure(case: &Case, side: &Side, link: &mut Link) -> Result<Samples> {
    let is_source = (case.op == Op::Write) == (side.role == Role::Initiator);
    // It differs with the position, so that a chunk in the wrong place shows.
    let byte = |at: usize| (at.wrapping_mul(0x9E37_79B1) >> 16) as u8 | 0x80;
    let payload: Vec<_> = (0..case.window() * case.size).map(byte).collect();
    let blank = vec![BLANK; payload.len()];
    let contents = if is_source { &payload } else { &blank };
    let store = Store::new(link, gpu(case, side.role)?, contents, side.role).await?;
    let (theirs, their_place): (RemoteRegion, String) =
        side.control.exchange(&(store.remote(), store.place()))?;

    let mut meter = Meter::new(case, side.role);
    let ranges = (0..case.window()).map(|slot| slot * case.size..(slot + 1) * case.size);
    side.control.barrier()?;
    match (side.role, &store) {
        (Role::Target, _) => {
            for _ in case.phases() {
                meter.start();
                link.receive(1, 1).await?;
            }
        }
        (Role::Initiator, Store::Host(region)) => {
            let local = ranges
                .map(|range| region.slice(range))
                .collect::<Result<_, _>>()?;
            access(case, link, local, theirs, &mut meter).await?;
        }
        (Role::Initiator, Store::Cuda(buffer)) => {
            let local = ranges
                .map(|range| buffer.region().slice(range))
                .collect::<Result<_, _>>()?;
            access(case, link, local, theirs, &mut meter).await?;
        }
    }
    let (link, place) = (link.description(), store.place());
    let samples = meter.finish(&format!("{link}, {place} with {their_place}"));
    ensure!(
        store.contents(side.role).await? == payload,
        "the data is wrong"
    );
    Ok(samples)
}

/// The copies that staging makes, with nothing on the wire.
pub(super) async fn copy(case: &Case, side: &Side, link: &Link) -> Result<Samples> {
    let mut meter = Meter::new(case, side.role);
    if side.role == Role::Initiator {
        let memory = Gpu::open(0)?.zeroed::<u8>(case.window() * case.size)?;
        let whole = link.register(memory, Access::empty()).await?.region();
        let slot = |slot: usize| whole.slice(slot * case.size..(slot + 1) * case.size);
        let slots: Vec<_> = (0..case.window()).map(slot).collect::<Result<_, _>>()?;
        for rounds in case.phases() {
            meter.start();
            for _ in 0..rounds {
                match case.op {
                    Op::Write => try_join_all(slots.iter().map(|slot| slot.publish())).await?,
                    _ => try_join_all(slots.iter().map(|slot| slot.collect())).await?,
                };
                meter.lap();
            }
        }
    }
    Ok(meter.finish("copies between a GPU and pinned memory"))
}

async fn access<B: Target>(
    case: &Case,
    link: &Link,
    local: Vec<B>,
    theirs: RemoteRegion,
    meter: &mut Meter,
) -> Result<()> {
    let (mut local, slots) = (Window::of(local), slots_of(theirs, case.size)?);
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            let transfer = |buffer, slot: usize| match case.op {
                Op::Write => link.peer.write(buffer, slots[slot]),
                _ => link.peer.read(buffer, slots[slot]),
            };
            local.round(transfer).await?;
            meter.lap();
        }
        link.peer.send_slice(&[PAYLOAD]).await?;
    }
    Ok(())
}

impl Store {
    async fn new(link: &Link, gpu: Option<Gpu>, contents: &[u8], role: Role) -> Result<Self> {
        let access = match role {
            Role::Initiator => Access::empty(),
            Role::Target => Access::READ_WRITE,
        };
        let Some(gpu) = gpu else {
            let region = link.register(contents.len(), access).await?;
            region.copy_from(0, contents)?;
            return Ok(Self::Host(region));
        };
        let mut buffer = link.register(gpu.zeroed(contents.len())?, access).await?;
        gpu.stream().memcpy_htod(contents, &mut buffer.view_mut())?;
        if role == Role::Target {
            buffer = buffer.publish().await?;
        }
        Ok(Self::Cuda(buffer))
    }

    fn remote(&self) -> RemoteRegion {
        match self {
            Self::Host(region) => region.remote(),
            Self::Cuda(buffer) => buffer.remote(),
        }
    }

    fn place(&self) -> String {
        match self {
            Self::Host(_) => "host".into(),
            Self::Cuda(buffer) => format!("cuda {}", buffer.path()),
        }
    }

    async fn contents(self, role: Role) -> Result<Vec<u8>> {
        let mut buffer = match self {
            Self::Host(region) => return Ok(region.to_vec()),
            Self::Cuda(buffer) => buffer,
        };
        if role == Role::Target {
            buffer = buffer.collect().await?;
        }
        let stream = buffer.gpu().stream();
        let bytes = stream.clone_dtoh(&buffer.view())?;
        stream.synchronize()?;
        Ok(bytes)
    }
}
