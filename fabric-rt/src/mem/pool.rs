//! Registered buffers in power-of-two size classes, cut from slabs.

use std::collections::HashMap;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Semaphore;

use super::{Binding, Buffer, Mapping, Span};
use crate::base::error::{Error, ErrorKind, Result};

/// The smallest class, and the unit in which the limit is counted. No two buffers share a cache line.
pub(super) const UNIT: usize = 128;
/// Smaller classes share slabs of this size, because each registration has a cost of its own.
const SLAB_SIZE: usize = 256 * 1024;

/// Kept for reuse however low the limit, or each buffer would cost a slab of its own.
const LEAST_KEPT: usize = 16 * SLAB_SIZE;

/// A domain's pool. Growing it and dropping its buffers may take the domain's lock.
pub(crate) struct Pool {
    limit: usize,
    /// What is left of the limit, in units. It serves its waiters in order, on any executor.
    allowance: Semaphore,
    idle: Mutex<Idle>,
}

/// The domain for which a pool registers its slabs.
pub(crate) trait Registrar: Clone + Send + Sync + 'static {
    fn pool(&self) -> &Arc<Pool>;

    /// Whether registering `len` bytes would stall the calling thread.
    fn is_slow(&self, len: usize) -> bool;

    /// Registers a slab, if the provider needs that.
    ///
    /// # Safety
    ///
    /// The span must stay mapped until the registration is dropped.
    unsafe fn register_slab(&self, span: Span) -> Result<Option<SlabRegistration>>;
}

/// A slab's descriptor, and what closes its registration when it is dropped.
pub(crate) type SlabRegistration = (Binding, Box<dyn Send + Sync + RefUnwindSafe + UnwindSafe>);

struct Idle {
    classes: [Vec<Piece>; usize::BITS as usize],
    bytes: usize,
    /// Unused slabs are released when `bytes` passes this.
    trim_above: usize,
}

#[derive(Clone)]
pub(super) struct Piece {
    slab: Arc<Slab>,
    offset: usize,
}

struct Slab {
    // Declared first, so that it closes before the memory goes.
    registration: Option<SlabRegistration>,
    mapping: Mapping,
}

impl Piece {
    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.slab.mapping.start().wrapping_add(self.offset)
    }

    #[inline]
    pub(super) fn binding(&self) -> Option<Binding> {
        self.slab.registration.as_ref().map(|(binding, _)| *binding)
    }
}

impl Pool {
    pub(crate) fn new(limit: usize) -> Self {
        let limit = limit.min(u32::MAX as usize * UNIT);
        Self {
            limit,
            allowance: Semaphore::new(limit / UNIT),
            idle: Mutex::new(Idle {
                classes: std::array::from_fn(|_| Vec::new()),
                bytes: 0,
                trim_above: limit.max(LEAST_KEPT),
            }),
        }
    }

    /// Takes a buffer within the limit, waiting for others to come back if need be.
    pub(crate) async fn take(domain: &impl Registrar, len: usize) -> Result<Buffer> {
        let units = domain.pool().units(len)?;
        let closed = |_| Error::new(ErrorKind::Closed, "the domain was shut down");
        let permit = domain
            .pool()
            .allowance
            .acquire_many(units)
            .await
            .map_err(closed)?;
        let mut buffer = match Self::reuse(domain, len) {
            Some(buffer) => buffer,
            None if domain.is_slow(len) => {
                let domain = domain.clone();
                crate::base::fork::unblock(move || Self::take_unlimited(&domain, len)).await??
            }
            None => Self::take_unlimited(domain, len)?,
        };
        permit.forget();
        buffer.charged = true;
        Ok(buffer)
    }

    /// Takes a buffer within the limit, or fails.
    pub(crate) fn try_take(domain: &impl Registrar, len: usize) -> Result<Buffer> {
        let units = domain.pool().units(len)?;
        let at_limit = |error| match error {
            tokio::sync::TryAcquireError::Closed => crate::base::error::domain_stopped(),
            tokio::sync::TryAcquireError::NoPermits => {
                Error::new(ErrorKind::WouldBlock, "the pool is at its limit")
            }
        };
        let permit = domain
            .pool()
            .allowance
            .try_acquire_many(units)
            .map_err(at_limit)?;
        let mut buffer = Self::take_unlimited(domain, len)?;
        permit.forget();
        buffer.charged = true;
        Ok(buffer)
    }

    /// Takes a buffer for the runtime's own use, which other settings bound.
    pub(crate) fn take_unlimited(domain: &impl Registrar, len: usize) -> Result<Buffer> {
        if let Some(buffer) = Self::reuse(domain, len) {
            return Ok(buffer);
        }
        let size = class_size(len).ok_or_else(|| domain.pool().beyond_limit(len))?;
        Ok(Buffer::new(Self::grow(domain, size)?, domain.pool(), len))
    }

    fn reuse(domain: &impl Registrar, len: usize) -> Option<Buffer> {
        let piece = domain.pool().idle().take(class_size(len)?)?;
        Some(Buffer::new(piece, domain.pool(), len))
    }

    /// Fails those who wait for a buffer, and releases what is unused.
    pub(crate) fn close(&self) {
        self.allowance.close();
        self.trim();
    }

    pub(super) fn give_back(&self, piece: Piece, len: usize, charged: bool) {
        let size = len.max(UNIT).next_power_of_two();
        let mut idle = self.idle();
        idle.put(piece, size);
        let overfull = idle.bytes > idle.trim_above;
        drop(idle);
        if overfull {
            self.trim();
        }
        if charged {
            self.allowance.add_permits(size / UNIT);
        }
    }

    #[cold]
    fn grow(domain: &impl Registrar, size: usize) -> Result<Piece> {
        // Lockable memory may be what ran out, and unused slabs hold some.
        let slab = Slab::new(domain, size.max(SLAB_SIZE)).or_else(|_| {
            domain.pool().trim();
            Slab::new(domain, size.max(SLAB_SIZE))
        })?;
        let slab = Arc::new(slab);
        let mut idle = domain.pool().idle();
        for offset in (size..SLAB_SIZE).step_by(size).rev() {
            let slab = Arc::clone(&slab);
            idle.put(Piece { slab, offset }, size);
        }
        Ok(Piece { slab, offset: 0 })
    }

    /// Releases the slabs of which no piece is in use.
    #[cold]
    fn trim(&self) {
        let mut released = Vec::new();
        let mut idle = self.idle();
        let Idle { classes, bytes, .. } = &mut *idle;
        for (class, pieces) in classes.iter_mut().enumerate() {
            let mut counts: HashMap<*const Slab, usize> = HashMap::new();
            for piece in pieces.iter() {
                *counts.entry(Arc::as_ptr(&piece.slab)).or_default() += 1;
            }
            let per_slab = (SLAB_SIZE >> class).max(1);
            let unused = |piece: &mut Piece| counts[&Arc::as_ptr(&piece.slab)] == per_slab;
            let before = released.len();
            released.extend(pieces.extract_if(.., unused));
            *bytes -= (released.len() - before) << class;
        }
        idle.trim_above = self.limit.max(LEAST_KEPT).max(idle.bytes.saturating_mul(2));
        // Closing a registration takes the domain's lock, which must not nest inside ours.
        drop(idle);
        drop(released);
    }

    fn units(&self, len: usize) -> Result<u32> {
        match class_size(len) {
            Some(size) if size <= self.limit => Ok((size / UNIT) as u32),
            _ => Err(self.beyond_limit(len)),
        }
    }

    fn beyond_limit(&self, len: usize) -> Error {
        let limit = self.limit;
        let cause = format!(
            "a buffer of {len} bytes, rounded up to a power of two, cannot fit the pool's limit of {limit}"
        );
        Error::new(ErrorKind::Exhausted, cause)
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Idle {
    fn take(&mut self, size: usize) -> Option<Piece> {
        let piece = self.classes[size.ilog2() as usize].pop()?;
        self.bytes -= size;
        Some(piece)
    }

    fn put(&mut self, piece: Piece, size: usize) {
        self.classes[size.ilog2() as usize].push(piece);
        self.bytes += size;
    }
}

impl Slab {
    fn new(domain: &impl Registrar, size: usize) -> Result<Self> {
        let mapping = Mapping::new(size)?;
        let span = Span::new(mapping.start(), mapping.len());
        Ok(Self {
            // SAFETY: the slab drops its registration before its mapping.
            registration: unsafe { domain.register_slab(span)? },
            mapping,
        })
    }
}

fn class_size(len: usize) -> Option<usize> {
    len.max(UNIT).checked_next_power_of_two()
}
