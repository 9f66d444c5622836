//! Spinning has to be earned.

/// After a spin that ends empty, skips a growing number of spins, up to `LONGEST`.
#[derive(Default)]
pub(super) struct Backoff<const LONGEST: u32 = 64> {
    penalty: u32,
    skips_left: u32,
}

impl<const LONGEST: u32> Backoff<LONGEST> {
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

    /// Whether at most the last spin has ended empty.
    pub(super) fn has_good_record(&self) -> bool {
        self.penalty <= 1
    }

    /// One success undoes less than one failure does. A server whose requests come in two parts would
    /// otherwise spin in vain after each request.
    #[inline]
    pub(super) fn paid_off(&mut self) {
        (self.penalty, self.skips_left) = (self.penalty * 3 / 4, 0);
    }

    /// The first failure is free, so that one hiccup does not send both ends of a link to sleep.
    pub(super) fn ended_empty(&mut self) {
        self.skips_left = self.penalty;
        self.penalty = (self.penalty * 2).clamp(1, LONGEST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_grow_to_a_cap_and_successes_clear_them() {
        let mut backoff = <Backoff>::default();
        let mut fail = || {
            backoff.ended_empty();
            std::iter::from_fn(|| (!backoff.allows()).then_some(())).count()
        };
        assert_eq!([(); 9].map(|()| fail()), [0, 1, 2, 4, 8, 16, 32, 64, 64]);
        backoff.ended_empty();
        backoff.paid_off();
        assert!(backoff.allows() && !backoff.has_good_record());
        (0..16).for_each(|_| backoff.paid_off());
        backoff.ended_empty();
        assert!(backoff.allows() && backoff.has_good_record());
    }
}
