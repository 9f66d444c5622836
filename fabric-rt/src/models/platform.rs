//! `platform` for the models: loom's threads, locks and atomics, and the world's clock and descriptors.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

pub(crate) use loom::cell::UnsafeCell;
pub(crate) use loom::hint::spin_loop;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
pub(crate) use loom::sync::{Mutex, MutexGuard};
pub(crate) use loom::thread::yield_now;

pub(crate) use crate::models::provider::open_fabric;
use crate::models::world::{UNPARKER, World};

/// More would only repeat the same steps.
pub(crate) const POLLS_PER_LOOK: usize = 1;

pub(crate) struct Signal;

impl Signal {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn fd(&self) -> RawFd {
        UNPARKER
    }

    pub(crate) fn raise(&self) {
        World::change(|state| state.is_unparker_raised = true);
    }

    pub(crate) fn clear(&self) {
        World::change(|state| state.is_unparker_raised = false);
    }
}

pub(crate) fn now() -> Instant {
    World::now()
}

pub(crate) fn spawn(_name: String, main: impl FnOnce() + Send + 'static) -> io::Result<()> {
    crate::models::spawn(main);
    Ok(())
}

pub(crate) fn poll(entries: &mut [libc::pollfd], timeout: Option<Duration>) {
    World::poll(entries, timeout);
}

/// loom's threads share one of the system's, and its own keys lack the short cuts of `std`'s.
pub(crate) struct Local<T: 'static>(pub(crate) &'static loom::thread::LocalKey<T>);

macro_rules! local {
    ($($(#[$doc:meta])* static $name:ident: $Type:ty = const $initial:block;)*) => {$(
        static $name: $crate::base::platform::Local<$Type> = {
            loom::thread_local!(static KEY: $Type = $initial);
            $crate::base::platform::Local(&KEY)
        };
    )*};
}
pub(crate) use local as thread_local;

impl<T: Copy> Local<Cell<T>> {
    pub(crate) fn get(&self) -> T {
        self.0.with(Cell::get)
    }

    pub(crate) fn set(&self, value: T) {
        self.replace(value);
    }

    pub(crate) fn replace(&self, value: T) -> T {
        self.0.with(|cell| cell.replace(value))
    }
}

impl<T> Local<RefCell<T>> {
    pub(crate) fn set(&self, value: T) {
        self.with_borrow_mut(|old| *old = value);
    }

    pub(crate) fn with_borrow<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        self.0.with(|cell| look(&cell.borrow()))
    }

    pub(crate) fn with_borrow_mut<R>(&self, edit: impl FnOnce(&mut T) -> R) -> R {
        self.0.with(|cell| edit(&mut cell.borrow_mut()))
    }
}
