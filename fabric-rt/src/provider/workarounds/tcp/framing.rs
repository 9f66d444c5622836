//! Follows the tcp provider's wire protocol on one socket, to know which regions its peer is using.
//!
//! The provider checks a key when a read or a write begins, and then keeps the address, whatever becomes of
//! the region. It never says when it has finished. The bytes on the socket do.
//!
//! This is version 3 of the protocol, which every libfabric since 1.8 speaks with every other. Each header
//! is checked. After one that is not understood, the socket counts as using every region until it closes.

use std::collections::VecDeque;

use smallvec::SmallVec;

const VERSION: u8 = 3;

/// Each direction opens with this many bytes, and then the connection's data.
const HANDSHAKE_LEN: usize = 32;
const MAX_HANDSHAKE_DATA: usize = 256;
/// The part of a header that every message has.
const BASE_LEN: usize = 16;

const READ_REQUEST: u8 = 2;
const READ_RESPONSE: u8 = 3;
const WRITE: u8 = 4;
const LAST_OPERATION: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Incoming,
    Outgoing,
}

/// The words that follow the base of a header. The keys are among them.
type Words = SmallVec<[u64; 4]>;

#[derive(Default)]
pub(super) struct Framing {
    incoming: Parser,
    outgoing: Parser,
    /// The peer's write that is arriving.
    write: Words,
    /// The peer's reads whose answers have not all left, oldest first.
    reads: VecDeque<Words>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Handshake,
    Messages,
    Lost,
}

struct Parser {
    stage: Stage,
    header: [u8; HANDSHAKE_LEN + MAX_HANDSHAKE_DATA],
    filled: usize,
    payload_left: u64,
}

enum Event<'a> {
    Begin { operation: u8, rest: &'a [u8] },
    End { operation: u8 },
}

impl Framing {
    /// Takes the next `len` bytes of one direction. `copy` fills a slice with those from an offset on.
    #[inline]
    pub(super) fn feed(
        &mut self,
        direction: Direction,
        len: usize,
        copy: impl Fn(usize, &mut [u8]),
    ) {
        let words = |rest: &[u8]| -> Words {
            let words = rest.as_chunks().0.iter();
            words.map(|word| u64::from_ne_bytes(*word)).collect()
        };
        match direction {
            Direction::Incoming => self.incoming.feed(len, copy, |event| match event {
                Event::Begin {
                    operation: WRITE,
                    rest,
                } => self.write = words(rest),
                Event::End { operation: WRITE } => self.write.clear(),
                Event::Begin {
                    operation: READ_REQUEST,
                    rest,
                } => self.reads.push_back(words(rest)),
                _ => {}
            }),
            Direction::Outgoing => self.outgoing.feed(len, copy, |event| {
                if let Event::End {
                    operation: READ_RESPONSE,
                } = event
                {
                    self.reads.pop_front();
                }
            }),
        }
    }

    /// Whether a transfer of the peer's with this key may be under way.
    pub(super) fn may_use(&self, key: u64) -> bool {
        // Nothing is served before this side has answered or sent a request.
        let is_lost = self.outgoing.stage == Stage::Lost
            || self.incoming.stage == Stage::Lost && self.outgoing.stage == Stage::Messages;
        is_lost || self.write.contains(&key) || self.reads.iter().any(|read| read.contains(&key))
    }

    /// Whether no byte has come yet.
    pub(super) fn is_silent(&self) -> bool {
        self.incoming.stage == Stage::Handshake && self.incoming.filled == 0
    }

    pub(super) fn is_established(&self) -> bool {
        self.incoming.stage != Stage::Handshake && self.outgoing.stage != Stage::Handshake
    }
}

impl Default for Parser {
    fn default() -> Self {
        Self {
            stage: Stage::default(),
            header: [0; HANDSHAKE_LEN + MAX_HANDSHAKE_DATA],
            filled: 0,
            payload_left: 0,
        }
    }
}

impl Parser {
    #[inline]
    fn feed(
        &mut self,
        len: usize,
        copy: impl Fn(usize, &mut [u8]),
        mut report: impl FnMut(Event<'_>),
    ) {
        let mut offset = 0;
        while offset < len && self.stage != Stage::Lost {
            if self.payload_left > 0 {
                let skipped = self.payload_left.min((len - offset) as u64);
                offset += skipped as usize;
                self.payload_left -= skipped;
            } else {
                let wanted = self.header_len().unwrap_or(self.filled);
                let end = wanted.min(self.filled + (len - offset));
                copy(offset, &mut self.header[self.filled..end]);
                offset += end - self.filled;
                self.filled = end;
                match self.header_len() {
                    None => self.stage = Stage::Lost,
                    Some(whole) if whole == end => self.begin(&mut report),
                    Some(_) => continue,
                }
            }
            if self.payload_left == 0 && self.stage == Stage::Messages && self.filled > 0 {
                self.filled = 0;
                report(Event::End {
                    operation: self.header[1],
                });
            }
        }
    }

    /// The length of the header, as far as its first bytes tell. `None` means that they make no sense.
    #[inline]
    fn header_len(&self) -> Option<usize> {
        let header = &self.header;
        match self.stage {
            Stage::Messages if self.filled < BASE_LEN => Some(BASE_LEN),
            Stage::Messages => {
                let len = usize::from(header[6]);
                let is_known = header[0] == VERSION && header[1] <= LAST_OPERATION;
                (is_known && len >= BASE_LEN && len as u64 <= self.word(8)).then_some(len)
            }
            Stage::Handshake if self.filled < HANDSHAKE_LEN => Some(HANDSHAKE_LEN),
            Stage::Handshake => {
                let data = usize::from(u16::from_be_bytes([header[2], header[3]]));
                // The sender writes a one in its own byte order. With another order, headers are swapped.
                let is_known = header[0] == VERSION && self.word(24) == 1;
                (is_known && data <= MAX_HANDSHAKE_DATA).then_some(HANDSHAKE_LEN + data)
            }
            Stage::Lost => None,
        }
    }

    #[inline]
    fn begin(&mut self, report: &mut impl FnMut(Event<'_>)) {
        let header = &self.header[..self.filled];
        if self.stage == Stage::Handshake {
            (self.stage, self.filled) = (Stage::Messages, 0);
        } else {
            let (operation, rest) = (header[1], &header[BASE_LEN..]);
            report(Event::Begin { operation, rest });
            self.payload_left = self.word(8) - self.filled as u64;
        }
    }

    #[inline]
    fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.header.as_chunks().0[offset / 8])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: u64 = 0x1234_5678_9abc_def0;

    fn handshake(data: &[u8]) -> Vec<u8> {
        let mut bytes = vec![VERSION, 0, 0, data.len() as u8];
        bytes.resize(24, 0);
        [&bytes, &1_u64.to_ne_bytes()[..], data].concat()
    }

    fn message(operation: u8, words: &[u64], payload: usize) -> Vec<u8> {
        let len = BASE_LEN + 8 * words.len();
        let mut bytes = vec![VERSION, operation, 0, 0, 0, 0, len as u8, 0];
        bytes.extend(((len + payload) as u64).to_ne_bytes());
        bytes.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        bytes.resize(len + payload, 0xff);
        bytes
    }

    fn feed(framing: &mut Framing, direction: Direction, bytes: &[u8], step: usize) {
        for part in bytes.chunks(step) {
            framing.feed(direction, part.len(), |offset, to| {
                to.copy_from_slice(&part[offset..][..to.len()]);
            });
        }
    }

    fn established(step: usize) -> Framing {
        let mut framing = Framing::default();
        assert!(framing.is_silent());
        let request = handshake(&[1, 0, 0x1d, 0x2f]);
        feed(&mut framing, Direction::Incoming, &request, step);
        feed(&mut framing, Direction::Outgoing, &handshake(&[]), step);
        assert!(framing.is_established());
        framing
    }

    #[test]
    fn a_write_uses_its_key_until_its_last_byte() {
        let bytes = [
            message(0, &[], 0),
            message(1, &[KEY], 9),
            message(WRITE, &[0, 100, KEY], 100),
        ]
        .concat();
        let (last, rest) = bytes.split_last().unwrap();
        for step in 1..=bytes.len() {
            let mut framing = established(step);
            feed(&mut framing, Direction::Incoming, rest, step);
            assert!(framing.may_use(KEY) && !framing.may_use(KEY + 1));
            feed(&mut framing, Direction::Incoming, &[*last], 1);
            assert!(!framing.may_use(KEY));
        }
    }

    #[test]
    fn a_read_uses_its_key_until_its_answer_has_left() {
        let requests = [KEY + 1, KEY].map(|key| message(READ_REQUEST, &[0, 50, key], 0));
        let answer = message(READ_RESPONSE, &[], 50);
        let sent = [&message(WRITE, &[0, 8, KEY], 8)[..], &answer, &answer].concat();
        let (last, rest) = sent.split_last().unwrap();
        for step in 1..=sent.len() {
            let mut framing = established(step);
            feed(&mut framing, Direction::Incoming, &requests.concat(), step);
            feed(&mut framing, Direction::Outgoing, rest, step);
            assert!(framing.may_use(KEY) && !framing.may_use(KEY + 1));
            feed(&mut framing, Direction::Outgoing, &[*last], 1);
            assert!(!framing.may_use(KEY));
        }
    }

    #[test]
    fn a_header_that_is_not_understood_counts_as_using_every_key() {
        for (offset, value) in [(0, VERSION + 1), (1, LAST_OPERATION + 1), (6, 15), (6, 17)] {
            for direction in [Direction::Incoming, Direction::Outgoing] {
                let (mut framing, mut bad) = (established(1), message(0, &[], 0));
                bad[offset] = value;
                feed(&mut framing, direction, &bad, 7);
                feed(&mut framing, direction, &message(0, &[], 0), 7);
                assert!(framing.may_use(KEY));
            }
        }
    }

    #[test]
    fn junk_in_place_of_a_request_uses_no_key_unless_it_is_answered() {
        let mut framing = Framing::default();
        feed(&mut framing, Direction::Incoming, &[b'x'; 64], 64);
        assert!(!framing.may_use(KEY) && !framing.is_silent());
        feed(&mut framing, Direction::Outgoing, &handshake(&[]), 64);
        assert!(framing.may_use(KEY));
    }
}
