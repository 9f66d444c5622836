//! Reads the completion queues, and hands each entry to whatever it completes.

use std::ffi::c_void;
use std::time::Instant;

use fabric_sys as sys;

use super::contexts::{Context, Purpose};
use super::queues::{QueueId, is_tagged};
use super::{EndpointId, Reactor};
use crate::base::error::{Error, ErrorKind};
use crate::base::foreign::log;
use crate::provider::Capabilities;
use crate::provider::workarounds::shm::LockGuard;

/// Entries read in one call. It bounds how long a turn holds the lock.
const BATCH: usize = 64;

/// What one read of a queue fills. It is zeroed once, because providers leave some fields unwritten.
pub(super) struct Batch {
    entries: [sys::fi_cq_tagged_entry; BATCH],
    sources: [sys::fi_addr_t; BATCH],
}

// SAFETY: the pointers in `entries` are copies of the provider's, which are only compared.
unsafe impl Send for Batch {}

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
            0 => Error::of_entry(self.code),
            detail => Error::from_code(&format!("provider's code {detail}"), self.code),
        }
    }
}

impl Default for Batch {
    fn default() -> Self {
        Self {
            entries: [sys::fi_cq_tagged_entry::default(); BATCH],
            sources: [sys::FI_ADDR_NOTAVAIL; BATCH],
        }
    }
}

impl Reactor {
    /// Comes between two turns of a spin. It may wait a microsecond for a reason to take the next.
    #[inline]
    pub(crate) fn pause(&self) {
        // The answer to a transfer of our own is no command.
        if let [only] = self.queues.active[..]
            && let Some(turnstile) = &self.queues[only].turnstile
            && self.transfers.is_empty()
            && self.hungry.is_empty()
            && self.queues.is_settled(only)
        {
            turnstile.await_command();
        }
    }

    /// Reads one batch from each active queue. Zero means that all of them were empty.
    #[inline]
    pub(super) fn read_completions(&mut self) -> usize {
        if let Some(roots) = self.roots.as_ref().filter(|_| self.queues.has_shelf()) {
            self.queues.rotate(&roots.fabric);
        }
        let mut found = 0;
        for position in 0..self.queues.active.len() {
            found += self.read_queue(self.queues.active[position]);
        }
        found
    }

    #[inline]
    fn read_queue(&mut self, id: QueueId) -> usize {
        let queue = &self.queues[id];
        // Going through the turnstile only to find nothing would keep senders out of it.
        if (queue.turnstile.as_ref())
            .is_some_and(|turnstile| self.queues.is_settled(id) && !turnstile.is_signalled())
        {
            return 0;
        }
        // SAFETY: the pass is dropped right after the read.
        let Some(pass) = (unsafe { LockGuard::pass(&queue.turnstile) }) else {
            return 0;
        };
        let Batch { entries, sources } = &mut *self.batch;
        let (raw, buffer) = (queue.fid.as_ptr(), entries.as_mut_ptr().cast());
        // SAFETY: the lock; both arrays hold `BATCH` entries of the largest format.
        let returned = unsafe {
            match self.provider.capabilities().contains(Capabilities::SOURCE) {
                true => sys::fi_cq_readfrom(raw, buffer, BATCH, sources.as_mut_ptr()),
                false => sys::fi_cq_read(raw, buffer, BATCH),
            }
        };
        drop(pass);
        let is_empty = returned == -(sys::FI_EAGAIN as isize);
        self.queues.note_read(id, is_empty);
        match usize::try_from(returned) {
            Ok(count) => {
                self.dispatch_batch(id, count.min(BATCH));
                count
            }
            Err(_) if is_empty => 0,
            Err(_) => self.read_failure(id, -returned as i32),
        }
    }

    /// Ends each endpoint whose lock a peer has taken to its grave.
    pub(super) fn check_turnstiles(&mut self, now: Instant) {
        // For the sake of calls through the raw handles.
        self.queues.stir();
        let is_wrecked = |&&id: &&QueueId| {
            (self.queues[id].turnstile.as_ref()).is_some_and(|own| own.is_wrecked(now))
        };
        if let Some(&id) = self.queues.active.iter().find(is_wrecked) {
            let cause = "a peer died while it held this endpoint's lock";
            self.abort_queue(id, &Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    #[inline(never)]
    fn dispatch_batch(&mut self, queue: QueueId, count: usize) {
        let is_tagged = is_tagged(&self.provider);
        for position in 0..count {
            let entries = &self.batch.entries;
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
                source: self.batch.sources[position],
                code: 0,
                provider_code: 0,
            };
            if let Some(links) = &self.queues[queue].rxm
                && self.takes_message(entry.op_context, &completion)
            {
                links.note_received(Some(completion.source));
            }
            self.dispatch(entry.op_context, &completion);
        }
    }

    /// Whether this is the completion of a receive, and not of a peek.
    #[inline]
    fn takes_message(&self, context: *mut c_void, completion: &Completion) -> bool {
        let is_peek = || match self.contexts.find(context) {
            Some((_, _, Purpose::Receive { receive })) => self.receives[receive].span.is_none(),
            _ => false,
        };
        completion.has(sys::FI_RECV) && !(completion.has(sys::FI_TAGGED) && is_peek())
    }

    #[cold]
    fn read_failure(&mut self, id: QueueId, code: i32) -> usize {
        if code != sys::FI_EAVAIL as i32 {
            let queue = &mut self.queues[id];
            if code != libc::EINTR && !std::mem::replace(&mut queue.broken, true) {
                self.abort_queue(id, &Error::from_code("fi_cq_read", code));
            }
            return 0;
        }
        let mut entry = sys::fi_cq_err_entry::default();
        // SAFETY: the lock; the entry has the layout of the API version that we asked for, or more.
        let returned =
            unsafe { sys::fi_cq_readerr(self.queues[id].fid.as_ptr(), &raw mut entry, 0) };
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
        if let Some(links) = &self.queues[id].rxm
            && completion.code == sys::FI_ETRUNC as i32
        {
            links.note_received(None);
        }
        let context = self.forestall_repeats(entry.op_context, &completion);
        self.dispatch(
            context.map_or(entry.op_context, Context::as_ptr),
            &completion,
        );
        1
    }

    /// Gives a receive whose message was cut off a new context to end under. A repeat of its error would
    /// otherwise end the next operation with the old one, whose buffer the provider still has (rule 1).
    fn forestall_repeats(&mut self, context: *mut c_void, failure: &Completion) -> Option<Context> {
        // rxm's own answers, as to a cancel, a peek or a large message, have a negative code.
        let is_cut_off = failure.provider_code >= 0;
        match self.contexts.find(context)? {
            (context, _, Purpose::Receive { .. } | Purpose::Pooled { .. })
                if is_cut_off && self.provider.quirks.repeats_failures =>
            {
                self.contexts.retire(context)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, context: *mut c_void, completion: &Completion) {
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
