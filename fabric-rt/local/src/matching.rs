//! An endpoint's posted receives, and the messages that came before theirs.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use fabric_sys as sys;

use crate::completion::{Completion, Context, Report};
use crate::error::{Error, Result};
use crate::name::Name;
use crate::record::Label;
use crate::span::{Span, Spans, total_len};

/// The buffers of unexpected messages are used again, up to this many and this size.
const SPARE_BUFFERS: usize = 64;
const SPARE_SIZE: usize = 4096;
const MOST_RELEASED: usize = 16;

/// The far end of a link. Its messages keep it after the link has gone.
pub(crate) struct Origin {
    pub(crate) name: Name,
    /// Its place in the address vector, if it has one.
    pub(crate) source: Cell<sys::fi_addr_t>,
    pub(crate) vector: u32,
    pub(crate) link: Cell<Option<usize>>,
    /// One of its untagged messages is arriving in parts, and the later ones wait for that. So they complete
    /// in order, and a sender that stops holds only one of the endpoint's buffers.
    pub(crate) is_busy: Cell<bool>,
    /// One of its tagged messages has lost its receive while it was arriving, and the later ones wait for that.
    pub(crate) is_held: Cell<bool>,
}

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
    pub(crate) len: usize,
}

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub(crate) source: sys::fi_addr_t,
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
}

pub(crate) struct Receive {
    pub(crate) filter: Filter,
    pub(crate) spans: Spans,
    pub(crate) report: Report,
    /// Shared by a multi-receive buffer and the parts cut from it. The last of them to end releases it.
    pub(crate) multi: Option<Rc<()>>,
}

pub(crate) struct Unexpected {
    pub(crate) origin: Rc<Origin>,
    pub(crate) label: Label,
    pub(crate) envelope: Envelope,
    /// `None` if the message has only been offered.
    pub(crate) bytes: Option<Vec<u8>>,
    /// Its sender has the credit and any acknowledgement already, since it was matched once before.
    pub(crate) is_released: bool,
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// Each pair has the untagged first, and the tagged second.
    posted: [VecDeque<Receive>; 2],
    unexpected: [VecDeque<Unexpected>; 2],
    claimed: Vec<(Context, Unexpected)>,
    spare: Vec<Vec<u8>>,
    /// A multi-receive buffer is released once it has less than this left.
    pub(crate) min_multi_receive: usize,
}

#[inline(always)]
fn class(tag: Option<u64>) -> usize {
    usize::from(tag.is_some())
}

impl Filter {
    #[inline(always)]
    fn accepts(&self, origin: &Origin, envelope: &Envelope) -> bool {
        (self.source == sys::FI_ADDR_UNSPEC || self.source == origin.source.get())
            && match (self.tag, envelope.tag) {
                (Some(wanted), Some(tag)) => {
                    (wanted ^ tag) & !self.ignore == 0 && !origin.is_held.get()
                }
                _ => !origin.is_busy.get(),
            }
    }
}

impl Envelope {
    #[inline(always)]
    pub(crate) fn completion(&self, context: Context, origin: &Origin) -> Completion {
        let kind = if self.tag.is_some() {
            sys::FI_TAGGED
        } else {
            sys::FI_MSG
        };
        let mut completion = Completion::new(context, sys::FI_RECV | kind, Ok(()));
        completion.entry.len = self.len;
        completion.entry.tag = self.tag.unwrap_or(0);
        (completion.source, completion.vector) = (origin.source.get(), origin.vector);
        completion.set_data(self.data);
        completion
    }
}

impl Receive {
    /// Ends the receive, which has been given as much of the message as fits.
    #[inline(always)]
    pub(crate) fn finish(self, origin: &Origin, envelope: &Envelope) -> (bool, Completion) {
        let mut completion = envelope.completion(self.report.context, origin);
        let room = total_len(&self.spans);
        if envelope.len > room {
            (completion.entry.len, completion.overflow) = (room, envelope.len - room);
            completion.result = Err(Error::TRUNCATED);
        }
        self.end(completion)
    }

    pub(crate) fn fail(self, error: Error) -> Completion {
        let kind = if self.filter.tag.is_some() {
            sys::FI_TAGGED
        } else {
            sys::FI_MSG
        };
        let mut completion = Completion::new(self.report.context, sys::FI_RECV | kind, Err(error));
        completion.entry.tag = self.filter.tag.unwrap_or(0);
        self.end(completion).1
    }

    /// Says whether the completion needs an entry even if it is a success.
    #[inline(always)]
    fn end(self, mut completion: Completion) -> (bool, Completion) {
        if let Some(first) = self.spans.first() {
            completion.entry.buf = first.start().cast();
        }
        let releases = self
            .multi
            .is_some_and(|multi| Rc::strong_count(&multi) == 1);
        if releases {
            completion.entry.flags |= sys::FI_MULTI_RECV;
        }
        (self.report.wants_entry || releases, completion)
    }

    /// Cuts room for a message from a multi-receive buffer that will still have `least` bytes left.
    #[inline(always)]
    pub(crate) fn cut(&mut self, len: usize, least: usize) -> Option<Self> {
        let multi = self.multi.as_ref()?;
        let whole = self.spans.first_mut()?;
        let part = (whole.skip(len).len() >= least.max(1)).then_some(whole.take(len))?;
        *whole = whole.skip(len);
        Some(Self {
            spans: Spans::from_buf([part]),
            multi: Some(Rc::clone(multi)),
            ..*self
        })
    }
}

impl Inbox {
    #[inline(always)]
    pub(crate) fn post(&mut self, receive: Receive) {
        self.posted[class(receive.filter.tag)].push_back(receive);
    }

    #[inline(always)]
    pub(crate) fn posted_len(&self) -> usize {
        self.posted[0].len() + self.posted[1].len()
    }

    /// Takes the first posted receive that accepts the message.
    #[inline(always)]
    pub(crate) fn take_receive(&mut self, origin: &Origin, envelope: &Envelope) -> Option<Receive> {
        let posted = &mut self.posted[class(envelope.tag)];
        let index = match posted.front()?.filter.accepts(origin, envelope) {
            true => 0,
            false => {
                (posted.iter()).position(|receive| receive.filter.accepts(origin, envelope))?
            }
        };
        match (
            posted[index].cut(envelope.len, self.min_multi_receive),
            index,
        ) {
            (Some(part), _) => Some(part),
            (None, 0) => posted.pop_front(),
            (None, _) => posted.remove(index),
        }
    }

    pub(crate) fn cancel(&mut self, context: Context) -> Option<Receive> {
        self.posted.iter_mut().find_map(|posted| {
            posted.remove((posted.iter()).position(|receive| receive.report.context == context)?)
        })
    }

    pub(crate) fn keep(&mut self, message: Unexpected) {
        self.unexpected[class(message.envelope.tag)].push_back(message);
    }

    /// Whether another message may lose its receive. No credit bounds those that have.
    pub(crate) fn may_keep_released(&self) -> bool {
        let unexpected = self.unexpected.iter().flatten();
        unexpected.filter(|message| message.is_released).count() < MOST_RELEASED
    }

    /// Keeps a message that was matched before those that are waiting.
    pub(crate) fn keep_first(&mut self, message: Unexpected) {
        self.unexpected[class(message.envelope.tag)].push_front(message);
    }

    #[inline(always)]
    pub(crate) fn has_unexpected(&self, filter: &Filter) -> bool {
        !self.unexpected[class(filter.tag)].is_empty()
    }

    #[inline(always)]
    pub(crate) fn has_untagged(&self) -> bool {
        !self.unexpected[class(None)].is_empty()
    }

    /// The first unexpected message that the filter accepts.
    pub(crate) fn peek(&self, filter: &Filter) -> Option<&Unexpected> {
        Some(&self.unexpected[class(filter.tag)][self.find(filter)?])
    }

    pub(crate) fn take_unexpected(&mut self, filter: &Filter) -> Option<Unexpected> {
        let index = self.find(filter)?;
        self.unexpected[class(filter.tag)].remove(index)
    }

    fn find(&self, filter: &Filter) -> Option<usize> {
        (self.unexpected[class(filter.tag)].iter())
            .position(|message| filter.accepts(&message.origin, &message.envelope))
    }

    /// Takes an unexpected message and a receive that match only since the message's origin changed.
    pub(crate) fn take_pair(&mut self, origin: &Rc<Origin>) -> Option<(Unexpected, Receive)> {
        for class in 0..2 {
            let candidates = if self.posted[class].is_empty() {
                0
            } else {
                self.unexpected[class].len()
            };
            for index in 0..candidates {
                let message = &self.unexpected[class][index];
                let envelope = message.envelope;
                if Rc::ptr_eq(&message.origin, origin)
                    && let Some(receive) = self.take_receive(origin, &envelope)
                {
                    return Some((self.unexpected[class].remove(index)?, receive));
                }
            }
        }
        None
    }

    pub(crate) fn claim(&mut self, context: Context, message: Unexpected) {
        self.claimed.push((context, message));
    }

    pub(crate) fn take_claimed(&mut self, context: Context) -> Result<Unexpected> {
        let index = self.claimed.iter().position(|(own, _)| *own == context);
        Ok(self.claimed.swap_remove(index.ok_or(Error::INVALID)?).1)
    }

    /// Forgets the messages that a link which has ended had only offered.
    pub(crate) fn forget_offers(&mut self, origin: &Rc<Origin>) {
        for unexpected in &mut self.unexpected {
            unexpected
                .retain(|message| message.bytes.is_some() || !Rc::ptr_eq(&message.origin, origin));
        }
    }

    pub(crate) fn copy(&mut self, payload: Span<'_>) -> Vec<u8> {
        let spare = (payload.len() <= SPARE_SIZE).then(|| self.spare.pop());
        let mut bytes = spare.flatten().unwrap_or_default();
        payload.append_to(&mut bytes);
        bytes
    }

    pub(crate) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() <= SPARE_SIZE && self.spare.len() < SPARE_BUFFERS {
            bytes.clear();
            self.spare.push(bytes);
        }
    }
}
