//! An active endpoint of any kind, and the stages of its life.

use std::time::Duration;

use fabric_sys as sys;

use super::handshake::local_address;
use super::peers::Peers;
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;
use crate::reactor::cq::QueueId;
use crate::reactor::waiters::{Ticket, Timer, WaitQueue, Waiters};

/// An endpoint passes through these in order, though it may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Status {
    Connecting,
    Open,
    /// The link is over, and completions are being read before the endpoint is closed.
    Draining,
    /// It is closed, but the queue may still hold its entries.
    Closed,
    /// Nothing more will happen.
    Ended,
}

pub(crate) struct Endpoint {
    pub(super) fid: Option<Fid<sys::fid_ep>>,
    pub(super) peers: Peers,
    pub(super) status: Status,
    pub(super) queue: QueueId,
    pub(super) serial: u64,
    pub(super) address_format: u32,
    /// Its local address, and the data that came with the peer's acceptance, once it is open.
    pub(super) opened: Option<(Option<Address>, Vec<u8>)>,
    /// It came from a listener, so its user did not wait for the handshake.
    pub(super) is_accepted: bool,
    /// Its provider may still hold messages after the peer's shutdown.
    pub(super) outlives_shutdown: bool,
    /// This side has begun an orderly close.
    pub(super) is_closing: bool,
    /// A transfer has shown that its link is broken, which the provider may not have reported.
    pub(super) is_broken: bool,
    /// It is in the list of those that advance once the completion queues run dry.
    pub(super) is_due: bool,
    /// Its handle is gone, so it is removed when it ends.
    pub(super) is_released: bool,
    /// The provider refused to close it, so nothing that it was lent comes back.
    pub(super) never_closed: bool,
    /// The end of the process waits for its orderly close.
    pub(super) delivers_at_exit: bool,
    /// Why it ended, unless that was in good order.
    pub(super) failure: Option<Error>,
    /// Why a transfer that was reported as sent may not have arrived.
    pub(super) undelivered: Option<Error>,
    pub(super) linger: Duration,
    pub(super) keep_alive: Duration,
    /// The time limit of its current stage.
    pub(super) deadline: Timer,
    pub(super) next_probe: Timer,
    /// Those who wait for the status to change.
    pub(super) watchers: WaitQueue,
}

impl Endpoint {
    #[inline]
    pub(crate) fn status(&self) -> Status {
        self.status
    }

    #[inline]
    pub(crate) fn peers(&self) -> &Peers {
        &self.peers
    }

    #[inline]
    pub(in crate::reactor) fn queue(&self) -> QueueId {
        self.queue
    }

    #[inline]
    pub(crate) fn is_connection(&self) -> bool {
        self.peers.is_connection()
    }

    #[inline]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub(crate) fn is_released(&self) -> bool {
        self.is_released
    }

    pub(crate) fn never_closed(&self) -> bool {
        self.never_closed
    }

    pub(crate) fn delivers_at_exit(&self) -> bool {
        self.delivers_at_exit
    }

    /// How long an orderly close may take.
    pub(crate) fn linger(&self) -> Duration {
        self.linger
    }

    /// How long a connection's peer may be cut off.
    pub(crate) fn keep_alive(&self) -> Duration {
        self.keep_alive
    }

    #[inline]
    pub(crate) fn fid(&self) -> Result<&Fid<sys::fid_ep>> {
        self.fid.as_ref().ok_or_else(|| self.reason_for_end())
    }

    #[inline]
    pub(crate) fn raw(&self) -> Result<*mut sys::fid_ep> {
        self.fid().map(Fid::as_ptr)
    }

    pub(crate) fn address(&self) -> Result<Address> {
        local_address(self.fid()?, self.address_format)
    }

    #[inline]
    pub(crate) fn takes_transfers(&self) -> Result<()> {
        if self.is_closing || self.status > Status::Open {
            return Err(self.reason_for_end());
        }
        Ok(())
    }

    /// Whether a receive posted now could still be filled.
    #[inline]
    pub(crate) fn can_receive(&self) -> bool {
        self.status <= Status::Open || self.is_draining_messages()
    }

    /// Whether the provider may still hold messages that came before the peer's shutdown.
    pub(crate) fn is_draining_messages(&self) -> bool {
        self.outlives_shutdown
            && self.status == Status::Draining
            && self.failure.is_none()
            && !self.is_closing
    }

    /// Whether an orderly close goes ahead once the last transfer is over. An accepted connection first
    /// finishes its handshake, so that the peer sees an orderly end.
    pub(crate) fn is_ready_to_close(&self) -> bool {
        let is_withdrawn = self.status == Status::Connecting && !self.is_accepted;
        self.is_closing && (self.status == Status::Open || is_withdrawn)
    }

    /// Whether it was closed for a reason that explains every failure of its transfers.
    pub(crate) fn was_cut_short(&self) -> bool {
        self.status >= Status::Closed && (self.is_closing || self.failure.is_some())
    }

    #[cold]
    pub(crate) fn reason_for_end(&self) -> Error {
        match self.is_closing && self.failure.is_none() {
            true => Error::new(ErrorKind::Closed, "it was shut down on this side"),
            false => self.reason_for_loss(),
        }
    }

    /// Why a transfer that had its place was cut off. Never our own close, which would have waited.
    #[cold]
    pub(crate) fn reason_for_loss(&self) -> Error {
        let cause = "the peer closed the connection or died";
        (self.failure.clone()).unwrap_or_else(|| Error::new(ErrorKind::ConnectionLost, cause))
    }

    /// What a receive gives once there is nothing left to receive.
    pub(crate) fn end_of_stream<T>(&self) -> Result<Option<T>> {
        self.failure.clone().map_or(Ok(None), Err)
    }

    /// Waits for the handshake, and gives the local address and the peer's data.
    pub(crate) fn check_opened(
        &mut self,
        ticket: Option<Ticket>,
        waiters: &Waiters,
    ) -> Option<Result<(Option<Address>, Vec<u8>)>> {
        match &self.opened {
            Some(opened) => Some(Ok(opened.clone())),
            None if self.status > Status::Open => Some(Err(self.reason_for_end())),
            None => self.watchers.enlist(ticket, waiters),
        }
    }

    /// Waits for the end of an orderly close, and says whether all that was sent is delivered.
    pub(crate) fn check_closed(
        &mut self,
        ticket: Option<Ticket>,
        waiters: &Waiters,
    ) -> Option<Result<()>> {
        if self.status < Status::Ended {
            return self.watchers.enlist(ticket, waiters);
        }
        let trouble = self.failure.as_ref().or(self.undelivered.as_ref());
        Some(trouble.cloned().map_or(Ok(()), Err))
    }

    /// Gives the endpoint a reason for its end, unless it has one, and leaves it open.
    pub(crate) fn note_failure(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub(crate) fn note_broken(&mut self, error: Error) {
        self.is_broken = true;
        self.note_failure(error);
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(crate) fn note_undelivered(&mut self, error: Error) {
        self.undelivered.get_or_insert(error);
    }

    pub(crate) fn skip_delivery_at_exit(&mut self) {
        self.delivers_at_exit = false;
    }

    pub(crate) fn release(&mut self) {
        self.is_released = true;
    }

    pub(super) fn enter(&mut self, status: Status, waiters: &mut Waiters) {
        self.status = status;
        waiters.timers.cancel(&mut self.deadline);
        waiters.timers.cancel(&mut self.next_probe);
        self.watchers.wake_all(waiters);
    }
}
