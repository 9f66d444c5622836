//! A rank's links to the others, and who moves them.

use std::collections::{BTreeSet, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::task::{Context, Wake, Waker};

use event_listener::Event;
use fnv::FnvHashMap;

use super::link::{Action, Gap, Limits, Link, Ticket, Wakers};
use super::progress::InFlight;
use crate::background::{self, Task};
use crate::job::collective::Position;
use crate::job::group::Shared;
use crate::job::group::grace::Graces;
use crate::job::wire;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Mail {
    pub(crate) shared: Arc<Shared>,
    /// Never held during a call into the domain, which may run wakers.
    state: Mutex<State>,
    /// Locked only by whoever raised `wakes` from zero, who serves all the wakes that follow.
    in_flight: Mutex<InFlight>,
    wakes: AtomicUsize,
    waker: Waker,
    is_sweep_due: AtomicBool,
    /// It has delivered what it could, and the process is ending.
    has_stopped: AtomicBool,
    next_ticket: AtomicU64,
    /// Why the endpoint receives no more.
    ended: OnceLock<Error>,
    /// For receives from any rank: counts and announces whatever may leave a message with no receive.
    pub(super) frames: AtomicU64,
    pub(super) arrivals: Event,
    pub(super) last_sender: AtomicUsize,
    pub(super) graces: Graces<super::Wait>,
}

#[derive(Default)]
struct State {
    /// By rank, for those that have been talked to.
    links: FnvHashMap<usize, Link>,
    actions: VecDeque<(usize, Action)>,
    is_closing: bool,
}

struct Driver(Weak<Mail>);

impl Mail {
    /// Also gives a task that must run for as long as the mail is used.
    pub(crate) fn start(shared: &Arc<Shared>) -> (Arc<Self>, Result<Task<()>>) {
        let mail = Arc::new_cyclic(|mail| Self {
            shared: Arc::clone(shared),
            state: Mutex::default(),
            in_flight: Mutex::new(InFlight::new(shared)),
            wakes: AtomicUsize::new(0),
            waker: Arc::new(Driver(Weak::clone(mail))).into(),
            is_sweep_due: AtomicBool::new(false),
            has_stopped: AtomicBool::new(false),
            graces: Graces::default(),
            next_ticket: AtomicU64::new(0),
            ended: OnceLock::new(),
            frames: AtomicU64::new(0),
            arrivals: Event::new(),
            last_sender: AtomicUsize::new(0),
        });
        mail.drive();
        let (weak, health) = (Arc::downgrade(&mail), Arc::clone(&shared.health));
        let task = background::spawn(async move {
            let sweep = || weak.upgrade().inspect(|mail| mail.sweep()).is_some();
            health.despite_failure(|| health.departed() > 0).await;
            while sweep() {
                tokio::time::sleep(health.limit()).await;
            }
        });
        (mail, task)
    }

    /// Hands every message to its receiver, with or without credit, since this rank is about to go.
    pub(crate) fn close(&self) {
        let mut state = self.lock();
        state.is_closing = true;
        let ranks = Vec::from_iter(state.links.keys().copied());
        drop(state);
        for rank in ranks.into_iter().filter(|&rank| self.is_listening(rank)) {
            self.update(rank, |link, _| link.outbound.is_closing = true);
        }
    }

    /// Whether the data of a message for a rank that has not left is still here.
    pub(crate) fn holds_any(&self) -> bool {
        self.rank_with(|link| link.outbound.holds_any()).is_some()
    }

    /// Whether nothing more can be delivered. Once it is closed, the group's health announces changes.
    pub(crate) fn is_drained(&self) -> bool {
        self.ended.get().is_some() || self.rank_with(|link| !link.is_drained()).is_none()
    }

    /// Drops the sends that are in flight, so that they do not hold up the end of the process.
    pub(crate) fn stop(&self) {
        self.has_stopped.store(true, Ordering::SeqCst);
        self.sweep();
    }

    /// Tells each rank what it has been sent lately, and the `receivers` of collectives their `position`.
    pub(crate) fn report_progress(&self, position: Position, receivers: &[usize]) {
        let mut ranks = BTreeSet::from_iter(self.lock().links.keys().copied());
        ranks.extend(receivers);
        for rank in ranks.into_iter().filter(|&rank| self.is_active(rank)) {
            let position = receivers.contains(&rank).then_some(position);
            self.update(rank, |link, _| link.report_progress(position));
        }
    }

    /// Whether `rank` has said that its send in this step of a collective has completed.
    pub(crate) fn has_sent(&self, rank: usize, step: Position) -> bool {
        self.inspect(rank, |link| link.has_sent(step))
    }

    pub(crate) fn gaps(&self) -> Vec<(usize, Gap)> {
        let state = self.lock();
        let links = (state.links.iter()).filter(|&(&rank, _)| self.is_active(rank));
        links
            .filter_map(|(&rank, link)| Some((rank, link.gap()?)))
            .collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.next_ticket.fetch_add(1, Ordering::Relaxed)
    }

    /// Changes the link to `rank`, and sees to whatever follows from that.
    pub(super) fn update<T>(
        &self,
        rank: usize,
        change: impl FnOnce(&mut Link, &mut Wakers) -> T,
    ) -> T {
        let (mut guard, mut wakers) = (self.lock(), Wakers::new());
        let state = &mut *guard;
        let link = state.links.entry(rank).or_insert_with(|| {
            let mut link = Link::new(
                self.shared.rank,
                Limits::of_group(self.shared.members.len()),
            );
            link.outbound.is_closing = state.is_closing;
            link
        });
        let result = change(link, &mut wakers);
        let before = state.actions.len();
        while let Some(action) = link.next_action(&mut wakers) {
            state.actions.push_back((rank, action));
        }
        let (has_actions, is_news) = (
            state.actions.len() > before,
            state.is_closing && link.is_drained(),
        );
        drop(guard);
        if has_actions {
            self.drive();
        }
        if is_news {
            self.shared.health.notify();
        }
        wake(wakers);
        result
    }

    pub(super) fn announce_arrival(&self) {
        self.frames.fetch_add(1, Ordering::SeqCst);
        self.arrivals.notify(usize::MAX);
    }

    pub(super) fn ranks_with(&self, holds: impl Fn(&Link) -> bool) -> Vec<usize> {
        self.lock()
            .links
            .iter()
            .filter_map(|(&rank, link)| holds(link).then_some(rank))
            .collect()
    }

    pub(super) fn sum(&self, count: impl Fn(usize, &Link) -> Option<u64>) -> u64 {
        let state = self.lock();
        state
            .links
            .iter()
            .filter_map(|(&rank, link)| count(rank, link))
            .sum()
    }

    pub(super) fn inspect(&self, rank: usize, holds: impl FnOnce(&Link) -> bool) -> bool {
        self.lock().links.get(&rank).is_some_and(holds)
    }

    pub(super) fn next_action(&self) -> Option<(usize, Action)> {
        let action = self.lock().actions.pop_front();
        action.filter(|_| !self.has_stopped.load(Ordering::Relaxed))
    }

    /// A transfer with `rank` has failed, and so does the group, unless that rank has left.
    pub(super) fn blame(&self, rank: usize, error: Error) {
        if error.kind() == ErrorKind::Closed {
            return self.end(error);
        }
        let shared = Arc::clone(&self.shared);
        // Without the runtime, the group could not have been made.
        _ = background::detach(async move { _ = shared.blame(rank, error).await });
    }

    /// The endpoint has ended, so the other ranks must not wait for this one.
    pub(super) fn end(&self, error: Error) {
        if self.ended.set(error.clone()).is_err() || self.has_stopped.load(Ordering::SeqCst) {
            return;
        }
        let (shared, own) = (&self.shared, self.shared.rank);
        match self.rank_with(|link| link.outbound.holds_any()) {
            Some(rank) => {
                let subject = format!("rank {own} still had messages for rank {rank}");
                let cause = wire::about(subject, &error).to_string();
                shared.fail(Error::new(ErrorKind::ConnectionLost, cause));
            }
            None if error.kind() == ErrorKind::Closed => {}
            None => _ = shared.fail(wire::about(format_args!("rank {own}"), &error)),
        }
        shared.collectives.close(shared);
        let mut wakers = Wakers::new();
        for link in self.lock().links.values_mut() {
            link.inbound.wake_all(&mut wakers);
            link.outbound.wake_all(&mut wakers);
        }
        wake(wakers);
        self.announce_arrival();
        shared.health.notify();
    }

    /// Another rank that has not left, and whose link is as `holds` says.
    fn rank_with(&self, holds: impl Fn(&Link) -> bool) -> Option<usize> {
        let state = self.lock();
        let mut links = state.links.iter();
        let found = links.find(|&(&rank, link)| holds(link) && self.is_listening(rank));
        found.map(|(&rank, _)| rank)
    }

    fn is_listening(&self, rank: usize) -> bool {
        rank != self.shared.rank && !self.shared.health.has_left(rank)
    }

    fn is_active(&self, rank: usize) -> bool {
        rank != self.shared.rank && !self.shared.health.is_gone(rank)
    }

    fn sweep(&self) {
        self.is_sweep_due.store(true, Ordering::SeqCst);
        self.drive();
    }

    fn drive(&self) {
        if self.wakes.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let (mut served, cx) = (1, &mut Context::from_waker(&self.waker));
        while served > 0 {
            let mut in_flight = (self.in_flight.lock()).unwrap_or_else(PoisonError::into_inner);
            if self.is_sweep_due.load(Ordering::SeqCst) {
                self.is_sweep_due.store(false, Ordering::SeqCst);
                in_flight.sweep(&self.shared, self.has_stopped.load(Ordering::SeqCst));
            }
            in_flight.run(self, cx);
            drop(in_flight);
            served = self.wakes.fetch_sub(served, Ordering::AcqRel) - served;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Some(mail) = self.0.upgrade() {
            mail.drive();
        }
    }
}

/// A waker's panic must not end the driving of every link.
fn wake(wakers: Wakers) {
    for waker in wakers {
        _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}
