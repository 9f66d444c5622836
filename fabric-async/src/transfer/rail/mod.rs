//! One stream of a session, and the task that serves it.
//!
//! The source of a chunk either packs its bytes into the stream, or *lends* them for the destination to read by RMA. Either
//! way only the destination's own process writes to its pages, and it then replies.

mod receive;
mod send;

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::task::unconstrained;
use tracing::Instrument;

use super::lease::OpenChunk;
use super::pool::{Site, Unproven};
use super::shared::Shared;
use super::window::Window;
use super::write::Attempt;
use super::{Pages, RailStatus, metrics};
use crate::net::FabricStream;
use crate::{Error, ErrorKind, Result, Revocation, background};

/// How long a chunk may stay unanswered while the pages of another rail wait for that.
const LONGEST_DELAY: Duration = Duration::from_secs(15);

/// A rail's place in its session, which it loses when this is dropped.
pub(super) struct Rail {
    id: u64,
    shared: Arc<Shared>,
    site: Site,
    /// Its stream may have a part of a frame.
    is_writing: AtomicBool,
    /// What the session fails with, if this is its last rail.
    end: Error,
}

/// Ends the rail in order if its task is dropped, as it is when `main` returns just after the session was dropped.
struct Running(Option<(Rail, FabricStream)>);

pub(super) struct RailState {
    pub(super) status: RailStatus,
    window: Window,
    sent: HashMap<u64, Sent>,
    /// The chunks that have come, and whose replies have not been taken for writing.
    unanswered: usize,
    /// Each chunk stays open until its reply is written. A program that exits once it has its pages has then replied.
    replies: Vec<(u64, Result<Option<OpenChunk>>)>,
}

/// A chunk that has had no reply yet.
struct Sent {
    attempt: Attempt,
    at: Instant,
    /// A clone of the attempt, and any staging page, while the peer may be reading them.
    lent: Option<Unproven<(Attempt, Option<Pages>)>>,
}

impl Rail {
    pub(super) const MOST: usize = 64;

    pub(super) fn attach(shared: &Arc<Shared>, stream: &FabricStream) -> Result<Self> {
        let link = stream.link().clone();
        let id = shared.state.update(|state| {
            state.end.clone().map_or(Ok(()), Err)?;
            if state.rails.len() == Self::MOST {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    format!("a session has at most {} rails", Self::MOST),
                ));
            }
            let status = RailStatus {
                link: link.clone(),
                bytes_sent: 0,
                bytes_received: 0,
            };
            let rail = RailState {
                status,
                window: Window::default(),
                sent: HashMap::new(),
                unanswered: 0,
                replies: Vec::new(),
            };
            // Under the lock, so that the first rail stays the first.
            let id = shared.next_id();
            state.rails.insert(id, rail);
            state.has_had_two_rails |= state.rails.len() > 1;
            Ok(id)
        })?;
        let end = Error::new(ErrorKind::Closed, "the session's runtime has shut down");
        Ok(Self {
            id,
            shared: Arc::clone(shared),
            site: Site::new(link),
            is_writing: AtomicBool::new(false),
            end,
        })
    }

    /// Returns once the rail or its session has ended.
    pub(super) async fn run(self, stream: FabricStream) {
        let mut running = Running(Some((self, stream)));
        let (rail, stream) = running.0.as_mut().expect("it was just put there");
        let ended = rail.serve(stream).await;
        let (rail, stream) = running.0.take().expect("only a drop takes it");
        rail.finish(stream, ended);
    }

    /// Returns `Ok` if the peer ends the stream in good order.
    async fn serve(&self, stream: &mut FabricStream) -> Result<()> {
        let link = &self.site.link;
        let span =
            tracing::debug_span!("rail", peer = %link.peer_addr(), transport = %link.transport());
        let (reader, writer) = stream.split();
        let serve = async {
            tokio::select! {
                biased;
                error = self.shared.ended() => Err(error),
                ended = self.receive(reader) => ended,
                error = self.until_it_delays_proof() => Err(error),
                // The reader sees the same error, after what came before it.
                never = self.send(writer).then(|_| pending()) => never,
            }
        };
        serve.instrument(span).await
    }

    fn finish(mut self, stream: FabricStream, ended: Result<()>) {
        let is_closed = self.shared.state.update(|state| {
            state.has_peer_closed |= ended.is_ok();
            state.end.is_some()
        });
        self.end = (ended.clone().err()).unwrap_or_else(|| {
            Error::new(ErrorKind::ConnectionLost, "the peer closed the session")
        });
        match ended {
            Ok(()) => {}
            Err(error) if !is_closed => {
                let (peer, transport) = (stream.link().peer_addr(), stream.transport());
                tracing::warn!(%error, %peer, %transport, "a rail has failed");
                metrics::count_rail_failure();
                stream.reset(error);
            }
            Err(_) if self.is_idle() => self.end_in_order(stream),
            // An orderly end would wait for a frozen peer, and so would the proof.
            Err(error) => stream.reset(error),
        }
    }

    /// Whether it is between two frames, owes no reply, and has lent nothing.
    fn is_idle(&self) -> bool {
        let rail = &self.shared.state.lock().rails[&self.id];
        rail.unanswered == 0
            && rail.sent.values().all(|sent| sent.lent.is_none())
            && !self.is_writing.load(Ordering::Relaxed)
    }

    fn end_in_order(self, mut stream: FabricStream) {
        // The rail that had these may be dead, and an orderly end must mean that the peer has them all.
        let unacknowledged = self.shared.state.lock().control.unacknowledged();
        drop(self);
        let mut ending = Box::pin(async move {
            let mut last = Box::pin(async {
                _ = (stream.write_all(&unacknowledged).await).and(stream.shutdown().await);
                Ok(())
            });
            // A thread that is exiting can have no timer, and hardly ever needs one.
            if (&mut last).now_or_never().is_none()
                && let Err(error) =
                    background::within(LONGEST_DELAY, "room for the end", last).await
            {
                stream.reset(error);
            }
        });
        // The process may be about to exit, and then delivers only what has been written.
        if unconstrained(&mut ending).now_or_never().is_none() {
            _ = background::detach(ending);
        }
    }

    /// The rails of one card share a key. A peer whose program is stuck still sends heartbeats, and must not keep that key open.
    async fn until_it_delays_proof(&self) -> Error {
        let is_late = |sent: &Sent| {
            sent.at.elapsed() > LONGEST_DELAY
                && sent.lent.as_ref().is_some_and(Unproven::delays_proof)
        };
        loop {
            self.shared
                .state
                .until(|state| (!state.rails[&self.id].sent.is_empty()).then_some(()))
                .await;
            tokio::time::sleep(LONGEST_DELAY / 8).await;
            if self.shared.state.lock().rails[&self.id]
                .sent
                .values()
                .any(is_late)
            {
                return Error::new(
                    ErrorKind::TimedOut,
                    "the peer does not answer a chunk, and other pages wait for that",
                );
            }
        }
    }

    fn update<R>(&self, change: impl FnOnce(&mut RailState) -> R) -> R {
        self.shared
            .state
            .update(|state| change(state.rails.get_mut(&self.id).expect("it is attached")))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((rail, stream)) = self.0.take().filter(|(rail, _)| rail.is_idle()) {
            rail.end_in_order(stream);
        }
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        let mut rail = self.shared.state.update(|state| {
            if state
                .rails
                .first_key_value()
                .is_some_and(|(&first, _)| first == self.id)
            {
                state.control.rewind();
            }
            state.rails.remove(&self.id).expect("it is attached")
        });
        // What has landed counts, before the session's end can fail its lease.
        rail.replies.clear();
        let has_no_proof = self.revocation() == Some(Revocation::AfterEndpoints);
        self.shared.state.update(|state| {
            if state.rails.is_empty() {
                state.end(self.end.clone());
            }
            for Sent { attempt, lent, .. } in rail.sent.values() {
                if has_no_proof && lent.is_some() {
                    attempt.job.skip_proof();
                }
                attempt.job.retry(attempt.bytes.clone());
                state.schedule(&attempt.job);
            }
        });
    }
}
