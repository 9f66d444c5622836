//! Words of exposed memory that are awaited. A peer's atomic leaves no entry, so they are polled.

use super::{Reactor, Ticket, WaitList, Waiters, domain_stopped};
use crate::base::error::Result;

#[derive(Default)]
pub(super) struct Words(Vec<Watch>);

struct Watch {
    /// It owns a handle to the memory, since the future may be forgotten.
    is_reached: Box<dyn Fn() -> bool + Send>,
    waiting: WaitList,
}

impl Words {
    #[inline]
    pub(super) fn are_watched(&self) -> bool {
        !self.0.is_empty()
    }

    /// Wakes the waiters whose words have got there, and counts them.
    pub(super) fn check(&mut self, waiters: &mut Waiters) -> usize {
        let before = self.0.len();
        let mut lapsed = 0;
        let is_over = |watch: &mut Watch| {
            waiters.prune(&mut watch.waiting);
            lapsed += usize::from(watch.waiting.is_empty());
            watch.waiting.is_empty() || (watch.is_reached)()
        };
        let over: Vec<_> = self.0.extract_if(.., is_over).collect();
        over.into_iter().for_each(|watch| watch.end(waiters));
        before - self.0.len() - lapsed
    }

    pub(super) fn close(&mut self, waiters: &mut Waiters) {
        self.0.drain(..).for_each(|watch| watch.end(waiters));
    }
}

impl Watch {
    fn end(mut self, waiters: &mut Waiters) {
        waiters.wake_all(&mut self.waiting);
        // Dropping the last handle to a region takes the lock.
        waiters.discard(self.is_reached);
    }
}

impl Reactor {
    /// Has the ticket woken once the test that `make_test` gives holds. That test runs under the lock.
    pub(crate) fn watch_word<T, F: Fn() -> bool + Send + 'static>(
        &mut self,
        make_test: impl FnOnce() -> F,
        ticket: Option<Ticket>,
    ) -> Option<Result<T>> {
        if self.roots.is_none() {
            return Some(Err(domain_stopped()));
        }
        let mut waiting = WaitList::default();
        self.waiters.enlist::<()>(&mut waiting, Some(ticket?));
        self.words.0.push(Watch {
            is_reached: Box::new(make_test()),
            waiting,
        });
        self.lease.replan();
        None
    }
}
