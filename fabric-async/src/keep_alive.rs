//! Keep-alive, counted in ticks, so that a pause of this process is not taken for the peer's silence.

use std::time::Duration;

#[derive(Debug)]
pub(crate) struct KeepAlive {
    pub(crate) limit: Duration,
    pub(crate) period: Duration,
    silence: Duration,
    pub(crate) has_ever_heard: bool,
    has_sent: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Fine,
    SendHeartbeat,
    PeerIsSilent,
}

impl KeepAlive {
    pub(crate) fn new(limit: Duration, period: Duration) -> Self {
        Self {
            limit,
            period,
            silence: Duration::ZERO,
            has_ever_heard: false,
            has_sent: false,
        }
    }

    #[inline]
    pub(crate) fn heard(&mut self) {
        (self.silence, self.has_ever_heard) = (Duration::ZERO, true);
    }

    #[inline]
    pub(crate) fn sent(&mut self) {
        self.has_sent = true;
    }

    /// Whether a heartbeat should have come by now.
    pub(crate) fn is_overdue(&self) -> bool {
        self.silence > 2 * self.period
    }

    pub(crate) fn tick(&mut self) -> Liveness {
        self.silence += self.period;
        // The next tick would be too late.
        if self.silence + self.period > self.limit {
            return Liveness::PeerIsSilent;
        }
        match std::mem::take(&mut self.has_sent) {
            true => Liveness::Fine,
            false => Liveness::SendHeartbeat,
        }
    }
}
