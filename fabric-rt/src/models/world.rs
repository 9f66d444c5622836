//! What lies outside the library in a model: the clock, the descriptors and the provider's state.

use std::cell::{Cell, RefCell};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use loom::sync::{Condvar, Mutex};

use super::provider::Nic;

pub(crate) const UNPARKER: RawFd = 1_000;
pub(super) const QUEUE: RawFd = 1_001;
/// What a look at the clock takes. It outlasts a burst, so each burst is one round.
pub(super) const LOOK: Duration = Duration::from_micros(50);

/// When a sleep that has a time limit reaches it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Timers {
    /// At once, unless loom runs another thread meanwhile.
    #[default]
    Running,
    /// Never, so that no timer can make up for a lost wake-up.
    Stopped,
}

pub(crate) struct World {
    state: Mutex<State>,
    changed: Condvar,
    clock: Cell<Instant>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) is_unparker_raised: bool,
    pub(super) nic: Nic,
    pub(super) timers: Timers,
    /// How many more timed sleeps may end with no other thread having run. Polling must not starve those.
    pub(super) hasty_sleeps: usize,
    /// The domain's thread sleeps with no time limit.
    is_idle: bool,
}

thread_local! {
    /// All the threads of a model share it.
    static WORLD: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
}

impl World {
    pub(super) fn reset() {
        WORLD.set(Some(Rc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            clock: Cell::new(Instant::now()),
        })));
    }

    pub(crate) fn now() -> Instant {
        let clock = &Self::current().clock;
        clock.replace(clock.get() + LOOK)
    }

    /// Every other thread is held up for this long, wherever it is.
    pub(super) fn pass(time: Duration) {
        let clock = &Self::current().clock;
        Self::with(|_| clock.set(clock.get() + time));
    }

    /// For what can make no descriptor readable.
    pub(super) fn with<T>(work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut Self::current().state.lock().unwrap())
    }

    pub(crate) fn change<T>(work: impl FnOnce(&mut State) -> T) -> T {
        let result = Self::with(work);
        Self::current().changed.notify_all();
        result
    }

    /// Waits until the domain's thread has nothing left to wake it.
    pub(super) fn settle() {
        let world = Self::current();
        let mut state = world.state.lock().unwrap();
        while !state.is_idle || state.is_unparker_raised || state.nic.has_fired {
            state = world.changed.wait(state).unwrap();
        }
    }

    pub(crate) fn poll(entries: &mut [libc::pollfd], timeout: Option<Duration>) {
        let world = Self::current();
        let end = timeout.map(|timeout| world.clock.get() + timeout);
        let mut state = world.state.lock().unwrap();
        while !state.mark_readable(entries) && timeout != Some(Duration::ZERO) {
            if let (Some(end), Timers::Running) = (end, state.timers) {
                let is_hasty = state.hasty_sleeps > 0;
                state.hasty_sleeps -= usize::from(is_hasty);
                drop(state);
                if !is_hasty {
                    loom::thread::yield_now();
                }
                if !world.state.lock().unwrap().mark_readable(entries) {
                    world.clock.set(world.clock.get().max(end));
                }
                return;
            }
            state.is_idle = end.is_none();
            world.changed.notify_all();
            state = world.changed.wait(state).unwrap();
            state.is_idle = false;
        }
    }

    fn current() -> Rc<Self> {
        WORLD.with_borrow(Clone::clone).expect("a model is running")
    }
}

impl State {
    /// Says whether any is.
    fn mark_readable(&self, entries: &mut [libc::pollfd]) -> bool {
        for entry in &mut *entries {
            let is_readable = match entry.fd {
                UNPARKER => self.is_unparker_raised,
                _ => self.nic.has_fired,
            };
            entry.revents = if is_readable { libc::POLLIN } else { 0 };
        }
        entries.iter().any(|entry| entry.revents != 0)
    }
}
