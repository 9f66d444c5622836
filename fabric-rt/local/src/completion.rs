//! Completion queues and counters.

use std::collections::VecDeque;

use fabric_sys as sys;
use slab::Slab;

use crate::error::{Error, Result};

/// The application's context of an operation, which is never followed.
pub(crate) type Context = *mut std::ffi::c_void;

#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) entry: sys::fi_cq_tagged_entry,
    pub(crate) source: sys::fi_addr_t,
    /// The address vector in which the source is a place.
    pub(crate) vector: u32,
    pub(crate) result: Result,
    /// The bytes of a truncated message that did not fit.
    pub(crate) overflow: usize,
}

/// What the application wants to hear of one of its operations.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) context: Context,
    /// Otherwise only a failure gets an entry.
    pub(crate) wants_entry: bool,
}

/// What a counter can count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Send,
    Receive,
    Read,
    Write,
    RemoteRead,
    RemoteWrite,
}

/// The queues and counters to which an endpoint reports.
#[derive(Default)]
pub(crate) struct Bindings {
    pub(crate) transmit: Option<usize>,
    pub(crate) receive: Option<usize>,
    /// Indexed by [`Event`].
    pub(crate) counters: [Option<usize>; 6],
}

pub(crate) struct Queue {
    pub(crate) entries: VecDeque<Completion>,
    /// At this many entries no more work is taken on. What is under way still adds its own.
    limit: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Counter {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
}

#[derive(Default)]
pub(crate) struct Completions {
    pub(crate) queues: Slab<Queue>,
    pub(crate) counters: Slab<Counter>,
    /// The records that have gone out in answer to peers' reads.
    pub(crate) parts_served: u64,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(context: Context, flags: u64, result: Result) -> Self {
        let entry = sys::fi_cq_tagged_entry {
            op_context: context,
            flags,
            len: 0,
            buf: std::ptr::null_mut(),
            data: 0,
            tag: 0,
        };
        Self {
            entry,
            source: sys::FI_ADDR_NOTAVAIL,
            vector: 0,
            result,
            overflow: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn set_data(&mut self, data: Option<u64>) {
        if let Some(data) = data {
            self.entry.flags |= sys::FI_REMOTE_CQ_DATA;
            self.entry.data = data;
        }
    }
}

impl Event {
    /// Each with the flag that binds a counter to it.
    pub(crate) const ALL: [(Self, u64); 6] = [
        (Self::Send, sys::FI_SEND),
        (Self::Receive, sys::FI_RECV),
        (Self::Read, sys::FI_READ),
        (Self::Write, sys::FI_WRITE),
        (Self::RemoteRead, sys::FI_REMOTE_READ),
        (Self::RemoteWrite, sys::FI_REMOTE_WRITE),
    ];
}

impl Queue {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            limit: size.max(16 * 1024),
        }
    }
}

impl Completions {
    /// Counts an operation, and gives it an entry if it wants one or has failed.
    #[inline(always)]
    pub(crate) fn report(
        &mut self,
        bindings: &Bindings,
        event: Event,
        wants_entry: bool,
        completion: Completion,
    ) {
        if let Some(counter) = bindings.counters[event as usize] {
            let Counter { successes, errors } = &mut self.counters[counter];
            let count = if completion.result.is_ok() {
                successes
            } else {
                errors
            };
            *count = count.wrapping_add(1);
        }
        if wants_entry || completion.result.is_err() {
            let queue = match event {
                Event::Send | Event::Read | Event::Write => bindings.transmit,
                _ => bindings.receive,
            };
            self.push(queue, completion);
        }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, queue: Option<usize>, completion: Completion) {
        if let Some(queue) = queue {
            self.queues[queue].entries.push_back(completion);
        }
    }

    #[inline(always)]
    pub(crate) fn has_entries(&self, queue: Option<usize>) -> bool {
        queue.is_some_and(|queue| !self.queues[queue].entries.is_empty())
    }

    #[inline(always)]
    pub(crate) fn check_room(&self, queue: Option<usize>) -> Result {
        let queue = queue.map(|queue| &self.queues[queue]);
        Error::AGAIN.unless(queue.is_none_or(|queue| queue.entries.len() < queue.limit))
    }
}
