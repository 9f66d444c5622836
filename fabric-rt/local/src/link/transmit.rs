//! What a link writes: our operations, and the answers to the peer's.

use fabric_sys as sys;
use smallvec::SmallVec;

use super::{BATCH_BYTES, BATCH_RECORDS, Channel, Host, Link, MAX_EAGER, MAX_OPERATIONS, PART};
use crate::atomic::Atomic;
use crate::completion::{Completion, Context, Event, Report};
use crate::error::{Error, Result};
use crate::record::{self, Label};
use crate::region::{Serial, Target};
use crate::span::{Span, Spans};

/// The operands or the results of an atomic operation.
pub(crate) type Input = SmallVec<[u8; 16]>;

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) report: Report,
    pub(crate) data: Option<u64>,
    /// `record::ACK`, `record::ACK_MATCH`, or 0 if the operation is complete once it is in the ring.
    pub(crate) ack: u8,
    /// The buffers are the application's again when the call returns.
    pub(crate) is_injected: bool,
    /// It waits until the link's earlier operations have completed.
    pub(crate) is_fenced: bool,
}

pub(crate) enum Verb {
    Send { tag: Option<u64> },
    Write(Target),
    Read(Target),
    Atomic(Target, Atomic, Input),
}

pub(crate) struct Operation {
    verb: Verb,
    /// Where the bytes come from, or where those go that it fetches.
    spans: Spans,
    len: usize,
    options: Options,
    pub(super) state: State,
    /// The bytes that have been written or fetched.
    done: usize,
    /// A read that has been reported as cancelled, and only waits to discard its reply.
    is_cancelled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Queued,
    Offered,
    Granted,
    AwaitingReply,
}

/// A small record that goes before all others.
pub(super) enum Answer {
    Grant { id: u16, len: usize },
    Reply { id: u16, flags: u8, results: Input },
}

/// Bytes that the peer has asked for.
pub(super) enum Stream {
    Message {
        id: u16,
    },
    Read {
        id: u16,
        target: Target,
        left: u64,
        serial: Serial,
    },
}

impl Options {
    #[inline(always)]
    fn flags(&self, tag: Option<u64>) -> u8 {
        (u8::from(tag.is_some()) * record::TAGGED)
            | (u8::from(self.data.is_some()) * record::HAS_DATA)
            | self.ack
    }

    #[inline(always)]
    fn complete(&self, host: &mut Host<'_>, event: Event, flags: u64, result: Result) {
        let completion = Completion::new(self.report.context, flags, result);
        (host.completions).report(host.bindings, event, self.report.wants_entry, completion);
    }
}

#[inline(always)]
fn flags_of_send(tag: Option<u64>) -> u64 {
    sys::FI_SEND
        | if tag.is_some() {
            sys::FI_TAGGED
        } else {
            sys::FI_MSG
        }
}

#[inline(always)]
fn write_message(
    channel: &mut Channel,
    (id, tag, options): (u16, Option<u64>, &Options),
    spans: &[Span<'_>],
    len: usize,
) -> bool {
    let label = Label::new(record::MESSAGE, options.flags(tag), id);
    let words = [tag.unwrap_or(0), options.data.unwrap_or(0)];
    let is_written = channel.write(label, words, len, |payload| payload.gather(spans, 0));
    if is_written {
        channel.spend_credit(len);
    }
    is_written
}

impl Operation {
    #[inline]
    pub(crate) fn new(verb: Verb, spans: &[Span<'static>], len: usize, options: Options) -> Self {
        Self {
            verb,
            spans: Spans::from_slice(spans),
            len,
            options,
            state: State::Queued,
            done: 0,
            is_cancelled: false,
        }
    }

    pub(super) fn complete(&self, host: &mut Host<'_>, result: Result) {
        if self.is_cancelled {
            return;
        }
        let (event, flags) = match self.verb {
            Verb::Send { tag } => (Event::Send, flags_of_send(tag)),
            Verb::Write(_) => (Event::Write, sys::FI_RMA | sys::FI_WRITE),
            Verb::Read(_) => (Event::Read, sys::FI_RMA | sys::FI_READ),
            Verb::Atomic(..) if self.fetches() => (Event::Read, sys::FI_ATOMIC | sys::FI_READ),
            Verb::Atomic(..) => (Event::Write, sys::FI_ATOMIC | sys::FI_WRITE),
        };
        self.options.complete(host, event, flags, result);
    }

    fn fetches(&self) -> bool {
        match self.verb {
            Verb::Read(_) => true,
            Verb::Atomic(_, atomic, _) => atomic.fetches(),
            _ => false,
        }
    }

    /// Takes the next part of what it fetches, and says whether it now has all.
    pub(super) fn take_fetched(&mut self, payload: Span<'_>) -> Result<bool> {
        let left = if self.fetches() {
            self.len - self.done
        } else {
            0
        };
        Error::CORRUPT.unless(payload.len() <= left)?;
        if !self.is_cancelled {
            payload.scatter(&self.spans, self.done);
        }
        self.done += payload.len();
        Ok(payload.len() == left)
    }

    /// The peer wants the first `len` bytes of the message that was offered.
    pub(super) fn grant(&mut self, len: u64) -> Result {
        Error::CORRUPT.unless(self.state == State::Offered && len <= self.len as u64)?;
        (self.state, self.len) = (State::Granted, len as usize);
        Ok(())
    }

    /// Writes its next record, and gives the size of that. It leaves `Queued` with the last one.
    #[inline]
    fn write_next(&mut self, channel: &mut Channel, id: u16) -> Option<usize> {
        let (flags, data) = (self.options.flags(None), self.options.data.unwrap_or(0));
        let (len, spans) = (self.len, &self.spans);
        let (is_written, size, state) = match &mut self.verb {
            &mut Verb::Send { tag } if len <= MAX_EAGER && channel.has_credit(len) => {
                let is_written = write_message(channel, (id, tag, &self.options), spans, len);
                (is_written, len, State::AwaitingReply)
            }
            // A small one waits for credit, even if some has come since the arm above looked.
            &mut Verb::Send { tag } => {
                let label = Label::new(record::OFFER, self.options.flags(tag), id);
                let is_written = len > super::MAX_INJECT
                    && channel.has_credit(0)
                    && channel.write(label, [tag.unwrap_or(0), data, len as u64], 0, |_| ());
                if is_written {
                    channel.spend_credit(0);
                }
                (is_written, 0, State::Offered)
            }
            Verb::Write(target) => {
                let (done, left) = (self.done, len - self.done);
                let offset = target.offset.saturating_add(done as u64);
                let words = [target.key, offset, left as u64, data, 0, 0];
                let (label, size) = (Label::new(record::WRITE, flags, id), left.min(PART));
                let is_written = channel.write(label, words, size, |part| part.gather(spans, done));
                self.done += if is_written { size } else { 0 };
                let state = if size == left {
                    State::AwaitingReply
                } else {
                    State::Queued
                };
                (is_written, size, state)
            }
            Verb::Read(target) => {
                let (label, words) = (
                    Label::new(record::READ, 0, id),
                    [target.key, target.offset, len as u64],
                );
                (
                    channel.write(label, words, 0, |_| ()),
                    0,
                    State::AwaitingReply,
                )
            }
            Verb::Atomic(target, atomic, input) => {
                let words = [target.key, target.offset, len as u64, data, atomic.encode()];
                let (label, size) = (Label::new(record::ATOMIC, flags, id), input.len());
                let is_written = channel.write(label, words, size, |part| {
                    _ = part.copy_from(Span::of(input))
                });
                (is_written, size, State::AwaitingReply)
            }
        };
        is_written.then(|| {
            self.state = state;
            size
        })
    }
}

impl Link {
    /// Sends and completes a message, if that needs nothing to be remembered. Otherwise it must be posted.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        host: &mut Host<'_>,
        tag: Option<u64>,
        spans: &[Span<'_>],
        len: usize,
        options: &Options,
    ) -> bool {
        let is_sent = options.ack == 0
            && !options.is_fenced
            && len <= MAX_EAGER
            && self.requests.is_empty()
            && self.channel.has_credit(len)
            && write_message(&mut self.channel, (0, tag, options), spans, len);
        if is_sent {
            options.complete(host, Event::Send, flags_of_send(tag), Ok(()));
            self.channel.notify();
        }
        is_sent
    }

    /// Starts an operation or queues it. An injected one is refused unless it can be written at once.
    pub(crate) fn post(&mut self, host: &mut Host<'_>, operation: Operation) -> Result {
        let is_first = self.requests.is_empty();
        let is_injected = operation.options.is_injected;
        Error::AGAIN.unless(self.operations.len() < MAX_OPERATIONS)?;
        let id = self.operations.insert(operation);
        self.requests.push_back(id as u16);
        if is_first && self.write_request(host).is_some() {
            if !self.requests.is_empty() {
                self.channel.notify();
                self.write_batch(host);
            }
            self.channel.notify();
        } else if is_injected {
            self.requests.pop_back();
            self.operations.remove(id);
            self.refused_at = Some(self.channel.returned());
            return Err(Error::AGAIN);
        }
        Ok(())
    }

    /// Cancels an operation of which nothing has been written, or any read, and says whether there was one.
    pub(crate) fn cancel(&mut self, host: &mut Host<'_>, context: Context) -> bool {
        let is_it = |&id: &u16| {
            let operation = &self.operations[id.into()];
            operation.options.report.context == context && operation.done == 0
        };
        let position = self.requests.iter().position(is_it);
        let Some(id) = position.and_then(|position| self.requests.remove(position)) else {
            let is_the_read = |one: &&mut Operation| {
                one.options.report.context == context
                    && matches!(one.verb, Verb::Read(_))
                    && !one.is_cancelled
            };
            let read = self
                .operations
                .iter_mut()
                .map(|(_, one)| one)
                .find(is_the_read);
            return read.is_some_and(|read| {
                read.complete(host, Err(Error::CANCELLED));
                read.is_cancelled = true;
                true
            });
        };
        (self.operations.remove(id.into())).complete(host, Err(Error::CANCELLED));
        true
    }

    /// Says whether it wrote anything.
    pub(crate) fn write_batch(&mut self, host: &mut Host<'_>) -> bool {
        let mut has_written = false;
        while self.write_answer() {
            has_written = true;
        }
        let mut bytes = 0;
        for _ in 0..BATCH_RECORDS {
            let written = match self.prefers_requests {
                true => self.write_request(host).or_else(|| self.write_stream(host)),
                false => self.write_stream(host).or_else(|| self.write_request(host)),
            };
            let Some(size) = written else { break };
            (has_written, bytes) = (true, bytes + size);
            self.prefers_requests ^= true;
            if bytes >= BATCH_BYTES {
                break;
            }
            // A peer that sleeps can wake while the next part is copied.
            if size >= PART {
                self.channel.notify();
            }
        }
        has_written
    }

    fn write_answer(&mut self) -> bool {
        let is_written = match self.answers.front_mut() {
            None => false,
            Some(&mut Answer::Grant { id, len }) => {
                (self.channel).write(Label::new(record::GRANT, 0, id), [len as u64], 0, |_| ())
            }
            Some(Answer::Reply { id, flags, results }) => {
                let (label, len) = (
                    Label::new(record::REPLY, record::LAST | *flags, *id),
                    results.len(),
                );
                (self.channel).write(label, [0, 0], len, |part| {
                    _ = part.copy_from(Span::of(results))
                })
            }
        };
        is_written && self.answers.pop_front().is_some()
    }

    #[inline]
    fn write_request(&mut self, host: &mut Host<'_>) -> Option<usize> {
        let id = *self.requests.front()?;
        let has_unfinished = self.operations.len() > self.requests.len();
        let operation = &mut self.operations[id.into()];
        if operation.options.is_fenced && has_unfinished {
            return None;
        }
        let size = operation.write_next(&mut self.channel, id)?;
        if operation.state != State::Queued {
            self.requests.pop_front();
            self.settle(host, id);
        }
        Some(size)
    }

    fn write_stream(&mut self, host: &mut Host<'_>) -> Option<usize> {
        let (size, is_last) = match self.streams.front_mut()? {
            &mut Stream::Message { id } => {
                let operation = &mut self.operations[id.into()];
                let size = (operation.len - operation.done).min(PART);
                let fill = |part: Span<'_>| part.gather(&operation.spans, operation.done);
                (self
                    .channel
                    .write(Label::new(record::CHUNK, 0, id), [0, 0], size, fill))
                .then_some(())?;
                operation.done += size;
                let is_last = operation.done == operation.len;
                if is_last {
                    operation.state = State::AwaitingReply;
                    self.settle(host, id);
                }
                (size, is_last)
            }
            Stream::Read {
                id,
                target,
                left,
                serial,
            } => {
                let found = host.regions.find(*target, *left, sys::FI_REMOTE_READ);
                let (source, flags) = match found.filter(|(_, now)| now == serial) {
                    Some((rest, _)) if rest.len() <= PART => (rest, record::LAST),
                    Some((rest, _)) => (rest.take(PART), 0),
                    None => (Span::EMPTY, record::LAST | record::DENIED),
                };
                let (label, size) = (Label::new(record::REPLY, flags, *id), source.len());
                (self
                    .channel
                    .write(label, [0, 0], size, |part| _ = part.copy_from(source)))
                .then_some(())?;
                target.offset += size as u64;
                *left -= size as u64;
                host.completions.parts_served += 1;
                if flags == record::LAST {
                    host.count_remote_read();
                }
                (size, flags != 0)
            }
        };
        if is_last {
            self.streams.pop_front();
        }
        Some(size)
    }

    /// Completes an operation that has been written in full, if no reply will come.
    #[inline]
    fn settle(&mut self, host: &mut Host<'_>, id: u16) {
        let operation = &self.operations[id.into()];
        if operation.state == State::AwaitingReply
            && operation.options.ack == 0
            && !operation.fetches()
        {
            self.operations.remove(id.into()).complete(host, Ok(()));
        }
    }
}
