//! Lends registered memory as slices while a protocol keeps writers out (rule 6). It is the only
//! `unsafe` code of halos, rings and epochs.
//!
//! Each type here has the only handles that can touch its memory locally, and borrows itself for as
//! long as a slice lives. What allows a slice is state of its own, never a guard, so dropping or
//! forgetting something can only leave memory unlent.
//!
//! Peers are kept out by three promises, which the `unsafe` blocks cite:
//!
//! - **A.** Only the one peer of a [`Pairing`](super::pairing::Pairing) learns a key and its
//!   immediate values, and it writes only if both sides have the same settings. No public call shows
//!   the key or sends those values, and the values stay reserved until the peer has stopped. The messages
//!   that carry them, or permit a write, hold a secret of the group or the pairing.
//! - **B.** That peer writes to a slot only after it has learnt, through [`Incoming::release`], that
//!   the slot's last message was given up; [`flow`](super::slots::flow) has the rule. Each stripe is
//!   one write, whose immediate value arrives after its bytes.
//! - **C.** An origin puts only after a signal that follows [`Private::expose`], and a [`Landed`]
//!   exists only once all that it put has landed.

#![allow(unsafe_code)]

mod aliased;

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use futures_util::future::Either;

use self::aliased::AliasedPages;
use super::epoch::Landed;
use super::rail::Rail;
use super::slots::flow::{Receiving, Shape};
use crate::device::{Device, DeviceRegion};
use crate::{
    Access, CompletionLevel, Error, ErrorKind, ForeignMemory, Immediate, Peer, Region,
    RegionMemory, RemoteRegion, Result, Source, Transfer,
};

/// Buffers that are filled here and written to a peer. Peers have no access to them.
pub(crate) struct Outgoing {
    memory: Memory,
    shape: Shape,
    /// For each buffer, the writes that may still be reading it.
    writes: Vec<Vec<Write>>,
    /// After a failure, nothing tells when the provider lets go.
    failure: Option<Error>,
}

/// Slots that one peer writes in turn.
pub(crate) struct Incoming {
    memory: Written,
    shape: Shape,
    /// By rail, then by slot. Each slot has its own, since writes may land in any order.
    arrivals: Arc<[Vec<Immediate>]>,
    turn: Receiving,
    /// How many stripes of the next message have landed.
    stripes_landed: usize,
    /// The length of the message that is held, or of the next once a stripe of it has landed.
    len: usize,
}

/// A window's memory outside an exposure.
pub(crate) struct Private(Written);

/// A window's memory during an exposure.
pub(crate) struct Exposed(Written);

/// Keeps keys valid, and gives no access.
pub(crate) struct Keepsake(#[allow(dead_code, reason = "held to be dropped")] Memory);

/// Where memory is to be: on a device, which takes one rail, or with `None` on the host.
pub(crate) type Home<'a> = Option<&'a dyn Device>;

#[derive(Clone)]
struct Memory {
    /// The same bytes, as registered on each rail. They start on a page.
    views: Vec<Region>,
    /// With this there are no views, and so nothing to lend.
    on_device: Option<DeviceRegion>,
    /// On hardware, the pages behind views that peers can write.
    aliased: Option<Arc<AliasedPages>>,
}

/// The handle that lends memory which a peer writes. Dropping it gives the pages back, however long a
/// [`Keepsake`] keeps their addresses.
struct Written(Memory);

struct Write(Either<Transfer<Region>, Box<Transfer<DeviceRegion>>>);

impl Write {
    #[inline]
    async fn finish(&mut self) -> Result<()> {
        match &mut self.0 {
            Either::Left(write) => drop(write.await?),
            Either::Right(write) => drop(write.await?),
        }
        Ok(())
    }
}

impl Memory {
    async fn new(rails: &[Arc<Rail>], home: Home<'_>, len: usize, access: Access) -> Result<Self> {
        if let Some(device) = home {
            let region = rails[0].endpoint().register(device.allocate(len)?, access);
            return Ok(Self {
                views: Vec::new(),
                on_device: Some(region.await?),
                aliased: None,
            });
        }
        let is_hardware = |rail: &Arc<Rail>| rail.endpoint().domain().provider().is_hardware();
        let aliased = (!access.is_empty() && rails.iter().any(is_hardware))
            .then(|| AliasedPages::new(len).map(Arc::new))
            .transpose()?;
        let mut views: Vec<Region> = Vec::new();
        for rail in rails {
            let memory = match (&aliased, views.first()) {
                (Some(pages), _) => {
                    // SAFETY: the owner keeps the pages mapped, and the rules of this module apply to
                    // the bytes at either address.
                    unsafe { ForeignMemory::new(pages.registered(), len, Arc::clone(pages)) }.into()
                }
                (None, None) => RegionMemory::Zeroed(len),
                (None, Some(first)) => {
                    // SAFETY: the first region keeps the pages mapped, and the rules of this module
                    // apply to the bytes whichever region reaches them.
                    unsafe { ForeignMemory::new(first.as_ptr(), len, first.clone()) }.into()
                }
            };
            views.push(rail.endpoint().register(memory, access).await?);
        }
        Ok(Self {
            views,
            on_device: None,
            aliased,
        })
    }

    fn remote(&self, rail: usize) -> RemoteRegion {
        (self.on_device.as_ref()).map_or_else(|| self.views[rail].remote(), DeviceRegion::remote)
    }

    fn device_range(&self, range: Range<usize>) -> Result<DeviceRegion> {
        let on_host = || Error::new(ErrorKind::InvalidInput, "the memory is on the host");
        let region = self.on_device.as_ref().ok_or_else(on_host)?;
        region.slice(range).map(DeviceRegion::without_key)
    }

    /// # Safety
    ///
    /// Nothing may write to the range while the slice lives.
    #[inline]
    unsafe fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is alive, initialised and in bounds; the caller keeps writers out.
        unsafe { slice::from_raw_parts(self.start_of(&range), range.len()) }
    }

    /// # Safety
    ///
    /// Nothing else may touch the range while the slice lives.
    #[inline]
    unsafe fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is alive, initialised and in bounds; the caller keeps all others out.
        unsafe { slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    #[inline]
    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len());
        let start =
            (self.aliased.as_ref()).map_or_else(|| self.views[0].as_ptr(), |pages| pages.lent());
        start.wrapping_add(range.start)
    }

    #[inline]
    fn len(&self) -> usize {
        self.views[0].len()
    }
}

impl Written {
    async fn new(rails: &[Arc<Rail>], home: Home<'_>, len: usize) -> Result<Self> {
        Ok(Self(Memory::new(rails, home, len, Access::WRITE).await?))
    }
}

impl Drop for Written {
    fn drop(&mut self) {
        // SAFETY: every slice borrowed from this value, and nobody reads the memory any more. A region
        // that was made from a length has whole pages to itself, and a late write gets fresh ones.
        unsafe {
            match (&self.0.aliased, self.0.views.first()) {
                (Some(pages), _) => pages.discard(),
                (None, Some(all)) => {
                    _ = libc::madvise(all.as_ptr().cast(), all.len(), libc::MADV_DONTNEED)
                }
                (None, None) => {}
            }
        }
    }
}

impl Outgoing {
    pub(crate) async fn new(
        rails: &[Arc<Rail>],
        home: Home<'_>,
        shape: Shape,
        buffers: usize,
    ) -> Result<Self> {
        Ok(Self {
            memory: Memory::new(rails, home, shape.offset(buffers), Access::empty()).await?,
            shape,
            writes: (0..buffers).map(|_| Vec::new()).collect(),
            failure: None,
        })
    }

    #[inline]
    pub(crate) fn buffers(&self) -> usize {
        self.writes.len()
    }

    /// Whether the buffer can be lent.
    #[inline]
    pub(crate) fn is_idle(&self, buffer: usize) -> bool {
        self.writes[buffer].is_empty() && self.failure.is_none()
    }

    /// Lends a buffer, with its header.
    #[inline]
    pub(crate) fn lend(&mut self, buffer: usize) -> Result<&mut [u8]> {
        let range = self.idle_range(buffer)?;
        // SAFETY: each write from this buffer has succeeded, so the provider is done with it (rule 1),
        // and a new one needs `&mut self`.
        Ok(unsafe { self.memory.get_mut(range) })
    }

    /// A buffer that is on a device.
    pub(crate) fn on_device(&self, buffer: usize) -> Result<DeviceRegion> {
        self.memory.device_range(self.idle_range(buffer)?)
    }

    #[inline]
    fn idle_range(&self, buffer: usize) -> Result<Range<usize>> {
        if !self.is_idle(buffer) {
            return Err(self.failure.clone().unwrap_or_else(being_sent));
        }
        let start = self.shape.offset(buffer);
        Ok(start..start + self.shape.header + self.shape.capacity)
    }

    /// Starts to write one stripe of a message of `len` bytes into `slot`.
    #[inline]
    pub(crate) fn write(
        &mut self,
        (buffer, len): (usize, usize),
        (rail, peer): (usize, &Peer),
        (slot, immediate): (RemoteRegion, u64),
    ) -> Result<()> {
        let stripe = self.shape.stripe(len, rail);
        let to = slot.slice(stripe.clone())?;
        // A failure is left for the long way to meet, which records it.
        if self.is_idle(buffer)
            && self.memory.on_device.is_none()
            && let Ok(true) =
                inject_signal(peer, &self.lend(buffer)?[stripe.clone()], to, immediate)
        {
            return Ok(());
        }
        assert!(len <= self.shape.capacity);
        let start = self.shape.offset(buffer);
        let range = start + stripe.start..start + stripe.end;
        self.writes[buffer].push(Write(match &self.memory.on_device {
            None => {
                let source = self.memory.views[rail].slice(range)?;
                Either::Left(signal(peer, source, to, immediate).start())
            }
            Some(region) => Either::Right(
                signal(peer, region.slice(range)?, to, immediate)
                    .start()
                    .into(),
            ),
        }));
        Ok(())
    }

    /// Waits until the buffer can be lent. A write leaves the list only once it is over.
    #[inline]
    pub(crate) async fn settle(&mut self, buffer: usize) -> Result<()> {
        while let Some(write) = self.writes[buffer].last_mut() {
            if let Err(error) = write.finish().await {
                self.failure.get_or_insert(error);
            }
            self.writes[buffer].pop();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Waits until a write that has started fails, which may be never.
    pub(crate) async fn failed(&mut self) -> Error {
        for buffer in 0..self.buffers() {
            if let Err(error) = self.settle(buffer).await {
                return error;
            }
        }
        std::future::pending().await
    }

    /// Gives up lending, and takes the writes along to see whether all have succeeded.
    pub(crate) fn retire(&mut self) -> impl Future<Output = bool> + Send + Sync + use<> {
        let retired = Error::new(ErrorKind::Closed, "the channel is closed");
        let mut is_whole = self.failure.replace(retired).is_none();
        let writes: Vec<_> = self.writes.iter_mut().flat_map(std::mem::take).collect();
        async move {
            for mut write in writes {
                is_whole &= write.finish().await.is_ok();
            }
            is_whole
        }
    }
}

impl Incoming {
    pub(crate) async fn new(rails: &[Arc<Rail>], home: Home<'_>, shape: Shape) -> Result<Self> {
        let assign = |rail: &Arc<Rail>| rail.assign_immediates(shape.slots);
        Ok(Self {
            memory: Written::new(rails, home, shape.offset(shape.slots)).await?,
            shape,
            arrivals: rails.iter().map(assign).collect(),
            turn: Receiving::default(),
            stripes_landed: 0,
            len: 0,
        })
    }

    /// What the writer needs on this rail.
    pub(crate) fn rma_address(&self, rail: usize) -> (RemoteRegion, &Immediate) {
        (self.memory.0.remote(rail), &self.arrivals[rail][0])
    }

    pub(crate) fn keepsake(&self) -> (Keepsake, Arc<[Vec<Immediate>]>) {
        (Keepsake(self.memory.0.clone()), Arc::clone(&self.arrivals))
    }

    #[inline]
    pub(crate) fn taken(&self) -> u64 {
        self.turn.taken()
    }

    /// Waits until all of the next message has landed, and holds it. It does nothing while one is held.
    #[inline]
    pub(crate) async fn take(&mut self) -> Result<()> {
        if self.turn.held().is_some() {
            return Ok(());
        }
        let slot = self.shape.slot_of(self.turn.taken());
        if self.stripes_landed == 0 {
            self.arrivals[0][slot].wait(1).await?;
            self.stripes_landed = 1;
        }
        self.len = self.len_in(slot)?;
        while self.stripes_landed < self.shape.stripes(self.len) {
            self.arrivals[self.stripes_landed][slot].wait(1).await?;
            self.stripes_landed += 1;
        }
        fence(Ordering::Acquire);
        self.stripes_landed = 0;
        self.turn.take();
        Ok(())
    }

    /// Does what [`take`](Self::take) does, if that can be done at once. Else that goes on from here.
    #[inline]
    pub(crate) fn try_take(&mut self) -> bool {
        let slot = self.shape.slot_of(self.turn.taken());
        if self.turn.held().is_some()
            || self.stripes_landed > 0
            || !self.arrivals[0][slot].try_wait(1)
        {
            return false;
        }
        let whole = self.len_in(slot).ok();
        let Some(len) = whole.filter(|&len| self.shape.stripes(len) == 1) else {
            self.stripes_landed = 1;
            return false;
        };
        fence(Ordering::Acquire);
        self.len = len;
        self.turn.take();
        true
    }

    /// Lends the message that is held.
    #[inline]
    pub(crate) fn held(&self) -> Option<&[u8]> {
        let start = self.shape.offset(self.shape.slot_of(self.turn.held()?)) + self.shape.header;
        // SAFETY: all its stripes have landed, and the next write to this slot waits for `release`,
        // which needs `&mut self` (A, B).
        Some(unsafe { self.memory.0.get(start..start + self.len) })
    }

    /// The message that is held, if it is on a device.
    pub(crate) fn held_on_device(&self) -> Option<DeviceRegion> {
        let start = self.shape.offset(self.shape.slot_of(self.turn.held()?));
        self.memory.0.device_range(start..start + self.len).ok()
    }

    /// Gives up the message that is held, and says how many have been given up.
    #[inline]
    pub(crate) fn release(&mut self) -> u64 {
        // The reads of the slot come before whatever tells the peer.
        fence(Ordering::Release);
        self.turn.release()
    }

    /// Whether enough was released for one more credit, which the caller must then send.
    #[inline]
    pub(crate) fn take_credit(&mut self) -> bool {
        self.turn.take_credit(&self.shape)
    }

    #[inline]
    fn len_in(&self, slot: usize) -> Result<usize> {
        if self.shape.header == 0 {
            return Ok(self.shape.capacity);
        }
        let mut header = [0; 8];
        self.memory.0.views[0].copy_to(self.shape.offset(slot), &mut header)?;
        let len = u64::from_le_bytes(header);
        if len > self.shape.capacity as u64 {
            let cause = format!("the peer claims to have written {len} bytes into one slot");
            return Err(Error::new(ErrorKind::InvalidData, cause));
        }
        Ok(len as usize)
    }
}

impl Private {
    pub(crate) async fn new(rail: &Arc<Rail>, home: Home<'_>, len: usize) -> Result<Self> {
        let memory = Written::new(slice::from_ref(rail), home, len).await?;
        Ok(Self(memory))
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        self.memory().remote(0)
    }

    pub(crate) fn on_device(&self, len: usize) -> Result<DeviceRegion> {
        self.memory().device_range(0..len)
    }

    pub(crate) fn keepsake(&self) -> Keepsake {
        Keepsake(self.memory().clone())
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: no origin has leave to put, and giving it consumes `self` (A, C).
        unsafe { self.memory().get(0..self.memory().len()) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let Self(Written(memory)) = self;
        // SAFETY: as for `bytes`, and peers cannot read it.
        unsafe { memory.get_mut(0..memory.len()) }
    }

    #[inline]
    pub(crate) fn expose(self) -> Exposed {
        fence(Ordering::Release);
        Exposed(self.0)
    }

    #[inline]
    fn memory(&self) -> &Memory {
        &self.0.0
    }
}

impl Exposed {
    #[inline]
    pub(crate) fn reclaim(self, _proof: Landed) -> Private {
        fence(Ordering::Acquire);
        Private(self.0)
    }
}

/// A write that carries an immediate value from the peer's [`RmaAddress`](super::pairing::RmaAddress).
#[inline]
pub(crate) fn signal<B: Source>(
    peer: &Peer,
    source: B,
    to: RemoteRegion,
    immediate: u64,
) -> Transfer<B> {
    let write = peer.write(source, to).completion(CompletionLevel::Injected);
    // SAFETY: only the protocols of this crate get here, and they keep the promises (A, B, C).
    unsafe { write.protected_immediate(immediate) }
}

/// Like [`signal`], if the provider can copy the bytes at once.
#[inline]
pub(crate) fn inject_signal(
    peer: &Peer,
    bytes: &[u8],
    to: RemoteRegion,
    immediate: u64,
) -> Result<bool> {
    // SAFETY: as for `signal`.
    unsafe { peer.inject_protected_write(bytes, to, Some(immediate)) }
}

#[cold]
pub(crate) fn being_sent() -> Error {
    let cause = "the buffer is being sent; wait for the send first";
    Error::new(ErrorKind::WouldBlock, cause)
}
