//! Transfers that have their place in the order (rule 4), but wait for something besides the provider.

use std::sync::atomic::{AtomicU64, Ordering};

use super::transmit::Transfer;
use super::{Reactor, Ticket, WaitList};
use crate::base::error::{Error, Result};

/// While a transfer has one, it posts only the steps that were released, and is not over.
pub(crate) struct PostGate {
    serial: u64,
    pub(super) released: usize,
    /// Steps that have completed since the holder last looked.
    pub(super) landed: Vec<usize>,
    pub(super) waiting: WaitList,
}

/// Names a gate. The transfer's id would not do, since a stranded transfer's is reused.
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
            waiting: WaitList::default(),
        })
    }
}

impl Reactor {
    /// The gate of a transfer that has just been submitted. Somebody must [end](Self::remove_gate) it.
    pub(crate) fn gate_of(&self, transfer: usize) -> Option<GateId> {
        let serial = self.transfers[transfer].plan.gate.as_ref()?.serial;
        Some(GateId { transfer, serial })
    }

    /// Lets the first `count` steps be posted. `false` means that the transfer has been given up.
    pub(crate) fn release_steps(&mut self, id: GateId, count: usize) -> bool {
        let Some(transfer) = self.held(id).filter(|transfer| !transfer.is_given_up()) else {
            return false;
        };
        if let Some(gate) = &mut transfer.plan.gate {
            gate.released = count;
        }
        let (endpoint, lane) = (transfer.endpoint, transfer.lane);
        self.lease.touch();
        self.pump(endpoint, lane);
        true
    }

    /// Has a value once the transfer has failed or was withdrawn.
    pub(crate) fn check_given_up(&mut self, id: GateId, ticket: Option<Ticket>) -> Option<()> {
        if self.held(id).is_none_or(|transfer| transfer.is_given_up()) {
            return Some(());
        }
        let gate = self.transfers[id.transfer].plan.gate.as_mut()?;
        self.waiters.enlist(&mut gate.waiting, ticket)
    }

    /// Gives the steps that have landed since the last call, or none once no more will.
    pub(crate) fn check_gate(&mut self, id: GateId, ticket: Option<Ticket>) -> Option<Vec<usize>> {
        let Some(transfer) = self.held(id).filter(|transfer| !transfer.is_given_up()) else {
            return Some(Vec::new());
        };
        let is_done = transfer.is_done_with_provider();
        let gate = self.transfers[id.transfer].plan.gate.as_mut()?;
        match is_done || !gate.landed.is_empty() {
            true => Some(std::mem::take(&mut gate.landed)),
            false => self.waiters.enlist(&mut gate.waiting, ticket),
        }
    }

    /// Lets the transfer end. On an error, what is not yet posted never will be.
    pub(crate) fn remove_gate(&mut self, id: GateId, result: Result<()>) {
        let Some(transfer) = self.held(id) else {
            return;
        };
        let (endpoint, lane) = (transfer.endpoint, transfer.lane);
        transfer.plan.gate = None;
        if let Err(error) = result {
            transfer.failure.get_or_insert(error);
            self.dequeue(id.transfer);
        }
        self.conclude(id.transfer);
        self.pump(endpoint, lane);
    }

    /// Fails the transfer while the holder still has its memory, which its future then does not get back.
    pub(crate) fn fail_gated(&mut self, id: GateId, error: Error) {
        if let Some(transfer) = self.held(id) {
            let (endpoint, lane) = (transfer.endpoint, transfer.lane);
            self.give_up(id.transfer, error);
            self.pump(endpoint, lane);
        }
    }

    fn held(&mut self, id: GateId) -> Option<&mut Transfer> {
        let is_ours = |transfer: &&mut Transfer| {
            (transfer.plan.gate.as_ref()).is_some_and(|gate| gate.serial == id.serial)
        };
        self.transfers.get_mut(id.transfer).filter(is_ours)
    }
}
