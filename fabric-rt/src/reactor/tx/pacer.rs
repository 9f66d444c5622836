//! Bounds the bytes that bulk transfers to one peer have in flight.
//!
//! A provider sends in order, so a stream's next frame waits behind all that has been posted. As in TCP Vegas,
//! the bound grows only while that wait stays close to the shortest that the link has shown.

use std::time::{Duration, Instant};

/// The largest step of a bulk transfer, and the lowest bound.
pub(crate) const BULK_STEP: usize = 256 << 10;
const HIGHEST_BOUND: usize = 64 * BULK_STEP;
/// A wait that is longer by this much is still short enough.
const SLACK: Duration = Duration::from_micros(500);

pub(super) struct Pacer {
    in_flight: usize,
    bound: usize,
    /// When the bound was reached, and how much of what was then in flight has yet to complete.
    sample: Option<(Instant, usize)>,
    shortest: Duration,
    /// The number of steps that have completed, which shows that the peer is alive.
    pub(super) completions: u64,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            in_flight: 0,
            bound: BULK_STEP,
            sample: None,
            shortest: Duration::MAX,
            completions: 0,
        }
    }
}

impl Pacer {
    /// Whether another step could follow one of `len` bytes at once.
    pub(super) fn would_admit_after(&self, len: usize) -> bool {
        self.in_flight + len < self.bound
    }

    /// Whether another step may be posted.
    pub(super) fn admits(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.in_flight >= self.bound && self.sample.is_none() {
            self.sample = Some((now(), self.in_flight));
        }
        self.in_flight < self.bound
    }

    pub(super) fn posted(&mut self, len: usize) {
        self.in_flight += len;
    }

    pub(super) fn completed(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        (self.in_flight, self.completions) = (self.in_flight - len, self.completions + 1);
        let is_over = |(_, left): &mut (Instant, usize)| {
            *left = left.saturating_sub(len);
            *left == 0
        };
        if let Some((start, _)) = self.sample.take_if(is_over) {
            let wait = now() - start;
            self.shortest = self.shortest.min(wait);
            let acceptable = self.shortest * 3 / 2 + SLACK;
            if wait <= acceptable {
                self.bound = (self.bound * 2).min(HIGHEST_BOUND);
            } else if wait > 2 * acceptable {
                self.bound = (self.bound / 2).max(BULK_STEP);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bound at which the pacer settles on a link with this round trip and rate.
    fn settled_bound(round_trip: Duration, bytes_per_s: f64) -> usize {
        let (mut pacer, mut now) = (Pacer::default(), Instant::now());
        for _ in 0..20 {
            while pacer.admits(|| now) {
                pacer.posted(BULK_STEP);
            }
            now += round_trip + Duration::from_secs_f64(pacer.in_flight as f64 / bytes_per_s);
            pacer.completed(pacer.in_flight, || now);
        }
        pacer.bound
    }

    #[test]
    fn the_bound_fills_a_long_link_and_keeps_the_queue_of_a_slow_one_short() {
        assert_eq!(settled_bound(Duration::from_millis(10), 3e9), HIGHEST_BOUND);
        assert_eq!(
            settled_bound(Duration::from_micros(50), 12.5e6),
            2 * BULK_STEP
        );
        assert_eq!(settled_bound(Duration::from_micros(50), 3e9), 8 * BULK_STEP);
    }
}
