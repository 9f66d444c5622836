//! The checks of frames and of the state machine: against a hostile peer, and against an honest one.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::sync::mpsc;
use std::time::Duration;

use super::Terms;
use super::flow::FRAME_WINDOW;
use super::frame::{Header, Kind};
use super::machine::{Machine, Phase};
use super::recorder::recorder;
use crate::fuzzing::{Input, assert_printable};
use crate::{Error, ErrorKind};

const TERMS: Terms = Terms {
    token: 7,
    window: *Terms::WINDOWS.start(),
    frame_size: Terms::LEAST_FRAME_SIZE as u32,
    keep_alive: Duration::from_secs(8),
    version: Terms::VERSION,
};

/// A machine and its user, who keeps to what the halves allow.
struct End {
    machine: Machine,
    sent: mpsc::Receiver<Vec<u8>>,
    written: Vec<u8>,
    read: Vec<u8>,
    lent: usize,
    returned: usize,
    has_finished: bool,
    is_dropped: bool,
}

/// Whatever frames come, the stream keeps within its window, reads them in order, or fails with a reason.
pub fn frames(bytes: &[u8]) {
    if let Ok(header) = Header::decode(bytes) {
        assert_eq!(Header::decode(&header.encode()).unwrap(), header);
    }
    let (mut input, mut end) = (Input(bytes), End::new());
    let mut payloads = BTreeMap::new();
    while let Some(choice) = input.choice() {
        match choice % 16 {
            0..8 => end.act(choice, &mut input, usize::MAX),
            8 => end.machine.tick(),
            9 => (end.machine).mute(Error::new(ErrorKind::ConnectionLost, "gone")),
            10 => end.machine.stop_draining(),
            _ => {
                let frame = match choice % 16 {
                    11 => input.bytes().to_vec(),
                    _ => forge(&end.machine, &mut input),
                };
                if let Ok(
                    header @ Header {
                        kind: Kind::Data, ..
                    },
                ) = Header::decode(&frame)
                {
                    let payload = frame.get(header.payload_start()..).unwrap_or_default();
                    payloads.entry(header.sequence).or_insert(payload.to_vec());
                }
                end.machine.receive(frame.into());
            }
        }
        // No frame is answered by more than one with data and one without, and then the stream's end.
        assert!(end.sent.try_iter().count() <= 3 || choice % 16 < 8);
    }
    let before = end.read.len();
    end.read_all();
    assert!(end.read.len() - before <= TERMS.window as usize);
    assert!(Vec::from_iter(payloads.into_values().flatten()).starts_with(&end.read));
    if let Some(error) = end.machine.failure() {
        use ErrorKind::{ConnectionLost, InvalidData, TimedOut};
        assert!([InvalidData, ConnectionLost, TimedOut].contains(&error.kind()));
        assert_printable(error);
    }
}

/// A frame whose counts lie near the true ones.
fn forge(machine: &Machine, input: &mut Input<'_>) -> Vec<u8> {
    let kinds = [
        Kind::Data,
        Kind::Status,
        Kind::Finish,
        Kind::Close,
        Kind::Reset,
        Kind::Closing,
        Kind::Tunnel,
    ];
    let (kind, flags) = (kinds[input.small() % kinds.len()], input.small());
    let (settled, fill) = (machine.flow.settled(), machine.flow.frames_received());
    let mut near = |count: u64| (count as u32).wrapping_add_signed((input.small() as i8).into());
    let header = Header {
        token: TERMS.token,
        sequence: near(machine.flow.frames_received()),
        received: near(settled.frames),
        consumed: near(settled.bytes),
        returned: near(settled.rendezvous_buffers) as u16,
        kind,
        wants_answer: flags & 1 != 0,
        is_padded: flags & 2 != 0,
        has_unread: flags & 4 != 0,
        has_gap: flags & 8 != 0,
    };
    let mut frame = header.encode().to_vec();
    frame.extend(
        (0..input.small()).map(|at| (at as u64 ^ fill ^ u64::from(header.sequence) << 2) as u8),
    );
    frame
}

/// In whatever order two ends act and their frames arrive, neither fails, and nothing is lost or stuck.
pub fn stream(bytes: &[u8]) {
    let (mut input, mut ends) = (Input(bytes), [End::new(), End::new()]);
    let mut in_flight = [Vec::new(), Vec::new()];
    let mut deliver = |ends: &mut [End; 2], from: usize, position: usize| {
        let frames: &mut Vec<Vec<u8>> = &mut in_flight[from];
        frames.extend(ends[from].sent.try_iter());
        let frame = position
            .checked_rem(frames.len())
            .map(|at| frames.remove(at));
        (frame.map(|frame| ends[1 - from].machine.receive(frame.into()))).is_some()
    };
    let order = input.small();
    while let Some(choice) = input.choice() {
        let (own, other) = (usize::from(choice >> 7), usize::from(!choice >> 7));
        let rendezvous_buffers = ends[other].lent;
        match choice % 16 {
            0..8 => ends[own].act(choice, &mut input, rendezvous_buffers),
            _ => _ = deliver(&mut ends, own, input.small()),
        }
        assert!(ends[own].written.len() - ends[other].read.len() <= TERMS.window as usize);
        assert!(ends[own].machine.flow.unacknowledged() <= FRAME_WINDOW + 4);
    }
    // What is held must leave with no further call from its writer.
    while deliver(&mut ends, 0, order) | deliver(&mut ends, 1, order) {}
    for (own, other) in [(0, 1), (1, 0)] {
        let [writer, reader] = ends.get_disjoint_mut([own, other]).unwrap();
        assert!(
            writer.machine.failure().is_none(),
            "{:?}",
            writer.machine.failure()
        );
        assert!(writer.written.starts_with(&reader.read));
        if !reader.is_dropped {
            reader.read_all();
            assert_eq!(reader.read, writer.written);
            let has_ended = writer.has_finished || writer.is_dropped;
            assert_eq!(reader.machine.read().is_some(), has_ended);
        }
        if writer.lent == reader.returned {
            assert!(!writer.is_dropped || writer.machine.phase() == Phase::Over);
            // It fails only if the reader closed with bytes unread.
            let is_lost = reader.is_dropped && reader.read != writer.written;
            let is_settled = |finished: io::Result<()>| finished.is_ok() || is_lost;
            assert!(!writer.has_finished || writer.machine.finish().is_some_and(is_settled));
        }
    }
}

impl End {
    fn new() -> Self {
        let (sender, sent) = mpsc::channel();
        let carrier = recorder(false, move |frame| {
            assert!(frame.len() <= TERMS.frame_size as usize);
            sender.send(frame).expect("its end outlives it");
        });
        Self {
            machine: Machine::new(&TERMS, &TERMS, carrier),
            sent,
            written: Vec::new(),
            read: Vec::new(),
            lent: 0,
            returned: 0,
            has_finished: false,
            is_dropped: false,
        }
    }

    /// The peer has made `rendezvous_buffers` in all.
    fn act(&mut self, choice: u8, input: &mut Input<'_>, rendezvous_buffers: usize) {
        let machine = &mut self.machine;
        match choice % 8 {
            _ if self.is_dropped => {}
            0 | 1 => {
                let start = self.written.len();
                let len = input.small() << (3 * (choice % 2));
                let bytes = Vec::from_iter((start..start + len).map(|at| (at % 251) as u8));
                let (head, tail) = bytes.split_at(len / 3);
                if let Some(Ok(taken)) = machine.write(&[head, tail].map(IoSlice::new)) {
                    self.written.extend(&bytes[..taken]);
                }
            }
            2 => _ = machine.flush(),
            3 | 4 => _ = self.read_one(),
            5 if machine.check_writable().is_ok() => {
                machine.flow.lent();
                self.lent += 1;
            }
            6 if self.returned < rendezvous_buffers => {
                self.returned += usize::from(machine.return_rendezvous().is_ok());
            }
            7 => match input.small() % 8 {
                0 => (_, self.has_finished) = (machine.finish(), true),
                1 => ((), self.is_dropped) = (machine.close(false, std::iter::empty()), true),
                2..5 => machine.probe(),
                _ => machine.is_eager ^= true,
            },
            _ => {}
        }
    }

    fn read_one(&mut self) -> bool {
        let chunk = self.machine.read().and_then(|chunk| chunk.ok()?);
        chunk.map(|chunk| self.read.extend(&*chunk)).is_some()
    }

    fn read_all(&mut self) {
        while self.read_one() {}
    }
}
