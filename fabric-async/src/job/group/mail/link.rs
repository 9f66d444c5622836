//! The protocol between this rank and one other, with no I/O.
//!
//! Two limits bound the receiver's memory. A *window* of frames bounds what its provider may have to
//! keep, and opens as the library reads them. *Credit* bounds what the library keeps, and returns as the
//! program receives. Messages beyond the credit wait at the sender. It says so, and a receive that finds
//! nothing then requests its tag, so that no message is stuck behind others.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use super::frame::{FRAME_LIMIT, Flags, Header, Progress, Record};
use super::inbound::{Fetch, Inbound};
use super::outbound::Outbound;
use crate::Result;
use crate::job::collective::Position;
use crate::job::wire::{self, Reader};

/// Far more frames than the window and its acknowledgements come to.
const MOST_EARLY: u16 = 1024;

/// Names a send or a receive that waits. Later ones have higher tickets.
pub(super) type Ticket = u64;

/// Wakers are foreign code, so they are gathered, and woken once no lock is held.
pub(super) type Wakers = Vec<Waker>;

/// What each rank allows each other. It follows from the group's size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) window: u16,
    pub(super) credit: usize,
}

/// What is to be done on the fabric, in this order.
#[derive(Debug)]
pub(super) enum Action {
    SendFrame(Vec<u8>),
    Fetch(Fetch),
    SendData { id: u64, data: Vec<u8> },
}

/// Something that has yet to come, though a later frame has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gap {
    Frame(u16),
    /// The data of a large message, after so many others.
    Large(u64),
}

pub(super) struct Link {
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    /// The messages that the program has given to it, and those that it has taken from it.
    pub(super) given: u64,
    pub(super) taken: u64,
    own_rank: usize,
    limits: Limits,
    next_sent: u16,
    unacked: u16,
    /// The flags of the last frame that was sent.
    told: Flags,
    next_expected: u16,
    /// Frames that overtook another, by their sequence number.
    early: BTreeMap<u16, (Header, Vec<u8>)>,
    /// Large messages that the receiver has asked for.
    cleared: VecDeque<(u64, Vec<u8>)>,
    ours: Progress,
    theirs: Progress,
    /// What was sent last is reported twice, in case the broken link takes the first report along.
    reports_left: u8,
    is_report_due: bool,
}

impl Limits {
    pub(super) fn of_group(size: usize) -> Self {
        Self {
            // shm 1.17 has 1,024 places for posted receives and unexpected messages together.
            window: (512 / size).clamp(2, 64) as u16,
            credit: ((32 << 20) / size).clamp(128 << 10, 8 << 20),
        }
    }
}

impl Link {
    pub(super) fn new(own_rank: usize, limits: Limits) -> Self {
        Self {
            inbound: Inbound::default(),
            outbound: Outbound::new(limits.credit),
            given: 0,
            taken: 0,
            own_rank,
            limits,
            next_sent: 0,
            unacked: 0,
            told: Flags::default(),
            next_expected: 0,
            early: BTreeMap::new(),
            cleared: VecDeque::new(),
            ours: Progress::default(),
            theirs: Progress::default(),
            reports_left: 0,
            is_report_due: false,
        }
    }

    /// Whether the other rank is known to have all that was sent to it.
    pub(super) fn is_drained(&self) -> bool {
        self.outbound.is_drained() && self.unacked == 0
    }

    /// The send of a large message's `len` bytes has completed.
    pub(super) fn on_data_sent(&mut self, len: usize, wakers: &mut Wakers) {
        self.outbound.release(len, wakers);
        self.ours.large += 1;
        self.reports_left = 2;
    }

    /// Has a frame sent if something was sent lately. A rank that collectives send to is told their `position`.
    pub(super) fn report_progress(&mut self, position: Option<Position>) {
        if let Some(position) = position.filter(|&position| position > self.ours.position) {
            (self.ours.position, self.reports_left) = (position, 2);
        }
        self.is_report_due = self.reports_left > 0;
        self.reports_left = self.reports_left.saturating_sub(1);
    }

    /// Whether the other rank has said that its send in this step of a collective has completed.
    pub(super) fn has_sent(&self, step: Position) -> bool {
        step < self.theirs.position
    }

    pub(super) fn gap(&self) -> Option<Gap> {
        let frame = (!self.early.is_empty()).then_some(Gap::Frame(self.next_expected));
        let fetched = self.inbound.fetched;
        frame.or((fetched < self.theirs.large).then_some(Gap::Large(fetched)))
    }

    pub(super) fn on_frame(
        &mut self,
        header: Header,
        records: &[u8],
        wakers: &mut Wakers,
    ) -> Result<()> {
        self.unacked = self.unacked.saturating_sub(header.acks.frames);
        self.outbound.on_acks(header.acks);
        if header.sequence.wrapping_sub(self.next_expected) >= MOST_EARLY {
            return Err(wire::malformed("its frame is out of sequence"));
        }
        if header.sequence != self.next_expected {
            self.early
                .insert(header.sequence, (header, records.to_vec()));
            return Ok(());
        }
        self.read(header, records, wakers)?;
        while let Some((header, records)) = self.early.remove(&self.next_expected) {
            self.read(header, &records, wakers)?;
        }
        Ok(())
    }

    /// Call it until it gives `None`, after every change.
    pub(super) fn next_action(&mut self, wakers: &mut Wakers) -> Option<Action> {
        if let Some(fetch) = self.inbound.next_fetch() {
            return Some(Action::Fetch(fetch));
        }
        if let Some((id, data)) = self.cleared.pop_front() {
            return Some(Action::SendData { id, data });
        }
        let has_news =
            self.inbound.has_records() || self.outbound.next().is_some() || self.has_new_flag();
        let is_windowed = has_news && self.unacked < self.limits.window;
        if is_windowed || self.is_ack_due() {
            self.reports_left = 2;
            return Some(Action::SendFrame(self.frame(is_windowed, wakers)));
        }
        std::mem::take(&mut self.is_report_due).then(|| {
            let mut frame = self.frame(false, wakers);
            Record::Progress(self.ours).put(&mut frame);
            Action::SendFrame(frame)
        })
    }

    fn read(&mut self, header: Header, records: &[u8], wakers: &mut Wakers) -> Result<()> {
        let (flags, acks) = (header.flags, &mut self.inbound.acks);
        acks.frames += u16::from(header.is_windowed);
        self.next_expected = self.next_expected.wrapping_add(1);
        let mut reader = Reader(records);
        while !reader.0.is_empty() {
            match Record::read(&mut reader)? {
                Record::Eager { tag, data } => self.inbound.on_eager(tag, data, wakers),
                Record::ReadyToSend { tag, id, len } => {
                    self.inbound.on_announced(Fetch { tag, id, len }, wakers);
                }
                Record::ClearToSend { id } => {
                    let data = self.outbound.take_announced(id, true)?;
                    self.cleared.push_back((id, data));
                }
                Record::Reject { id } => {
                    let data = self.outbound.take_announced(id, false)?;
                    self.outbound.release(data.len(), wakers);
                }
                Record::Request { tag } => self.outbound.on_request(tag, wakers),
                Record::Progress(progress) => self.theirs = progress,
            }
        }
        self.inbound.set_blocked(flags.is_blocked);
        self.inbound.has_more = flags.has_more;
        if flags.is_closing {
            self.inbound.set_closing();
        }
        Ok(())
    }

    /// Whether a flag has been raised that the other rank needs to know of.
    fn has_new_flag(&self) -> bool {
        !self.told.is_blocked && self.outbound.is_blocked()
            || !self.told.is_closing && self.outbound.is_closing && !self.is_drained()
    }

    /// Otherwise acknowledgements wait for a frame that is sent anyway.
    fn is_ack_due(&self) -> bool {
        let acks = self.inbound.acks;
        match self.inbound.is_closing() {
            true => acks.frames > 0 || acks.fetched > 0,
            false => {
                acks.frames >= self.limits.window / 2
                    || acks.credit as usize >= self.limits.credit / 4
            }
        }
    }

    fn frame(&mut self, is_windowed: bool, wakers: &mut Wakers) -> Vec<u8> {
        let first = self.outbound.next().filter(|_| is_windowed);
        let mut frame = Vec::with_capacity(Header::LEN + first.map_or(0, |(_, len)| len));
        frame.resize(Header::LEN, 0);
        if is_windowed {
            self.put_records(&mut frame, wakers);
            self.unacked += 1;
        }
        self.told = Flags {
            is_blocked: self.outbound.is_blocked(),
            is_closing: self.outbound.is_closing,
            has_more: self.outbound.is_closing && self.outbound.next().is_some(),
        };
        let header = Header {
            sender: self.own_rank,
            sequence: self.next_sent,
            is_windowed,
            flags: self.told,
            acks: std::mem::take(&mut self.inbound.acks),
        };
        header.put(&mut &mut frame[..Header::LEN]);
        self.next_sent = self.next_sent.wrapping_add(1);
        frame
    }

    fn put_records(&mut self, frame: &mut Vec<u8>, wakers: &mut Wakers) {
        let fits = |frame: &[u8], len| frame.len() + len <= FRAME_LIMIT;
        while fits(frame, Record::MOST_BESIDE_DATA)
            && let Some(record) = self.inbound.next_record()
        {
            record.put(frame);
        }
        while let Some((id, _)) = self.outbound.next().filter(|&(_, len)| fits(frame, len)) {
            self.outbound.put(id, frame, wakers);
        }
    }
}

/// Dropping a waker is foreign code too, so the old one is woken with the rest.
pub(super) fn replace_waker(slot: &mut Option<Waker>, waker: &Waker, wakers: &mut Wakers) {
    if !slot.as_ref().is_some_and(|old| old.will_wake(waker)) {
        wakers.extend(slot.replace(waker.clone()));
    }
}
