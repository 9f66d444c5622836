//! Two machines on a simulated link that delivers frames in any order.

use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;

use super::Terms;
use super::flow::FRAME_WINDOW;
use super::frame::{Header, Kind};
use super::machine::{Machine, Phase, Progress};
use super::recorder::recorder;
use crate::{Access, ErrorKind, RemoteRegion, Result};

const WINDOW: usize = 4096;
const PAYLOAD: usize = 256 - Header::PADDED_LEN;

type InFlight = Arc<Mutex<Vec<Vec<u8>>>>;

struct Pair {
    ends: [Machine; 2],
    /// What each end has sent.
    in_flight: [InFlight; 2],
    written: [Vec<u8>; 2],
    read: [Vec<u8>; 2],
}

impl Pair {
    fn new() -> Self {
        Self::with(Terms::VERSION, false)
    }

    /// `version` is end 1's. With `is_lossy` both ends keep their frames.
    fn with(version: u8, is_lossy: bool) -> Self {
        let mut terms =
            [(); 2].map(|()| Terms::new(WINDOW as u32, 256, Duration::from_secs(8)).unwrap());
        terms[1].version = version;
        let in_flight: [InFlight; 2] = Default::default();
        let end = |end: usize| {
            let sent = Arc::clone(&in_flight[end]);
            let carrier = recorder(is_lossy, move |frame| sent.lock().unwrap().push(frame));
            Machine::new(&terms[end], &terms[1 - end], carrier)
        };
        Self {
            ends: [end(0), end(1)],
            in_flight,
            written: Default::default(),
            read: Default::default(),
        }
    }

    fn write(&mut self, end: usize, len: usize) -> usize {
        let start = self.written[end].len();
        let bytes: Vec<u8> = (start..start + len).map(|at| (at % 251) as u8).collect();
        let taken = self.ends[end]
            .write(&[IoSlice::new(&bytes)])
            .map_or(0, io::Result::unwrap);
        self.written[end].extend(&bytes[..taken]);
        taken
    }

    /// Takes one chunk, and says whether there was one.
    fn read(&mut self, end: usize) -> bool {
        let chunk = self.ends[end].read().and_then(Result::unwrap);
        chunk.map(|chunk| self.read[end].extend(&*chunk)).is_some()
    }

    fn frames(&self, from: usize) -> usize {
        self.in_flight[from].lock().unwrap().len()
    }

    fn intercept(&mut self, from: usize, position: usize) -> Option<Vec<u8>> {
        let mut frames = self.in_flight[from].lock().unwrap();
        let position = position.checked_rem(frames.len())?;
        Some(frames.remove(position))
    }

    fn deliver(&mut self, from: usize, position: usize) -> bool {
        let frame = self.intercept(from, position);
        frame
            .map(|frame| self.ends[1 - from].receive(frame.into()))
            .is_some()
    }

    fn deliver_all(&mut self) {
        while self.deliver(0, 0) | self.deliver(1, 0) {}
    }

    /// The error at end 1 once it has the first frame of end 0, as `forge` leaves it.
    fn after_forgery(forge: impl FnOnce(&mut Header, &mut Vec<u8>)) -> String {
        let mut pair = Self::new();
        pair.write(0, 10);
        let frame = pair.intercept(0, 0).unwrap();
        let (mut header, mut payload) = (
            Header::decode(&frame).unwrap(),
            frame[Header::LEN..].to_vec(),
        );
        forge(&mut header, &mut payload);
        pair.ends[1].receive([&header.encode(), &payload[..]].concat().into());
        let error = pair.ends[1].read().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        pair.deliver_all();
        let told = pair.ends[0]
            .failure()
            .expect("the peer is told")
            .to_string();
        assert!(told.ends_with(&error.to_string()), "{told}");
        error.to_string()
    }
}

#[derive(Clone, Debug)]
enum Action {
    Write(usize),
    Flush,
    Read,
    Deliver(usize),
}

fn actions() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let action = prop_oneof![
        3 => (1..8_usize).prop_map(Action::Write),
        2 => (1..1500_usize).prop_map(Action::Write),
        3 => Just(Action::Flush),
        2 => Just(Action::Read),
        3 => any::<usize>().prop_map(Action::Deliver),
    ];
    prop::collection::vec((0..2_usize, action), 0..1500)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn bytes_arrive_in_order_however_frames_do(actions in actions(), order: usize, finishes: bool) {
        let mut pair = Pair::new();
        for (end, action) in actions {
            match action {
                Action::Write(len) => _ = pair.write(end, len),
                Action::Flush => _ = pair.ends[end].flush(),
                Action::Read => _ = pair.read(end),
                Action::Deliver(position) => _ = pair.deliver(end, position),
            }
            prop_assert!(pair.written[end].len() - pair.read[1 - end].len() <= WINDOW);
            prop_assert!(pair.ends[end].flow.unacknowledged() <= FRAME_WINDOW);
        }
        // Whatever is held must leave with no further call from its writer.
        if finishes {
            pair.ends.iter_mut().for_each(|end| _ = end.finish());
        }
        while pair.deliver(0, order) | pair.deliver(1, order) {}
        for end in 0..2 {
            while pair.read(1 - end) {}
            prop_assert_eq!(&pair.read[1 - end], &pair.written[end]);
            prop_assert_eq!(pair.ends[1 - end].read().is_some(), finishes);
        }
    }

    /// A link that is dropped loses every frame on its way, in both directions.
    #[test]
    fn bytes_arrive_whichever_frames_are_lost(actions in actions(), losses: u8) {
        let mut pair = Pair::with(Terms::VERSION, true);
        for (step, (end, action)) in actions.into_iter().enumerate() {
            match action {
                Action::Write(len) => _ = pair.write(end, len),
                Action::Flush => _ = pair.ends[end].check_progress(),
                Action::Read => _ = pair.read(end),
                Action::Deliver(position) => _ = pair.deliver(end, position),
            }
            if step % (1 + usize::from(losses)) == 0 {
                pair.in_flight.iter().for_each(|frames| frames.lock().unwrap().clear());
            }
        }
        pair.ends.iter_mut().for_each(|end| _ = end.finish());
        for _ in 0..3 {
            pair.in_flight.iter().for_each(|frames| frames.lock().unwrap().clear());
            for end in pair.ends.iter_mut().filter(|end| end.is_timer_running()) {
                end.check_progress();
            }
            pair.deliver_all();
        }
        for end in 0..2 {
            while pair.read(1 - end) {}
            prop_assert_eq!(&pair.read[1 - end], &pair.written[end]);
            prop_assert!(matches!(pair.ends[end].finish(), Some(Ok(()))));
        }
    }

    #[test]
    fn no_frame_causes_a_panic(mut frame in prop::collection::vec(0..6_u8, 0..300), flipped: Option<usize>) {
        let mut pair = Pair::new();
        pair.write(0, 1);
        let token = &pair.intercept(0, 0).unwrap()[..8];
        frame.iter_mut().zip(token).for_each(|(byte, token)| *byte = *token);
        if let Some(position) = flipped.and_then(|at| at.checked_rem(frame.len())) {
            frame[position] = !frame[position];
        }
        pair.ends[1].receive(frame.into());
        let kind = pair.ends[1].failure().map(crate::Error::kind);
        prop_assert!(matches!(kind, None | Some(ErrorKind::InvalidData | ErrorKind::ConnectionLost)));
    }
}

#[test]
fn small_writes_leave_at_once_until_the_link_is_busy_and_then_together() {
    let mut pair = Pair::new();
    let frames_after_each: Vec<_> = (0..6)
        .map(|_| (pair.write(0, 8), pair.frames(0)).1)
        .collect();
    assert_eq!(frames_after_each, [1, 2, 3, 3, 3, 3]);
    while pair.deliver(0, 0) {}
    assert!(pair.deliver(1, 0), "the third frame is answered");
    assert_eq!(pair.intercept(0, 0).unwrap().len(), Header::LEN + 3 * 8);
}

#[test]
fn requests_and_replies_need_no_frames_but_their_own() {
    let mut pair = Pair::new();
    for end in [0, 1].repeat(1000) {
        assert_eq!(pair.write(end, 16) + pair.write(end, 48), 64);
        assert_eq!((pair.frames(end), pair.frames(1 - end)), (2, 0));
        while pair.deliver(end, 0) {}
        while pair.read(1 - end) {}
    }
}

#[test]
fn a_reader_that_stalls_stops_its_writer_at_the_window() {
    let mut pair = Pair::new();
    while pair.write(0, 100) > 0 {
        pair.deliver_all();
    }
    assert_eq!(pair.written[0].len(), WINDOW);
    while pair.read(1) {}
    pair.deliver_all();
    assert_eq!(pair.write(0, 100), 100);
}

#[test]
fn each_lie_fails_the_stream_and_is_named() {
    type Forgery = fn(&mut Header, &mut Vec<u8>);
    let lies: [(Forgery, &str); 9] = [
        (|header, _| header.token ^= 1, "another stream"),
        (|header, _| header.received = 1, "received more"),
        (|header, _| header.consumed = 1, "consumed more"),
        (|header, _| header.consumed = u32::MAX, "consumed more"),
        (|header, _| header.returned = 1, "returned more"),
        (|header, _| header.sequence = 1000, "outside the window"),
        (
            |header, _| header.kind = Kind::Finish,
            "Finish frame has 10 bytes",
        ),
        (|_, payload| payload.clear(), "Data frame has 0 bytes"),
        (
            |_, payload| payload.resize(PAYLOAD + 1, 0),
            "Data frame has 193 bytes",
        ),
    ];
    for (forge, expected) in lies {
        let error = Pair::after_forgery(forge);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_sender_that_ignores_its_credit_is_cut_off_at_the_window() {
    let mut pair = Pair::new();
    pair.write(0, 1);
    let first = Header::decode(&pair.intercept(0, 0).unwrap()).unwrap();
    let accepted = (0..1000).position(|sequence| {
        let header = Header { sequence, ..first };
        pair.ends[1].receive([&header.encode()[..], &[0; PAYLOAD]].concat().into());
        pair.ends[1].failure().is_some()
    });
    assert_eq!(accepted, Some(WINDOW / PAYLOAD));
}

#[test]
fn a_lost_frame_ends_in_a_time_out_though_heartbeats_come() {
    for is_lost in [false, true] {
        let mut pair = Pair::new();
        pair.write(0, 1);
        if is_lost {
            pair.intercept(0, 0);
        }
        let ticks = (1..100).find(|_| {
            pair.ends.iter_mut().for_each(Machine::tick);
            pair.deliver_all();
            pair.ends[1]
                .failure()
                .is_some_and(|error| error.kind() == ErrorKind::TimedOut)
        });
        assert_eq!(ticks, is_lost.then_some(8));
    }
}

#[test]
fn a_dropped_end_delivers_and_waits_for_its_rendezvous() {
    for version in [1, 2] {
        let mut pair = Pair::with(version, false);
        let rendezvous = RemoteRegion::new(7, 0, 900, Access::READ).unwrap();
        (0..10).for_each(|_| _ = pair.write(0, 8));
        pair.ends[0].flow.lent();
        pair.ends[0].close(false, [rendezvous].into_iter());
        pair.deliver_all();
        assert_eq!(
            pair.ends[1].recalled_rendezvous(),
            (version == 2).then_some(rendezvous)
        );
        assert!(pair.ends[0].is_delivering());
        assert_eq!(
            pair.ends.each_ref().map(Machine::phase),
            [Phase::Lingering, Phase::Open]
        );

        pair.ends[1].return_rendezvous().unwrap();
        pair.deliver_all();
        assert_eq!(pair.ends.each_ref().map(Machine::phase), [Phase::Over; 2]);
        while pair.read(1) {}
        assert_eq!(pair.read[1], pair.written[0]);
        assert!(matches!(pair.ends[1].read(), Some(Ok(None))));
        assert_eq!(
            pair.ends[1].check_writable().unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
    }
}

#[test]
fn a_write_that_crosses_the_peers_close_ends_in_a_reset() {
    let mut pair = Pair::new();
    pair.ends[0].close(false, std::iter::empty());
    assert_eq!(pair.write(1, 8), 8);
    pair.deliver_all();
    let error = pair.ends[1].read().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionLost);
    let error = pair.ends[1].finish().unwrap().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn two_ends_that_close_with_rendezvous_out_do_not_wait_for_each_other() {
    let mut pair = Pair::new();
    for end in &mut pair.ends {
        end.flow.lent();
        end.close(
            false,
            RemoteRegion::new(7, 0, 900, Access::READ).into_iter(),
        );
    }
    pair.deliver_all();
    assert_eq!(pair.ends.each_ref().map(Machine::phase), [Phase::Over; 2]);
}

#[test]
fn a_slow_peer_is_probed_and_gets_no_frame_twice() {
    let mut pair = Pair::with(Terms::VERSION, true);
    pair.write(0, 8);
    assert_eq!(pair.ends[0].check_progress(), Progress::Stalled);
    while pair.deliver(0, 0) {}
    while pair.deliver(1, 0) {}
    assert_eq!(pair.frames(0), 0);
    assert_eq!(pair.ends[0].check_progress(), Progress::Done);
}

#[test]
fn frames_that_outlive_their_sender_are_read_before_the_error() {
    let mut pair = Pair::new();
    pair.write(0, 8);
    pair.ends[1].mute(crate::Error::new(ErrorKind::ConnectionLost, "gone"));
    pair.deliver_all();
    pair.ends[1].stop_draining();
    assert!(pair.read(1));
    assert_eq!(
        pair.ends[1].read().unwrap().unwrap_err().kind(),
        ErrorKind::ConnectionLost
    );
}

#[test]
fn the_tunnel_has_credits_of_its_own_and_refuses_lies() {
    let mut pair = Pair::new();
    while pair.write(0, 100) > 0 {
        pair.deliver_all();
    }
    let room = pair.ends[0].tunnel_room();
    pair.ends[0].write_tunnel(&vec![7; room], 0);
    pair.deliver_all();
    assert_eq!(
        (pair.ends[0].tunnel_room(), pair.ends[1].read_tunnel().len()),
        (0, room)
    );
    pair.ends[1].write_tunnel(&[], room);
    pair.deliver_all();
    assert_eq!(pair.ends[0].tunnel_room(), room);

    for (bytes, consumed, words) in [
        (2 * room, 0, "more than its credit"),
        (1, 1, "consumed more"),
    ] {
        let mut pair = Pair::new();
        pair.ends[0].write_tunnel(&vec![7; bytes], consumed);
        pair.deliver_all();
        assert!(pair.ends[1].failure().unwrap().to_string().contains(words));
    }
    assert!(!Pair::with(2, false).ends[0].has_tunnel());
}
