//! Polls the active links, parks the quiet ones, and prepares to sleep.

use std::os::fd::BorrowedFd;
use std::rc::Rc;

use super::Domain;
use super::poller::Key;
use crate::error::{Error, Result};
use crate::wake::BITS;

/// A quiet link is parked after about this many looks at links, its own or others. So the more are active,
/// the sooner each goes. A domain's only active link stays.
pub(super) const PATIENCE: usize = 4096;

impl Domain {
    /// Does one batch of work for each link that has any, and says whether one had.
    #[inline(always)]
    pub(crate) fn progress(&mut self) -> bool {
        let is_busy = self.poll_links();
        if self.poller.is_look_due(is_busy) {
            return self.look_and_poll() || is_busy;
        }
        is_busy
    }

    /// Makes the wait descriptor fire for whatever happens next, unless something has just happened.
    ///
    /// [`Error::AGAIN`] asks for a poll first. Any other error means that the descriptor cannot be relied on now.
    pub(crate) fn prepare_to_sleep(&mut self) -> Result {
        let may_have_more = self.look();
        Error::AGAIN.unless(!self.poll_links() && !may_have_more)?;
        while let Some(&id) = self.active.last() {
            let (link, mut host) = self.link(id);
            Error::AGAIN.unless(link.park(&mut host))?;
            self.active.pop();
        }
        Error::AGAIN.unless(self.poller.arm())?;
        Error(libc::EMFILE).unless(self.starved.is_empty())
    }

    pub(crate) fn wait_fd(&self) -> BorrowedFd<'_> {
        self.poller.wait_fd()
    }

    /// Wakes a thread that sleeps on the wait descriptor.
    #[inline(always)]
    pub(crate) fn disarm(&mut self) {
        self.poller.disarm();
    }

    #[inline(always)]
    fn poll_links(&mut self) -> bool {
        let rung = self.poller.doorbell.take_rung();
        if rung != 0 {
            self.answer_doorbell(rung);
        }
        let (mut is_busy, mut position) = (false, 0);
        while let Some(&id) = self.active.get(position) {
            let link = &mut self.links[id];
            let stays = if link.has_work() {
                self.serve(id)
                    .inspect(|has_moved| is_busy |= has_moved)
                    .is_some()
            } else {
                link.idleness = link.idleness.saturating_add(self.active.len());
                link.idleness < PATIENCE || self.active.len() == 1 || !self.park(id)
            };
            match stays {
                true => position += 1,
                false => _ = self.active.swap_remove(position),
            }
        }
        is_busy
    }

    /// Says whether anything moved, or gives `None` if the link is no longer active.
    #[inline(never)]
    fn serve(&mut self, id: usize) -> Option<bool> {
        let active = self.active.len();
        let (link, mut host) = self.link(id);
        match link.progress(&mut host) {
            Ok(true) => {
                link.idleness = 0;
                if std::mem::take(&mut link.needs_matching) {
                    let (endpoint, origin) = (link.endpoint, Rc::clone(&link.origin));
                    self.match_again(endpoint, &origin);
                }
                Some(true)
            }
            // Its peer takes nothing, and may be frozen.
            Ok(false) => {
                link.idleness = link.idleness.saturating_add(active);
                (link.idleness < PATIENCE || active == 1 || !self.park(id)).then_some(false)
            }
            Err(error) => {
                self.end_link(id, error);
                None
            }
        }
    }

    #[cold]
    fn park(&mut self, id: usize) -> bool {
        let (link, mut host) = self.link(id);
        link.idleness = 1;
        link.park(&mut host)
    }

    #[inline(always)]
    pub(super) fn activate(&mut self, id: usize) {
        let link = &mut self.links[id];
        if !link.is_active {
            (link.is_active, link.idleness) = (true, 1);
            link.channel.clear_interest();
            self.active.push(id);
            self.poller.disarm();
        }
    }

    #[cold]
    fn answer_doorbell(&mut self, mut rung: u64) {
        while rung != 0 {
            for id in (rung.trailing_zeros() as usize..self.links.capacity()).step_by(BITS) {
                if (self.links.get(id)).is_some_and(|link| link.channel.was_rung()) {
                    self.activate(id);
                }
            }
            rung &= rung - 1;
        }
    }

    #[cold]
    fn look_and_poll(&mut self) -> bool {
        self.look();
        self.poll_links()
    }

    /// Serves the sockets. `true` means that there were too many for one look.
    pub(super) fn look(&mut self) -> bool {
        let (ready, may_have_more) = self.poller.look();
        let was_starved = !self.starved.is_empty();
        for key in std::mem::take(&mut self.starved).into_iter().chain(ready) {
            match key {
                Key::Signal => {}
                Key::Listener(endpoint) => self.accept_all(endpoint),
                Key::Pending(id) => self.greet(id),
                Key::Link(id) => self.hear(id),
            }
        }
        // A sleeper must learn that it has to poll now.
        if !was_starved && !self.starved.is_empty() {
            self.poller.disarm();
        }
        may_have_more
    }
}
