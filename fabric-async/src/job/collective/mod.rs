//! Barrier, broadcast, all-gather and all-reduce.

mod call;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod reduction;
mod run;
mod schedule;

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use fabric_rt::driver::Annotate;
use tokio::sync::Semaphore;

use self::call::{Call, HEADER_LEN, Kind};
use self::reduction::Combine;
pub use self::reduction::{Number, Reduction};
use self::run::Run;
use self::schedule::SMALL;
use super::Group;
use super::group::Shared;
use crate::raw::sys;
use crate::{Error, ErrorKind, Provider, Result, background};

/// How many collectives run at a time. Each can leave a message unread at a rank that is behind, and
/// tcp reads nothing past a limit of those, which is 64 if libfabric was in use before it was raised.
const MOST_RUNNING: usize = 16;
/// How many may be unfinished in the background, each with a copy of its data.
const MOST_ABANDONED: usize = 1024;
/// Set in the count of collectives once the rank has left.
const CLOSED: u64 = 1 << 63;

/// What a rank's collectives have in common.
pub(super) struct Collectives {
    entered: AtomicU64,
    turns: Arc<Semaphore>,
    abandoned: Arc<Semaphore>,
    spares: Mutex<Spares>,
    /// The most data that goes with an opening exchange.
    small: usize,
}

/// Buffers to use again: one to send from, and one to receive into.
#[derive(Default)]
struct Spares([Vec<u8>; 2]);

/// A run on the caller's data. If it is dropped unfinished, the run goes on with a copy.
struct Attended<'a> {
    run: Option<Run>,
    data: &'a mut [u8],
    shared: &'a Shared,
}

impl Group {
    /// Waits until every rank has called this.
    ///
    /// # Errors
    ///
    /// The group's [failure](Self::failed), which includes ranks calling different collectives;
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if a rank has left without calling this one; and
    /// [`Closed`](ErrorKind::Closed) if this rank has left.
    ///
    /// # Cancel safety
    ///
    /// A collective takes its place in the order at its first poll. If it is dropped after that, it
    /// finishes in the background, and the other ranks notice nothing. Another call is a new collective.
    /// One that is kept and no longer polled holds up the same collective on the other ranks.
    pub async fn barrier(&self) -> Result<()> {
        self.collective(Kind::Barrier, 0, &mut [], keep).await
    }

    /// Copies the `data` of rank `root` into that of every other, which must be as long.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, and as for
    /// [`barrier`](Self::barrier). After an error, `data` may be partly overwritten.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier). `data` is left partly overwritten.
    pub async fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.shared().check_rank(root).during("broadcast")?;
        let data = bytemuck::cast_slice_mut(data);
        (self.collective(Kind::Broadcast { root }, data.len(), data, keep)).await
    }

    /// Gives every rank's `data`, one after another in the order of ranks. All must be as long.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if there is no memory for the result, and as for
    /// [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier).
    pub async fn all_gather<T: Pod>(&self, data: &[T]) -> Result<Vec<T>> {
        let count = data.len().saturating_mul(self.size());
        let mut all = bytemuck::allocation::try_zeroed_vec(count).map_err(|()| {
            let cause = format!("rank {} has no memory for {count} elements", self.rank());
            // The others would pair their call with this rank's next.
            let failure = self.shared().fail(Error::new(ErrorKind::Exhausted, cause));
            failure.during("all_gather")
        })?;
        all[self.rank() * data.len()..][..data.len()].copy_from_slice(data);
        let bytes = bytemuck::cast_slice_mut(&mut all);
        (self.collective(Kind::AllGather, size_of_val(data), bytes, keep)).await?;
        Ok(all)
    }

    /// Combines every rank's `data`, element by element, and leaves the result in each. All must be as
    /// long.
    ///
    /// The order of operations depends only on the group's size and the data's length. So floats come
    /// out the same on every rank and in every run, to the bit.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier). After an error, `data` may be partly combined.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier). `data` is left partly combined.
    pub async fn all_reduce<T: Number>(&self, data: &mut [T], reduction: Reduction) -> Result<()> {
        let (kind, data) = (
            Kind::all_reduce::<T>(reduction),
            bytemuck::cast_slice_mut(data),
        );
        (self.collective(kind, data.len(), data, reduction.combine::<T>())).await
    }

    async fn collective(
        &self,
        kind: Kind,
        len: usize,
        data: &mut [u8],
        combine: Combine,
    ) -> Result<()> {
        let shared = self.shared();
        let number = enter(shared).during(kind.name())?;
        let mut attended = Attended {
            run: Some(Run::new(shared, number, Call { kind, len }, combine)),
            data,
            shared,
        };
        let result = poll_fn(|cx| attended.poll(cx)).await;
        result.during(kind.name())
    }
}

impl Collectives {
    pub(super) fn new(provider: &Provider) -> Self {
        // An opening can come before its receive. Unless it is injected, shm then completes no later
        // transfer, so a rank that takes its collectives one by one would never get to it.
        let completes_in_order = provider.name() == "shm"
            && sys::load().is_ok_and(|library| library.version() < sys::version(2, 0));
        Self {
            small: match completes_in_order {
                true => SMALL.min(provider.inject_size().saturating_sub(HEADER_LEN)),
                false => SMALL,
            },
            entered: AtomicU64::new(0),
            turns: Arc::new(Semaphore::new(MOST_RUNNING)),
            abandoned: Arc::new(Semaphore::new(MOST_ABANDONED)),
            spares: Mutex::default(),
        }
    }

    /// Refuses any more, and says how many there were.
    pub(super) fn close(&self) -> u64 {
        self.entered.fetch_or(CLOSED, Ordering::Relaxed) & !CLOSED
    }

    fn take_spares(&self) -> Spares {
        std::mem::take(&mut self.spares.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn keep_spares(&self, spares: Spares) {
        *self.spares.lock().unwrap_or_else(PoisonError::into_inner) = spares;
    }
}

impl Spares {
    /// An empty buffer with room for `len` bytes.
    fn take(&mut self, len: usize) -> Vec<u8> {
        let is_first_larger = self.0[0].capacity() > self.0[1].capacity();
        let mut buffer = std::mem::take(&mut self.0[usize::from(!is_first_larger)]);
        buffer.clear();
        buffer.reserve_exact(len);
        buffer
    }

    fn give_back(&mut self, buffer: Vec<u8>) {
        let is_first_larger = self.0[0].capacity() > self.0[1].capacity();
        self.0[usize::from(is_first_larger)] = buffer;
    }
}

impl Attended<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let run = self.run.as_mut().expect("it is not polled once it is over");
        let result = ready!(run.poll(cx, self.data));
        self.run = None;
        Poll::Ready(result)
    }
}

impl Drop for Attended<'_> {
    fn drop(&mut self) {
        let Some(mut run) = self
            .run
            .take()
            .filter(|_| self.shared.health.check().is_ok())
        else {
            return;
        };
        let place = Arc::clone(&self.shared.collectives.abandoned).try_acquire_owned();
        let place = place.map_err(|_| {
            let rank = self.shared.rank;
            let cause = format!("rank {rank} dropped over {MOST_ABANDONED} unfinished collectives");
            Error::new(ErrorKind::Exhausted, cause)
        });
        let detached = place.and_then(|place| {
            let mut data = self.data.to_vec();
            background::detach(async move {
                // A failure is the group's, so the next call reports it.
                let _ = poll_fn(|cx| run.poll(cx, &mut data)).await;
                drop(place);
            })
        });
        if let Err(error) = detached {
            self.shared.fail(error);
        }
    }
}

/// Gives the next collective its number. One that cannot succeed sends nothing, which nobody would read.
fn enter(shared: &Shared) -> Result<u64> {
    shared.health.check()?;
    let count = |entered| (entered < CLOSED).then(|| entered + 1);
    let entered = &shared.collectives.entered;
    let number = entered.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count);
    let number =
        number.map_err(|_| Error::new(ErrorKind::Closed, "this rank has left the group"))?;
    shared.health.check_collective(number)?;
    Ok(number)
}

/// For the collectives that combine nothing.
fn keep(_: &mut [u8], _: &[u8]) {}
