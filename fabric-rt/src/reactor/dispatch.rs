//! Hands each completion to the part whose operation it completes.

use std::ffi::c_void;

use fabric_sys as sys;

use super::Reactor;
use super::cq::{Completion, Context, Operation, QueueId, Read};
use crate::base::foreign::log;
use crate::base::ids::EndpointId;

/// How many batches are read in the hope of emptying the queues.
const DRAIN_LIMIT: usize = 64;

impl Reactor {
    /// Reads one batch from each active queue. Zero means that all of them were empty.
    #[inline]
    pub(super) fn read_completions(&mut self) -> usize {
        if let Some(roots) = (self.core.roots.as_ref()).filter(|_| self.core.cq.has_idle_set()) {
            self.core.cq.rotate(&roots.fabric);
        }
        let mut found = 0;
        for position in 0..self.core.cq.active().len() {
            let (queue, core) = (self.core.cq.active()[position], &mut self.core);
            match core.cq.read(queue, &mut core.workarounds) {
                Read::Entries(0) => {}
                Read::Entries(count) => {
                    self.dispatch_batch(queue, count);
                    found += count;
                }
                Read::Failure(context, completion) => {
                    self.dispatch_failure(queue, context, &completion);
                    found += 1;
                }
                Read::Broken(error) => core.cm.fail_queue(queue, &error, &mut core.waiters),
            }
        }
        found
    }

    /// Reads until the queues are empty, and says whether that came about.
    pub(super) fn read_dry(&mut self) -> bool {
        (0..DRAIN_LIMIT).any(|_| self.read_completions() == 0)
    }

    #[inline(never)]
    fn dispatch_batch(&mut self, queue: QueueId, count: usize) {
        let followed =
            (self.core.cq.owner(queue)).filter(|&id| self.core.workarounds.follows_links(id));
        for position in 0..count {
            let (context, completion) = self.core.cq.entry(position);
            if let Some(id) = followed
                && completion.has(sys::FI_RECV)
                && !(completion.has(sys::FI_TAGGED) && self.is_peek(context))
            {
                (self.core.workarounds).note_received(id, Some(completion.source));
            }
            self.dispatch(context, &completion);
        }
    }

    fn is_peek(&mut self, context: *mut c_void) -> bool {
        let found = self.core.cq.contexts().find(context);
        matches!(found, Some((_, _, Operation::Receive { receive })) if self.rx.is_peek(receive))
    }

    #[cold]
    fn dispatch_failure(&mut self, queue: QueueId, mut context: *mut c_void, failure: &Completion) {
        let core = &mut self.core;
        if let Some(id) = (core.cq.owner(queue)).filter(|_| failure.code == sys::FI_ETRUNC as i32) {
            core.workarounds.note_received(id, None);
        }
        // A receive whose message was cut off ends under a new context. A repeat of its error would otherwise
        // end the next operation with the old one, whose buffer the provider still has (rule 1). The layer's
        // own answers, as to a cancel, a peek or a large message, have a negative code.
        if core.provider.quirks.repeats_failures
            && failure.provider_code >= 0
            && let Some((old, _, Operation::Receive { .. } | Operation::Pooled { .. })) =
                core.cq.contexts().find(context)
            && let Some(new) = core.cq.contexts().retire(old)
        {
            context = new.as_ptr();
        }
        self.dispatch(context, failure);
    }

    #[inline(always)]
    pub(super) fn dispatch(&mut self, context: *mut c_void, completion: &Completion) {
        let core = &mut self.core;
        // Before 2.5, shm can report a peer's write by the second flag alone, and with that peer's context.
        if completion.has(sys::FI_REMOTE_WRITE) || completion.flags == sys::FI_REMOTE_CQ_DATA {
            if completion.code == 0 && completion.has(sys::FI_REMOTE_CQ_DATA) {
                self.arrivals.record(completion.data, &mut core.waiters);
            }
            // Elsewhere the context of such an entry means nothing.
            if !core.provider.immediates_use_receives {
                return;
            }
        }
        match core.cq.contexts().find(context) {
            Some((context, id, Operation::Pooled { slot }))
                if self.rx.accept_small(core, (id, slot), completion) =>
            {
                core.cq.contexts().give_back(context);
            }
            Some((context, id, operation)) => self.complete(context, id, operation, completion),
            None if completion.code != 0 => {
                log!(debug, error = %completion.error(), "an operation without a context failed");
            }
            None => {}
        }
    }

    pub(super) fn complete(
        &mut self,
        context: Context,
        id: EndpointId,
        operation: Operation,
        completion: &Completion,
    ) {
        let Self { tx, rx, core, .. } = self;
        match operation {
            Operation::Step {
                transfer,
                step,
                places,
            } => tx.step_completed(core, (transfer, step), places, completion),
            Operation::Inject { peer, places } => {
                tx.inject_completed(core, id.peer(peer), places, completion)
            }
            Operation::Pooled { slot } if rx.pooled_completed(core, (id, slot), completion) => {}
            Operation::Receive { receive } => rx.completed(core, receive, completion),
            Operation::Probe { sequence } => {
                rx.probe_completed(core, id, sequence, completion.code)
            }
            Operation::Pooled { .. } | Operation::Leaked => return,
        }
        core.cq.contexts().give_back(context);
    }
}
