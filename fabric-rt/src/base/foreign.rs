//! Runs code that is not ours, in places that its panic must not unwind through.

use std::panic::{self, AssertUnwindSafe};

#[inline]
pub(crate) fn contain(foreign: impl FnOnce()) {
    // A payload's destructor could panic in its turn.
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(foreign))
        && let Err(next) = panic::catch_unwind(AssertUnwindSafe(|| drop(payload)))
    {
        std::mem::forget(next);
    }
}

/// Logs from under the lock. A subscriber's panic could otherwise free a posted buffer (rule 1).
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::base::foreign::contain(|| tracing::$level!($($event)+))
    };
}

pub(crate) use log;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn not_even_a_payload_that_panics_gets_out() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                panic::panic_any(Self);
            }
        }
        let escaped = panic::catch_unwind(|| contain(|| panic::panic_any(Bomb)));
        assert!(escaped.map_err(std::mem::forget).is_ok());
    }
}
