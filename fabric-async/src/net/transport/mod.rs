//! Runs a stream's [`Machine`] over a libfabric peer or a socket.
//!
//! A [`Pipe`] shares the machine between the two halves, whoever finds the frames, and a background task
//! that keeps the time.

pub(super) mod exit;
mod fabric;
mod fetch;
mod halves;
mod maintenance;
pub(super) mod plain;
mod readiness;
mod relay;
mod rendezvous;
mod socket;
mod watcher;

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fabric_rt::internal;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

use self::fabric::{Doorbell, FabricCarrier};
use self::fetch::Fetch;
pub(super) use self::halves::{Reader, Writer};
pub(super) use self::maintenance::Supports;
pub(super) use self::rendezvous::RendezvousBuffer;
use self::socket::{Socket, SocketCarrier};
use super::metrics::Totals;
use super::proto::carrier::Carrier;
use super::proto::machine::{Machine, Phase, Side};
use super::proto::{Chunk, Terms};
use super::tunnel::Tunnel;
use crate::{Assist, CancelScope, Error, Peer, Result};

pub(super) struct Pipe {
    /// It is held while transfers start, but never around anything that could find a frame. Nor is
    /// a buffer freed or the scope failed under it, since that runs wakers, which may use the stream.
    state: Mutex<State>,
    /// How often each [`Side`] has had news. The halves spin on it without the lock.
    news: [AtomicU32; 3],
    /// Wakes those who await readiness, once there have been any.
    has_news: Notify,
    is_observed: AtomicBool,
    /// The reader has taken bytes from the machine that its program has not read.
    has_unread: AtomicBool,
    phase: watch::Sender<Phase>,
    medium: Medium,
    /// That of the stream's `Link`, whose RMA fails with the stream.
    scope: OnceLock<CancelScope>,
}

struct State {
    machine: Machine,
    wakers: [Option<Waker>; 3],
    rendezvous_buffers: VecDeque<RendezvousBuffer>,
    /// How many bytes will have been written once the peer can know of the latest rendezvous buffer.
    rendezvous_announced_at: u64,
    /// A closing peer's rendezvous buffers, read before the program asked for them.
    prefetched: VecDeque<Bytes>,
    /// The reader or the background task is reading a rendezvous buffer. They are returned in order.
    is_fetching: bool,
    /// The reader's read between two of its polls. The next poll may never come.
    unfinished: Option<Fetch>,
    phase: Phase,
    halves: u8,
    /// For how long writers have had no credit, and since when they have had none now.
    credit_wait: (Duration, Option<Instant>),
}

enum Medium {
    Fabric {
        peer: Peer,
        doorbell: Doorbell,
    },
    Socket {
        socket: Arc<Socket>,
        /// `None` if the peer is too old for one.
        tunnel: Option<Arc<Tunnel>>,
    },
}

impl Pipe {
    /// A pipe that sends to `peer`. Its owner must pass it the frames that come.
    pub(super) fn over_fabric(own: &Terms, theirs: &Terms, peer: Peer) -> Arc<Self> {
        // The stream knows better than its endpoint whether anything is left to deliver.
        internal::endpoint_of(&peer).skip_delivery_at_exit();
        let doorbell = Doorbell::default();
        let carrier = FabricCarrier::new(peer.clone(), own, theirs, &doorbell);
        Self::new(
            Machine::new(own, theirs, Box::new(carrier)),
            Medium::Fabric { peer, doorbell },
        )
    }

    /// A pipe on a socket, which it reads itself.
    pub(super) fn over_socket(own: &Terms, theirs: &Terms, socket: TcpStream) -> Result<Arc<Self>> {
        let socket = Arc::new(Socket::new(
            socket.into_std()?.into(),
            own.frame_size as usize,
        ));
        let carrier = SocketCarrier::new(Arc::clone(&socket), own.window);
        let machine = Machine::new(own, theirs, Box::new(carrier));
        let tunnel = machine.has_tunnel().then(Arc::default);
        Ok(Self::new(machine, Medium::Socket { socket, tunnel }))
    }

    pub(super) fn tunnel(&self) -> Option<&Arc<Tunnel>> {
        match &self.medium {
            Medium::Socket { tunnel, .. } => tunnel.as_ref(),
            Medium::Fabric { .. } => None,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.lock().machine.failure().is_some()
    }

    #[inline]
    pub(super) fn receive(&self, frame: Chunk) {
        self.update(|state| state.machine.receive(frame));
    }

    /// Fails the stream, and tells the peer why.
    pub(super) fn abort(&self, error: Error) {
        self.update(|state| state.machine.abort(error));
    }

    /// Fails the stream because its carrier has ended.
    pub(super) fn fail(&self, error: Error) {
        self.update(|state| state.machine.fail(error));
    }

    /// Proves that frames pass in both directions. The peer's pipe must exist.
    pub(super) async fn probe(&self) -> Result<()> {
        self.update(|state| state.machine.probe());
        let _ = self.leave_to_others();
        std::future::poll_fn(|cx| {
            let mut state = self.lock();
            state.machine.check_writable()?;
            if state.machine.keep_alive.has_ever_heard {
                return Poll::Ready(Ok(()));
            }
            for side in [Side::Reader, Side::Writer] {
                state.wakers[side as usize] = Some(cx.waker().clone());
            }
            Poll::Pending
        })
        .await
    }

    fn new(machine: Machine, medium: Medium) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                machine,
                wakers: Default::default(),
                rendezvous_buffers: VecDeque::new(),
                rendezvous_announced_at: 0,
                prefetched: VecDeque::new(),
                is_fetching: false,
                unfinished: None,
                phase: Phase::Open,
                halves: 2,
                credit_wait: Default::default(),
            }),
            news: Default::default(),
            has_news: Notify::new(),
            is_observed: AtomicBool::new(false),
            has_unread: AtomicBool::new(false),
            phase: watch::Sender::new(Phase::Open),
            medium,
            scope: OnceLock::new(),
        })
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.lock().machine.failure().cloned()
    }

    /// Ends the stream for both halves, and goes on delivering what was written.
    fn close(&self) {
        let has_unread = self.has_unread.load(Ordering::Relaxed);
        let (unannounced, _unread) = self.update(|state| {
            let unannounced = state.take_unannounced_rendezvous();
            if self.tunnel().is_some_and(|tunnel| tunnel.is_open()) {
                state.machine.hold_close();
            }
            (state.machine).close(
                has_unread,
                state
                    .rendezvous_buffers
                    .iter()
                    .map(RendezvousBuffer::remote),
            );
            let prefetched = std::mem::take(&mut state.prefetched);
            (unannounced, (prefetched, state.unfinished.take()))
        });
        unannounced.into_iter().for_each(RendezvousBuffer::release);
    }

    /// Waits, in the background task, until `attempt` succeeds.
    async fn until<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        std::future::poll_fn(|cx| {
            self.update(|state| {
                let output = attempt(state);
                if output.is_none() {
                    state.wakers[Side::Task as usize] = Some(cx.waker().clone());
                }
                output.map_or(Poll::Pending, Poll::Ready)
            })
        })
        .await
    }

    fn assist(&self) -> Option<Assist> {
        match &self.medium {
            Medium::Fabric { peer, .. } => Some(internal::assist_with_watcher(peer.domain())),
            Medium::Socket { .. } => None,
        }
    }

    /// Bytes are waiting for the peer's answer, and the writer's runtime may be about to block.
    fn dismiss_watcher(&self) {
        match &self.medium {
            Medium::Fabric { peer, .. } => internal::dismiss_watcher(peer.domain()),
            Medium::Socket { socket, .. } => socket.dismiss_watcher(),
        }
    }

    #[inline]
    fn look_or_enlist<T>(
        &self,
        cx: &Context<'_>,
        side: Side,
        attempt: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let (outcome, _old_waker) = self.update(|state| match attempt(state) {
            Some(output) => (Poll::Ready(output), None),
            None => (
                Poll::Pending,
                state.wakers[side as usize].replace(cx.waker().clone()),
            ),
        });
        outcome
    }

    /// Awaits the oldest send if too many are unfinished, and says whether there was such a one. The carrier has
    /// the send between polls, since it may need the frame again.
    #[cold]
    fn poll_congestion(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let Some(mut sending) = self.update(|state| state.machine.carrier()?.take_overdue()) else {
            return Poll::Ready(false);
        };
        let sent = sending.poll(cx);
        let is_over = sent.is_ready();
        self.update(|state| {
            state.machine.news[Side::Writer as usize] |= is_over;
            (state.machine).use_carrier(|carrier| carrier.return_overdue(sending, sent))
        });
        if is_over {
            Poll::Ready(true)
        } else {
            Poll::Pending
        }
    }

    /// Runs `change` under the lock, and what follows from it afterwards.
    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        // Starting a transfer can run wakers, and that of the frames' handler takes this lock.
        let _postponed = crate::process::postpone_wakes();
        let mut state = self.lock();
        let output = change(&mut state);
        state.time_credit_wait();
        let _spent = state.machine.carrier().and_then(Carrier::take_spent);
        if state.machine.news != [false; 3] || state.machine.phase() != state.phase {
            self.announce(state);
        } else {
            drop(state);
        }
        output
    }

    fn announce(&self, mut state: MutexGuard<'_, State>) {
        let wakers = [Side::Reader, Side::Writer, Side::Task].map(|side| {
            let has_news = std::mem::take(&mut state.machine.news[side as usize]);
            has_news.then(|| {
                // Only the lock's holder writes it.
                let count = &self.news[side as usize];
                count.store(
                    count.load(Ordering::Relaxed).wrapping_add(1),
                    Ordering::Relaxed,
                );
                state.wakers[side as usize].take()
            })?
        });
        let returned =
            (state.rendezvous_buffers.len()).saturating_sub(state.machine.flow.rendezvous_out());
        let returned =
            (returned > 0).then(|| Vec::from_iter(state.rendezvous_buffers.drain(..returned)));
        let phase = state.machine.phase();
        let mut failure = None;
        if std::mem::replace(&mut state.phase, phase) != phase {
            self.phase.send_replace(phase);
            failure = state.machine.failure().cloned();
        }
        drop(state);
        if let (Some(scope), Some(error)) = (self.scope.get(), failure) {
            scope.fail(error);
        }
        returned
            .into_iter()
            .flatten()
            .for_each(RendezvousBuffer::release);
        // A waker's panic must not end the handler that brings the frames, perhaps of many streams.
        for waker in wakers.into_iter().flatten() {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        if self.is_observed.load(Ordering::Relaxed) {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| self.has_news.notify_waiters()));
        }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Follows whatever takes or returns credit.
    #[inline]
    fn time_credit_wait(&mut self) {
        if cfg!(feature = "metrics") {
            match (&mut self.credit_wait, self.machine.flow.credit()) {
                ((_, since @ None), 0) => *since = Some(Instant::now()),
                ((total, since @ Some(_)), 1..) => {
                    *total += since.take().map_or(Duration::ZERO, |since| since.elapsed())
                }
                _ => {}
            }
        }
    }

    fn totals(&self) -> Totals {
        let (total, since) = self.credit_wait;
        Totals {
            bytes_written: self.machine.flow.issued().bytes,
            bytes_read: self.machine.flow.bytes_consumed(),
            credit_wait: total + since.map_or(Duration::ZERO, |since| since.elapsed()),
        }
    }

    /// The rendezvous buffer of a send that was cancelled before the peer could learn of it. It would never
    /// be returned.
    fn take_unannounced_rendezvous(&mut self) -> Option<RendezvousBuffer> {
        let flow = &mut self.machine.flow;
        if flow.issued().bytes >= std::mem::take(&mut self.rendezvous_announced_at) {
            return None;
        }
        self.rendezvous_buffers
            .pop_back()
            .inspect(|_| flow.cancel_rendezvous())
    }
}
