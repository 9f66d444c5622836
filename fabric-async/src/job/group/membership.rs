//! What keeps a rank working, and how that ends when its last handle is dropped or the process exits.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::process::{before_exit, is_forked_child};

use super::Shared;
use super::health::{Health, TICKS};
use super::mail::Mail;
use super::{loss, overdue};
use crate::background::{self, Task};
use crate::{Endpoint, Error, ErrorKind};

/// The ranks of this process that are in a group, or are still leaving one.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// Leaves when it is dropped.
pub(crate) struct Membership {
    pub(crate) session: Arc<Session>,
    /// The user's handle, which the library itself never uses.
    pub(crate) endpoint: Endpoint,
}

/// It outlives the membership until the rank's messages are delivered and its collectives are over.
pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) mail: Arc<Mail>,
    _tasks: [Option<Task<()>>; 5],
}

impl Session {
    pub(crate) fn start(shared: Arc<Shared>) -> Arc<Self> {
        let (mail, sweeping) = Mail::start(&shared);
        let detecting =
            background::spawn(loss::detect(Arc::downgrade(&mail), shared.health.limit()));
        let delivering = keep_delivering(
            Arc::downgrade(&mail),
            Arc::clone(&shared.health),
            shared.rank,
        );
        let tasks = [
            sweeping,
            detecting,
            background::spawn(delivering),
            shared.collectives.start_progress(&shared),
            background::spawn(overdue::detect(
                Arc::downgrade(&shared),
                shared.collective_limit,
            )),
        ];
        let _tasks = tasks.map(|task| task.map_err(|error| shared.fail(error)).ok());
        let session = Arc::new(Self {
            shared,
            mail,
            _tasks,
        });
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| before_exit(drain_all));
        let mut sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
        sessions.retain(|session| session.strong_count() > 0);
        sessions.push(Arc::downgrade(&session));
        session
    }

    /// Whether the other ranks need nothing more of this one.
    fn is_drained(&self) -> bool {
        let shared = &self.shared;
        self.mail.is_drained()
            && (shared.health.check().is_err() || !shared.collectives.is_draining())
    }

    /// A failure may have broken a link, so it leaves only the time limit for this.
    async fn drain(self: Arc<Self>) {
        let (health, is_drained) = (&self.shared.health, || self.is_drained());
        if health.until(is_drained).await.is_err() {
            _ = tokio::time::timeout(health.limit(), health.despite_failure(is_drained)).await;
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The rank is the parent, whose links must hear nothing from here.
        if is_forked_child() {
            return std::mem::forget(Arc::clone(&self.session));
        }
        let Session { shared, mail, .. } = &*self.session;
        let fail = |what| {
            let cause = format!("rank {} {what}", shared.rank);
            shared.fail(Error::new(ErrorKind::ConnectionLost, cause))
        };
        if std::thread::panicking() {
            shared.health.note_giving_up();
            fail("panicked");
        }
        // Its future borrowed a handle, so it was neither dropped nor can it be polled.
        if shared.collectives.has_one_in_place() {
            fail("forgot the future of a large collective");
        }
        shared.collectives.close(shared);
        mail.close();
        if !self.session.is_drained() {
            // Without the runtime, the group could not have been made.
            _ = background::detach(Arc::clone(&self.session).drain());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let shared = &self.shared;
        let has_failed = shared.health.check().is_err();
        if has_failed {
            shared.skip_delivery_at_exit();
        }
        let error = (shared.health).fail(Error::new(ErrorKind::Closed, "the group was dropped"));
        shared.collectives.cancel_all(&error);
        // A send that nobody takes would keep the endpoint open for the time limit.
        let is_listening =
            |rank| rank != shared.rank && shared.is_inserted(rank) && !shared.health.has_left(rank);
        if has_failed || !(0..shared.members.len()).any(is_listening) {
            shared.sending.1.fail(error);
        }
    }
}

/// Once the rank is leaving, keeps its messages moving, and their receivers from giving up on it.
async fn keep_delivering(mail: Weak<Mail>, health: Arc<Health>, rank: usize) {
    health.despite_failure(|| health.is_leaving(rank)).await;
    for round in 1.. {
        let Some(mail) = mail.upgrade() else { return };
        if !mail.is_drained() {
            loss::catch_up(mail.shared.endpoint.domain());
        }
        if mail.holds_any() {
            mail.shared.failure_detector.announce_leaving(round);
        }
        drop(mail);
        tokio::time::sleep(health.limit() / TICKS).await;
    }
}

/// Delivers the messages whose sends have returned, and ends the collectives of ranks that have left.
fn drain_all(start: Instant) {
    // A split makes a session of its own, so they are listed again afterwards.
    let has_no_split = |session: &Session| Arc::strong_count(&session.shared.splits) == 1;
    let _kept = wait_for_each(start, has_no_split);
    sessions().iter().for_each(|session| session.mail.close());
    for session in wait_for_each(start, Session::is_drained) {
        session.mail.stop();
        // Sends to a dead rank would hold the exit up, and the user's receives end with the failure anyway.
        if session.shared.health.check().is_err() {
            session.shared.skip_delivery_at_exit();
        }
        // The exit closes the domains itself.
        std::mem::forget(session);
    }
}

/// Gives the sessions, once each is done or has had its time limit.
fn wait_for_each(start: Instant, is_done: fn(&Session) -> bool) -> Vec<Arc<Session>> {
    let all = sessions();
    let is_awaited = |session: &Arc<Session>| {
        !is_done(session) && start.elapsed() < session.shared.health.limit()
    };
    while all.iter().any(is_awaited) {
        // The thread that is exiting may be a domain's own.
        for session in &all {
            session.shared.endpoint.domain().assist().turn();
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    all
}

fn sessions() -> Vec<Arc<Session>> {
    let sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    sessions.iter().filter_map(Weak::upgrade).collect()
}
