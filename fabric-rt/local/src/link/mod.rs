//! The link between two endpoints.
//!
//! Either side can always read its ring to the end, so that no message there holds up a reply or an RMA transfer.
//! What the receiver may have to keep is bounded at the sender instead, by [`Credit`].

mod channel;
mod receive;
mod transmit;

use std::collections::VecDeque;
use std::rc::Rc;

use slab::Slab;

pub(crate) use self::channel::{Channel, MAX_BODY, Side};
use self::receive::{Destination, Granted, IncomingWrite};
use self::transmit::{Answer, Stream};
pub(crate) use self::transmit::{Input, Operation, Options, Verb};
use crate::completion::{Bindings, Completions, Event};
use crate::error::{Error, Result};
use crate::matching::{Inbox, Origin};
use crate::region::Regions;
use crate::wake;

/// The largest transfer that is copied before its call returns, or else refused.
pub(crate) const MAX_INJECT: usize = 4096;
/// The largest message that goes in one record, and so arrives whole or not at all.
pub const MAX_EAGER: usize = 65 * 1024;
/// Larger transfers go in parts of this size, so that one core copies in while the other copies out.
const PART: usize = 32 * 1024;
/// The most operations that one side can have unfinished.
pub(crate) const MAX_OPERATIONS: usize = 8192;
/// One call moves about this many bytes and records each way, so that no link starves another.
const BATCH_BYTES: usize = 256 * 1024;
const BATCH_RECORDS: usize = 64;

/// A running total of messages that were sent or released, and of their bytes, less those only offered.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    messages: u64,
    bytes: u64,
}

/// What a link needs of its endpoint and its domain.
pub(crate) struct Host<'a> {
    pub(crate) bindings: &'a Bindings,
    pub(crate) inbox: &'a mut Inbox,
    pub(crate) completions: &'a mut Completions,
    pub(crate) regions: &'a Regions,
}

pub(crate) struct Link {
    pub(crate) channel: Channel,
    pub(crate) origin: Rc<Origin>,
    pub(crate) endpoint: usize,
    /// The domain polls it. Otherwise it is parked.
    pub(crate) is_active: bool,
    /// A measure of the time since it last had anything to do.
    pub(crate) idleness: usize,
    /// Its socket has ended, and so will the link once its ring is empty.
    pub(crate) has_hung_up: bool,

    /// Our unfinished operations, by their numbers.
    operations: Slab<Operation>,
    /// Those of them that have yet to be written in full, in order.
    requests: VecDeque<u16>,
    answers: VecDeque<Answer>,
    streams: VecDeque<Stream>,
    /// Whether requests or streams get the next room.
    prefers_requests: bool,
    /// What the peer had given back when an injection was last refused.
    refused_at: Option<(u64, Credit)>,

    /// The receives whose messages the peer has been asked for, in that order.
    granted: VecDeque<Granted>,
    write: Option<IncomingWrite>,
    /// How often the next message was left in the ring, in the hope of a receive.
    deferrals: u8,
    /// The origin is no longer busy, so its unexpected messages may match.
    pub(crate) needs_matching: bool,
}

impl Credit {
    /// A sender waits at this many unreleased messages, and from this many bytes only offers larger ones.
    const LIMIT: Self = Self {
        messages: 4096 + Self::STRIDE.messages,
        bytes: 4 << 20,
    };
    /// A receiver publishes what it has released once it comes to either of these.
    const STRIDE: Self = Self {
        messages: 256,
        bytes: 256 << 10,
    };

    #[inline(always)]
    fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }

    #[inline(always)]
    fn since(self, earlier: Self) -> Self {
        Self {
            messages: self.messages.wrapping_sub(earlier.messages),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }

    /// Whether one more message may be sent with `bytes` of payload, if this much is unreleased.
    #[inline(always)]
    fn admits(self, bytes: usize) -> bool {
        self.messages < Self::LIMIT.messages
            && (bytes <= MAX_INJECT || self.bytes < Self::LIMIT.bytes)
    }
}

impl Link {
    /// A new link is active.
    pub(crate) fn new(channel: Channel, origin: Rc<Origin>, endpoint: usize) -> Self {
        Self {
            channel,
            origin,
            endpoint,
            is_active: true,
            idleness: 0,
            has_hung_up: false,
            operations: Slab::new(),
            requests: VecDeque::new(),
            answers: VecDeque::new(),
            streams: VecDeque::new(),
            prefers_requests: false,
            refused_at: None,
            granted: VecDeque::new(),
            write: None,
            deferrals: 0,
            needs_matching: false,
        }
    }

    #[inline(always)]
    pub(crate) fn has_work(&self) -> bool {
        self.channel.has_record() || self.has_output() || self.has_hung_up
    }

    #[inline(always)]
    pub(crate) fn has_output(&self) -> bool {
        !(self.requests.is_empty() && self.answers.is_empty() && self.streams.is_empty())
    }

    /// Reads and writes one batch, and says whether there was anything to do. An error ends the link.
    #[inline(always)]
    pub(crate) fn progress(&mut self, host: &mut Host<'_>) -> Result<bool> {
        let mut has_moved = self.read_batch(host)?;
        if self.has_hung_up {
            return Error::RESET
                .unless(self.channel.has_record())
                .map(|()| has_moved);
        }
        if self.has_output() {
            has_moved |= self.write_batch(host);
            self.channel.check()?;
        }
        self.channel.notify();
        Ok(has_moved)
    }

    /// Asks the peer to ring for whatever could give the link work. `false` means that it has work now.
    pub(crate) fn park(&mut self, host: &mut Host<'_>) -> bool {
        let wants_room = self.has_output() || self.refused_at.is_some();
        let news = wake::RECORD | if wants_room { wake::ROOM } else { 0 };
        self.channel.set_interest(news);
        let mut has_work = self.channel.has_record() || self.has_hung_up;
        if wants_room && !self.has_hung_up {
            self.channel.refresh();
            has_work |=
                self.write_batch(host) || self.channel.check().is_err() && self.has_output();
            self.channel.notify();
            let returned = self.channel.returned();
            has_work |= self.refused_at.take_if(|then| *then != returned).is_some();
        }
        if has_work {
            self.channel.clear_interest();
        }
        self.is_active = has_work;
        !has_work
    }

    /// Fails all that depended on the peer.
    pub(crate) fn fail(self, host: &mut Host<'_>, error: Error) {
        let Self { mut operations, .. } = self;
        // In the order of their posting, as far as that is known.
        let queued = Vec::from_iter(self.requests.iter().map(|&id| operations.remove(id.into())));
        for operation in operations.drain().chain(queued) {
            operation.complete(host, Err(error));
        }
        for granted in self.granted {
            if let Destination::Receive(receive) = granted.into {
                let completion = receive.fail(error);
                (host.completions).report(host.bindings, Event::Receive, true, completion);
            }
        }
        self.origin.link.set(None);
        self.origin.is_busy.set(false);
        self.origin.is_held.set(false);
        host.inbox.forget_offers(&self.origin);
    }
}
