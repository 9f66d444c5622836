//! The start of a spin, without the bookkeeping that costs as much as a message on shm.

use super::budget;
use crate::domain::{Policy, Shared};
use crate::reactor::Reactor;

/// The turns of a glance, which come to some microseconds. On shm an idle turn is a few loads.
const TURNS: usize = 16;
const TURNS_ON_SHM: usize = 128;

impl Shared {
    /// Says whether `take` finds what only a completion can bring, at once or within a few turns. It
    /// turns the reactor only where a wait would spin, and reads no clock and leaves no waker.
    #[inline]
    pub(crate) fn glance(&self, mut take: impl FnMut(&mut Reactor) -> bool) -> bool {
        let Some(permit) = budget::try_permit() else {
            return false;
        };
        let reactor = &mut *self.lock();
        let is_found = take(reactor) || self.may_glance(reactor) && self.turn_until(reactor, take);
        if is_found {
            permit.spend();
        }
        is_found
    }

    #[inline]
    fn may_glance(&self, reactor: &mut Reactor) -> bool {
        self.policy != Policy::Sleeping
            && reactor.lease.invites_spinning()
            && match self.tasks.is_current() {
                true => !self.tasks.has_work(),
                false => reactor.lease.take_glance(),
            }
    }

    #[inline]
    fn turn_until(
        &self,
        reactor: &mut Reactor,
        mut take: impl FnMut(&mut Reactor) -> bool,
    ) -> bool {
        reactor.lease.disturb();
        let is_shm = self.provider.quirks.local_only;
        for _ in 0..if is_shm { TURNS_ON_SHM } else { TURNS } {
            if reactor.turn() > 0 && take(reactor) {
                return true;
            }
            if !reactor.waiters.deferred.is_empty() || self.is_contended() {
                break;
            }
        }
        false
    }
}
