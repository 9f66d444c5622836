//! What keeps a rank working, and how that ends when its last handle is dropped or the process exits.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use fabric_rt::internal::{before_exit, is_forked_child};

use super::group::Shared;
use super::loss;
use super::mail::Mail;
use crate::background::{self, Task};
use crate::{Endpoint, Error, ErrorKind};

/// The ranks of this process that are in a group, or are still leaving one.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// Leaves when it is dropped.
pub(super) struct Membership {
    pub(super) session: Arc<Session>,
    /// The user's handle, which the library itself never uses.
    pub(super) endpoint: Endpoint,
}

/// It outlives the membership until the rank's messages are delivered and its collectives are over.
pub(super) struct Session {
    pub(super) shared: Arc<Shared>,
    pub(super) mail: Arc<Mail>,
    _tasks: [Option<Task<()>>; 3],
}

impl Session {
    pub(super) fn start(shared: Arc<Shared>) -> Arc<Self> {
        let (mail, sweeping) = Mail::start(&shared);
        let detecting =
            background::spawn(loss::detect(Arc::downgrade(&mail), shared.health.limit()));
        let tasks = [
            sweeping,
            detecting,
            shared.collectives.start_progress(&shared),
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
        self.shared.health.check().is_err()
            || self.mail.is_drained() && !self.shared.collectives.is_draining()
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
            fail("panicked");
        }
        // Its future borrowed a handle, so it was neither dropped nor can it be polled.
        if shared.collectives.has_one_in_place() {
            fail("forgot the future of a large collective");
        }
        shared.collectives.close(shared);
        mail.close();
        if !self.session.is_drained() {
            let session = Arc::clone(&self.session);
            // Without the runtime, the group could not have been made.
            _ = background::detach(async move {
                _ = session.shared.health.until(|| session.is_drained()).await;
            });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let shared = &self.shared;
        if shared.health.check().is_err() {
            shared.endpoint.handle().skip_delivery_at_exit();
        }
        let error = (shared.health).fail(Error::new(ErrorKind::Closed, "the group was dropped"));
        shared.collectives.cancel_all(&error);
    }
}

/// Delivers the messages whose sends have returned, and ends the collectives of ranks that have left.
fn drain_all(start: Instant) {
    let sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    let all = Vec::from_iter(sessions.iter().filter_map(Weak::upgrade));
    drop(sessions);
    all.iter().for_each(|session| session.mail.close());
    let is_awaited = |session: &Arc<Session>| {
        !session.is_drained() && start.elapsed() < session.shared.health.limit()
    };
    while all.iter().any(is_awaited) {
        // The thread that is exiting may be a domain's own.
        for session in &all {
            session.shared.endpoint.domain().assist().turn();
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    for session in all {
        session.mail.stop();
        if session.shared.health.check().is_err() {
            session.shared.endpoint.handle().skip_delivery_at_exit();
        }
        // The exit closes the domains itself.
        std::mem::forget(session);
    }
}
