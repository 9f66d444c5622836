//! Sends frames again that were lost with the provider's link.
//!
//! A sender that sees no progress probes its peer. The probe's number says how many frames went before
//! it, so the peer can tell whether any is missing. Only that answer causes a retransmission, which
//! spares a peer that is merely slow.

use super::{Machine, Side};
use crate::net::proto::flow::Counts;
use crate::net::proto::frame::{Header, Kind};

#[derive(Default)]
pub(super) struct Retransmit {
    is_timer_running: bool,
    /// What the peer had settled when the timer last fired.
    seen: Counts,
    /// Each probe allows one retransmission.
    is_probing: bool,
}

/// What the timer found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Nothing is expected of the peer, so the timer stops.
    Done,
    Made,
    /// A probe was sent.
    Stalled,
}

impl Machine {
    pub(crate) fn is_timer_running(&self) -> bool {
        (self.retransmit.as_ref()).is_some_and(|state| state.is_timer_running)
    }

    /// To be called at intervals while the timer runs.
    pub(crate) fn check_progress(&mut self) -> Progress {
        let (flow, Some(state)) = (&self.flow, &mut self.retransmit) else {
            return Progress::Done;
        };
        let (settled, seen) = (
            flow.settled(),
            std::mem::replace(&mut state.seen, flow.settled()),
        );
        let is_stalled = match flow.unacknowledged() {
            1.. => settled.frames == seen.frames,
            // The frame that returned credit or a rendezvous buffer can be lost too.
            0 if flow.credit() == 0 || flow.rendezvous_out() > 0 => settled == seen,
            0 => {
                state.is_timer_running = false;
                return Progress::Done;
            }
        };
        if !is_stalled {
            return Progress::Made;
        }
        state.is_probing = true;
        self.probe();
        Progress::Stalled
    }

    /// A numbered frame is being sent.
    #[inline]
    pub(super) fn start_timer(&mut self) {
        if let Some(state) = &mut self.retransmit
            && !std::mem::replace(&mut state.is_timer_running, true)
        {
            self.news[Side::Task as usize] = true;
        }
    }

    pub(super) fn is_duplicate(&self, header: &Header) -> bool {
        let has_come =
            |sequence| sequence < self.flow.frames_received() || self.early.contains_key(&sequence);
        header.kind.is_numbered() && self.flow.position(header).is_some_and(has_come)
    }

    /// Acts on a frame whose counts were admitted, even if it lies behind a gap: each side can have one.
    pub(super) fn follow_up_losses(&mut self, header: &Header, sequence: u64) {
        if let Some(carrier) = &mut self.carrier {
            carrier.acknowledge(self.flow.settled().frames as u32);
        }
        if header.kind != Kind::Status {
            return;
        }
        if header.wants_answer && sequence > self.flow.frames_received() {
            let answer = Header {
                has_gap: true,
                ..self.flow.stamp(Kind::Status, false)
            };
            self.send_bare(&answer, &[]);
        }
        let is_asked = |state: &mut Retransmit| std::mem::take(&mut state.is_probing);
        if header.has_gap && self.retransmit.as_mut().is_some_and(is_asked) {
            let frames = self.flow.unacknowledged();
            tracing::debug!(frames, "a stream sends again what its link lost");
            self.use_carrier(|carrier| carrier.retransmit());
            self.probe();
        }
    }
}
