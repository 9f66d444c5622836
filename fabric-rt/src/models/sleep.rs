//! The domain's thread goes to sleep, and something needs it.

use std::sync::Arc;

use super::life_cycle::Loan;
use super::world::{Timers, World};
use super::{Event, Scene, Task, assert_message, race, spawn_sender};

/// Waking it for the first sends it to sleep again just as the second comes.
#[test]
fn a_task_from_another_thread_is_run() {
    Scene::sleeping().check(|stage| {
        race(Timers::Stopped);
        for _ in 0..2 {
            let ran = Arc::new(Event::default());
            let flag = Arc::clone(&ran);
            drop(stage.domain.spawn(async move { flag.set() }));
            ran.wait();
        }
    });
}

#[test]
fn a_request_to_stop_is_seen() {
    Scene::sleeping().check(|stage| {
        race(Timers::Running);
        stage.domain.rouse();
        Task::new(stage.domain.shutdown()).finish();
    });
}

#[test]
fn a_message_is_noticed_with_no_timer() {
    Scene::sleeping().check(|stage| {
        race(Timers::Stopped);
        spawn_sender();
        assert_message(Task::new(stage.endpoint.recv()).finish());
    });
}

#[test]
fn a_completion_that_no_descriptor_announces_is_found() {
    Scene::sleeping().check(|stage| {
        World::with(|state| state.card.is_prompt = true);
        race(Timers::Running);
        stage.domain.rouse();
        let (buffer, released) = Loan::on(stage);
        stage.peer.send(buffer).try_detach().unwrap();
        released.wait();
    });
}

#[test]
fn a_refused_post_is_tried_again() {
    Scene::sleeping().check(|stage| {
        World::with(|state| (state.card.is_prompt, state.card.refusals) = (true, 8));
        race(Timers::Running);
        let (buffer, released) = Loan::on(stage);
        stage.peer.send(buffer).try_detach().unwrap();
        released.wait();
        assert_eq!(World::with(|state| state.card.sent), 1);
    });
}
