//! Unparks the progress thread, at the cost of a system call only when it is asleep.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering;
use std::time::Duration;

use smallvec::SmallVec;

use crate::base::error::{Error, Result};
use crate::base::platform::{AtomicU8, Signal, poll};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const NOTIFIED: u8 = 2;

pub(crate) struct Unparker {
    state: AtomicU8,
    signal: Signal,
}

impl Unparker {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            state: AtomicU8::new(AWAKE),
            signal: Signal::new().map_err(|error| Error::from_io("eventfd", error))?,
        })
    }

    /// Ends the current sleep, or else the next one. The sleeper sees all that was written before.
    pub(crate) fn unpark(&self) {
        if self.state.swap(NOTIFIED, Ordering::AcqRel) == ASLEEP {
            self.signal.raise();
        }
    }

    /// Says whether it was unparked, and resets that.
    pub(super) fn take_notification(&self) -> bool {
        self.state.load(Ordering::Relaxed) == NOTIFIED
            && self.state.swap(AWAKE, Ordering::AcqRel) == NOTIFIED
    }

    /// Sleeps until it is unparked, the time is up, or one of `fds` is readable.
    pub(super) fn park(&self, fds: &[RawFd], timeout: Option<Duration>) -> Readable {
        let mut readable = Readable::default();
        if self.state.swap(ASLEEP, Ordering::AcqRel) != NOTIFIED {
            let mut entries = entries_for(fds);
            entries.extend(entries_for(&[self.signal.fd()]));
            poll(&mut entries, timeout);
            if entries.pop().is_some_and(|signal| signal.revents != 0) {
                self.signal.clear();
            }
            readable = Readable::among(&entries);
        }
        self.state.swap(AWAKE, Ordering::AcqRel);
        readable
    }
}

/// The positions of the first and the last descriptor that are readable.
#[derive(Clone, Copy, Default)]
pub(in crate::runtime) struct Readable(Option<(usize, usize)>);

impl Readable {
    /// Looks without waiting.
    pub(in crate::runtime) fn now(fds: &[RawFd]) -> Self {
        let mut entries = entries_for(fds);
        poll(&mut entries, Some(Duration::ZERO));
        Self::among(&entries)
    }

    pub(in crate::runtime) fn any(self) -> bool {
        self.0.is_some()
    }

    pub(super) fn any_before(self, position: usize) -> bool {
        self.0.is_some_and(|(first, _)| first < position)
    }

    pub(super) fn any_from(self, position: usize) -> bool {
        self.0.is_some_and(|(_, last)| last >= position)
    }

    fn among(entries: &[libc::pollfd]) -> Self {
        let is_ready = |entry: &libc::pollfd| entry.revents != 0;
        Self(
            entries
                .iter()
                .position(is_ready)
                .zip(entries.iter().rposition(is_ready)),
        )
    }
}

fn entries_for(fds: &[RawFd]) -> SmallVec<[libc::pollfd; 8]> {
    let entry = |&fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    fds.iter().map(entry).collect()
}
