//! Bounds the bytes that one rail has in flight, by what it has been seen to carry.
//!
//! Rails take chunks as their windows allow, so a slow one takes few and small ones. A window grows only while
//! replies come almost as soon as they ever have, so that a message or another transfer waits little behind it.

use std::time::Duration;

/// The most chunks that a rail has without a reply, and the largest of them.
pub(super) const MAX_CHUNKS: usize = 16;
pub(super) const MAX_CHUNK_LEN: usize = 1 << 20;
const MIN_CHUNK_LEN: usize = 32 << 10;
const CHUNKS_PER_WINDOW: usize = 4;
const MIN_LIMIT: usize = CHUNKS_PER_WINDOW * MIN_CHUNK_LEN;
/// A reply that is later by this much is still soon enough.
const SLACK: Duration = Duration::from_millis(1);

pub(super) struct Window {
    limit: usize,
    bytes: usize,
    chunks: usize,
    shortest: Duration,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            limit: MIN_LIMIT,
            bytes: 0,
            chunks: 0,
            shortest: Duration::MAX,
        }
    }
}

impl Window {
    /// The length to cut the next chunk to, if there is room for it.
    pub(super) fn room(&self) -> Option<usize> {
        let len =
            (self.limit / CHUNKS_PER_WINDOW / MIN_CHUNK_LEN * MIN_CHUNK_LEN).min(MAX_CHUNK_LEN);
        (self.chunks < MAX_CHUNKS && self.bytes + len <= self.limit).then_some(len)
    }

    pub(super) fn sent(&mut self, len: usize) {
        (self.bytes, self.chunks) = (self.bytes + len, self.chunks + 1);
    }

    /// `delay` is `None` for a chunk that did not land, which says nothing of the rail.
    pub(super) fn answered(&mut self, len: usize, delay: Option<Duration>) {
        if let Some(delay) = delay {
            self.shortest = self.shortest.min(delay);
            if delay > 2 * self.shortest + SLACK {
                self.limit = self.limit.saturating_sub(len / 4).max(MIN_LIMIT);
            } else if 2 * self.bytes >= self.limit {
                self.limit = (self.limit + len).min(MAX_CHUNKS * MAX_CHUNK_LEN);
            }
        }
        (self.bytes, self.chunks) = (self.bytes - len, self.chunks - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The share of a link's rate that a window reaches, and the last chunk's delay.
    fn simulate(bytes_per_s: f64, round_trip: f64) -> (f64, f64) {
        let (mut window, mut queue) = (Window::default(), VecDeque::new());
        let (mut now, mut free_at, mut total, mut delay) = (0.0, 0.0_f64, 0, 0.0);
        for _ in 0..5000 {
            while let Some(len) = window.room() {
                window.sent(len);
                free_at = free_at.max(now) + len as f64 / bytes_per_s;
                queue.push_back((len, now, free_at + round_trip));
            }
            let (len, sent_at, answered_at) = queue.pop_front().unwrap();
            (now, delay, total) = (answered_at, answered_at - sent_at, total + len);
            window.answered(len, Some(Duration::from_secs_f64(delay)));
        }
        (total as f64 / now / bytes_per_s, delay)
    }

    #[test]
    fn fills_slow_fast_and_long_links_without_a_long_queue() {
        for (rate, round_trip, longest) in [
            (12e6, 1e-4, 0.012),
            (50e9, 1e-5, 0.002),
            (500e6, 0.01, 0.04),
        ] {
            let (share, delay) = simulate(rate, round_trip);
            assert!(share > 0.97 && delay < longest, "{rate}: {share}, {delay}");
        }
    }
}
