//! What a link reads: the peer's operations, and the answers to ours. All of it is untrusted (rule 3).

use std::ptr;
use std::rc::Rc;

use fabric_sys as sys;

use super::transmit::State;
use super::{Answer, BATCH_BYTES, BATCH_RECORDS, Host, Input, Link, MAX_OPERATIONS, Stream};
use crate::atomic::{self, Atomic};
use crate::completion::{Completion, Context, Event};
use crate::error::{Error, Result};
use crate::matching::{Envelope, Origin, Receive, Unexpected};
use crate::record::{self, Label, split};
use crate::region::{Serial, Target};
use crate::ring::Slot;
use crate::span::{Span, total_len};

/// A message that has no receive stays in the ring for up to this many polls, while the application has
/// completions to read. It will probably post more receives then, which saves a copy.
const MAX_DEFERRALS: u8 = 16;

/// A message that is on its way.
pub(super) struct Granted {
    pub(super) into: Destination,
    label: Label,
    envelope: Envelope,
    wanted: usize,
    done: usize,
}

pub(super) enum Destination {
    Receive(Receive),
    /// Its receive was cancelled. Once it is whole, it is an unexpected message.
    Kept(Vec<u8>),
    /// The application has discarded the message, and been told so.
    Nowhere,
}

/// A write of which more parts will come.
pub(super) struct IncomingWrite {
    /// `None` once a part has been refused.
    serial: Option<Serial>,
    done: usize,
}

impl Host<'_> {
    /// Ends a receive that has been given its message.
    #[inline(always)]
    pub(crate) fn finish(&mut self, receive: Receive, origin: &Origin, envelope: &Envelope) {
        let (wants_entry, completion) = receive.finish(origin, envelope);
        (self.completions).report(self.bindings, Event::Receive, wants_entry, completion);
    }

    pub(super) fn count_remote_read(&mut self) {
        let completion = Completion::new(ptr::null_mut(), 0, Ok(()));
        (self.completions).report(self.bindings, Event::RemoteRead, false, completion);
    }

    #[inline]
    fn report_remote_write(&mut self, origin: &Origin, kind: u64, len: usize, data: Option<u64>) {
        let mut completion = Completion::new(ptr::null_mut(), kind | sys::FI_REMOTE_WRITE, Ok(()));
        completion.entry.len = len;
        (completion.source, completion.vector) = (origin.source.get(), origin.vector);
        completion.set_data(data);
        (self.completions).report(
            self.bindings,
            Event::RemoteWrite,
            data.is_some(),
            completion,
        );
    }
}

#[inline(always)]
fn data_of(label: Label, data: u64) -> Option<u64> {
    label.has(record::HAS_DATA).then_some(data)
}

#[inline(always)]
fn envelope_of(label: Label, tag: u64, data: u64, len: usize) -> Envelope {
    Envelope {
        tag: label.has(record::TAGGED).then_some(tag),
        data: data_of(label, data),
        len,
    }
}

impl Link {
    /// Says whether it read anything.
    #[inline(always)]
    pub(super) fn read_batch(&mut self, host: &mut Host<'_>) -> Result<bool> {
        if host.completions.check_room(host.bindings.receive).is_err() {
            return Ok(false);
        }
        // After a pause a second record is unlikely, and looking for it would wait for a cache line.
        let most = if self.idleness > 0 { 1 } else { BATCH_RECORDS };
        let (mut count, mut bytes) = (0, 0);
        while count < most
            && bytes < BATCH_BYTES
            && !self.needs_matching
            && let Some((label, slot)) = self.channel.peek()?
        {
            if label.kind != record::MESSAGE {
                self.read_other(host, label, slot)?;
            } else if !self.read_message(host, label, slot)? {
                return Ok(true);
            }
            self.channel.advance(slot);
            (count, bytes) = (count + 1, bytes + slot.len);
        }
        Ok(count > 0)
    }

    /// Offers `accept` the next record, if that is an untagged message and the link has nothing else to do.
    /// Whatever is wrong with a record is left for [`read_batch`](Self::read_batch) to find.
    #[inline(always)]
    pub(crate) fn take_message<T>(
        &mut self,
        accept: impl FnOnce(sys::fi_addr_t, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        let (label, slot) = self.channel.peek().ok()??;
        let is_plain = (label.kind, label.flags) == (record::MESSAGE, 0);
        if !is_plain || self.has_output() || self.origin.is_busy.get() {
            return None;
        }
        let (_, payload) = split::<2>(&self.channel.memory, slot).ok()?;
        let (len, taken) = (payload.len(), accept(self.origin.source.get(), payload)?);
        self.channel.pass_through(len);
        self.channel.advance(slot);
        self.channel.notify();
        (self.idleness, self.deferrals) = (0, 0);
        Some(taken)
    }

    /// `false` leaves the message in the ring.
    #[inline(always)]
    fn read_message(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result<bool> {
        let ([tag, data], payload) = split(&self.channel.memory, slot)?;
        let envelope = envelope_of(label, tag, data, payload.len());
        let Some(receive) = host.inbox.take_receive(&self.origin, &envelope) else {
            return self.read_unexpected(host, label, slot, envelope);
        };
        payload.scatter(&receive.spans, 0);
        host.finish(receive, &self.origin, &envelope);
        self.deferrals = 0;
        self.channel.admit(envelope.len)?;
        self.channel.release(envelope.len);
        if label.has(record::ACK | record::ACK_MATCH) {
            self.check_backlog()?;
            self.reply(label, true);
        }
        Ok(true)
    }

    #[inline(never)]
    fn read_unexpected(
        &mut self,
        host: &mut Host<'_>,
        label: Label,
        slot: Slot,
        envelope: Envelope,
    ) -> Result<bool> {
        if self.deferrals < MAX_DEFERRALS && host.completions.has_entries(host.bindings.receive) {
            self.deferrals += 1;
            return Ok(false);
        }
        self.channel.admit(envelope.len)?;
        let (_, payload) = split::<2>(&self.channel.memory, slot)?;
        let bytes = Some(host.inbox.copy(payload));
        let origin = Rc::clone(&self.origin);
        host.inbox.keep(Unexpected {
            origin,
            label,
            envelope,
            bytes,
            is_released: false,
        });
        self.check_backlog()?;
        if label.has(record::ACK) {
            self.reply(label, true);
        }
        Ok(true)
    }

    /// The application has taken an unexpected message that had come whole.
    pub(crate) fn release_unexpected(&mut self, message: &Unexpected) {
        self.deferrals = 0;
        if message.is_released {
            return;
        }
        self.channel.release(message.envelope.len);
        if message.label.has(record::ACK_MATCH) && !message.label.has(record::ACK) {
            self.reply(message.label, true);
        }
    }

    /// Asks for as much of an offered message as the receive has room for.
    pub(crate) fn grant(
        &mut self,
        label: Label,
        envelope: Envelope,
        receive: Receive,
        is_discarded: bool,
    ) {
        let wanted = envelope.len.min(total_len(&receive.spans));
        self.channel.release(0);
        if envelope.tag.is_none() {
            self.origin.is_busy.set(true);
        }
        self.answers.push_back(Answer::Grant {
            id: label.id,
            len: wanted,
        });
        self.granted.push_back(Granted {
            into: match is_discarded {
                true => Destination::Nowhere,
                false => Destination::Receive(receive),
            },
            label,
            envelope,
            wanted,
            done: 0,
        });
    }

    /// Takes a receive from the message that is arriving in it, so that a frozen sender cannot keep it. It refuses
    /// if part of the message would be lost, or if another could overtake it.
    pub(crate) fn cancel_granted(&mut self, context: Context) -> Option<Receive> {
        let [granted] = self.granted.make_contiguous() else {
            return None;
        };
        let Destination::Receive(receive) = &granted.into else {
            return None;
        };
        let is_whole = granted.wanted == granted.envelope.len && receive.multi.is_none();
        (receive.report.context == context && is_whole).then_some(())?;
        let mut kept = Vec::new();
        kept.try_reserve_exact(granted.wanted).ok()?;
        for span in &receive.spans {
            span.take(granted.done - kept.len()).append_to(&mut kept);
        }
        self.origin.is_held.set(granted.envelope.tag.is_some());
        match std::mem::replace(&mut granted.into, Destination::Kept(kept)) {
            Destination::Receive(receive) => Some(receive),
            _ => unreachable!("it was matched above"),
        }
    }

    #[inline(never)]
    fn read_other(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        self.check_backlog()?;
        match label.kind {
            record::OFFER => self.read_offer(host, label, slot),
            record::GRANT => self.read_grant(label, slot),
            record::CHUNK => self.read_chunk(host, label, slot),
            record::WRITE => self.read_write(host, label, slot),
            record::READ => self.read_read(host, label, slot),
            record::ATOMIC => self.read_atomic(host, label, slot),
            record::REPLY => self.read_reply(host, label, slot),
            _ => Err(Error::CORRUPT),
        }
    }

    /// Each answer and stream belongs to an unfinished operation of one side, so their number is bounded.
    fn check_backlog(&self) -> Result {
        Error::CORRUPT.unless(self.answers.len() + self.streams.len() <= 2 * MAX_OPERATIONS)
    }

    #[inline]
    fn reply(&mut self, request: Label, is_allowed: bool) {
        let flags = if is_allowed { 0 } else { record::DENIED };
        self.answers.push_back(Answer::Reply {
            id: request.id,
            flags,
            results: Input::new(),
        });
    }

    fn read_offer(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let ([tag, data, len], _) = split(&self.channel.memory, slot)?;
        let envelope = envelope_of(label, tag, data, len.try_into().or(Err(Error::CORRUPT))?);
        self.channel.admit(0)?;
        // The message can never come, so it must not use up a receive.
        if self.has_hung_up {
            return Ok(());
        }
        match host.inbox.take_receive(&self.origin, &envelope) {
            Some(receive) => self.grant(label, envelope, receive, false),
            None => {
                let origin = Rc::clone(&self.origin);
                host.inbox.keep(Unexpected {
                    origin,
                    label,
                    envelope,
                    bytes: None,
                    is_released: false,
                });
            }
        }
        Ok(())
    }

    fn read_grant(&mut self, label: Label, slot: Slot) -> Result {
        let ([len], _) = split(&self.channel.memory, slot)?;
        (self
            .operations
            .get_mut(label.id.into())
            .ok_or(Error::CORRUPT)?)
        .grant(len)?;
        self.streams.push_back(Stream::Message { id: label.id });
        Ok(())
    }

    fn read_chunk(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let (_, payload) = split::<2>(&self.channel.memory, slot)?;
        let granted = self.granted.front_mut().ok_or(Error::CORRUPT)?;
        Error::CORRUPT.unless(
            label.id == granted.label.id && payload.len() <= granted.wanted - granted.done,
        )?;
        match &mut granted.into {
            Destination::Receive(receive) => payload.scatter(&receive.spans, granted.done),
            Destination::Kept(bytes) => payload.append_to(bytes),
            Destination::Nowhere => {}
        }
        granted.done += payload.len();
        if granted.done == granted.wanted
            && let Some(granted) = self.granted.pop_front()
        {
            if granted.envelope.tag.is_none() {
                self.origin.is_busy.set(false);
                self.needs_matching = true;
            }
            if granted.label.has(record::ACK | record::ACK_MATCH) {
                self.reply(granted.label, true);
            }
            match granted.into {
                Destination::Receive(receive) => {
                    host.finish(receive, &self.origin, &granted.envelope)
                }
                Destination::Kept(bytes) => {
                    host.inbox.keep_first(Unexpected {
                        origin: Rc::clone(&self.origin),
                        label: granted.label,
                        envelope: granted.envelope,
                        bytes: Some(bytes),
                        is_released: true,
                    });
                    self.origin.is_held.set(false);
                    self.needs_matching = true;
                }
                Destination::Nowhere => {}
            }
        }
        Ok(())
    }

    fn read_write(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let ([key, offset, left, data, _, _], payload) = split(&self.channel.memory, slot)?;
        Error::CORRUPT.unless(payload.len() as u64 <= left)?;
        // The whole of the rest is checked, so that a write which overruns its region changes nothing.
        let found = host
            .regions
            .find(Target { key, offset }, left, sys::FI_REMOTE_WRITE);
        let earlier = self.write.take();
        let found = found.filter(|&(_, now)| {
            earlier
                .as_ref()
                .is_none_or(|write| write.serial == Some(now))
        });
        let serial = found.map(|(span, serial)| {
            span.copy_from(payload);
            serial
        });
        let done = earlier
            .map_or(0, |write| write.done)
            .saturating_add(payload.len());
        if (payload.len() as u64) < left {
            self.write = Some(IncomingWrite { serial, done });
            return Ok(());
        }
        if serial.is_some() {
            host.report_remote_write(&self.origin, sys::FI_RMA, done, data_of(label, data));
        }
        if label.has(record::ACK) {
            self.reply(label, serial.is_some());
        }
        Ok(())
    }

    fn read_read(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let ([key, offset, left], _) = split(&self.channel.memory, slot)?;
        let (id, target) = (label.id, Target { key, offset });
        match host.regions.find(target, left, sys::FI_REMOTE_READ) {
            Some((_, serial)) => self.streams.push_back(Stream::Read {
                id,
                target,
                left,
                serial,
            }),
            None => self.reply(label, false),
        }
        Ok(())
    }

    fn read_atomic(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let ([key, offset, len, data, atomic], input) = split(&self.channel.memory, slot)?;
        let atomic = Atomic::decode(atomic).ok_or(Error::CORRUPT)?;
        let is_well_formed = len <= atomic::MAX_LEN as u64
            && len % atomic.element_size() as u64 == 0
            && input.len() == atomic.input_len(len as usize);
        Error::CORRUPT.unless(is_well_formed)?;
        let wants_reply = atomic.fetches() || label.has(record::ACK);
        let Some((target, _)) = host
            .regions
            .find(Target { key, offset }, len, atomic.access())
        else {
            if wants_reply {
                self.reply(label, false);
            }
            return Ok(());
        };
        let mut results = Input::from_elem(0, if atomic.fetches() { target.len() } else { 0 });
        atomic.apply(target, input, Span::of(&mut results));
        match atomic.only_reads() {
            true => host.count_remote_read(),
            false => host.report_remote_write(
                &self.origin,
                sys::FI_ATOMIC,
                len as usize,
                data_of(label, data),
            ),
        }
        if wants_reply {
            self.answers.push_back(Answer::Reply {
                id: label.id,
                flags: 0,
                results,
            });
        }
        Ok(())
    }

    fn read_reply(&mut self, host: &mut Host<'_>, label: Label, slot: Slot) -> Result {
        let (_, payload) = split::<2>(&self.channel.memory, slot)?;
        let operation = self.operations.get_mut(label.id.into());
        let operation = operation.filter(|operation| operation.state == State::AwaitingReply);
        let is_whole = operation.ok_or(Error::CORRUPT)?.take_fetched(payload)?;
        if label.has(record::LAST) {
            let is_allowed = !label.has(record::DENIED);
            Error::CORRUPT.unless(is_whole || !is_allowed)?;
            (self.operations.remove(label.id.into()))
                .complete(host, Error::DENIED.unless(is_allowed));
        }
        Ok(())
    }
}
