//! Remembers which providers did not reach which servers, so that later streams need not wait to find that out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::choice::Candidate;
use super::shared_endpoint::lock;

const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

pub(super) static FAILED_PATHS: Mutex<FailedPaths> = Mutex::new(FailedPaths(BTreeMap::new()));

/// The server's address, and the provider with its device.
pub(super) type Path = (SocketAddr, String);

pub(super) struct FailedPaths(BTreeMap<Path, Failure>);

struct Failure {
    retry_at: Instant,
    pause: Duration,
}

pub(super) fn path(server: SocketAddr, candidate: &Candidate) -> Path {
    (server, candidate.provider.to_string())
}

/// Drops the candidates that have lately failed to reach `server`, and says whether there were any.
pub(super) fn skip(candidates: &mut Vec<Candidate>, server: SocketAddr) -> bool {
    let (mut failed, before) = (lock(&FAILED_PATHS), candidates.len());
    if !failed.0.is_empty() {
        candidates.retain(|candidate| failed.may_try(&path(server, candidate), Instant::now()));
    }
    candidates.len() < before
}

impl FailedPaths {
    /// Once the pause is over, one stream tries again, and the others go on without the path meanwhile.
    fn may_try(&mut self, path: &Path, now: Instant) -> bool {
        self.0.get_mut(path).is_none_or(|failure| {
            let is_due = now >= failure.retry_at;
            if is_due {
                failure.pause = (failure.pause * 2).min(LONGEST_PAUSE);
                failure.retry_at = now + failure.pause;
            }
            is_due
        })
    }

    pub(super) fn is_known(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    pub(super) fn has_any_to(&self, server: SocketAddr) -> bool {
        let first = self.0.range((server, String::new())..).next();
        first.is_some_and(|((other, _), _)| *other == server)
    }

    pub(super) fn remove_all_to(&mut self, server: SocketAddr) {
        self.0.retain(|(other, _), _| *other != server);
    }

    pub(super) fn add(&mut self, path: Path, now: Instant) {
        self.0
            .retain(|_, failure| now < failure.retry_at + 4 * LONGEST_PAUSE);
        self.0.entry(path).or_insert(Failure {
            retry_at: now + FIRST_PAUSE,
            pause: FIRST_PAUSE,
        });
    }

    pub(super) fn remove(&mut self, server: SocketAddr, candidate: &Candidate) {
        if !self.0.is_empty() {
            self.0.remove(&path(server, candidate));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_path_is_tried_again_by_one_stream_at_growing_intervals() {
        let (mut failed, start) = (FailedPaths(BTreeMap::new()), Instant::now());
        let path = |port| (SocketAddr::from(([127, 0, 0, 1], port)), "tcp".to_owned());
        failed.add(path(1), start);
        assert!(failed.may_try(&path(2), start));
        let tries = (0..2000)
            .filter(|&second| failed.may_try(&path(1), start + Duration::from_secs(second)));
        assert_eq!(Vec::from_iter(tries), [60, 180, 420, 900, 1800]);
    }
}
