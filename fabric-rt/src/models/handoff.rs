//! A result is handed to a parked future, while that future or another is polled or dropped.

use std::task::Poll;

use super::life_cycle::{CheckedBuffer, spawn_completer};
use super::world::{Timers, World};
use super::{MESSAGE, Setup, Task, assert_message, race, spawn, spawn_sender};

#[test]
fn a_message_that_was_handed_to_a_dropped_reader_goes_to_the_next() {
    Setup::sleeping().check(|fixture| {
        let dropped = Task::pending(fixture.endpoint.recv());
        let next = Task::pending(fixture.endpoint.recv());
        race(Timers::Stopped);
        spawn_sender();
        drop(dropped);
        assert_message(next.finish());
    });
}

/// One reader takes the message with no lock, as another takes it back under the lock.
#[test]
fn a_message_that_is_taken_and_revoked_at_once_is_received_once() {
    Setup::sleeping().check(|fixture| {
        let mut handed = Task::pending(fixture.endpoint.recv());
        World::change(|state| state.nic.deliver(MESSAGE));
        handed.woken.iter().for_each(|woken| woken.wait());
        let endpoint = fixture.endpoint.clone();
        race(Timers::Stopped);
        let other = spawn(move || Task::new(endpoint.recv()).poll().map(assert_message));
        let polls = [handed.poll().map(assert_message), other.join().unwrap()];
        assert_eq!(polls.into_iter().filter(Poll::is_ready).count(), 1);
    });
}

/// The next transfer reclaims the place of one whose result has been taken.
#[test]
fn a_transfer_never_gets_the_result_of_the_last_in_its_place() {
    Setup::sleeping().check(|fixture| {
        let first = Task::pending(fixture.peer.send(CheckedBuffer::on(fixture).0));
        race(Timers::Running);
        spawn_completer();
        let sent = first.finish().unwrap();
        let mut second = Task::pending(fixture.peer.send(sent));
        assert!(second.poll().is_pending());
        World::change(|state| state.nic.complete_send());
        second.finish().unwrap();
    });
}
