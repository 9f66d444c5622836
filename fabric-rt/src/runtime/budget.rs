//! Makes a task yield now and then, even if every operation that it awaits is ready at once.

use std::cell::Cell;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop::{self, RestoreOnPending};

use crate::base::platform;

/// Operations between yields on executors that have no budget. Tokio's, of 128, runs out first.
const OWN_BUDGET: u16 = 256;

platform::thread_local! {
    /// It is changed with `replace`, since `set` is not inlined.
    static LEFT: Cell<u16> = const { Cell::new(OWN_BUDGET) };
}

/// Leave to finish one operation.
pub(crate) struct Permit(RestoreOnPending);

#[inline(always)]
pub(crate) fn poll_permit(cx: &mut Context<'_>) -> Poll<Permit> {
    let left = LEFT.replace(OWN_BUDGET);
    if left == 0 {
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    let permit = Permit(ready!(coop::poll_proceed(cx)));
    LEFT.replace(left);
    Poll::Ready(permit)
}

/// Gives `None` if the task is due to yield, which is left to its next wait.
#[inline]
pub(crate) fn try_permit() -> Option<Permit> {
    if LEFT.get() == 0 {
        return None;
    }
    match coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(restore) => Some(Permit(restore)),
        Poll::Pending => None,
    }
}

impl Permit {
    #[inline]
    pub(crate) fn spend(self) {
        self.0.made_progress();
        LEFT.replace(LEFT.get().saturating_sub(1));
    }

    #[inline]
    pub(crate) fn yielding(self) {
        LEFT.replace(OWN_BUDGET);
    }
}

/// Charges for an operation that is already done.
#[inline]
pub(crate) fn poll_charge(cx: &mut Context<'_>) -> Poll<()> {
    poll_permit(cx).map(Permit::spend)
}
