//! Transfers that have their place in the order (rule 4), but wait for something besides the provider.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Tx;
use super::transfer::Transfer;
use crate::base::error::{Error, Result};
use crate::reactor::Core;
use crate::reactor::waiters::{Ticket, enlist};

/// While a transfer has one, it posts only the steps that were released, and is not over.
pub(crate) struct PostGate {
    serial: u64,
    pub(super) released: usize,
    /// Steps that have completed since the staging task last looked.
    pub(super) landed: Vec<usize>,
    /// The task that releases the steps.
    pub(super) owner: Option<Ticket>,
}

/// Names a gate. The transfer's id would not do, since a leaked transfer's is reused.
#[derive(Clone, Copy)]
pub(crate) struct GateId {
    transfer: usize,
    serial: u64,
}

impl PostGate {
    /// It has released nothing.
    pub(crate) fn new() -> Box<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Box::new(Self {
            serial: SERIALS.fetch_add(1, Ordering::Relaxed),
            released: 0,
            landed: Vec::new(),
            owner: None,
        })
    }
}

impl Tx {
    /// The gate of a transfer that has just been submitted. Somebody must [end](Self::remove_gate) it.
    pub(crate) fn gate_of(&self, transfer: usize) -> Option<GateId> {
        let serial = self.transfers[transfer].plan.gate.as_ref()?.serial;
        Some(GateId { transfer, serial })
    }

    /// Lets the first `count` steps be posted. `false` means that the transfer has been given up.
    pub(crate) fn release_steps(&mut self, core: &mut Core, id: GateId, count: usize) -> bool {
        let Some(transfer) = self.gated(id).filter(|transfer| !transfer.is_given_up()) else {
            return false;
        };
        if let Some(gate) = &mut transfer.plan.gate {
            gate.released = count;
        }
        let peer = transfer.peer;
        core.waiters.activity.touch();
        self.post_queued(core, peer);
        true
    }

    /// Has a value once the transfer has failed or was withdrawn.
    pub(crate) fn check_given_up(&mut self, id: GateId, ticket: Option<Ticket>) -> Option<()> {
        if self.gated(id).is_none_or(|transfer| transfer.is_given_up()) {
            return Some(());
        }
        let gate = self.transfers[id.transfer].plan.gate.as_mut()?;
        enlist(&mut gate.owner, ticket)
    }

    /// Gives the steps that have landed since the last call, or none once no more will.
    pub(crate) fn check_gate(&mut self, id: GateId, ticket: Option<Ticket>) -> Option<Vec<usize>> {
        let Some(transfer) = self.gated(id).filter(|transfer| !transfer.is_given_up()) else {
            return Some(Vec::new());
        };
        let is_done = transfer.is_done_with_provider();
        let gate = self.transfers[id.transfer].plan.gate.as_mut()?;
        match is_done || !gate.landed.is_empty() {
            true => Some(std::mem::take(&mut gate.landed)),
            false => enlist(&mut gate.owner, ticket),
        }
    }

    /// Lets the transfer end. On an error, what is not yet posted never will be.
    pub(crate) fn remove_gate(&mut self, core: &mut Core, id: GateId, result: Result<()>) {
        let Some(transfer) = self.gated(id) else {
            return;
        };
        let peer = transfer.peer;
        transfer.plan.gate = None;
        if let Err(error) = result {
            transfer.failure.get_or_insert(error);
            self.dequeue(id.transfer);
        }
        self.conclude(core, id.transfer);
        self.post_queued(core, peer);
    }

    /// Fails the transfer while the staging task still has its memory, which its future then does not get back.
    pub(crate) fn fail_gated(&mut self, core: &mut Core, id: GateId, error: Error) {
        if self.gated(id).is_some() {
            let peer = self.give_up(core, id.transfer, error);
            self.post_queued(core, peer);
        }
    }

    fn gated(&mut self, id: GateId) -> Option<&mut Transfer> {
        let is_ours = |transfer: &&mut Transfer| {
            (transfer.plan.gate.as_ref()).is_some_and(|gate| gate.serial == id.serial)
        };
        self.transfers.get_mut(id.transfer).filter(is_ours)
    }
}
