//! Reads the completion queues, and hands each entry to whatever it completes.

use std::os::fd::RawFd;
use std::ptr;
use std::time::Instant;

use fabric_sys as sys;
use smallvec::SmallVec;

use super::contexts::{Context, Purpose};
use super::post::Answer;
use super::turnstile::Turnstile;
use super::{EndpointId, Reactor};
use crate::discovery::{Capabilities, EndpointKind, Provider};
use crate::error::{Error, ErrorKind, Result};
use crate::fid::Fid;
use crate::foreign::log;

/// Entries read in one call. It bounds how long a turn holds the lock.
const BATCH: usize = 64;

pub(super) struct Queues {
    pub(super) all: Vec<Queue>,
    next_id: u64,
    /// Counts the calls that may have put an entry into a queue.
    stirs: u64,
    // Zeroed once, because providers leave some fields of an entry unwritten.
    entries: Box<[sys::fi_cq_tagged_entry; BATCH]>,
    sources: Box<[sys::fi_addr_t; BATCH]>,
}

// SAFETY: the pointers in `entries` are copies of the provider's, which are only compared.
unsafe impl Send for Queues {}

pub(super) struct Queue {
    id: u64,
    pub(super) fid: Fid<sys::fid_cq>,
    pub(super) fd: Option<RawFd>,
    /// Entries that its endpoints could produce at once.
    reserved: usize,
    broken: bool,
    /// That of its only endpoint, for as long as that is open.
    pub(super) turnstile: Option<Turnstile>,
    /// The count of stirs when it was last found empty behind its turnstile.
    settled_at: Option<u64>,
}

/// An entry of either kind.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    pub(super) flags: u64,
    pub(super) len: usize,
    /// Where the message starts, within a buffer that takes many.
    pub(super) address: usize,
    pub(super) data: u64,
    pub(super) tag: u64,
    pub(super) source: sys::fi_addr_t,
    /// Zero on success, and never negative.
    pub(super) code: i32,
    pub(super) provider_code: i32,
}

impl Completion {
    /// Stands in for the entry of an operation that vanished when its endpoint was closed.
    pub(super) const VANISHED: Self = Self {
        flags: sys::FI_MULTI_RECV,
        len: 0,
        address: 0,
        data: 0,
        tag: 0,
        source: sys::FI_ADDR_NOTAVAIL,
        code: libc::ECANCELED,
        provider_code: 0,
    };

    /// Whether it has any of these.
    #[inline]
    pub(super) fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    #[cold]
    pub(super) fn error(&self) -> Error {
        match self.provider_code {
            0 => Error::from_code("completion", self.code),
            detail => Error::from_code(&format!("completion, provider's code {detail}"), self.code),
        }
    }
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            next_id: 0,
            stirs: 0,
            entries: Box::new([sys::fi_cq_tagged_entry::default(); BATCH]),
            sources: Box::new([sys::FI_ADDR_NOTAVAIL; BATCH]),
        }
    }
}

impl Queues {
    /// Reserves `entries` for a new endpoint, on a new queue if need be.
    ///
    /// Connections share queues. Any other endpoint gets its own, because rxm leaves a dangling pointer
    /// in its queue's wait set when it closes.
    pub(super) fn reserve(
        &mut self,
        domain: &Fid<sys::fid_domain>,
        provider: &Provider,
        entries: usize,
    ) -> Result<u64> {
        let capacity = provider.quirks.queue_capacity;
        let has_room = |queue: &&mut Queue| {
            provider.endpoint_kind() == EndpointKind::Connected
                && !queue.broken
                && capacity.is_none_or(|capacity| queue.reserved + entries <= capacity)
        };
        if let Some(queue) = self.all.iter_mut().find(has_room) {
            queue.reserved += entries;
            return Ok(queue.id);
        }
        let open = |wait_obj| {
            let mut attributes = sys::fi_cq_attr {
                size: capacity.unwrap_or(0).max(entries),
                format: if is_tagged(provider) {
                    sys::FI_CQ_FORMAT_TAGGED
                } else {
                    sys::FI_CQ_FORMAT_DATA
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
            _ => (None, open(sys::FI_WAIT_NONE)?),
        };
        self.next_id += 1;
        self.all.push(Queue {
            id: self.next_id,
            fid,
            fd,
            reserved: entries,
            broken: false,
            turnstile: None,
            settled_at: None,
        });
        Ok(self.next_id)
    }

    #[inline]
    pub(super) fn get(&mut self, id: u64) -> &mut Queue {
        let queue = self.all.iter_mut().find(|queue| queue.id == id);
        queue.expect("a queue lives as long as its reservations")
    }

    /// Comes with any call that can complete something without a signal from a peer.
    #[inline]
    pub(super) fn stir(&mut self) {
        self.stirs += 1;
    }

    /// Runs calls that may make progress on the endpoint of this queue, unless a peer is in the way.
    #[inline]
    pub(super) fn guarding(
        &mut self,
        id: u64,
        call: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        self.stir();
        // SAFETY: the pass ends with this call, in which the queue is borrowed.
        let pass = unsafe { Turnstile::pass(&self.get(id).turnstile) };
        pass.map_or(Ok(Answer::TryAgain), |_pass| call())
    }

    /// The same for a call that may make progress on any endpoint.
    #[inline]
    pub(super) fn guarding_all<T>(&mut self, call: impl FnOnce() -> T) -> Option<T> {
        self.stir();
        let guarded = self.all.iter().filter(|queue| queue.turnstile.is_some());
        // SAFETY: the passes end with this call, in which the queues are borrowed.
        let passes = guarded.map(|queue| unsafe { Turnstile::pass(&queue.turnstile) });
        passes
            .collect::<Option<SmallVec<[_; 4]>>>()
            .map(|_passes| call())
    }

    /// Ends a reservation, and closes the queue if that was its last.
    pub(super) fn release(&mut self, id: u64, entries: usize) {
        self.get(id).reserved -= entries;
        self.all.retain(|queue| queue.reserved > 0);
    }
}

impl Reactor {
    /// Comes between two turns of a spin. It may wait a microsecond for a reason to take the next.
    #[inline]
    pub(crate) fn pause(&self) {
        // The answer to a transfer of our own is no command.
        if let [only] = &self.queues.all[..]
            && let Some(turnstile) = &only.turnstile
            && self.transfers.is_empty()
            && self.hungry.is_empty()
            && only.settled_at == Some(self.queues.stirs)
        {
            turnstile.await_command();
        }
    }

    /// Reads one batch from each queue. Zero means that all of them were empty.
    #[inline]
    pub(super) fn read_completions(&mut self) -> usize {
        let mut found = 0;
        for index in 0..self.queues.all.len() {
            found += self.read_queue(index);
        }
        found
    }

    #[inline]
    fn read_queue(&mut self, index: usize) -> usize {
        let Queues {
            all,
            entries,
            sources,
            stirs,
            ..
        } = &mut self.queues;
        let Queue {
            turnstile,
            settled_at,
            ..
        } = &all[index];
        // Going through the turnstile only to find nothing would keep senders out of it.
        if turnstile
            .as_ref()
            .is_some_and(|turnstile| *settled_at == Some(*stirs) && !turnstile.is_signalled())
        {
            return 0;
        }
        // SAFETY: the pass is dropped right after the read.
        let Some(pass) = (unsafe { Turnstile::pass(turnstile) }) else {
            return 0;
        };
        let (queue, buffer) = (all[index].fid.as_ptr(), entries.as_mut_ptr().cast());
        // SAFETY: the lock; both arrays hold `BATCH` entries of the largest format.
        let returned = unsafe {
            match self.provider.capabilities().contains(Capabilities::SOURCE) {
                true => sys::fi_cq_readfrom(queue, buffer, BATCH, sources.as_mut_ptr()),
                false => sys::fi_cq_read(queue, buffer, BATCH),
            }
        };
        drop(pass);
        all[index].settled_at = (returned == -(sys::FI_EAGAIN as isize)).then_some(*stirs);
        match usize::try_from(returned) {
            Ok(count) => {
                self.dispatch_batch(count.min(BATCH));
                count
            }
            Err(_) if returned == -(sys::FI_EAGAIN as isize) => 0,
            Err(_) => self.read_failure(index, -returned as i32),
        }
    }

    /// Ends each endpoint whose lock a peer has taken to its grave.
    pub(super) fn check_turnstiles(&mut self, now: Instant) {
        // For the sake of calls through the raw handles.
        self.queues.stir();
        let is_wrecked = |queue: &&Queue| {
            queue
                .turnstile
                .as_ref()
                .is_some_and(|own| own.is_wrecked(now))
        };
        if let Some(queue) = self.queues.all.iter().find(is_wrecked) {
            let cause = "a peer died while it held this endpoint's lock";
            self.abort_queue(queue.id, &Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    #[inline(never)]
    fn dispatch_batch(&mut self, count: usize) {
        let is_tagged = is_tagged(&self.provider);
        for position in 0..count {
            let entries = &self.queues.entries;
            let tag = if is_tagged { entries[position].tag } else { 0 };
            let stride = if is_tagged {
                size_of::<sys::fi_cq_tagged_entry>()
            } else {
                size_of::<sys::fi_cq_data_entry>()
            };
            // SAFETY: the position is within the array, and both formats start with a data entry.
            let entry = unsafe {
                entries
                    .as_ptr()
                    .byte_add(position * stride)
                    .cast::<sys::fi_cq_data_entry>()
                    .read()
            };
            let completion = Completion {
                flags: entry.flags,
                len: entry.len,
                address: entry.buf.addr(),
                data: entry.data,
                tag,
                source: self.queues.sources[position],
                code: 0,
                provider_code: 0,
            };
            self.dispatch(entry.op_context, &completion);
        }
    }

    #[cold]
    fn read_failure(&mut self, index: usize, code: i32) -> usize {
        if code != sys::FI_EAVAIL as i32 {
            let queue = &mut self.queues.all[index];
            if code != libc::EINTR && !std::mem::replace(&mut queue.broken, true) {
                let id = queue.id;
                self.abort_queue(id, &Error::from_code("fi_cq_read", code));
            }
            return 0;
        }
        let mut entry = sys::fi_cq_err_entry::default();
        // SAFETY: the lock; the entry has the layout of the API version that we asked for, or more.
        let returned =
            unsafe { sys::fi_cq_readerr(self.queues.all[index].fid.as_ptr(), &raw mut entry, 0) };
        if returned < 0 {
            return 0;
        }
        let completion = Completion {
            flags: entry.flags,
            len: entry.len,
            address: entry.buf.addr(),
            data: entry.data,
            tag: entry.tag,
            source: sys::FI_ADDR_NOTAVAIL,
            code: entry.err.saturating_abs().max(1),
            provider_code: entry.prov_errno,
        };
        self.dispatch(entry.op_context, &completion);
        1
    }

    #[inline(always)]
    fn dispatch(&mut self, context: *mut std::ffi::c_void, completion: &Completion) {
        if completion.has(sys::FI_REMOTE_WRITE) {
            if completion.code == 0 && completion.has(sys::FI_REMOTE_CQ_DATA) {
                self.arrivals.record(completion.data, &mut self.waiters);
            }
            // Elsewhere the context of such an entry means nothing.
            if !self.provider.immediates_use_receives {
                return;
            }
        }
        match self.contexts.find(context) {
            Some((context, endpoint, Purpose::Pooled { slot }))
                if self.accept_small(endpoint, context, slot, completion) => {}
            Some((context, endpoint, purpose)) => {
                self.complete(context, endpoint, purpose, completion)
            }
            None if completion.code != 0 => {
                log!(debug, error = %completion.error(), "an operation without a context failed");
            }
            None => {}
        }
    }

    pub(super) fn complete(
        &mut self,
        context: Context,
        endpoint: EndpointId,
        purpose: Purpose,
        completion: &Completion,
    ) {
        match purpose {
            Purpose::Step {
                transfer,
                step,
                places,
            } => {
                self.release_context(endpoint, context);
                self.step_completed((transfer, step), places, completion);
            }
            Purpose::Inject { lane, places } => {
                self.release_context(endpoint, context);
                self.inject_completed(endpoint, lane, places, completion);
            }
            Purpose::Pooled { slot } => self.pooled_completed(endpoint, context, slot, completion),
            Purpose::Receive { receive } => {
                self.release_context(endpoint, context);
                self.receive_completed(receive, completion);
            }
            Purpose::Probe { turn } => {
                self.release_context(endpoint, context);
                self.probe_completed(endpoint, turn, completion.code);
            }
            Purpose::Stranded => {}
        }
    }

    #[inline]
    pub(super) fn release_context(&mut self, endpoint: EndpointId, context: Context) {
        self.contexts.give_back(context);
        self.endpoints[endpoint.0].posted -= 1;
    }
}

/// 1.17's verbs, which has no tags, refuses the tagged format.
fn is_tagged(provider: &Provider) -> bool {
    provider.capabilities().contains(Capabilities::TAGGED)
}
