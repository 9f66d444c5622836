//! An operation completes while its future is being dropped, or polled with another waker.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use super::world::{Timers, World};
use super::{Event, Fixture, MESSAGE, Setup, Task, race, spawn, spawn_sender};
use crate::{Domain, ErrorKind, Filter, ReceiveBuffers};

/// A buffer that is too large to inject, and checks the moment of its release.
pub(super) struct CheckedBuffer {
    domain: Domain,
    released: Arc<Event>,
}

impl CheckedBuffer {
    pub(super) fn on(fixture: &Fixture) -> (Bytes, Arc<Event>) {
        let released = Arc::new(Event::default());
        let buffer = Self {
            domain: fixture.domain.clone(),
            released: Arc::clone(&released),
        };
        (Bytes::from_owner(buffer), released)
    }
}

impl AsRef<[u8]> for CheckedBuffer {
    fn as_ref(&self) -> &[u8] {
        &[0; 1 << 16]
    }
}

impl Drop for CheckedBuffer {
    fn drop(&mut self) {
        assert!(
            World::with(|state| state.nic.lent.is_empty()),
            "the provider has it"
        );
        // A destructor may call the library, so it must not run under the lock.
        drop(self.domain.shared().lock());
        self.released.set();
    }
}

pub(super) fn spawn_completer() {
    spawn(|| World::change(|state| state.nic.complete_send()));
}

#[test]
fn a_dropped_sends_buffer_is_released_after_its_completion() {
    Setup::sleeping().check(|fixture| {
        let (buffer, released) = CheckedBuffer::on(fixture);
        let send = Task::pending(fixture.peer.send(buffer));
        race(Timers::Running);
        spawn_completer();
        drop(send);
        released.wait();
    });
}

#[test]
fn a_completion_wakes_the_latest_waker() {
    Setup::sleeping().check(|fixture| {
        let mut send = Task::pending(fixture.peer.send(CheckedBuffer::on(fixture).0));
        race(Timers::Running);
        spawn_completer();
        match send.poll() {
            Poll::Ready(sent) => sent.unwrap(),
            Poll::Pending => send.finish().unwrap(),
        };
    });
}

#[test]
fn a_dropped_receives_message_goes_to_the_next() {
    let setup = Setup {
        receives: ReceiveBuffers::caller_posted(),
        ..Setup::sleeping()
    };
    setup.check(|fixture| {
        let receive = || (fixture.endpoint).recv_into(Vec::with_capacity(1), Filter::untagged());
        let dropped = Task::pending(receive());
        race(Timers::Running);
        spawn_sender();
        drop(dropped);
        let received = Task::new(receive()).finish().unwrap().unwrap();
        assert_eq!(*received.buffer(), [MESSAGE]);
    });
}

/// The domain's thread may be held up between its look at the clock and its taking of the lock.
#[test]
fn a_time_limit_never_runs_out_early() {
    const LIMIT: Duration = Duration::from_millis(50);
    Setup::sleeping().check(|fixture| {
        World::pass(LIMIT);
        race(Timers::Running);
        fixture.domain.rouse();
        World::pass(LIMIT);
        let start = World::now();
        let send = Task::new(fixture.peer.send(vec![0; 1 << 16]).timeout(LIMIT));
        assert_eq!(send.finish().unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(World::now() - start >= LIMIT);
    });
}
