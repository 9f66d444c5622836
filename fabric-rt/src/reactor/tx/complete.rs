//! How a transfer ends: by its completions, or by being given up.

use std::num::NonZeroU64;
use std::time::Duration;

use super::transfer::{Owner, Stuck, Transfer};
use super::{Plan, Tx, Verb};
use crate::base::error::{Error, ErrorKind, domain_stopped};
use crate::base::foreign::log;
use crate::base::ids::{EndpointId, PeerKey};
use crate::base::{keep_for_ever, platform};
use crate::reactor::Core;
use crate::reactor::cm::{Status, cut_off_error};
use crate::reactor::cq::Completion;
use crate::reactor::cq::Operation;
use crate::reactor::waiters::Timeout;

impl Tx {
    #[inline]
    pub(in crate::reactor) fn step_completed(
        &mut self,
        core: &mut Core,
        (id, step): (usize, usize),
        places: u32,
        completion: &Completion,
    ) {
        let transfer = &mut self.transfers[id];
        let peer = transfer.peer;
        transfer.in_flight -= 1;
        if let Verb::Flush = transfer.plan.steps[step].verb {
            self.endpoints[peer.endpoint].queues[peer.index].flushes -= 1;
        }
        if let plan @ Plan { is_bulk: true, .. } = &transfer.plan {
            let pacer = &mut self.endpoints[peer.endpoint].queues[peer.index].pacer;
            pacer.completed(plan.len_of(&plan.steps[step]), platform::now);
        }
        if let Some(gate) = &mut transfer.plan.gate {
            gate.landed.push(step);
        }
        if completion.code != 0 {
            let error = explain(core, peer.endpoint, transfer.plan.steps[0].verb, completion);
            transfer.failure.get_or_insert(error);
            self.dequeue(id);
        }
        self.free_places(peer, places);
        self.conclude(core, id);
        self.post_queued(core, peer);
    }

    pub(in crate::reactor) fn inject_completed(
        &mut self,
        core: &mut Core,
        peer: PeerKey,
        places: u32,
        completion: &Completion,
    ) {
        self.free_places(peer, places);
        if completion.code != 0 {
            core.stats.errors += 1;
            let error = explain(core, peer.endpoint, Verb::Send { tag: None }, completion);
            report_undelivered(core, peer.endpoint, error);
        }
        self.count_out(core, peer.endpoint);
        core.cm.release_peer(peer, &core.workarounds);
        self.post_queued(core, peer);
    }

    /// Tells whoever needs to know, if the transfer is over or stuck.
    #[inline]
    pub(super) fn conclude(&mut self, core: &mut Core, id: usize) {
        let transfer = &mut self.transfers[id];
        if let Some(gate) = &mut transfer.plan.gate {
            core.waiters.wake_owner(&mut gate.owner);
        }
        let (peer, is_over) = (transfer.peer, transfer.is_over());
        if !is_over && transfer.stuck.is_none() {
            return;
        }
        core.waiters.timers.cancel(&mut transfer.timer);
        let was_counted = std::mem::take(&mut transfer.is_counted);
        let is_news = was_counted && transfer.failure.is_some() && !transfer.plan.is_flush();
        core.stats.errors += u64::from(is_news);
        match &mut transfer.owner {
            Owner::Future(owner) => {
                let success = (is_over && transfer.failure.is_none()).then_some(());
                self.handoffs.finish(id, owner, success, &mut core.waiters);
            }
            Owner::Reactor(_) => self.conclude_detached(core, id, is_news),
        }
        if was_counted {
            self.count_out(core, peer.endpoint);
        }
        if is_over {
            core.cm.release_peer(peer, &core.workarounds);
        }
    }

    fn conclude_detached(&mut self, core: &mut Core, id: usize, is_news: bool) {
        let transfer = &self.transfers[id];
        let endpoint = transfer.peer.endpoint;
        let is_probe = transfer.plan.is_flush() && core.provider.quirks.probes_with_writes;
        match &transfer.failure {
            Some(failure) if is_news => report_undelivered(core, endpoint, failure.clone()),
            // An orderly close by the peer fails a probe too, so its event gets some time to follow.
            Some(_) if is_probe && core.cm[endpoint].status() == Status::Open => {
                let grace = core.cm[endpoint].keep_alive() / 8;
                core.cm.limit_stage(endpoint, grace, &mut core.waiters);
            }
            _ => {}
        }
        if transfer.is_over()
            && let Owner::Reactor(memory) = self.remove(id).owner
        {
            core.waiters.discard(memory);
        }
    }

    /// Fails a transfer without waiting for whoever has its memory. The caller must then
    /// [post](Self::post_queued) for the peer that this gives.
    pub(super) fn give_up(&mut self, core: &mut Core, id: usize, error: Error) -> PeerKey {
        let transfer = &mut self.transfers[id];
        let peer = transfer.peer;
        transfer.failure.get_or_insert(error);
        transfer.stuck.get_or_insert(Stuck::UntilCompletion);
        self.dequeue(id);
        self.conclude(core, id);
        peer
    }

    /// Like [`give_up`](Self::give_up), since its time limit has run out.
    pub(in crate::reactor) fn time_out(
        &mut self,
        core: &mut Core,
        id: usize,
        limit: Duration,
    ) -> PeerKey {
        let completions = self.queue(self.transfers[id].peer).pacer.completions;
        let transfer = &mut self.transfers[id];
        if transfer.plan.is_limit_renewed && transfer.seen_completions < completions {
            transfer.seen_completions = completions;
            (core.waiters).set_timer(&mut transfer.timer, limit, Timeout::Transfer(id));
            return transfer.peer;
        }
        let error = transfer.timed_out(limit);
        self.give_up(core, id, error)
    }

    /// Fails the transfers of a [scope](crate::CancelScope), whether or not anybody awaits them.
    pub(crate) fn fail_scope(&mut self, core: &mut Core, scope: NonZeroU64, error: &Error) {
        self.give_up_all(core, error, |one| one.plan.scope == Some(scope));
        if core.provider.quirks.cancels_reads {
            self.cancel_reads(core, scope);
        }
    }

    /// The endpoint outlives the scope, so a frozen peer would else keep the buffers of these reads for good.
    fn cancel_reads(&self, core: &mut Core, scope: std::num::NonZeroU64) {
        let is_meant = |one: &Transfer| one.plan.scope == Some(scope);
        let Some(endpoint) = self
            .transfers
            .iter()
            .find_map(|(_, one)| is_meant(one).then_some(one.peer.endpoint))
        else {
            return;
        };
        for (context, operation) in core.cq.contexts().held_by(endpoint) {
            if let Operation::Step { transfer, step, .. } = operation
                && let one = &self.transfers[transfer]
                && is_meant(one)
                && matches!(one.plan.steps[step].verb, Verb::Read { .. })
                && let Ok(raw) = core.cm[endpoint].raw()
            {
                // SAFETY: the lock; the context is in flight on this endpoint.
                unsafe { fabric_sys::fi_cancel(raw, context.as_ptr()) };
            }
        }
        core.waiters.activity.replan();
    }

    pub(in crate::reactor) fn fail_exited(&mut self, core: &mut Core, peer: PeerKey) {
        let error = Error::new(ErrorKind::ConnectionLost, "the peer's process has ended");
        self.give_up_all(core, &error, |one| one.peer == peer);
    }

    /// At the end of the process, stops waiting for whatever was never reported as sent.
    pub(in crate::reactor) fn fail_unpromised(&mut self, core: &mut Core) {
        self.give_up_all(core, &domain_stopped(), |one| !one.is_promised);
    }

    #[cold]
    fn give_up_all(
        &mut self,
        core: &mut Core,
        error: &Error,
        is_meant: impl Fn(&Transfer) -> bool,
    ) {
        let meant = (self.transfers.iter()).filter(|(_, one)| one.is_counted && is_meant(one));
        let ids = Vec::from_iter(meant.map(|(id, _)| id));
        // None may be posted in the place of an earlier one.
        let peers = Vec::from_iter(ids.iter().map(|&id| self.give_up(core, id, error.clone())));
        peers
            .into_iter()
            .for_each(|peer| self.post_queued(core, peer));
    }

    /// Fails what is still queued on an endpoint that can send no more.
    pub(in crate::reactor) fn fail_queued(&mut self, core: &mut Core, id: EndpointId) {
        let reason = core.cm[id].reason_for_loss();
        for index in 0..self.endpoints[id].queues.len() {
            self.fail_queue(core, id.peer(index), &reason);
        }
    }

    pub(super) fn fail_queue(&mut self, core: &mut Core, peer: PeerKey, reason: &Error) {
        self.wake_senders(core, peer);
        while let Some(id) = self.queue(peer).front() {
            (self.transfers[id].failure).get_or_insert_with(|| reason.clone());
            self.dequeue(id);
            self.conclude(core, id);
        }
    }

    /// A step got no completion before its endpoint was closed. This says whether the peer may go on using
    /// its memory, in which case the transfer has failed and its memory is never given back (rule 2).
    pub(in crate::reactor) fn leak_if_in_use(
        &mut self,
        core: &mut Core,
        id: usize,
        endpoint: EndpointId,
    ) -> bool {
        // An earlier step of the same transfer may have had it leaked.
        let Some(transfer) = self.transfers.get_mut(id) else {
            return true;
        };
        let has_let_go = transfer.stuck != Some(Stuck::ForEver)
            && !core.cm[endpoint].never_closed()
            && (core.provider.quirks.endpoint_close_lets_go
                || core.workarounds.has_exited(transfer.peer) == Some(true));
        if has_let_go {
            return false;
        }
        (transfer.failure).get_or_insert_with(|| core.cm[endpoint].reason_for_loss());
        core.stats.errors += u64::from(transfer.is_counted && !transfer.plan.is_flush());
        if let Some(gate) = &mut transfer.plan.gate {
            core.waiters.wake_owner(&mut gate.owner);
        }
        // It must never look at its endpoint again, which may be removed.
        (transfer.stuck, transfer.is_counted) = (Some(Stuck::ForEver), false);
        core.waiters.timers.cancel(&mut transfer.timer);
        match std::mem::replace(&mut transfer.owner, Owner::Future(None)) {
            Owner::Future(mut owner) => core.waiters.wake_owner(&mut owner),
            Owner::Reactor(memory) => self.leak(core, id, memory),
        }
        true
    }

    pub(super) fn leak(&mut self, core: &mut Core, id: usize, memory: Box<dyn Send>) {
        let bytes = self.remove(id).plan.spans.iter().map(|span| span.len).sum();
        log!(warn, bytes, "leaking a buffer that a peer may still touch");
        core.quarantine.count_leak(bytes);
        keep_for_ever(memory);
    }
}

#[cold]
fn report_undelivered(core: &mut Core, id: EndpointId, error: Error) {
    log!(debug, %error, "a transfer that nobody awaits failed");
    core.cm[id].note_undelivered(error);
}

/// Explains an error entry, and gives the connection that reason if the entry means that it is broken.
#[cold]
fn explain(core: &mut Core, id: EndpointId, verb: Verb, completion: &Completion) -> Error {
    let endpoint = &mut core.cm[id];
    if endpoint.was_cut_short() {
        return endpoint.reason_for_loss();
    }
    // An unanswered probe breaks the queue pair, whose flushed receives would pass for an orderly end.
    if matches!(verb, Verb::Flush)
        && core.provider.quirks.probes_with_writes
        && completion.code != libc::ECANCELED
        && !endpoint.is_closing()
    {
        core.end_link(id, Some(cut_off_error()));
        return cut_off_error();
    }
    let error = completion.error();
    let error = match (verb, error.kind()) {
        (Verb::Send { .. } | Verb::Flush, ErrorKind::ConnectionLost | ErrorKind::Other) => error
            .with_kind(ErrorKind::ConnectionLost)
            .with_hint("the peer closed the link or died"),
        (_, ErrorKind::ConnectionLost | ErrorKind::Other) => {
            error.with_kind(ErrorKind::ConnectionLost).with_hint(
                "the peer is gone, or it dropped the link because the key is wrong or revoked",
            )
        }
        (_, ErrorKind::PermissionDenied) => error.with_hint("the key is wrong or revoked"),
        _ => error,
    };
    let broke_it = error.kind() == ErrorKind::ConnectionLost && !matches!(verb, Verb::Flush);
    if broke_it && endpoint.is_connection() {
        // Messages that came before the break may still be on their way out of the provider.
        endpoint.note_broken(error.clone());
        // If it was being kept open for those, nothing else would close it now.
        if endpoint.status() == Status::Draining || endpoint.is_closing() {
            core.schedule(id);
        }
    }
    error
}
