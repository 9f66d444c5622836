//! The domain's thread goes to sleep, and something needs it.

use std::sync::Arc;

use super::life_cycle::CheckedBuffer;
use super::world::{Timers, World};
use super::{Event, Setup, Task, assert_message, race, spawn_sender};

/// Waking it for the first sends it to sleep again just as the second comes.
#[test]
fn a_task_from_another_thread_is_run() {
    Setup::sleeping().check(|fixture| {
        race(Timers::Stopped);
        for _ in 0..2 {
            let ran = Arc::new(Event::default());
            let flag = Arc::clone(&ran);
            drop(fixture.domain.spawn(async move { flag.set() }));
            ran.wait();
        }
    });
}

#[test]
fn a_request_to_stop_is_seen() {
    Setup::sleeping().check(|fixture| {
        race(Timers::Running);
        fixture.domain.rouse();
        Task::new(fixture.domain.shutdown()).finish();
    });
}

#[test]
fn a_message_is_noticed_with_no_timer() {
    Setup::sleeping().check(|fixture| {
        race(Timers::Stopped);
        spawn_sender();
        assert_message(Task::new(fixture.endpoint.recv()).finish());
    });
}

#[test]
fn a_completion_that_no_descriptor_announces_is_found() {
    Setup::sleeping().check(|fixture| {
        World::with(|state| state.nic.is_prompt = true);
        race(Timers::Running);
        fixture.domain.rouse();
        let (buffer, released) = CheckedBuffer::on(fixture);
        fixture.peer.send(buffer).try_detach().unwrap();
        released.wait();
    });
}

#[test]
fn a_refused_post_is_tried_again() {
    Setup::sleeping().check(|fixture| {
        World::with(|state| (state.nic.is_prompt, state.nic.refusals) = (true, 8));
        race(Timers::Running);
        let (buffer, released) = CheckedBuffer::on(fixture);
        fixture.peer.send(buffer).try_detach().unwrap();
        released.wait();
        assert_eq!(World::with(|state| state.nic.sent), 1);
    });
}
