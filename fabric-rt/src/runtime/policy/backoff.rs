//! Spinning has to be earned.

/// The most waits that go without spinning before it is tried again.
const LONGEST_PENALTY: u32 = 64;

/// After a spin that ends empty, skips a growing number of spins, until one pays again.
#[derive(Default)]
pub(super) struct Backoff {
    penalty: u32,
    skips_left: u32,
}

impl Backoff {
    /// Whether this wait may spin.
    #[inline]
    pub(super) fn allows(&mut self) -> bool {
        let allowed = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        allowed
    }

    /// What [`allows`](Self::allows) would say, without counting a wait.
    #[inline]
    pub(super) fn would_allow(&self) -> bool {
        self.skips_left == 0
    }

    #[inline]
    pub(super) fn paid_off(&mut self) {
        *self = Self::default();
    }

    /// The first failure is free, so that one hiccup does not send both ends of a link to sleep.
    pub(super) fn ended_empty(&mut self) {
        self.skips_left = self.penalty;
        self.penalty = (self.penalty * 2).clamp(1, LONGEST_PENALTY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_grow_to_a_cap_and_a_success_clears_them() {
        let mut backoff = Backoff::default();
        let mut fail = || {
            backoff.ended_empty();
            std::iter::from_fn(|| (!backoff.allows()).then_some(())).count()
        };
        assert_eq!([(); 9].map(|()| fail()), [0, 1, 2, 4, 8, 16, 32, 64, 64]);
        backoff.ended_empty();
        backoff.paid_off();
        assert!(backoff.allows());
    }
}
