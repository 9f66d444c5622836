//! A domain's completion queues: which endpoints share one, and which are worth reading.
//!
//! Where a provider walks all of a queue's endpoints on each read, a queue gets only a few. One that has
//! long been empty then goes on the *shelf*, an epoll set, and is not read until its descriptor fires.

use std::mem::MaybeUninit;
use std::ops::{Index, IndexMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;

use fabric_sys as sys;
use rustix::event::{Timespec, epoll};
use slab::Slab;
use smallvec::SmallVec;

use super::post::Answer;
use crate::base::error::{Error, Result};
use crate::base::fid::Fid;
use crate::provider::workarounds::shm::LockGuard;
use crate::provider::{Capabilities, EndpointKind, Provider};

/// The connections on a queue whose provider walks them. Each adds about 25 ns to a read, and each queue
/// takes three descriptors.
const WALKED_ENDPOINTS: usize = 16;
/// A queue is shelved once this many reads, of any queue, have passed since it was last of use. So the
/// more queues are active, the sooner each goes.
const PATIENCE: u64 = 256;
/// Rotations between two looks at the shelf, each of which is a system call.
const ROTATIONS_PER_LOOK: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QueueId(usize);

#[derive(Default)]
pub(super) struct Queues {
    all: Slab<Queue>,
    /// Those that are not on the shelf. A turn reads these.
    pub(super) active: Vec<QueueId>,
    shelf: Option<OwnedFd>,
    rotations_to_look: u8,
    reads: u64,
    /// Counts the calls that may have put an entry into a queue.
    stirs: u64,
}

pub(super) struct Queue {
    pub(super) fid: Fid<sys::fid_cq>,
    pub(super) fd: Option<RawFd>,
    pub(super) broken: bool,
    /// That of its only endpoint, for as long as that is open.
    pub(super) turnstile: Option<LockGuard>,
    /// Those of its only endpoint, on rxm.
    pub(super) rxm: Option<super::rxm::Links>,
    endpoints: usize,
    /// The count of stirs when it was last found empty behind its turnstile.
    settled_at: Option<u64>,
    /// The count of reads when it last had an entry or a post. `None` on the shelf.
    used_at: Option<u64>,
}

impl Queues {
    /// Makes room for a new endpoint, on a new queue if need be.
    ///
    /// Connections share queues. Any other endpoint gets its own, because rxm leaves a dangling pointer
    /// in its queue's wait set when it closes.
    pub(super) fn reserve(
        &mut self,
        domain: &Fid<sys::fid_domain>,
        provider: &Provider,
    ) -> Result<QueueId> {
        let entries = provider.transmit_depth() + provider.receive_depth();
        let capacity = provider.quirks.queue_capacity;
        let most = match capacity {
            _ if provider.endpoint_kind() != EndpointKind::Connected => 1,
            _ if provider.quirks.walks_endpoints => WALKED_ENDPOINTS,
            Some(capacity) => capacity / entries.max(1),
            None => usize::MAX,
        };
        let mut queues = self.all.iter_mut();
        if let Some((id, queue)) = queues.find(|(_, queue)| !queue.broken && queue.endpoints < most)
        {
            queue.endpoints += 1;
            return Ok(QueueId(id));
        }
        if provider.quirks.walks_endpoints && !self.all.is_empty() && self.shelf.is_none() {
            let shelf = epoll::create(epoll::CreateFlags::CLOEXEC);
            self.shelf = Some(shelf.map_err(|error| Error::from_io("epoll", error))?);
        }
        let size = capacity.unwrap_or(0).max(entries);
        let open = |wait_obj| open(domain, provider, size, wait_obj);
        let (fd, fid) = match provider.quirks.wait_fd.then(|| open(sys::FI_WAIT_FD)) {
            Some(Ok(fid)) => (fid.wait_fd(), fid),
            _ => (None, open(sys::FI_WAIT_NONE)?),
        };
        let id = QueueId(self.all.insert(Queue {
            fid,
            fd,
            broken: false,
            turnstile: None,
            rxm: None,
            endpoints: 1,
            settled_at: None,
            used_at: Some(self.reads),
        }));
        self.active.push(id);
        Ok(id)
    }

    /// Ends a reservation, and closes the queue if that was its last.
    pub(super) fn release(&mut self, id: QueueId) {
        self[id].endpoints -= 1;
        if self[id].endpoints > 0 {
            return;
        }
        self.all.remove(id.0);
        self.active.retain(|&other| other != id);
        if self.all.len() <= 1 && self.shelf.take().is_some() {
            let last = self.all.iter().next().map(|(last, _)| QueueId(last));
            last.into_iter().for_each(|last| self.activate(last));
        }
    }

    /// In a forked child, keeps every queue from being read, and the parent's epoll set from changing.
    pub(super) fn disown(&mut self) {
        self.active.clear();
        self.shelf = None;
        for (_, queue) in &mut self.all {
            queue.used_at = Some(0);
        }
    }

    /// Comes with any call that can complete something without a signal from a peer.
    #[inline]
    pub(super) fn stir(&mut self) {
        self.stirs += 1;
    }

    /// Whether it was found empty, and nothing has been stirred since.
    #[inline]
    pub(super) fn is_settled(&self, id: QueueId) -> bool {
        self[id].settled_at == Some(self.stirs)
    }

    #[inline]
    pub(super) fn note_read(&mut self, id: QueueId, was_empty: bool) {
        self.reads += 1;
        let queue = &mut self.all[id.0];
        queue.settled_at = was_empty.then_some(self.stirs);
        if !was_empty {
            queue.used_at = Some(self.reads);
        }
    }

    /// Runs calls that may make progress on an endpoint of this queue, unless a peer is in the way.
    #[inline]
    pub(super) fn guarding(
        &mut self,
        id: QueueId,
        call: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        self.stir();
        // An empty message that waits for a receive is handed over only by a read.
        self.activate(id);
        // SAFETY: the pass ends with this call, in which the queue is borrowed.
        let pass = unsafe { LockGuard::pass(&self[id].turnstile) };
        pass.map_or(Ok(Answer::TryAgain), |_pass| call())
    }

    /// The same for a call that may make progress on any endpoint.
    #[inline]
    pub(super) fn guarding_all<T>(&mut self, call: impl FnOnce() -> T) -> Option<T> {
        self.stir();
        let turnstiles = self.active.iter().map(|&id| &self[id].turnstile);
        let guarded = turnstiles.filter(|turnstile| turnstile.is_some());
        // SAFETY: the passes end with this call, in which the queues are borrowed.
        let passes = guarded.map(|turnstile| unsafe { LockGuard::pass(turnstile) });
        passes
            .collect::<Option<SmallVec<[_; 4]>>>()
            .map(|_passes| call())
    }

    #[inline]
    pub(super) fn has_shelf(&self) -> bool {
        self.shelf.is_some()
    }

    /// A descriptor that fires for all queues on the shelf. The next turn looks at it.
    pub(super) fn watch_shelf(&mut self) -> Option<RawFd> {
        self.rotations_to_look = 0;
        self.shelf.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// Has the queue read by the turns that follow.
    #[inline]
    pub(super) fn activate(&mut self, id: QueueId) {
        if self.all[id.0].used_at.replace(self.reads).is_none() {
            self.active.push(id);
        }
    }

    /// Shelves the queues that have long been empty, and now and then fetches those that have fired.
    #[inline(never)]
    pub(super) fn rotate(&mut self, fabric: &Fid<sys::fid_fabric>) {
        let Some(shelf) = &self.shelf else {
            return;
        };
        self.active.retain(|&id| {
            let queue = &mut self.all[id.0];
            if queue.used_at.is_some_and(|at| self.reads - at > PATIENCE) {
                queue.used_at = (!queue.arm(id, fabric, shelf)).then_some(self.reads);
            }
            queue.used_at.is_some()
        });
        if self.rotations_to_look > 0 && !self.active.is_empty() {
            self.rotations_to_look -= 1;
            return;
        }
        self.rotations_to_look = ROTATIONS_PER_LOOK - 1;
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((fired, _)) = epoll::wait(shelf, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in fired {
            // A child process can keep the descriptor of a closed queue alive.
            let id = event.data.u64() as usize;
            if self.all.contains(id) {
                self.activate(QueueId(id));
            }
        }
    }
}

impl Queue {
    /// Has the shelf report the next thing that happens here. `false` means that it must still be read.
    fn arm(&self, id: QueueId, fabric: &Fid<sys::fid_fabric>, shelf: &OwnedFd) -> bool {
        let (Some(fd), mut fid) = (self.fd, self.fid.fid()) else {
            return false;
        };
        // SAFETY: the lock; the queue has a descriptor.
        if unsafe { sys::fi_trywait(fabric.as_ptr(), &raw mut fid, 1) } != 0 {
            return false;
        }
        // SAFETY: the descriptor is open for as long as the queue is.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let data = epoll::EventData::new_u64(id.0 as u64);
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        let armed = epoll::modify(shelf, fd, data, flags);
        (armed.or_else(|_| epoll::add(shelf, fd, data, flags))).is_ok()
    }
}

impl Index<QueueId> for Queues {
    type Output = Queue;

    #[inline]
    fn index(&self, id: QueueId) -> &Queue {
        &self.all[id.0]
    }
}

impl IndexMut<QueueId> for Queues {
    #[inline]
    fn index_mut(&mut self, id: QueueId) -> &mut Queue {
        &mut self.all[id.0]
    }
}

/// 1.17's verbs, which has no tags, refuses the tagged format.
pub(super) fn is_tagged(provider: &Provider) -> bool {
    provider.capabilities().contains(Capabilities::TAGGED)
}

fn open(
    domain: &Fid<sys::fid_domain>,
    provider: &Provider,
    size: usize,
    wait_obj: sys::fi_wait_obj,
) -> Result<Fid<sys::fid_cq>> {
    let mut attributes = sys::fi_cq_attr {
        size,
        format: match is_tagged(provider) {
            true => sys::FI_CQ_FORMAT_TAGGED,
            false => sys::FI_CQ_FORMAT_DATA,
        },
        wait_obj,
        ..Default::default()
    };
    // SAFETY: the lock; the call writes a queue that we then own.
    unsafe {
        Fid::open("fi_cq_open", |out| {
            sys::fi_cq_open(domain.as_ptr(), &raw mut attributes, out, ptr::null_mut())
        })
    }
}
