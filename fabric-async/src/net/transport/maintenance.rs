//! The background task of a stream: heartbeats, time limits, its socket, and the clearing up.

use std::future::pending;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::relay::Relaying;
use super::{Medium, Pipe, Reader, Writer, exit, halves};
use crate::net::metrics::{self, OpenStream};
use crate::net::proto::machine::{Phase, Progress};
use crate::{CancelScope, Domain, Error, ErrorKind, Result, background};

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
    pub(crate) open: OpenStream,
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
            mut open,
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
            let mut relay = None;
            tokio::select! {
                () = self.follow_phases(linger) => {}
                () = self.keep_time(&mut open) => {}
                () = self.serve_socket(socket) => {}
                () = self.serve_tunnel(&mut relay) => {}
                () = self.watch_for_losses() => {}
                () = self.prefetch() => {}
                () = self.deliver_at_exit(delivery) => {}
            }
            if let Some(tunnel) = self.tunnel().filter(|_| self.failure().is_none()) {
                let _ = timeout(linger, self.drain_tunnel(tunnel, &mut relay)).await;
            }
            self.clear_up();
            open.report(self.lock().totals());
            drop((self, open, relay));
            release.await;
            if let Some(scope) = scope {
                scope.fail(ended());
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

    async fn keep_time(&self, open: &mut OpenStream) {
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
            let (has_timed_out, totals) = self.update(|state| {
                let was_alive = state.machine.failure().is_none();
                state.machine.tick();
                (
                    was_alive && state.machine.failure().is_some(),
                    state.totals(),
                )
            });
            if has_timed_out {
                metrics::count_keep_alive_failure();
            }
            open.report(totals);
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

    /// Has frames read, in case the thread that should do that is held up.
    pub(super) fn rouse(&self) {
        match &self.medium {
            Medium::Fabric { peer, .. } => peer.domain().rouse(),
            Medium::Socket { socket, .. } => socket.dismiss_watcher(),
        }
    }

    /// Never returns.
    async fn serve_socket(self: &Arc<Self>, beside: Option<Arc<TcpStream>>) {
        match (&self.medium, beside) {
            (Medium::Fabric { peer, .. }, Some(socket)) => {
                let error = answer_doorbell(&socket, peer.domain()).await;
                self.update(|state| state.machine.mute(error));
            }
            (Medium::Fabric { .. }, None) => {}
            (Medium::Socket { socket, .. }, _) => {
                let Err(error) = self.run_socket(socket).await;
                self.abort(error);
            }
        }
        pending().await
    }

    /// Never returns.
    async fn serve_tunnel(&self, relay: &mut Option<Relaying>) {
        if let Some(tunnel) = self.tunnel() {
            let Err(error) = self.run_tunnel(tunnel, relay).await;
            self.abort(error);
        }
        pending().await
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
        if let Some(tunnel) = self.tunnel() {
            tunnel.close(failure.clone().unwrap_or_else(ended));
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
            Medium::Fabric { doorbell, .. } => doorbell.get().map(AsFd::as_fd),
            Medium::Socket { socket, .. } => Some(socket.file.as_fd()),
        };
        if let Some(socket) = socket {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        }
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::ConnectionLost, "the stream has ended")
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
