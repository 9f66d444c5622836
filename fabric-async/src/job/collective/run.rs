//! Carries out a schedule.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::call::{Call, HEADER_LIMIT};
use super::reduction::Combine;
use super::schedule::{Leg, Merge, SMALL, Schedule};
use crate::job::group::Shared;
use crate::job::group::health::{Alarm, Awaited, NO_LIMIT};
use crate::job::tags::{PROTOCOL_BITS, Protocol};
use crate::job::wire;
use crate::{Error, ErrorKind, Filter, Receive, Result, Transfer};

/// The bits of a tag that hold the step. The collective's number has the rest.
const STEP_BITS: u32 = 24;
pub(super) const NUMBER_BITS: u32 = PROTOCOL_BITS - STEP_BITS;

type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A step of a collective. Later ones compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::job) struct Position {
    pub(in crate::job) number: u64,
    pub(in crate::job) step: u64,
}

/// A collective under way. Each poll is given the data, so that it can go on with a copy.
pub(super) struct Run {
    shared: Arc<Shared>,
    number: u64,
    schedule: Schedule,
    combine: Combine,
    next_step: usize,
    names_call: bool,
    receive: Option<(Receive<Vec<u8>>, Leg, Merge)>,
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
    pub(super) fn new(shared: &Arc<Shared>, number: u64, call: Call, combine: Combine) -> Self {
        Self {
            shared: Arc::clone(shared),
            number,
            schedule: Schedule::new(
                call,
                shared.rank,
                shared.members.len(),
                shared.collectives.small,
            ),
            combine,
            next_step: 0,
            names_call: false,
            receive: None,
            send: None,
            spares: Spares::default(),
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
            step: step as u64,
        }
    }

    /// Ends the run, and leaves its buffers to the next.
    pub(super) fn into_shared(self) -> Arc<Shared> {
        self.shared.collectives.keep_spares(self.spares);
        self.shared
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>, data: &mut [u8]) -> Poll<Result<()>> {
        if self.next_step == 0 {
            // One that cannot succeed sends nothing, which nobody would read.
            self.shared.health.check()?;
            self.shared.health.check_collective(self.number)?;
            self.spares = self.shared.collectives.take_spares();
        }
        loop {
            if let Some(verdict) = &mut self.verdict {
                ready!(verdict.as_mut().poll(cx))?;
                (self.verdict, self.send) = (None, None);
            }
            match self.poll_steps(cx, data) {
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

    fn poll_steps(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut [u8],
    ) -> Poll<std::result::Result<(), Setback>> {
        loop {
            // The send is polled even while the receive is pending, so that its failure is seen.
            let received = self.poll_receive(cx, data)?;
            ready!(self.poll_send(cx))?;
            ready!(received);
            if !self.start_step(data)? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Says whether there was another.
    fn start_step(&mut self, data: &[u8]) -> std::result::Result<bool, Setback> {
        let Some(step) = self.schedule.step(self.next_step) else {
            return Ok(false);
        };
        let step_bits = self.next_step as u64 & ((1 << STEP_BITS) - 1);
        let tag = (self.shared).tag(Protocol::Collective, self.number << STEP_BITS | step_bits);
        self.next_step += 1;
        self.names_call = step.names_call;
        self.alarm.reset();
        let peer = |rank| (self.shared.peer(rank)).map_err(|error| Setback::Link(rank, error));
        if let Some((leg, merge)) = step.receive {
            // On shm it could not be inserted any more, once it has sent and exited.
            peer(leg.rank)?;
            // Until the ranks are known to agree, any small call may come.
            let buffer = self.spares.take(leg.range.len().max(HEADER_LIMIT + SMALL));
            let receive = self.shared.endpoint.recv_matching(buffer, Filter::tag(tag));
            self.receive = Some((receive, leg, merge));
        }
        if let Some(Leg { rank, range }) = step.send {
            let mut message = self.spares.take(HEADER_LIMIT + range.len());
            if step.names_call {
                self.schedule.call.put_header(&mut message);
            }
            message.extend_from_slice(&data[range]);
            let send = peer(rank)?.send(message).tag(tag).timeout(NO_LIMIT);
            self.send = Some((send.start(), rank));
        }
        Ok(true)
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

        let call = self.schedule.call;
        let header_len = match self.names_call {
            true => call.match_header(&message),
            false => Some(0),
        };
        let Some(header_len) = header_len.filter(|len| message.len() == len + leg.range.len())
        else {
            let theirs = Call::decode(&message).ok().filter(|_| self.names_call);
            let error = mismatch((self.shared.rank, call), (leg.rank, theirs));
            return Poll::Ready(Err(Setback::Breach(error)));
        };
        merge.apply(
            self.combine,
            &mut data[leg.range.clone()],
            &mut message[header_len..],
        );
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
