//! What a link shares with its peer: the socket, and the memory with both rings.
//!
//! | Offset | For each side, the connecting one first |
//! |---|---|
//! | 0, 512 | Its position in the ring that it reads, then the messages and the bytes that it has released |
//! | 256, 768 | Its interest |
//! | 4096, and after that ring | The ring that it writes, with the spare bytes behind it |

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use super::{Credit, MAX_EAGER};
use crate::error::{Error, Result};
use crate::record::Label;
use crate::ring::{self, LINE, Layout, Reader, Slot, Writer};
use crate::shared::{Mapping, Words};
use crate::socket::{self, Heard};
use crate::span::Span;
use crate::wake::{self, DOORBELL_LEN, Doorbell, Interest};

const PAGE: usize = 4096;
const CAPACITY: usize = 512 * 1024;
pub(crate) const MAX_BODY: usize = MAX_EAGER + 16;
const RING_LEN: usize = CAPACITY + (ring::PREFIX + MAX_BODY).next_multiple_of(PAGE);

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Connecting = 0,
    Accepting = 1,
}

pub(crate) struct Channel {
    pub(crate) memory: Mapping,
    reader: Reader<CAPACITY>,
    writer: Writer<CAPACITY>,
    /// The offsets of our words and of the peer's.
    own: usize,
    theirs: usize,
    /// What has happened since the peer's interest was last checked.
    news: u64,
    sent: Credit,
    /// What the peer had released when that was last looked up.
    returned: Credit,
    received: Credit,
    released: Credit,
    published: Credit,
    pub(crate) socket: OwnedFd,
    /// The peer's, with this link's bit.
    doorbell: Option<(Doorbell<Mapping>, u8)>,
}

impl Channel {
    pub(crate) const MEMORY_LEN: usize = PAGE + 2 * RING_LEN;

    pub(crate) fn new(socket: OwnedFd, memory: Mapping, key: u64, side: Side) -> Self {
        let (own, theirs) = (side as usize, 1 - side as usize);
        let written_by = |writer: usize| Layout {
            consumed: 512 * (1 - writer),
            start: PAGE + writer * RING_LEN,
            key,
        };
        Self {
            memory,
            reader: Reader::new(written_by(theirs)),
            writer: Writer::new(written_by(own)),
            own: 512 * own,
            theirs: 512 * theirs,
            news: 0,
            sent: Credit::default(),
            returned: Credit::default(),
            received: Credit::default(),
            released: Credit::default(),
            published: Credit::default(),
            socket,
            doorbell: None,
        }
    }

    /// Without a doorbell every wake-up goes through the socket, so a failure here costs only time.
    pub(crate) fn set_doorbell(&mut self, file: &OwnedFd, bit: u8) {
        self.doorbell = (Mapping::open(file, DOORBELL_LEN).ok()).map(|page| (Doorbell(page), bit));
    }

    /// Reads the socket, and says whether the peer is still there.
    pub(crate) fn hear(&mut self) -> bool {
        match socket::hear(&self.socket) {
            Heard::Alive => {}
            Heard::Welcome { bit, doorbell } => self.set_doorbell(&doorbell, bit),
            Heard::End => return false,
        }
        true
    }

    /// Writes a record whose `len` bytes of payload `fill` copies in, if there is room for it.
    #[inline(always)]
    pub(crate) fn write<const N: usize>(
        &mut self,
        label: Label,
        words: [u64; N],
        len: usize,
        fill: impl FnOnce(Span<'_>),
    ) -> bool {
        let Some(slot) = self.writer.reserve(&self.memory, 8 * N + len) else {
            return false;
        };
        fill(self.memory.span(slot.body + 8 * N, len));
        for (index, word) in words.into_iter().enumerate() {
            self.memory.store(slot.body + 8 * index, word, Relaxed);
        }
        self.writer.commit(&self.memory, slot, label.encode());
        self.news |= wake::RECORD;
        true
    }

    /// Tells the peer of what was written or released, if it has asked to be told.
    #[inline(always)]
    pub(crate) fn notify(&mut self) {
        let news = std::mem::take(&mut self.news);
        if news == 0 {
            return;
        }
        if Interest(self.theirs + 256).take(&self.memory, news) {
            self.ring();
        }
        // The reader polls the next line, but those after it can be taken now.
        let next = self.writer.next_offset();
        (2..4).for_each(|line| self.memory.prefetch_for_write(next + line * LINE));
    }

    #[cold]
    fn ring(&self) {
        if (self.doorbell.as_ref()).is_none_or(|(doorbell, bit)| doorbell.ring(*bit)) {
            socket::wake(&self.socket);
        }
    }

    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        self.reader.has_record(&self.memory)
    }

    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Option<(Label, Slot)>> {
        let record = self.reader.peek(&self.memory, MAX_BODY)?;
        Ok(record.map(|(label, slot)| (Label::decode(label), slot)))
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self, slot: Slot) {
        if self.reader.advance(&self.memory, slot) {
            self.news |= wake::ROOM;
        }
    }

    /// Whether the peer would keep one more message with `bytes` of payload.
    #[inline(always)]
    pub(super) fn has_credit(&mut self, bytes: usize) -> bool {
        self.sent.since(self.returned).admits(bytes) || {
            self.refresh();
            self.sent.since(self.returned).admits(bytes)
        }
    }

    #[inline(always)]
    pub(super) fn spend_credit(&mut self, bytes: usize) {
        self.sent.add(bytes);
    }

    /// Counts a message of the peer's, which must have had credit for it.
    #[inline(always)]
    pub(super) fn admit(&mut self, bytes: usize) -> Result {
        Error::CORRUPT.unless(self.received.since(self.released).admits(bytes))?;
        self.received.add(bytes);
        Ok(())
    }

    /// Counts a message that is not kept, and so needs no credit.
    #[inline(always)]
    pub(super) fn pass_through(&mut self, bytes: usize) {
        self.received.add(bytes);
        self.release(bytes);
    }

    /// Gives the credit of a message back.
    #[inline(always)]
    pub(super) fn release(&mut self, bytes: usize) {
        self.released.add(bytes);
        let unpublished = self.released.since(self.published);
        if unpublished.messages >= Credit::STRIDE.messages
            || unpublished.bytes >= Credit::STRIDE.bytes
        {
            self.published = self.released;
            self.memory
                .store(self.own + 8, self.released.messages, Relaxed);
            self.memory
                .store(self.own + 16, self.released.bytes, Relaxed);
            self.news |= wake::ROOM;
        }
    }

    /// Looks up what room and credit the peer has given back.
    pub(super) fn refresh(&mut self) {
        self.writer.refresh(&self.memory);
        self.returned = Credit {
            messages: self.memory.load(self.theirs + 8, Relaxed),
            bytes: self.memory.load(self.theirs + 16, Relaxed),
        };
    }

    pub(super) fn returned(&self) -> (u64, Credit) {
        (self.writer.consumed(), self.returned)
    }

    /// Fails if the peer has given back what it never had.
    pub(crate) fn check(&self) -> Result {
        self.writer.check()?;
        let (sent, returned) = (self.sent, self.returned);
        Error::CORRUPT.unless(returned.messages <= sent.messages && returned.bytes <= sent.bytes)
    }

    pub(crate) fn set_interest(&self, news: u64) {
        Interest(self.own + 256).set(&self.memory, news);
    }

    pub(crate) fn clear_interest(&self) {
        Interest(self.own + 256).clear(&self.memory);
    }

    pub(crate) fn was_rung(&self) -> bool {
        Interest(self.own + 256).was_taken(&self.memory)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        socket::shut_down(&self.socket);
    }
}
