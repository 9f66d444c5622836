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
mod rendezvous;
mod socket;

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Poll, Waker};

use bytes::Bytes;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

use self::fabric::{Doorbell, FabricCarrier};
use self::fetch::Fetch;
pub(super) use self::halves::{Reader, Writer};
pub(super) use self::maintenance::Supports;
pub(super) use self::rendezvous::RendezvousBuffer;
use self::socket::SocketCarrier;
use super::proto::carrier::Carrier;
use super::proto::machine::{Machine, Phase, Side};
use super::proto::{Chunk, Terms};
use crate::{CancelScope, Error, Peer, Result};

pub(super) struct Pipe {
    /// It is held while transfers start, but never around anything that could find a frame. Nor is
    /// a buffer freed or the scope failed under it, since that runs wakers, which may use the stream.
    state: Mutex<State>,
    /// How often each [`Side`] has had news. The halves spin on it without the lock.
    news: [AtomicU32; 3],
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
}

enum Medium {
    Fabric {
        peer: Peer,
        doorbell: Doorbell,
    },
    Socket {
        socket: Arc<TcpStream>,
        frame_size: usize,
        is_backlogged: Arc<Notify>,
    },
}

impl Pipe {
    /// A pipe that sends to `peer`. Its owner must pass it the frames that come.
    pub(super) fn over_fabric(own: &Terms, theirs: &Terms, peer: Peer) -> Arc<Self> {
        // The stream knows better than its endpoint whether anything is left to deliver.
        fabric_rt::internal::endpoint_of(&peer).skip_delivery_at_exit();
        let doorbell = Doorbell::default();
        let carrier = FabricCarrier::new(peer.clone(), own, theirs, &doorbell);
        Self::new(own, theirs, carrier, Medium::Fabric { peer, doorbell })
    }

    /// A pipe on a socket of the background runtime, which it reads itself.
    pub(super) fn over_socket(own: &Terms, theirs: &Terms, socket: TcpStream) -> Arc<Self> {
        let (socket, is_backlogged) = (Arc::new(socket), Arc::new(Notify::new()));
        let carrier =
            SocketCarrier::new(Arc::clone(&socket), own.window, Arc::clone(&is_backlogged));
        let medium = Medium::Socket {
            socket,
            frame_size: own.frame_size as usize,
            is_backlogged,
        };
        Self::new(own, theirs, carrier, medium)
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

    fn new(
        own: &Terms,
        theirs: &Terms,
        carrier: impl Carrier + 'static,
        medium: Medium,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                machine: Machine::new(own, theirs, Box::new(carrier)),
                wakers: Default::default(),
                rendezvous_buffers: VecDeque::new(),
                rendezvous_announced_at: 0,
                prefetched: VecDeque::new(),
                is_fetching: false,
                unfinished: None,
                phase: Phase::Open,
                halves: 2,
            }),
            news: Default::default(),
            has_unread: AtomicBool::new(false),
            phase: watch::Sender::new(Phase::Open),
            medium,
            scope: OnceLock::new(),
        })
    }

    /// Ends the stream for both halves, and goes on delivering what was written.
    fn close(&self) {
        let has_unread = self.has_unread.load(Ordering::Relaxed);
        let (unannounced, _unread) = self.update(|state| {
            let unannounced = state.take_unannounced_rendezvous();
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

    /// Runs `change` under the lock, and what follows from it afterwards.
    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        // Starting a transfer can run wakers, and that of the frames' handler takes this lock.
        let _postponed = crate::process::postpone_wakes();
        let mut state = self.lock();
        let output = change(&mut state);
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
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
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
