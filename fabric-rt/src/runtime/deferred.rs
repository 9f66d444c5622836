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

/// Returns a guard that stops this thread's calls into the library from running wakers and destructors. They
/// run when the outermost guard is dropped.
///
/// A call into the library may find completions, and wake their tasks before it returns. If you make such a
/// call while you hold a lock that a waker or a message handler also takes, the thread deadlocks. To prevent
/// that, create this guard before you take the lock, and drop it after you release the lock. Never hold the
/// guard across an `await`.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::sync::Mutex;
///
/// use fabric_async::process::postpone_wakes;
///
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// # let to_bob = alice.insert(bob.address())?;
/// let sequence = Mutex::new(0_u8);
/// let send = {
///     let _guard = postpone_wakes();
///     let mut sequence = sequence.lock().unwrap();
///     *sequence += 1;
///     to_bob.send(vec![*sequence]).start()
/// };
/// send.await?;
/// assert_eq!(bob.recv().await?.unwrap().to_vec(), [1]);
/// # Ok(()) }
/// ```
#[inline]
#[must_use]
pub fn postpone_wakes() -> impl Drop {
    struct Guard(PhantomData<*const ()>);

    impl Drop for Guard {
        #[inline]
        fn drop(&mut self) {
            GUARDS.replace(GUARDS.get() - 1);
            if GUARDS.get() == 0 && IS_ANY_POSTPONED.replace(false) {
                run(POSTPONED.take());
            }
        }
    }

    GUARDS.replace(GUARDS.get() + 1);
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
