//! Turns the steps of a script that make a future into calls of the library.

use std::time::Instant;

use fabric_async::{Capabilities, Error, Filter, Transfer};

use super::operation::{Kind, Operation, State, Value};
use super::play::{MESSAGE, Play, payload};
use super::script::{ANY_TAG, LARGEST, Side, Start, TAGS, Verb, Weather};
use crate::cases::messages::{masks, peeks};
use crate::harness::{Outcome, Suite};

impl Play<'_> {
    /// Makes do with what the row has.
    fn fit(&self, verb: Verb) -> Verb {
        match verb {
            Verb::Send { tag, mut len } => {
                // The rxm under the imitations is out of the library's reach, and crashes if a larger
                // message is received after its sender has closed.
                if self.row.suite == Suite::Layer && self.script.weather == Weather::Closing {
                    len = len.min(16_000);
                }
                let tag = tag.filter(|_| self.row.has(Capabilities::TAGGED));
                Verb::Send { tag, len }
            }
            Verb::FetchAdd if !self.row.has(Capabilities::ATOMIC) => Verb::Read { len: 8 },
            other => other,
        }
    }

    pub(super) fn transfer(&mut self, side: Side, verb: Verb, start: Start) -> Outcome {
        let Some(peer) = self.parties[side].end.as_ref().map(|end| end.peer.clone()) else {
            return Ok(());
        };
        let verb = self.fit(verb);
        let mut operation =
            Operation::new(side, Kind::Transfer(verb), State::Dropped(Instant::now()));
        let parts = match verb {
            Verb::Send { .. } => 0,
            Verb::Write { parts, .. } => parts,
            Verb::Read { .. } | Verb::FetchAdd => 1,
        };
        let len = verb.len();
        let target = &mut self.parties[1 - side];
        let mut ranges = Vec::new();
        for _ in 0..parts {
            let offset = target.next_offset;
            target.next_offset += len.next_multiple_of(8);
            let range = target.region.remote().slice(offset..offset + len)?;
            if !matches!(verb, Verb::Write { .. }) {
                (target.region).copy_from(offset, &payload(range.address(), len))?;
            }
            operation.labels.push(range.address());
            operation.offsets.push(offset);
            ranges.push(range);
        }
        let mut buffer = |contents: Vec<u8>| {
            let (buffer, watch) = self.buffers.make(&contents);
            operation.buffers.push(watch);
            buffer
        };

        let started = Instant::now();
        let begun = match verb {
            Verb::Send { tag, len } => {
                let label = MESSAGE | self.operations.len() as u64;
                operation.labels.push(label);
                let send = peer.send(buffer(payload(label, len)));
                let send = tag.into_iter().fold(send, Transfer::tag);
                begin(
                    send.timeout(self.script.weather.time_limit()),
                    start,
                    |_| Value::Nothing,
                )
            }
            Verb::Write { .. } => {
                let batch = ranges.iter().fold(peer.batch(), |batch, &range| {
                    batch.write(buffer(payload(range.address(), len)), range)
                });
                begin(batch.build(), start, |_| Value::Nothing)
            }
            Verb::Read { .. } => {
                let read = peer.read(buffer(vec![0; len]), ranges[0]);
                begin(read, start, |bytes| Value::untagged(&bytes))
            }
            Verb::FetchAdd => Ok(State::Running(Box::pin(async move {
                let before = peer.atomic::<u64>(ranges[0]).fetch_add(1).await?;
                Ok(Value::untagged(&before.to_ne_bytes()))
            }))),
        };
        let id = self.add(operation);
        match begun {
            Ok(state) => self.operations[id].state = state,
            Err(result) => {
                (self.operations[id].is_detached, self.operations[id].started) =
                    (true, Some(started));
                return self.end(id, result);
            }
        }
        if start != Start::Later {
            self.poll(id)?;
        }
        if start == Start::Abandoned && self.operations[id].is_pending() {
            self.operations[id].state = State::Dropped(Instant::now());
        }
        Ok(())
    }

    pub(super) fn receive(&mut self, side: Side, tag: Option<u64>) -> Outcome {
        let Some(end) = self.parties[side].end.clone() else {
            return Ok(());
        };
        let tag = tag.filter(|_| self.row.has(Capabilities::TAGGED));
        let tag = tag.map(|tag| if masks(&self.row) { tag } else { tag % TAGS });
        let operation = if tag.is_none() && self.script.is_pooled[side] {
            let recv = async move {
                let message = end.recv().await?;
                Ok(message.map_or(Value::Nothing, |message| Value::untagged(&message)))
            };
            Operation::new(side, Kind::Recv, State::Running(Box::pin(recv)))
        } else {
            let (buffer, watch) = self.buffers.make(&[0; LARGEST]);
            let filter = match tag {
                None => Filter::untagged(),
                Some(ANY_TAG) => Filter::masked(0, TAGS - 1),
                Some(tag) => Filter::tag(tag),
            };
            let receive = end.recv_matching(buffer, filter);
            let mut operation =
                Operation::new(side, Kind::RecvInto(tag), State::Receiving(receive));
            operation.buffers.push(watch);
            operation
        };
        let id = self.add(operation);
        self.poll(id)
    }

    pub(super) fn peek(&mut self, side: Side, tag: u64) -> Outcome {
        let Some(end) = self.parties[side].end.clone().filter(|_| peeks(&self.row)) else {
            return Ok(());
        };
        let peek = async move {
            let found = end.peek(Filter::tag(tag)).await?;
            Ok(found.map_or(Value::Nothing, |envelope| Value::Size(envelope.size())))
        };
        let id = self.add(Operation::new(
            side,
            Kind::Peek(tag),
            State::Running(Box::pin(peek)),
        ));
        self.poll(id)
    }
}

/// Gives the transfer's future, or what came of detaching it.
fn begin<B: Send + Unpin + 'static>(
    transfer: Transfer<B>,
    start: Start,
    value: fn(B) -> Value,
) -> Result<State, Result<Value, Error>> {
    if start == Start::Detached {
        let detached = transfer.try_detach();
        return Err(detached.map(|()| Value::Nothing).map_err(Error::from));
    }
    Ok(State::Running(Box::pin(async move {
        Ok(value(transfer.await?))
    })))
}
