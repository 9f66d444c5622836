//! The background task of a stream: heartbeats, time limits, its socket, and the clearing up.

use std::future::pending;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::CancelScope;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::socket::read_frames;
use super::{Medium, Pipe, Reader, Writer, exit, halves};
use crate::net::proto::machine::{Phase, Progress};
use crate::{Domain, Error, ErrorKind, Result, background};

/// How long frames may pause, once their sender is known to be gone, before no more are expected.
const LAST_FRAMES: Duration = Duration::from_millis(400);
/// The pause is measured in this many steps, so that it counts from about the last frame.
const STEPS: u32 = 8;
/// The first and the longest pause before a stream that can lose frames checks for progress.
const FIRST_CHECK: Duration = Duration::from_millis(50);
const LAST_CHECK: Duration = Duration::from_secs(2);

/// What a stream needs for as long as it runs.
pub(crate) struct Supports<F> {
    /// Beside a fabric: its end shows that the peer has died, and a byte on it that frames have come.
    pub(crate) socket: Option<TcpStream>,
    /// How long a dropped stream goes on delivering.
    pub(crate) linger: Duration,
    /// It is failed when the stream fails or has ended.
    pub(crate) scope: Option<CancelScope>,
    /// Owns what brings the frames, and is run once the stream is over to give that up.
    pub(crate) release: F,
}

impl Pipe {
    /// Starts the background task, and gives the halves.
    pub(crate) fn start(
        self: Arc<Self>,
        supports: Supports<impl Future<Output = ()> + Send + 'static>,
    ) -> Result<(Reader, Writer)> {
        let Supports {
            socket,
            linger,
            scope,
            release,
        } = supports;
        let socket = socket.map(Arc::new);
        if let (Medium::Fabric { doorbell, .. }, Some(socket)) = (&self.medium, &socket) {
            let _ = doorbell.set(Arc::clone(socket));
        }
        if let Some(scope) = &scope {
            let _ = self.scope.set(scope.clone());
        }
        let halves = halves::split(&self);
        let delivery = exit::Delivery::new(linger);
        background::detach(async move {
            tokio::select! {
                () = self.follow_phases(linger) => {}
                () = self.keep_time() => {}
                () = self.serve_socket(socket) => {}
                () = self.watch_for_losses() => {}
                () = self.prefetch() => {}
                () = self.deliver_at_exit(delivery) => {}
            }
            self.clear_up();
            drop(self);
            release.await;
            if let Some(scope) = scope {
                scope.fail(Error::new(
                    ErrorKind::ConnectionLost,
                    "the stream has ended",
                ));
            }
        })?;
        Ok(halves)
    }

    /// Returns once the stream is over.
    async fn follow_phases(&self, linger: Duration) {
        let (mut phases, mut quiet_steps) = (self.phase.subscribe(), 0);
        loop {
            let phase = *phases.borrow_and_update();
            let frames = || self.lock().machine.flow.frames_received();
            let limit = match phase {
                Phase::Open => Duration::MAX,
                Phase::Lingering => linger,
                Phase::Draining => LAST_FRAMES / STEPS,
                Phase::Over => return,
            };
            let before = frames();
            tokio::select! {
                _ = phases.changed() => {}
                () = sleep(limit) => match phase {
                    Phase::Lingering => self.update(|state| {
                        state.machine.time_out("the peer did not take what was written", linger)
                    }),
                    Phase::Draining if frames() != before => quiet_steps = 0,
                    Phase::Draining if quiet_steps + 1 < STEPS => quiet_steps += 1,
                    Phase::Draining => {
                        self.update(|state| state.machine.stop_draining())
                    }
                    _ => {}
                }
            }
        }
    }

    async fn keep_time(&self) {
        /// All streams tick together, so that a thousand wake their domain no more often than one.
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let period = self.lock().machine.keep_alive.period;
        loop {
            let (epoch, now) = (*EPOCH, Instant::now());
            let into_period = (now - epoch).as_nanos() % period.as_nanos();
            sleep_until(now + period - Duration::from_nanos(into_period as u64)).await;
            // The domain's thread may be held up by a task, with the peer's heartbeats unread.
            let is_overdue = self.lock().machine.keep_alive.is_overdue();
            if is_overdue {
                self.rouse();
            }
            self.update(|state| state.machine.tick());
        }
    }

    /// Never returns.
    async fn watch_for_losses(&self) {
        loop {
            self.until(|state| state.machine.is_timer_running().then_some(()))
                .await;
            let mut pause = FIRST_CHECK;
            loop {
                sleep(pause).await;
                pause = match self.update(|state| state.machine.check_progress()) {
                    Progress::Done => break,
                    Progress::Made => FIRST_CHECK,
                    Progress::Stalled => (pause * 2).min(LAST_CHECK),
                };
            }
        }
    }

    /// Reads the domain's queues, in case its thread does not.
    pub(super) fn rouse(&self) {
        if let Medium::Fabric { peer, .. } = &self.medium {
            peer.domain().rouse();
        }
    }

    /// Never returns.
    async fn serve_socket(&self, beside: Option<Arc<TcpStream>>) {
        match (&self.medium, beside) {
            (Medium::Fabric { peer, .. }, Some(socket)) => {
                let error = answer_doorbell(&socket, peer.domain()).await;
                self.update(|state| state.machine.mute(error));
            }
            (Medium::Fabric { .. }, None) => {}
            (
                Medium::Socket {
                    socket,
                    frame_size,
                    is_backlogged,
                },
                _,
            ) => {
                let frames = read_frames(socket, *frame_size, |frame| self.receive(frame));
                tokio::select! {
                    Err(error) = frames => self.abort(error),
                    () = self.write_backlog(socket, is_backlogged) => {}
                }
            }
        }
        pending().await
    }

    async fn write_backlog(&self, socket: &TcpStream, is_backlogged: &Notify) {
        loop {
            is_backlogged.notified().await;
            // An error shows again in the write.
            let _ = socket.writable().await;
            self.update(|state| state.machine.use_carrier(|carrier| carrier.tidy()));
        }
    }

    fn clear_up(&self) {
        let mut state = self.lock();
        let (carrier, is_peer_gone) = (state.machine.take_carrier(), state.machine.is_peer_gone());
        let failure = state.machine.failure().cloned();
        drop(state);
        // It may have failed before it had a scope.
        if let (Some(scope), Some(error)) = (self.scope.get(), &failure) {
            scope.fail(error.clone());
        }
        let kind = failure.as_ref().map(Error::kind);
        match (failure, kind) {
            (Some(error), Some(ErrorKind::InvalidData)) => {
                tracing::warn!(%error, "closed a stream")
            }
            (Some(error), _) => tracing::debug!(%error, "a stream failed"),
            (None, _) => {}
        }
        // A peer that is still there must get the last frame, which may be queued and tell it why.
        if let Some(carrier) = carrier.filter(|_| !is_peer_gone) {
            carrier.detach();
        }
        // The halves may keep the socket itself for a long time yet.
        let socket = match &self.medium {
            Medium::Fabric { doorbell, .. } => doorbell.get(),
            Medium::Socket { socket, .. } => Some(socket),
        };
        if let Some(socket) = socket {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        }
    }
}

/// Wakes the domain for each byte that comes, and says why no more will.
async fn answer_doorbell(socket: &TcpStream, domain: &Domain) -> Error {
    loop {
        let rung = socket
            .readable()
            .await
            .and_then(|()| socket.try_read(&mut [0; 64]));
        match rung {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(1..) => domain.rouse(),
            Ok(0) | Err(_) => {
                domain.rouse();
                let cause = "the peer went away without closing the stream";
                return Error::new(ErrorKind::ConnectionLost, cause);
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}
