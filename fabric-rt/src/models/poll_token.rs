//! The reactor passes between waiters and the domain's thread.

use std::time::Duration;

use futures_core::Stream;

use super::world::Timers;
use super::{Fixture, Setup, Task, assert_message, race, spawn, spawn_sender};
use crate::{Message, Result};

/// Whoever has the poll token keeps it.
fn long_spin() -> Setup {
    Setup {
        spin_window: Duration::from_secs(1),
        ..Setup::spinning()
    }
}

/// A receive that can move to another thread.
fn next_message(fixture: &Fixture) -> impl Future<Output = Option<Result<Message>>> + Send + use<> {
    let mut messages = Box::pin(fixture.endpoint.messages());
    std::future::poll_fn(move |cx| messages.as_mut().poll_next(cx))
}

#[test]
fn a_spinner_that_gives_up_hands_back_with_no_timer() {
    Setup::spinning().check(|fixture| {
        race(Timers::Stopped);
        spawn_sender();
        assert_message(Task::new(fixture.endpoint.recv()).finish());
    });
}

/// Spinning disarms the descriptor on which the domain's thread has just gone to sleep.
#[test]
fn a_spinner_that_gives_up_has_the_descriptor_armed_again() {
    Setup::spinning().check(|fixture| {
        race(Timers::Stopped);
        fixture.domain.rouse();
        let mut receive = Task::pending(fixture.endpoint.recv());
        while receive.is_woken() {
            assert!(receive.poll().is_pending());
        }
        spawn_sender();
        assert_message(receive.finish());
    });
}

#[test]
fn a_spinner_that_is_dropped_hands_on_with_no_timer() {
    long_spin().check(|fixture| {
        let spinner = Task::pending(next_message(fixture));
        let standby = Task::pending(fixture.endpoint.recv());
        race(Timers::Stopped);
        drop(spinner);
        spawn_sender();
        assert_message(standby.finish());
    });
}

#[test]
fn a_successor_that_is_dropped_hands_on_with_no_timer() {
    long_spin().check(|fixture| {
        let spinner = Task::pending(fixture.endpoint.recv());
        let standby = Task::pending(fixture.endpoint.recv());
        let successor = Task::pending(next_message(fixture));
        race(Timers::Stopped);
        let dropping = spawn(move || drop(successor));
        drop(spinner);
        dropping.join().unwrap();
        spawn_sender();
        assert_message(standby.finish());
    });
}

#[test]
fn a_spinner_that_is_never_polled_again_loses_the_token() {
    long_spin().check(|fixture| {
        let _spinner = Task::pending(fixture.endpoint.recv());
        race(Timers::Running);
        spawn_sender();
        assert_message(Task::new(fixture.endpoint.recv()).finish());
    });
}
