//! Takes a listener's TCP connections, and runs a bounded number of handshakes side by side.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::backlog::Backlog;
use super::handshake::Server;
use super::metrics;
use super::transport::exit;
use crate::ErrorKind;

/// How long a client keeps its place once others are waiting for it: one that has not greeted us, which
/// a real one does at once, and one that has.
const GRACE_IF_SILENT: Duration = Duration::from_millis(100);
const GRACE_IF_GREETED: Duration = Duration::from_secs(10);
/// The pause after `accept` fails, as it does while descriptors have run out.
const PAUSE: Duration = Duration::from_millis(50);

/// The listening socket. Taking it out frees the port at once, which ending a task does not.
pub(super) struct Listening {
    socket: Mutex<Option<TcpListener>>,
    /// We made it. One that we were given may be shared with a supervisor or a successor, and must go on listening.
    is_own: bool,
}

pub(super) struct Acceptor {
    server: Arc<Server>,
    places: Arc<Semaphore>,
    backlog: Arc<Backlog>,
    handshakes: JoinSet<()>,
    unfinished: HashMap<Id, Handshake>,
}

struct Handshake {
    address: SocketAddr,
    since: Instant,
    has_greeted: Arc<AtomicBool>,
    handshake: AbortHandle,
}

impl Listening {
    pub(super) fn new(socket: TcpListener, is_own: bool) -> Self {
        let socket = Mutex::new(Some(socket));
        Self { socket, is_own }
    }

    /// Frees our own port, even if a forked child has a copy of the socket.
    pub(super) fn stop(&self) {
        if let Some(listener) = self.socket().take().filter(|_| self.is_own) {
            let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        }
    }

    fn socket(&self) -> MutexGuard<'_, Option<TcpListener>> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Acceptor {
    pub(super) fn new(server: Server, places: usize, backlog: Arc<Backlog>) -> Self {
        Self {
            server: Arc::new(server),
            places: Arc::new(Semaphore::new(places.clamp(1, Semaphore::MAX_PERMITS))),
            backlog,
            handshakes: JoinSet::new(),
            unfinished: HashMap::new(),
        }
    }

    pub(super) async fn run(mut self, listening: Arc<Listening>) {
        loop {
            let accepted = poll_fn(|cx| match &*listening.socket() {
                Some(listener) => listener.poll_accept(cx),
                None => Poll::Pending,
            });
            let accepted = tokio::select! {
                accepted = accepted => accepted,
                () = exit::begun() => {
                    // Delivery may take a while, in which a successor should have the port.
                    listening.stop();
                    return exit::overdue().await;
                }
            };
            match accepted {
                Ok((socket, address)) => {
                    let place = self.find_place().await;
                    self.begin(socket, address, place);
                }
                Err(error) => {
                    tracing::warn!(%error, "a TCP connection could not be accepted");
                    if let Some((id, _)) = self
                        .most_overdue()
                        .filter(|(_, due)| *due <= Instant::now())
                    {
                        self.evict(id);
                    }
                    sleep(PAUSE).await;
                }
            }
        }
    }

    async fn find_place(&mut self) -> OwnedSemaphorePermit {
        self.forget_finished();
        let mut place = std::pin::pin!(Arc::clone(&self.places).acquire_owned());
        let mut overdue = (self.places.available_permits() == 0)
            .then(|| self.most_overdue())
            .flatten();
        while let Some((_, due)) = overdue {
            tokio::select! {
                biased;
                Ok(place) = &mut place => return place,
                () = sleep_until(due) => {}
            }
            // It may have greeted us or finished meanwhile.
            overdue = self.most_overdue();
            if let Some((id, _)) = overdue.take_if(|(_, due)| *due <= Instant::now()) {
                self.evict(id);
            }
        }
        place.await.expect("the semaphore is never closed")
    }

    fn begin(&mut self, socket: TcpStream, address: SocketAddr, place: OwnedSemaphorePermit) {
        let has_greeted = Arc::new(AtomicBool::new(false));
        let (server, backlog, greeted) = (
            Arc::clone(&self.server),
            Arc::clone(&self.backlog),
            Arc::clone(&has_greeted),
        );
        let handshake = self.handshakes.spawn(async move {
            match server
                .handshake(socket, || greeted.store(true, Ordering::Relaxed))
                .instrument(tracing::debug_span!("handshake", peer = %address))
                .await
            {
                Ok(arrival) => {
                    arrival.set_waiting(true);
                    backlog.push((arrival, place));
                }
                // Health checks and cancelled clients do this all day.
                Err(error) if error.kind() == ErrorKind::ConnectionLost => {
                    tracing::debug!(peer = %address, %error, "a handshake failed")
                }
                Err(error) => {
                    metrics::count_failed_handshake("server");
                    tracing::warn!(peer = %address, %error, "a handshake failed")
                }
            }
        });
        let client = Handshake {
            address,
            since: Instant::now(),
            has_greeted,
            handshake,
        };
        self.unfinished.insert(client.handshake.id(), client);
    }

    /// The handshake that is first to lose its place, and from when on.
    fn most_overdue(&mut self) -> Option<(Id, Instant)> {
        self.forget_finished();
        let due = |client: &Handshake| match client.has_greeted.load(Ordering::Relaxed) {
            true => client.since + GRACE_IF_GREETED,
            false => client.since + GRACE_IF_SILENT,
        };
        let dues = self
            .unfinished
            .iter()
            .map(|(id, client)| (*id, due(client)));
        dues.min_by_key(|(_, due)| *due)
    }

    fn evict(&mut self, id: Id) {
        if let Some(client) = self.unfinished.remove(&id) {
            tracing::warn!(peer = %client.address, "dropped a slow handshake, to make room for another");
            client.handshake.abort();
        }
    }

    fn forget_finished(&mut self) {
        while let Some(ended) = self.handshakes.try_join_next_with_id() {
            self.unfinished
                .remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.backlog.close();
    }
}
