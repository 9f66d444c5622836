//! The start of a spin, without the bookkeeping that costs as much as a message on shm.

use super::budget;
use crate::reactor::Reactor;
use crate::runtime::{Policy, Shared};

/// The turns of a glance, which come to some microseconds. On shm an idle turn is a few loads, unless
/// a pause follows it.
const TURNS: usize = 16;
const TURNS_ON_SHM: usize = 128;

impl Shared {
    /// Says whether `take` finds something, at once or within a few turns.
    #[inline]
    pub(crate) fn glance(&self, mut take: impl FnMut(&mut Reactor) -> bool) -> bool {
        let Some(permit) = budget::try_permit() else {
            return false;
        };
        let reactor = &mut *self.lock();
        let is_found = take(reactor) || self.glance_under(reactor, take);
        if is_found {
            permit.spend();
        }
        is_found
    }

    /// Says whether a few turns bring what `is_ready` looks for. It takes them only where a wait would
    /// spin, and reads no clock and leaves no waker.
    #[inline(always)]
    pub(super) fn glance_under(
        &self,
        reactor: &mut Reactor,
        mut is_ready: impl FnMut(&mut Reactor) -> bool,
    ) -> bool {
        for turn in 0..self.turns_of_glance(reactor) {
            reactor.turn();
            if is_ready(reactor) {
                // What the very first turn finds would have been found without spinning.
                if turn > 0 {
                    reactor.lease.glance_paid_off();
                }
                return true;
            }
            if !reactor.waiters.deferred.is_empty() || self.is_contended() {
                break;
            }
            reactor.pause();
        }
        false
    }

    fn turns_of_glance(&self, reactor: &mut Reactor) -> usize {
        let is_home = self.tasks.is_current();
        let may_glance = self.policy != Policy::Sleeping
            && reactor.lease.invites_spinning()
            && match is_home {
                true => !self.tasks.has_work(),
                false => reactor.lease.take_glance(),
            };
        if !may_glance {
            return 0;
        }
        if !is_home {
            self.renew_lease();
        }
        reactor.lease.disturb();
        let quirks = &self.provider.quirks;
        match quirks.local_only && !quirks.spins_on_peers {
            true => TURNS_ON_SHM,
            false => TURNS,
        }
    }
}
