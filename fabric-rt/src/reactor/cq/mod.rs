//! A domain's completion queues: which endpoints share one, which are worth reading, and what each entry
//! completes.
//!
//! Where a provider walks all of a queue's endpoints on each read, a queue gets only a few. One that has
//! long been empty then joins the *idle set*, an epoll set, and is not read until its descriptor fires.

mod contexts;
mod entry;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;

use fabric_sys as sys;
use rustix::event::{Timespec, epoll};
use slab::Slab;

pub(super) use self::contexts::{Context, Contexts, Operation};
use self::entry::Batch;
pub(super) use self::entry::Completion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::base::ids::EndpointId;
use crate::provider::{EndpointKind, Provider, Workarounds};

/// The connections on a queue whose provider walks them. Each adds about 25 ns to a read, and each queue
/// takes three descriptors.
const WALKED_ENDPOINTS: usize = 16;
/// A queue is idle once this many reads, of any queue, have passed since it was last of use. So the more
/// queues are active, the sooner each goes.
const IDLE_READS: u64 = 256;
/// Rotations between two polls of the idle set, each of which is a system call.
const ROTATIONS_PER_POLL: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QueueId(usize);

pub(super) struct Cq {
    queues: Slab<Queue>,
    /// Those that are not in the idle set. Progress reads these.
    active: Vec<QueueId>,
    idle_set: Option<OwnedFd>,
    rotations_to_poll: u8,
    reads: u64,
    batch: Box<Batch>,
    contexts: Contexts,
}

struct Queue {
    fid: Fid<sys::fid_cq>,
    fd: Option<RawFd>,
    is_broken: bool,
    endpoints: usize,
    /// The connectionless endpoint that has it to itself.
    owner: Option<EndpointId>,
    /// The count of reads when it last had an entry or a post. `None` in the idle set.
    used_at: Option<u64>,
}

/// What one read of a queue gave.
pub(super) enum Read {
    /// So many successes, which [`Cq::entry`] gives.
    Entries(usize),
    /// An entry that came as an error, and nearly always is one.
    Failure(*mut c_void, Completion),
    /// The queue itself has failed. This comes only once.
    Broken(Error),
}

impl Cq {
    pub(super) fn new(provider: &Provider) -> Self {
        Self {
            queues: Slab::new(),
            active: Vec::new(),
            idle_set: None,
            rotations_to_poll: 0,
            reads: 0,
            batch: Batch::new(provider),
            contexts: Contexts::default(),
        }
    }

    #[inline(always)]
    pub(super) fn contexts(&mut self) -> &mut Contexts {
        &mut self.contexts
    }

    /// Makes room for a new endpoint, on a new queue if need be.
    ///
    /// Connections share queues. Any other endpoint gets its own, because rxm leaves a dangling pointer
    /// in its queue's wait set when it closes.
    pub(super) fn reserve(
        &mut self,
        endpoint: EndpointId,
        domain: &Fid<sys::fid_domain>,
        provider: &Provider,
    ) -> Result<QueueId> {
        let entries = provider.transmit_depth() + provider.receive_depth();
        let capacity = provider.quirks.queue_capacity;
        let owner = (provider.endpoint_kind() != EndpointKind::Connected).then_some(endpoint);
        let most = match capacity {
            _ if owner.is_some() => 1,
            _ if provider.quirks.walks_endpoints => WALKED_ENDPOINTS,
            Some(capacity) => capacity / entries.max(1),
            None => usize::MAX,
        };
        let mut queues = self.queues.iter_mut();
        if let Some((id, queue)) = queues.find(|(_, one)| !one.is_broken && one.endpoints < most) {
            queue.endpoints += 1;
            return Ok(QueueId(id));
        }
        if provider.quirks.walks_endpoints && !self.queues.is_empty() && self.idle_set.is_none() {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC);
            self.idle_set = Some(set.map_err(|error| Error::from_io("epoll", error))?);
        }
        let open = |wait_obj| {
            let mut attributes = sys::fi_cq_attr {
                size: if provider.quirks.sizes_own_queues {
                    0
                } else {
                    capacity.unwrap_or(0).max(entries)
                },
                format: match self.batch.is_tagged {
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
        };
        let (fd, fid) = match provider.quirks.wait_fd.then(|| open(sys::FI_WAIT_FD)) {
            Some(Ok(fid)) => (fid.wait_fd(), fid),
            Some(Err(error)) if error.kind() == ErrorKind::Exhausted => return Err(error),
            _ => (None, open(sys::FI_WAIT_NONE)?),
        };
        let id = QueueId(self.queues.insert(Queue {
            fid,
            fd,
            is_broken: false,
            endpoints: 1,
            owner,
            used_at: Some(self.reads),
        }));
        self.active.push(id);
        Ok(id)
    }

    pub(super) fn fid(&self, id: QueueId) -> &Fid<sys::fid_cq> {
        &self.queues[id.0].fid
    }

    /// One of its endpoints has been closed. If it had no other, it is no longer safe to wait on.
    pub(super) fn note_closed(&mut self, id: QueueId) {
        let queue = &mut self.queues[id.0];
        queue.fd = queue.fd.filter(|_| queue.owner.is_none());
    }

    /// Ends a reservation, and closes the queue if that was its last.
    pub(super) fn release(&mut self, id: QueueId) {
        self.queues[id.0].endpoints -= 1;
        if self.queues[id.0].endpoints > 0 {
            return;
        }
        self.queues.remove(id.0);
        self.active.retain(|&other| other != id);
        if self.queues.len() <= 1 && self.idle_set.take().is_some() {
            let last = self.queues.iter().next().map(|(last, _)| QueueId(last));
            last.into_iter().for_each(|last| self.activate(last));
        }
    }

    /// In a forked child, keeps every queue from being read, and the parent's epoll set from changing.
    pub(super) fn disown(&mut self) {
        self.active.clear();
        self.idle_set = None;
        for (_, queue) in &mut self.queues {
            queue.used_at = Some(0);
        }
    }

    #[inline]
    pub(super) fn active(&self) -> &[QueueId] {
        &self.active
    }

    /// Has the queue read from now on.
    #[inline]
    pub(super) fn activate(&mut self, id: QueueId) {
        if self.queues[id.0].used_at.replace(self.reads).is_none() {
            self.active.push(id);
        }
    }

    #[inline(always)]
    pub(super) fn read(&mut self, id: QueueId, workarounds: &mut Workarounds) -> Read {
        let queue = &mut self.queues[id.0];
        let read = match workarounds.enter_to_read(queue.owner) {
            Some(_entered) => self.batch.read(&queue.fid),
            None => return Read::Entries(0),
        };
        self.reads += 1;
        workarounds.note_read(queue.owner, read == Err(sys::FI_EAGAIN));
        if read == Err(sys::FI_EAGAIN) {
            return Read::Entries(0);
        }
        queue.used_at = Some(self.reads);
        read.map_or_else(|code| queue.read_failure(code), Read::Entries)
    }

    /// An entry of the last read, with its context.
    #[inline(always)]
    pub(super) fn entry(&self, position: usize) -> (*mut c_void, Completion) {
        self.batch.get(position)
    }

    /// The connectionless endpoint that has the queue to itself.
    #[inline]
    pub(super) fn owner(&self, id: QueueId) -> Option<EndpointId> {
        self.queues[id.0].owner
    }

    /// A descriptor that fires for all idle queues. The next rotation polls it.
    pub(super) fn watch_idle_set(&mut self) -> Option<RawFd> {
        self.rotations_to_poll = 0;
        self.idle_set.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// The active queues, each with its descriptor.
    pub(super) fn wait_objects(&self) -> impl Iterator<Item = (*mut sys::fid, Option<RawFd>)> {
        let queues = self.active.iter().map(|id| &self.queues[id.0]);
        queues.map(|queue| (queue.fid.fid(), queue.fd))
    }

    #[inline]
    pub(super) fn has_idle_set(&self) -> bool {
        self.idle_set.is_some()
    }

    /// Moves the queues that have long been empty to the idle set, and now and then fetches those that have
    /// fired.
    #[inline(never)]
    pub(super) fn rotate(&mut self, fabric: &Fid<sys::fid_fabric>) {
        let Some(set) = &self.idle_set else {
            return;
        };
        self.active.retain(|&id| {
            let queue = &mut self.queues[id.0];
            if queue.used_at.is_some_and(|at| self.reads - at > IDLE_READS) {
                queue.used_at = (!queue.arm(id, fabric, set)).then_some(self.reads);
            }
            queue.used_at.is_some()
        });
        if self.rotations_to_poll > 0 && !self.active.is_empty() {
            self.rotations_to_poll -= 1;
            return;
        }
        self.rotations_to_poll = ROTATIONS_PER_POLL - 1;
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((fired, _)) = epoll::wait(set, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in fired {
            // A child process can keep the descriptor of a closed queue alive.
            let id = event.data.u64() as usize;
            if self.queues.contains(id) {
                self.activate(QueueId(id));
            }
        }
    }
}

impl Queue {
    #[cold]
    fn read_failure(&mut self, code: u32) -> Read {
        if code == sys::FI_EAVAIL {
            let failure = entry::read_error(&self.fid);
            failure.map_or(Read::Entries(0), |(at, entry)| Read::Failure(at, entry))
        } else if code == libc::EINTR as u32 || std::mem::replace(&mut self.is_broken, true) {
            Read::Entries(0)
        } else {
            Read::Broken(Error::from_code("fi_cq_read", code as i32))
        }
    }

    /// Has `set` report the next thing that happens here. `false` means that it must still be read.
    fn arm(&self, id: QueueId, fabric: &Fid<sys::fid_fabric>, set: &OwnedFd) -> bool {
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
        let armed = epoll::modify(set, fd, data, flags);
        (armed.or_else(|_| epoll::add(set, fd, data, flags))).is_ok()
    }
}
