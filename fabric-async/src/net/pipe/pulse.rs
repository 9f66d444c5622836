//! Keep-alive, counted in ticks, so that a pause of this process is not taken for the peer's silence.

use std::time::Duration;

/// Ticks within the shorter of the two ends' limits. A heartbeat leaves at least every second tick.
const TICKS_PER_LIMIT: u32 = 8;
/// Ticks also free what an idle stream no longer needs.
const LONGEST_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Pulse {
    pub(super) limit: Duration,
    pub(super) period: Duration,
    silence: Duration,
    pub(super) has_ever_heard: bool,
    has_sent: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Fine,
    SendHeartbeat,
    PeerIsSilent,
}

impl Pulse {
    pub(super) fn new(limit: Duration, peer_limit: Duration) -> Self {
        Self {
            limit,
            period: (limit.min(peer_limit) / TICKS_PER_LIMIT).min(LONGEST_PERIOD),
            silence: Duration::ZERO,
            has_ever_heard: false,
            has_sent: false,
        }
    }

    #[inline]
    pub(super) fn heard(&mut self) {
        (self.silence, self.has_ever_heard) = (Duration::ZERO, true);
    }

    #[inline]
    pub(super) fn sent(&mut self) {
        self.has_sent = true;
    }

    /// Whether a heartbeat should have come by now.
    pub(super) fn is_overdue(&self) -> bool {
        self.silence > 2 * self.period
    }

    pub(super) fn tick(&mut self) -> Verdict {
        self.silence += self.period;
        // The next tick would be too late.
        if self.silence + self.period > self.limit {
            return Verdict::PeerIsSilent;
        }
        match std::mem::take(&mut self.has_sent) {
            true => Verdict::Fine,
            false => Verdict::SendHeartbeat,
        }
    }
}
