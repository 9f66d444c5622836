//! loom models, which `make test-loom` runs.
//!
//! Each opens a real domain, with its reactor and its thread, on a made-up provider, and loom tries the
//! ways in which their threads can interleave. A lost wake-up shows as a deadlock.

mod handoff;
mod life_cycle;
mod poll_token;
pub(crate) mod provider;
mod sleep;
pub(crate) mod world;

use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};
use loom::thread::JoinHandle;

use self::world::{Timers, World};
use crate::api::{EndpointHandle, EndpointSettings, Peer};
use crate::provider::{Offer, Quirks, Selection};
use crate::{Capabilities, Domain, EndpointKind, Policy, ReceiveBuffers};

/// `LOOM_MAX_PREEMPTIONS` replaces it.
const PREEMPTIONS: usize = 2;
/// Enough for the domain's thread to get from work to its deepest sleep.
const HASTY_SLEEPS: usize = 3;
const STACK_WORDS: usize = 1 << 15;
const MESSAGE: u8 = 7;

/// How a model's domain is set up.
#[derive(Clone, Copy)]
struct Setup {
    policy: Policy,
    spin_window: Duration,
    receives: ReceiveBuffers,
}

/// A domain whose thread is fast asleep, and its endpoint.
struct Fixture {
    domain: Domain,
    endpoint: EndpointHandle,
    peer: Peer,
}

/// A flag to wait for, which is also a waker.
#[derive(Default)]
struct Event {
    is_set: Mutex<bool>,
    changed: Condvar,
}

/// A future that, once it has been polled, is polled again only when it is woken.
struct Task<F> {
    future: Pin<Box<F>>,
    woken: Option<Arc<Event>>,
}

impl Setup {
    /// A waiter spins for about two polls.
    fn spinning() -> Self {
        Self {
            policy: Policy::Adaptive,
            spin_window: world::LOOK,
            receives: ReceiveBuffers::pooled(1, 1),
        }
    }

    fn sleeping() -> Self {
        Self {
            policy: Policy::Sleeping,
            ..Self::spinning()
        }
    }

    /// Runs `model` in each order in which its threads can go on from its call of [`race`].
    fn check(self, model: fn(&Fixture)) {
        // Only its description is real, so it has none of rxm's faults.
        static OFFER: LazyLock<Offer> = LazyLock::new(|| {
            let selection = Selection {
                provider: Some("tcp;ofi_rxm".into()),
                address: Some(Ipv4Addr::LOCALHOST.into()),
                kind: Some(EndpointKind::Reliable),
                capabilities: Some(Capabilities::MSG),
                ..Selection::default()
            };
            selection.choose().unwrap()
        });
        let mut provider = OFFER.provider.clone();
        provider.quirks = Quirks::FLAWLESS;
        crate::runtime::own_runtime().unwrap();

        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(PREEMPTIONS);
        builder.expect_explicit_explore = true;
        let runs = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&runs);
        builder.check(move || {
            counted.fetch_add(1, Ordering::Relaxed);
            World::reset();
            let (provider, info) = (provider.clone(), OFFER.info.duplicate().unwrap());
            spawn(move || self.run(Offer { provider, info }, model));
        });
        let runs = runs.load(Ordering::Relaxed);
        assert!(runs > 1, "nothing raced");
        println!("{}: {runs} orders", std::thread::current().name().unwrap());
    }

    fn run(self, offer: Offer, model: fn(&Fixture)) {
        let builder = Domain::builder().policy(self.policy);
        let domain = builder.spin_window(self.spin_window).open(offer).unwrap();
        let settings = EndpointSettings {
            receives: self.receives,
            ..EndpointSettings::default()
        };
        let (endpoint, _) = EndpointHandle::open(&domain, &settings, None).unwrap();
        // Checking a time limit would keep waking the domain's thread.
        let peer = endpoint
            .insert(&provider::address(2))
            .unwrap()
            .with_timeout(Duration::MAX);
        World::settle();
        let fixture = Fixture {
            domain,
            endpoint,
            peer,
        };
        model(&fixture);
        loom::stop_exploring();
        World::change(|state| state.timers = Timers::Running);
    }
}

/// Ends the part of a model that only sets it up.
fn race(timers: Timers) {
    World::with(|state| (state.timers, state.hasty_sleeps) = (timers, HASTY_SLEEPS));
    loom::explore();
}

pub(crate) fn spawn<T: Send + 'static>(main: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(STACK_WORDS);
    builder.spawn(main).unwrap()
}

/// A peer sends [`MESSAGE`] at some point from now on.
fn spawn_sender() {
    spawn(|| World::change(|state| state.nic.deliver(MESSAGE)));
}

impl Event {
    fn set(&self) {
        *self.is_set.lock().unwrap() = true;
        self.changed.notify_all();
    }

    fn wait(&self) {
        let mut is_set = self.is_set.lock().unwrap();
        while !*is_set {
            is_set = self.changed.wait(is_set).unwrap();
        }
    }
}

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        self.set();
    }
}

impl<F: Future> Task<F> {
    fn new(future: F) -> Self {
        let future = Box::pin(future);
        Self {
            future,
            woken: None,
        }
    }

    /// A task that has been polled once, in vain.
    fn pending(future: F) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending());
        task
    }

    /// Each poll has a new waker.
    fn poll(&mut self) -> Poll<F::Output> {
        let waker = Waker::from(Arc::clone(self.woken.insert(Arc::default())));
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }

    fn is_woken(&self) -> bool {
        (self.woken.iter()).any(|woken| *woken.is_set.lock().unwrap())
    }

    fn finish(mut self) -> F::Output {
        loop {
            if let Some(woken) = &self.woken {
                woken.wait();
                // A spinner wakes itself, and must let the others go on.
                loom::thread::yield_now();
            }
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }
}

fn assert_message(received: crate::Result<Option<crate::Message>>) {
    assert_eq!(*received.unwrap().unwrap(), [MESSAGE]);
}
