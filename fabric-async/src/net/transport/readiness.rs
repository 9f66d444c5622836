//! Reading, writing and waiting through a shared reference, which any number of tasks may do at once.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use fabric_rt::internal::leave_to_thread;
use tokio::io::Ready;
use tokio::task::coop;

use super::{Medium, Pipe};
use crate::Result;
use crate::net::proto::Chunk;
use crate::net::proto::machine::Side;

impl Pipe {
    /// `None` means that nothing has come yet, and an inner `None` the end of the stream.
    pub(crate) fn try_read(&self) -> Option<Result<Option<Chunk>>> {
        self.update(|state| state.machine.read())
    }

    pub(crate) fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let written = self.update(|state| {
            // The caller may never await readiness, which would collect the sends that have finished.
            if state.machine.is_congested() {
                state.machine.use_carrier(|carrier| carrier.tidy());
            }
            state
                .machine
                .write_readiness()
                .is_writable()
                .then_some(())?;
            Some((
                state.machine.write(slices)?,
                state.machine.take_has_begun_holding(),
            ))
        });
        let (written, is_holding) = written.ok_or(io::ErrorKind::WouldBlock)?;
        if is_holding {
            self.dismiss_watcher();
        }
        written
    }

    pub(crate) fn readiness(&self, side: Side) -> Ready {
        self.update(|state| state.readiness(side))
    }

    /// Waits until `check` finds the stream ready. `wants_to_write` says that it looks for room.
    pub(crate) async fn until_ready(
        &self,
        wants_to_write: bool,
        check: impl Fn() -> Ready,
    ) -> Ready {
        coop::consume_budget().await;
        self.is_observed.store(true, Ordering::Relaxed);
        let mut assist = self.assist();
        let news = || {
            self.news
                .each_ref()
                .map(|count| count.load(Ordering::Relaxed))
        };
        loop {
            let (seen, mut announced) = (news(), pin!(self.has_news.notified()));
            let ready = check();
            if !ready.is_empty() {
                return ready;
            }
            poll_fn(|cx| {
                let has_finished_a_send =
                    wants_to_write && self.poll_congestion(cx) == Poll::Ready(true);
                // Another task may have taken the send that ended the congestion.
                let has_room = || wants_to_write && !check().is_empty();
                if has_finished_a_send || announced.as_mut().poll(cx).is_ready() || has_room() {
                    return Poll::Ready(());
                }
                match &mut assist {
                    Some(assist) => assist.poll_spin(cx, || news() != seen),
                    None => self.leave_to_others(),
                }
            })
            .await;
        }
    }

    /// Like a read or a write, this keeps only the waker of the latest call.
    pub(crate) fn poll_ready(&self, cx: &mut Context<'_>, side: Side) -> Poll<()> {
        let permit = ready!(coop::poll_proceed(cx));
        while matches!(side, Side::Writer) && self.poll_congestion(cx) == Poll::Ready(true) {}
        let is_ready = |state: &mut super::State| (!state.readiness(side).is_empty()).then_some(());
        match self.look_or_enlist(cx, side, is_ready) {
            Poll::Ready(()) => {
                permit.made_progress();
                Poll::Ready(())
            }
            Poll::Pending => self.leave_to_others(),
        }
    }

    /// For a waiter that does not spin.
    pub(super) fn leave_to_others(&self) -> Poll<()> {
        match &self.medium {
            Medium::Fabric { peer, .. } => leave_to_thread(peer.domain()),
            Medium::Socket { socket, .. } => socket.offer_runtime(),
        }
        Poll::Pending
    }
}

impl super::State {
    fn readiness(&mut self, side: Side) -> Ready {
        match side {
            Side::Reader => self.machine.read_readiness(),
            _ => self.machine.write_readiness(),
        }
    }
}
