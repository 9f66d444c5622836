//! A domain's wait descriptor, and how often a domain that is awake looks at it.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{self, EventfdFlags, Timespec, epoll};
use rustix::io::{self, Errno};
use smallvec::SmallVec;

use crate::error::Result;
use crate::shared::Mapping;
use crate::wake::{DOORBELL_LEN, Doorbell};

/// A domain that has nothing to do looks at its sockets after this many polls, or some tens of microseconds.
const IDLE_POLLS_PER_LOOK: u32 = 2048;
/// Any domain also looks at each tick of the kernel's coarse clock, which it reads once in this many polls.
const POLLS_PER_CLOCK_READ: u32 = 16;
const EVENTS: usize = 64;

/// Whose descriptor is readable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    Signal,
    Listener(usize),
    Pending(usize),
    Link(usize),
}

pub(super) struct Poller {
    pub(super) doorbell: Doorbell<Mapping>,
    doorbell_file: OwnedFd,
    epoll: OwnedFd,
    /// An `eventfd` within the epoll set.
    signal: OwnedFd,
    /// All links are parked, and somebody may be asleep on the descriptor.
    is_armed: bool,
    is_signalled: bool,
    polls: u32,
    idle_polls: u32,
    last_tick: (libc::time_t, libc::c_long),
}

impl Key {
    fn encode(self) -> u64 {
        let (kind, id) = match self {
            Self::Signal => (0, 0),
            Self::Listener(id) => (1, id),
            Self::Pending(id) => (2, id),
            Self::Link(id) => (3, id),
        };
        (id as u64) << 2 | kind
    }

    fn decode(word: u64) -> Self {
        let id = (word >> 2) as usize;
        [
            Self::Signal,
            Self::Listener(id),
            Self::Pending(id),
            Self::Link(id),
        ][word as usize & 3]
    }
}

impl Poller {
    pub(super) fn new() -> Result<Self> {
        let (page, doorbell_file) = Mapping::create(DOORBELL_LEN)?;
        let poller = Self {
            doorbell: Doorbell(page),
            doorbell_file,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            signal: event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_armed: false,
            is_signalled: false,
            polls: 0,
            idle_polls: 0,
            last_tick: (0, 0),
        };
        poller.watch(&poller.signal, Key::Signal)?;
        Ok(poller)
    }

    pub(super) fn doorbell_file(&self) -> BorrowedFd<'_> {
        self.doorbell_file.as_fd()
    }

    pub(super) fn wait_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Adds a descriptor to the set, or gives it a new key.
    pub(super) fn watch(&self, file: &OwnedFd, key: Key) -> Result {
        let flags = match key {
            // These stay readable while we lack the descriptors to serve them.
            Key::Listener(_) | Key::Pending(_) => epoll::EventFlags::IN | epoll::EventFlags::ET,
            Key::Signal | Key::Link(_) => epoll::EventFlags::IN,
        };
        let data = epoll::EventData::new_u64(key.encode());
        match epoll::add(&self.epoll, file, data, flags) {
            Err(Errno::EXIST) => Ok(epoll::modify(&self.epoll, file, data, flags)?),
            other => Ok(other?),
        }
    }

    /// Closing would not do, since a forked child may have a copy of the descriptor.
    pub(super) fn forget(&self, file: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, file);
    }

    /// Counts a poll, and says whether the sockets should be looked at.
    #[inline(always)]
    pub(super) fn is_look_due(&mut self, was_busy: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.idle_polls = if was_busy { 0 } else { self.idle_polls + 1 };
        // The first poll after a sleep may be the application's answer to the descriptor.
        self.idle_polls >= IDLE_POLLS_PER_LOOK
            || self.is_armed && self.idle_polls == 1
            || (self.polls.is_multiple_of(POLLS_PER_CLOCK_READ)
                || self.idle_polls > POLLS_PER_CLOCK_READ)
                && self.has_ticked()
    }

    #[inline(never)]
    fn has_ticked(&mut self) -> bool {
        let mut now = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the call writes a `timespec`. For this clock it only copies a value that the kernel keeps.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &raw mut now) };
        let now = (now.tv_sec, now.tv_nsec);
        std::mem::replace(&mut self.last_tick, now) != now
    }

    /// What is readable now, and whether there may be more.
    pub(super) fn look(&mut self) -> (SmallVec<[Key; 4]>, bool) {
        if self.idle_polls >= IDLE_POLLS_PER_LOOK {
            self.idle_polls = POLLS_PER_CLOCK_READ;
        }
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let events = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        let events = events.map(|(events, _)| &*events).unwrap_or_default();
        let keys = events.iter().map(|event| Key::decode({ event.data }.u64()));
        (keys.collect(), events.len() == EVENTS)
    }

    /// For a domain whose links are all parked. `false` means that one has been rung since.
    pub(super) fn arm(&mut self) -> bool {
        if !self.doorbell.sleep() {
            if !self.is_armed {
                self.doorbell.wake();
            }
            return false;
        }
        if std::mem::take(&mut self.is_signalled) {
            let _ = io::read(&self.signal, &mut [0; 8]);
        }
        (self.is_armed, self.idle_polls) = (true, 0);
        true
    }

    /// Something has happened, and the descriptor will not show what happens next. The thread that noticed
    /// need not be the one that sleeps, so that one is woken.
    #[inline(always)]
    pub(super) fn disarm(&mut self) {
        if self.is_armed {
            self.wake();
            self.signal();
        }
    }

    /// Has peers stop writing to the sockets.
    pub(super) fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.doorbell.wake();
        }
    }

    #[cold]
    fn signal(&mut self) {
        self.is_signalled = true;
        let _ = io::write(&self.signal, &1_u64.to_ne_bytes());
    }
}
