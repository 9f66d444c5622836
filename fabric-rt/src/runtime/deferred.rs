//! Runs the wakers and destructors that gathered under a domain's lock, once it is released.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use crate::reactor::Deferred;

thread_local! {
    /// Swapped with the reactor's list, so that neither is allocated anew.
    static SPARE: Cell<Vec<Deferred>> = const { Cell::new(Vec::new()) };
    static GUARDS: Cell<usize> = const { Cell::new(0) };
    static IS_ANY_POSTPONED: Cell<bool> = const { Cell::new(false) };
    static POSTPONED: RefCell<Vec<Deferred>> = const { RefCell::new(Vec::new()) };
}

/// Keeps this thread's calls from running wakers and destructors until the outermost guard is dropped. Hold
/// it around a lock that a waker may take, and never across an await.
#[inline]
#[must_use]
pub fn postpone_wakes() -> impl Drop {
    struct Guard(PhantomData<*const ()>);

    impl Drop for Guard {
        #[inline]
        fn drop(&mut self) {
            GUARDS.set(GUARDS.get() - 1);
            if GUARDS.get() == 0 && IS_ANY_POSTPONED.replace(false) {
                run(POSTPONED.take());
            }
        }
    }

    GUARDS.set(GUARDS.get() + 1);
    Guard(PhantomData)
}

/// An empty list, which may have room from an earlier use.
#[inline]
pub(super) fn spare() -> Vec<Deferred> {
    SPARE.try_with(Cell::take).unwrap_or_default()
}

#[inline]
pub(super) fn run(mut deferred: Vec<Deferred>) {
    if GUARDS.get() > 0 && !deferred.is_empty() {
        let moved = POSTPONED.try_with(|postponed| postponed.borrow_mut().append(&mut deferred));
        IS_ANY_POSTPONED.set(moved.is_ok());
    }
    deferred.drain(..).for_each(Deferred::run);
    let _ = SPARE.try_with(|spare| spare.set(deferred));
}
