//! Words of exposed memory that are awaited. A peer's atomic leaves no entry, so they are polled.

use std::collections::VecDeque;

use super::Core;
use super::waiters::{Ticket, Waiters};
use crate::base::error::{Result, domain_stopped};

/// How many are polled in one round of progress, so that the rest cost a message nothing.
const WORDS_PER_ROUND: usize = 8;

/// The one that was polled longest ago comes first.
#[derive(Default)]
pub(crate) struct Words(VecDeque<Word>);

struct Word {
    /// It owns a handle to the memory, since the future may be forgotten.
    is_reached: Box<dyn Fn() -> bool + Send>,
    ticket: Ticket,
}

impl Words {
    /// Has the ticket woken once the test that `make_test` gives holds. That test runs under the lock.
    pub(crate) fn watch<T, F: Fn() -> bool + Send + 'static>(
        &mut self,
        core: &mut Core,
        make_test: impl FnOnce() -> F,
        ticket: Option<Ticket>,
    ) -> Option<Result<T>> {
        if core.roots.is_none() {
            return Some(Err(domain_stopped()));
        }
        let (ticket, is_reached) = (ticket?, Box::new(make_test()));
        self.0.push_back(Word { is_reached, ticket });
        core.waiters.activity.replan();
        None
    }

    #[inline]
    pub(super) fn are_watched(&self) -> bool {
        !self.0.is_empty()
    }

    /// Wakes the waiters whose words have got there, and counts them.
    pub(super) fn check_some(&mut self, waiters: &mut Waiters) -> usize {
        self.check(WORDS_PER_ROUND, waiters, |word| (word.is_reached)())
    }

    pub(super) fn check_all(&mut self, waiters: &mut Waiters) -> usize {
        self.check(usize::MAX, waiters, |word| (word.is_reached)())
    }

    pub(super) fn close(&mut self, waiters: &mut Waiters) {
        self.check(usize::MAX, waiters, |_| true);
    }

    fn check(
        &mut self,
        most: usize,
        waiters: &mut Waiters,
        is_over: impl Fn(&Word) -> bool,
    ) -> usize {
        let mut woken = 0;
        for _ in 0..self.0.len().min(most) {
            match self.0.pop_front() {
                Some(word) if waiters.is_parked(word.ticket) && !is_over(&word) => {
                    self.0.push_back(word)
                }
                Some(word) => {
                    woken += usize::from(waiters.wake(word.ticket));
                    // Dropping the last handle to a region takes the lock.
                    waiters.discard(word.is_reached);
                }
                None => {}
            }
        }
        woken
    }
}
