//! The reactor passes between waiters and the domain's thread.

use std::time::Duration;

use futures_core::Stream;

use super::world::Timers;
use super::{Scene, Stage, Task, assert_message, race, spawn, spawn_sender};
use crate::{Message, Result};

/// Whoever has the lease keeps it.
fn tireless() -> Scene {
    Scene {
        spin_window: Duration::from_secs(1),
        ..Scene::spinning()
    }
}

/// A receive that can move to another thread.
fn next_message(stage: &Stage) -> impl Future<Output = Option<Result<Message>>> + Send + use<> {
    let mut messages = Box::pin(stage.endpoint.messages());
    std::future::poll_fn(move |cx| messages.as_mut().poll_next(cx))
}

#[test]
fn a_spinner_that_gives_up_hands_back_with_no_timer() {
    Scene::spinning().check(|stage| {
        race(Timers::Stopped);
        spawn_sender();
        assert_message(Task::new(stage.endpoint.recv()).finish());
    });
}

/// Spinning disarms the descriptor on which the domain's thread has just gone to sleep.
#[test]
fn a_spinner_that_gives_up_has_the_descriptor_armed_again() {
    Scene::spinning().check(|stage| {
        race(Timers::Stopped);
        stage.domain.rouse();
        let mut receive = Task::pending(stage.endpoint.recv());
        while receive.is_woken() {
            assert!(receive.poll().is_pending());
        }
        spawn_sender();
        assert_message(receive.finish());
    });
}

#[test]
fn a_spinner_that_is_dropped_hands_on_with_no_timer() {
    tireless().check(|stage| {
        let spinner = Task::pending(next_message(stage));
        let standby = Task::pending(stage.endpoint.recv());
        race(Timers::Stopped);
        drop(spinner);
        spawn_sender();
        assert_message(standby.finish());
    });
}

#[test]
fn an_heir_that_is_dropped_hands_on_with_no_timer() {
    tireless().check(|stage| {
        let spinner = Task::pending(stage.endpoint.recv());
        let standby = Task::pending(stage.endpoint.recv());
        let heir = Task::pending(next_message(stage));
        race(Timers::Stopped);
        let dropping = spawn(move || drop(heir));
        drop(spinner);
        dropping.join().unwrap();
        spawn_sender();
        assert_message(standby.finish());
    });
}

#[test]
fn a_spinner_that_is_never_polled_again_loses_the_lease() {
    tireless().check(|stage| {
        let _spinner = Task::pending(stage.endpoint.recv());
        race(Timers::Running);
        spawn_sender();
        assert_message(Task::new(stage.endpoint.recv()).finish());
    });
}
