//! How futures are woken, seen from beside the domain's lock.

use std::net::Ipv4Addr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::{Domain, EndpointHandle, EndpointSettings, Peer};
use crate::base::error::domain_stopped;
use crate::mem::Span;
use crate::reactor::{Deferred, Reactor, Step};
use crate::runtime::{Locked, postpone_wakes};
use crate::{CompletionLevel, EndpointKind, Filter, Policy};

const DEADLINE: Duration = Duration::from_secs(20);

/// Reports its number when it is woken.
struct Reporter(usize, mpsc::Sender<usize>);

impl Wake for Reporter {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

fn waker(number: usize, wakes: &mpsc::Sender<usize>) -> Waker {
    Arc::new(Reporter(number, wakes.clone())).into()
}

/// An endpoint, and its way to itself.
fn loopback(policy: Policy) -> (EndpointHandle, Peer) {
    let domain = Domain::builder()
        .provider("tcp")
        .address(Ipv4Addr::LOCALHOST)
        .endpoint_kind(EndpointKind::Reliable)
        .policy(policy);
    let (domain, settings) = (domain.build().unwrap(), EndpointSettings::default());
    let (endpoint, address) = EndpointHandle::open(&domain, &settings, None).unwrap();
    let peer = endpoint.insert(&address).unwrap();
    (endpoint, peer)
}

fn poll<F: Future + ?Sized>(future: Pin<&mut F>, waker: &Waker) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(waker))
}

/// Whether the future finishes on another thread while this one holds the domain's lock.
fn finishes_despite(locked: Locked<'_>, future: Pin<&mut (impl Future + Send)>) -> bool {
    let (report, reported) = mpsc::channel();
    std::thread::scope(|scope| {
        let _locked = locked;
        scope.spawn(move || report.send(poll(future, Waker::noop()).is_ready()));
        reported.recv_timeout(DEADLINE) == Ok(true)
    })
}

#[test]
fn a_message_wakes_one_of_many_readers_which_needs_no_lock() {
    let ((endpoint, peer), (wakes, woken)) = (loopback(Policy::Sleeping), mpsc::channel());
    let mut readers = Vec::from_iter((0..100).map(|_| Box::pin(endpoint.recv())));
    for (number, reader) in readers.iter_mut().enumerate() {
        assert!(poll(reader.as_mut(), &waker(number, &wakes)).is_pending());
    }
    // A reader that is slow to come has others woken, so the lock is held from the wake on.
    let mut reactor = endpoint.shared().lock();
    let step = Step::PLAIN_SEND;
    let span = Span::EMPTY;
    let start = Instant::now();
    let mut is_sent = false;
    while !reactor.has_woken() {
        assert!(start.elapsed() < DEADLINE);
        let Reactor { tx, core, .. } = &mut *reactor;
        // SAFETY: the span is empty.
        is_sent =
            is_sent || unsafe { tx.try_inject(core, peer.destination(), &step, span) }.unwrap();
        reactor.progress();
    }
    (reactor.core.waiters.deferred.drain(..)).for_each(Deferred::run);
    assert_eq!(Vec::from_iter(woken.try_iter()), [0]);
    assert!(finishes_despite(reactor, readers[0].as_mut()));
}

#[test]
fn a_woken_transfer_and_a_woken_receive_need_no_lock() {
    let ((endpoint, peer), (wakes, woken)) = (loopback(Policy::Sleeping), mpsc::channel());
    let mut receive = pin!(endpoint.recv_into(Vec::with_capacity(1 << 16), Filter::tag(1)));
    assert!(poll(receive.as_mut(), &waker(0, &wakes)).is_pending());
    let (release, released) = tokio::sync::oneshot::channel();
    let send = peer.send(vec![0; 1 << 16]).tag(1);
    let send = send.after(async { released.await.map_err(|_| domain_stopped()) });
    let mut send = pin!(send.completion(CompletionLevel::Transmitted));
    assert!(poll(send.as_mut(), &waker(1, &wakes)).is_pending());
    release.send(()).unwrap();

    let numbers = [(); 2].map(|()| woken.recv_timeout(DEADLINE).unwrap());
    assert!(numbers == [0, 1] || numbers == [1, 0]);
    assert!(finishes_despite(endpoint.shared().lock(), receive));
    assert!(finishes_despite(endpoint.shared().lock(), send));
}

#[test]
fn postponed_wakes_run_when_the_outermost_guard_goes() {
    let ((endpoint, _), (wakes, woken)) = (loopback(Policy::Sleeping), mpsc::channel());
    let (outer, inner) = (postpone_wakes(), postpone_wakes());
    endpoint.shared().with(|reactor| {
        let ticket = reactor.core.waiters.park(&waker(7, &wakes), false);
        reactor.core.waiters.wake(ticket);
    });
    drop(inner);
    assert!(woken.try_recv().is_err());
    drop(outer);
    assert_eq!(woken.try_recv(), Ok(7));
}

/// Each round keeps the progress thread away, so it must see to the timers itself.
#[test]
fn single_rounds_of_progress_keep_the_time_limits() {
    let (endpoint, peer) = loopback(Policy::Adaptive);
    let send = peer.send(vec![0; 1 << 20]).tag(1);
    let _unreceived = send.timeout(Duration::from_millis(10)).start();
    let (mut reactor, start) = (endpoint.shared().lock(), Instant::now());
    while reactor.stats().pending_transfers > 0 {
        assert!(start.elapsed() < DEADLINE);
        endpoint.shared().progress_once(&mut reactor);
    }
}

/// The holder takes the lock again at once after each long turn, as one that moves bulk data does.
#[test]
fn a_busy_holder_of_the_lock_starves_nobody() {
    const TURN: Duration = Duration::from_millis(1);
    let (endpoint, _) = loopback(Policy::Sleeping);
    let (shared, turns) = (endpoint.shared(), AtomicUsize::new(0));
    let mut waits = std::thread::scope(|threads| {
        let waiter = threads.spawn(|| {
            let wait = |_| {
                let before = turns.load(Ordering::SeqCst);
                while turns.load(Ordering::SeqCst) == before {
                    std::thread::yield_now();
                }
                let start = turns.load(Ordering::SeqCst);
                shared.with(|_| turns.load(Ordering::SeqCst)) - start
            };
            Vec::from_iter((0..41).map(wait))
        });
        let deadline = Instant::now() + DEADLINE;
        while !waiter.is_finished() {
            let (_locked, start) = (shared.lock(), Instant::now());
            turns.fetch_add(1, Ordering::SeqCst);
            while start.elapsed() < TURN && start < deadline {}
        }
        waiter.join().unwrap()
    });
    waits.sort_unstable();
    assert!(waits[waits.len() / 2] <= 1, "turns waited: {waits:?}");
}
