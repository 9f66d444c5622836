//! What a target still has to see before an exposure is over. There is no I/O here.

use super::{Landing, Protocol};

/// Proof that everything that the origins put in an exposure has landed.
#[derive(Debug, PartialEq)]
pub(crate) struct Landed(());

/// The next thing to wait for.
#[derive(Debug, PartialEq)]
pub(super) enum Need {
    Close {
        origin: usize,
    },
    /// This many arrivals of the origin's immediate value.
    Arrivals {
        origin: usize,
        count: u64,
    },
    /// The counter's reaching this, which is the sum over all epochs.
    Count(u64),
    Nothing(Landed),
}

#[derive(Debug)]
pub(super) struct Tally {
    protocol: Protocol,
    origins: usize,
    /// Exposures that are over.
    epochs: u64,
    /// The origins before this one are accounted for.
    origin: usize,
    /// How many puts that origin made, once that is known.
    puts: Option<u64>,
    due: u64,
    counted: u64,
}

impl Tally {
    pub(super) fn new(protocol: Protocol, origins: usize) -> Self {
        Self {
            protocol,
            origins,
            epochs: 0,
            origin: 0,
            puts: None,
            due: 0,
            counted: 0,
        }
    }

    /// The number of the exposure that is on, or is next.
    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.epochs
    }

    /// It gives the same answer until it is told that the need was met. After `Nothing`, it is about
    /// the next exposure.
    #[inline]
    pub(super) fn need(&mut self) -> Need {
        while self.origin < self.origins {
            let origin = self.origin;
            let fixed = self.protocol.fixed_puts().map(|puts| puts as u64);
            match (self.puts.or(fixed), self.protocol.landing()) {
                (None, _) => return Need::Close { origin },
                (Some(count), Landing::CqData) => return Need::Arrivals { origin, count },
                (Some(count), Landing::Counter) => self.due = self.due.saturating_add(count),
                (Some(_), Landing::Delivery | Landing::Fence | Landing::Order) => {}
            }
            self.next_origin();
        }
        // No origin can put for the next exposure before this one is over, so the sum is exact.
        if self.counted < self.due {
            return Need::Count(self.due);
        }
        (self.origin, self.epochs) = (0, self.epochs + 1);
        Need::Nothing(Landed(()))
    }

    #[inline]
    pub(super) fn closed(&mut self, puts: u64) {
        self.puts = Some(puts);
    }

    /// The arrivals have come.
    #[inline]
    pub(super) fn next_origin(&mut self) {
        (self.origin, self.puts) = (self.origin + 1, None);
    }

    #[inline]
    pub(super) fn counted(&mut self, count: u64) {
        self.counted = count;
    }
}

#[cfg(test)]
mod tests {
    use super::Need::{Arrivals, Count, Nothing};
    use super::*;
    use crate::job::rma::epoch::{Close, Ready};

    /// The needs of one exposure in which origin `n` makes `puts[n]` puts.
    fn exposure(tally: &mut Tally, puts: &[u64]) -> Vec<Need> {
        let mut needs = Vec::new();
        loop {
            let need = tally.need();
            if let Nothing(_) = need {
                return needs;
            }
            assert_eq!(tally.need(), need, "a cancelled wait must lose nothing");
            match need {
                Need::Close { origin } => tally.closed(puts[origin]),
                Count(count) => tally.counted(count),
                _ => tally.next_origin(),
            }
            needs.push(need);
        }
    }

    fn tally(landing: Landing) -> Tally {
        Tally::new(Protocol::new(Ready::Tag, Close::Tag, landing).unwrap(), 2)
    }

    const CLOSES: [Need; 2] = [Need::Close { origin: 0 }, Need::Close { origin: 1 }];

    #[test]
    fn a_close_alone_proves_delivered_puts() {
        let mut tally = tally(Landing::Delivery);
        for epoch in 0..2 {
            assert_eq!(tally.epoch(), epoch);
            assert_eq!(exposure(&mut tally, &[3, 4]), CLOSES);
        }
    }

    #[test]
    fn immediates_are_counted_for_each_origin() {
        let [first, second] = CLOSES;
        let arrivals = |origin, count| Arrivals { origin, count };
        assert_eq!(
            exposure(&mut tally(Landing::CqData), &[3, 0]),
            [first, arrivals(0, 3), second, arrivals(1, 0)]
        );
    }

    #[test]
    fn a_counter_sums_origins_and_epochs() {
        let mut tally = tally(Landing::Counter);
        assert_eq!(exposure(&mut tally, &[3, 4])[2..], [Count(7)]);
        assert_eq!(exposure(&mut tally, &[0, 0]), CLOSES);
        assert_eq!(exposure(&mut tally, &[1, 0])[2..], [Count(8)]);
    }

    #[test]
    fn a_known_number_needs_no_close() {
        let protocol = Protocol::without_close(Ready::Tag, Landing::Counter, 5).unwrap();
        let mut tally = Tally::new(protocol, 2);
        assert_eq!(exposure(&mut tally, &[]), [Count(10)]);
        assert_eq!(exposure(&mut tally, &[]), [Count(20)]);
    }
}
