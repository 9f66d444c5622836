//! Carries out the stages of a collective.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::allocation::BoxBytes;

use super::call::{Call, HEADER_LEN};
use super::memory::Memory;
use super::plan::{Stage, Work};
use super::reduction::Combine;
use super::schedule::{Leg, Merge, SMALL, Schedule, Step};
use crate::job::group::Shared;
use crate::job::group::health::{Alarm, Awaited, NO_LIMIT};
use crate::job::tags::{PROTOCOL_BITS, Protocol};
use crate::job::wire;
use crate::{Error, ErrorKind, Filter, PostedReceive, Result, Transfer};

/// The bits of a tag that hold the step, and the exchange. The collective's number has the rest.
const STEP_BITS: u32 = 20;
const EXCHANGE_BITS: u32 = 4;
pub(super) const NUMBER_BITS: u32 = PROTOCOL_BITS - EXCHANGE_BITS - STEP_BITS;

pub(super) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A step of a collective. Later ones compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::job) struct Position {
    pub(in crate::job) number: u64,
    /// The exchange is in the upper half.
    pub(in crate::job) step: u64,
}

/// A collective under way. Each poll is given the data, so that it can go on with a copy.
pub(super) struct Run {
    shared: Arc<Shared>,
    number: u64,
    pub(super) call: Call,
    combine: Combine,
    stages: VecDeque<Stage>,
    /// The lengths of the ranks' shares, which an uneven collective exchanges first.
    sizes: Option<Vec<u8>>,
    has_begun: bool,
    /// The number of exchanges that are over. The first is the opening, whose messages name the call.
    exchange: u64,
    next_step: usize,
    receive: Option<(PostedReceive<Vec<u8>>, Leg, Merge)>,
    send: Option<(Transfer<Vec<u8>>, usize)>,
    spares: Spares,
    alarm: Alarm,
    /// A transfer has failed, and this finds out why.
    verdict: Option<Boxed<Result<()>>>,
}

/// Buffers to use again: one to send from, and one to receive into.
#[derive(Default)]
pub(super) struct Spares([Vec<u8>; 2]);

/// What stops a run.
enum Setback {
    Send(usize, Error),
    /// Inserting this rank failed, or receiving from it.
    Link(usize, Error),
    /// What every rank is to be told.
    Breach(Error),
}

impl Run {
    pub(super) fn new(shared: &Arc<Shared>, number: u64, work: Work, spares: Spares) -> Self {
        Self {
            shared: Arc::clone(shared),
            number,
            call: work.call,
            combine: work.combine,
            stages: work.stages.into(),
            sizes: work.sizes,
            has_begun: false,
            exchange: 0,
            next_step: 0,
            receive: None,
            send: None,
            spares,
            alarm: Alarm::default(),
            verdict: None,
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// The first step whose send has not completed.
    pub(super) fn position(&self) -> Position {
        self.at(self.next_step - usize::from(self.send.is_some()))
    }

    /// The rank whose message it waits for, and in which step.
    pub(super) fn awaited(&self) -> Option<(usize, Position)> {
        let (_, leg, _) = self.receive.as_ref()?;
        Some((leg.rank, self.at(self.next_step - 1)))
    }

    fn at(&self, step: usize) -> Position {
        Position {
            number: self.number,
            step: self.exchange << 32 | step as u64,
        }
    }

    /// Ends the run, and gives its buffers for the next.
    pub(super) fn end(self: Box<Self>) -> (Arc<Shared>, Spares) {
        (self.shared, self.spares)
    }

    /// It works on `owned`, or without that on `in_place`.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        owned: &mut Option<BoxBytes>,
        in_place: &mut Memory<'_>,
    ) -> Poll<Result<()>> {
        if !std::mem::replace(&mut self.has_begun, true) {
            // One that cannot succeed sends nothing, which nobody would read.
            self.shared.health.check()?;
            self.shared.health.check_collective(self.number)?;
        }
        loop {
            if let Some(verdict) = &mut self.verdict {
                ready!(verdict.as_mut().poll(cx))?;
                (self.verdict, self.send) = (None, None);
            }
            match self.poll_stages(cx, owned, in_place) {
                Poll::Ready(Ok(())) => return Poll::Ready(Ok(())),
                Poll::Ready(Err(setback)) => self.verdict = Some(self.judge(setback)),
                Poll::Pending => {
                    if let Poll::Ready(error) = self.poll_alarm(cx) {
                        return Poll::Ready(Err(error));
                    }
                    // A rank that finishes and exits may never acknowledge our last message.
                    let is_gone = |(_, rank): &mut (_, usize)| self.shared.health.has_left(*rank);
                    let Some((send, _)) = self.send.take_if(is_gone) else {
                        return Poll::Pending;
                    };
                    let _ = send.try_detach();
                }
            }
        }
    }

    /// Gives the run's error, unless the setback was a send to a rank that needs it no more.
    #[cold]
    fn judge(&self, setback: Setback) -> Boxed<Result<()>> {
        let (shared, number) = (Arc::clone(&self.shared), Some(self.number));
        Box::pin(async move {
            match setback {
                Setback::Breach(error) => Err(shared.fail(error)),
                Setback::Link(rank, error) => Err(shared.blame_in(rank, number, error).await),
                Setback::Send(rank, error) => tokio::select! {
                    biased;
                    error = shared.blame_in(rank, number, error) => Err(error),
                    left = shared.health.until_left(rank) => left,
                },
            }
        })
    }

    fn poll_alarm(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let sender = self.receive.as_ref().map(|(_, leg, _)| leg.rank);
        let awaited = Awaited {
            rank: sender.or(self.send.as_ref().map(|(_, rank)| *rank)),
            collective: Some(self.number),
        };
        let error = ready!(self.alarm.poll(&self.shared.health, awaited, cx));
        // Unless every rank can see for itself that this collective is lost, some would wait for ours.
        Poll::Ready(match self.shared.health.check_collective(self.number) {
            Ok(()) => self.shared.fail(error),
            Err(_) => error,
        })
    }

    fn poll_stages(
        &mut self,
        cx: &mut Context<'_>,
        owned: &mut Option<BoxBytes>,
        in_place: &mut Memory<'_>,
    ) -> Poll<std::result::Result<(), Setback>> {
        let rank = self.shared.rank;
        let here = |error: Error| Setback::Breach(wire::about(format_args!("rank {rank}"), &error));
        while let Some(mut stage) = self.stages.pop_front() {
            let mut memory = match owned {
                Some(data) => Memory { data, input: &[] },
                None => Memory {
                    data: in_place.data,
                    input: in_place.input,
                },
            };
            let polled = match stage {
                Stage::Exchange(ref schedule) => {
                    let mut sizes = self.sizes.take();
                    let mut memory = sizes
                        .as_deref_mut()
                        .map_or(memory, |data| Memory { data, input: &[] });
                    let polled = self.poll_exchange(cx, schedule.as_ref(), &mut memory);
                    self.sizes = sizes;
                    polled
                }
                Stage::Copy(from, to) => {
                    memory.copy(from, to);
                    continue;
                }
                Stage::Input(ref mut input, ref place) => input.as_mut().poll(cx).map(|bytes| {
                    bytes
                        .map(|bytes| place.fill(memory.data, &bytes))
                        .map_err(here)
                }),
                Stage::Local(change) => {
                    change(memory.data, &self.combine)
                        .then_some(())
                        .ok_or_else(|| here(panicked()))?;
                    continue;
                }
                Stage::Resize(resize) => {
                    let (data, stage) = resize(&self.sizes.take().unwrap_or_default(), memory.data)
                        .map_err(here)?;
                    *owned = Some(data);
                    self.stages.push_front(stage);
                    continue;
                }
            };
            if !matches!(polled, Poll::Ready(Ok(()))) {
                self.stages.push_front(stage);
                return polled;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// With no schedule, the exchange is among other ranks.
    fn poll_exchange(
        &mut self,
        cx: &mut Context<'_>,
        schedule: Option<&Schedule>,
        memory: &mut Memory<'_>,
    ) -> Poll<std::result::Result<(), Setback>> {
        loop {
            // The send is polled even while the receive is pending, so that its failure is seen.
            let received = self.poll_receive(cx, memory.data)?;
            ready!(self.poll_send(cx))?;
            ready!(received);
            let Some(step) = schedule.and_then(|schedule| schedule.step(self.next_step)) else {
                (self.exchange, self.next_step) = (self.exchange + 1, 0);
                return Poll::Ready(Ok(()));
            };
            self.start_step(step, memory)?;
        }
    }

    fn start_step(&mut self, step: Step, memory: &Memory<'_>) -> std::result::Result<(), Setback> {
        let step_bits = self.next_step as u64 & ((1 << STEP_BITS) - 1);
        let bits = (self.number << EXCHANGE_BITS | self.exchange) << STEP_BITS | step_bits;
        let tag = |receiver| self.shared.tag_to(receiver, Protocol::Collective, bits);
        self.next_step += 1;
        self.alarm.reset();
        let route = |rank| (self.shared.route(rank)).map_err(|error| Setback::Link(rank, error));
        // On shm a rank could not be inserted any more, once it has sent and exited.
        let receive_from = step
            .receive
            .as_ref()
            .map(|(leg, _)| route(leg.rank))
            .transpose()?;
        if let Some(Leg { rank, range }) = step.send {
            let mut message = self.spares.take(HEADER_LEN + range.len());
            if self.exchange == 0 {
                message.extend_from_slice(&self.call.header());
            }
            message.extend_from_slice(memory.read(range));
            let send = route(rank)?
                .1
                .send(message)
                .tag(tag(rank))
                .timeout(NO_LIMIT);
            self.send = Some((send.start(), rank));
        }
        if let Some(((leg, merge), (endpoint, _))) = step.receive.zip(receive_from) {
            // Until the ranks are known to agree, any small call may come.
            let buffer = self.spares.take(leg.range.len().max(HEADER_LEN + SMALL));
            let filter = Filter::tag(tag(self.shared.rank));
            self.receive = Some((endpoint.recv_matching(buffer, filter), leg, merge));
        }
        Ok(())
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<std::result::Result<(), Setback>> {
        if let Some((send, rank)) = &mut self.send {
            let sent = ready!(Pin::new(send).poll(cx));
            let buffer = sent.map_err(|error| Setback::Send(*rank, error.into()))?;
            self.spares.give_back(buffer);
            self.send = None;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut [u8],
    ) -> Poll<std::result::Result<(), Setback>> {
        let Some((receive, leg, merge)) = &mut self.receive else {
            return Poll::Ready(Ok(()));
        };
        let received = ready!(Pin::new(receive).poll(cx)).map_err(Error::from);
        let closed = || Error::new(ErrorKind::Closed, "the group's endpoint was shut down");
        let received = received.and_then(|received| received.ok_or_else(closed));
        let received = received.map_err(|error| Setback::Link(leg.rank, error))?;
        let mut message = received.into_buffer();

        let names_call = self.exchange == 0;
        let header = self.call.header();
        let header = if names_call { &header[..] } else { &[] };
        if !message.starts_with(header) || message.len() != header.len() + leg.range.len() {
            let theirs = Call::decode(&message).ok().filter(|_| names_call);
            let error = mismatch((self.shared.rank, self.call), (leg.rank, theirs));
            return Poll::Ready(Err(Setback::Breach(error)));
        }
        if !merge.apply(
            &self.combine,
            &mut data[leg.range.clone()],
            &mut message[header.len()..],
        ) {
            return Poll::Ready(Err(Setback::Breach(wire::about(
                format_args!("rank {}", self.shared.rank),
                &panicked(),
            ))));
        }
        self.spares.give_back(message);
        self.receive = None;
        Poll::Ready(Ok(()))
    }
}

impl Spares {
    /// An empty buffer with room for `len` bytes.
    fn take(&mut self, len: usize) -> Vec<u8> {
        let is_first_larger = self.0[0].capacity() > self.0[1].capacity();
        let mut buffer = std::mem::take(&mut self.0[usize::from(!is_first_larger)]);
        buffer.clear();
        buffer.reserve_exact(len);
        buffer
    }

    fn give_back(&mut self, buffer: Vec<u8>) {
        let is_first_larger = self.0[0].capacity() > self.0[1].capacity();
        self.0[usize::from(is_first_larger)] = buffer;
    }
}

fn panicked() -> Error {
    Error::new(ErrorKind::Other, "the function of a reduction has panicked")
}

#[cold]
fn mismatch((rank, ours): (usize, Call), (other, theirs): (usize, Option<Call>)) -> Error {
    match theirs.filter(|theirs| *theirs != ours) {
        Some(theirs) => {
            let (ours, theirs) = (ours.to_string(), theirs.to_string());
            let hint = if ours == theirs {
                ", with another type of that name"
            } else {
                ""
            };
            let cause = format!(
                "the ranks disagree: rank {rank} called {ours}, and rank {other} called {theirs}{hint}"
            );
            Error::new(ErrorKind::InvalidInput, cause)
        }
        None => wire::malformed(format!(
            "rank {rank} got a stray message in place of rank {other}'s"
        )),
    }
}
