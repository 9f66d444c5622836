//! Carries out the links' actions on the fabric, and feeds them what comes back.
//!
//! There is no task for this, which would cost a change of thread. It runs in the waker of whoever finds
//! a completion, or in the call that made an action due, and never waits or reads a queue itself.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Mail;
use super::frame::{FRAME_LIMIT, Header};
use super::inbound::Fetch;
use super::link::Action;
use crate::job::group::Shared;
use crate::job::group::health::NO_LIMIT;
use crate::job::tags::Protocol;
use crate::job::wire::{self, Reader};
use crate::{Error, ErrorKind, Filter, PostedReceive, Result, Transfer};

/// The receives that stay posted for the frames of all ranks.
const POSTED_FRAMES: usize = 8;

/// The sends and receives that are in flight.
pub(super) struct InFlight(FuturesUnordered<Operation>);

enum Operation {
    Frame(PostedReceive<Vec<u8>>),
    Fetch(usize, Fetch, PostedReceive<Vec<u8>>),
    Send(Sending),
}

struct Sending {
    rank: usize,
    /// The length of a large message, which is held until this is over.
    held: Option<usize>,
    transfer: Transfer<Vec<u8>>,
    /// Its rank was gone at the last sweep.
    is_overdue: bool,
}

enum Completion {
    Frame(Result<Vec<u8>>),
    Fetch(usize, Fetch, Result<Vec<u8>>),
    Send(usize, Option<usize>, Result<()>),
}

impl InFlight {
    pub(super) fn new(shared: &Shared) -> Self {
        let post = |_| receive_frame(shared, Vec::with_capacity(FRAME_LIMIT));
        Self((0..POSTED_FRAMES).map(post).collect())
    }

    /// Does all that can be done now. Whatever is left wakes the waker in `cx`.
    pub(super) fn run(&mut self, mail: &Mail, cx: &mut Context<'_>) {
        loop {
            while let Some((rank, action)) = mail.next_action() {
                self.start(mail, rank, action);
            }
            let Poll::Ready(Some(completion)) = self.0.poll_next_unpin(cx) else {
                return;
            };
            self.complete(mail, completion);
        }
    }

    /// Drops the sends that nobody will take, which the provider might go on trying for ever: those to a
    /// rank that was gone at the last sweep, or `all`.
    pub(super) fn sweep(&mut self, shared: &Shared, all: bool) {
        let is_kept = |operation: &mut Operation| match operation {
            Operation::Send(send) => {
                let is_gone = shared.health.is_gone(send.rank);
                let was_gone = std::mem::replace(&mut send.is_overdue, is_gone);
                !(all || was_gone && is_gone)
            }
            _ => true,
        };
        let operations = std::mem::take(&mut self.0).into_iter();
        self.0 = (operations.filter_map(|mut it| is_kept(&mut it).then_some(it))).collect();
    }

    fn start(&mut self, mail: &Mail, rank: usize, action: Action) {
        let shared = &*mail.shared;
        let (bytes, tag, held) = match action {
            Action::Fetch(fetch) => return self.fetch(mail, rank, fetch),
            Action::SendFrame(frame) => (frame, frame_tag(shared, rank), None),
            Action::SendData { id, data } => {
                let held = Some(data.len());
                (data, data_tag(shared, shared.rank, rank, id), held)
            }
        };
        let mut transfer = match shared.peer(rank) {
            Ok(peer) => peer.send(bytes).tag(tag).timeout(NO_LIMIT),
            Err(error) => return mail.blame(rank, error),
        };
        match transfer.try_finish() {
            Some(sent) => {
                let sent = sent.map(drop).map_err(Error::from);
                self.complete(mail, Completion::Send(rank, held, sent));
            }
            None => self.0.push(Operation::Send(Sending {
                rank,
                held,
                transfer,
                is_overdue: false,
            })),
        }
    }

    fn fetch(&mut self, mail: &Mail, rank: usize, fetch: Fetch) {
        let (shared, mut buffer) = (&*mail.shared, Vec::new());
        if buffer.try_reserve_exact(fetch.len).is_err() {
            let (own, len) = (shared.rank, fetch.len);
            let cause =
                format!("rank {own} has no memory for rank {rank}'s message of {len} bytes");
            shared.fail(Error::new(ErrorKind::Exhausted, cause));
            return;
        }
        let filter = Filter::tag(data_tag(shared, rank, shared.rank, fetch.id));
        let receive = shared.endpoint.recv_matching(buffer, filter);
        self.0.push(Operation::Fetch(rank, fetch, receive));
    }

    fn complete(&mut self, mail: &Mail, completion: Completion) {
        let shared = &*mail.shared;
        let understood = match completion {
            Completion::Frame(Ok(frame)) => {
                let read = read_frame(mail, &frame);
                self.0.push(receive_frame(shared, frame));
                read
            }
            Completion::Frame(Err(error)) => return mail.end(error),
            Completion::Fetch(rank, fetch, Ok(data)) => mail.update(rank, |link, wakers| {
                link.inbound.on_fetched(fetch, data, wakers)
            }),
            Completion::Fetch(rank, _, Err(error)) => return mail.blame(rank, error),
            Completion::Send(rank, _, Err(error)) => return mail.blame(rank, error),
            Completion::Send(rank, held, Ok(())) => {
                if let Some(len) = held {
                    mail.update(rank, |link, wakers| link.on_data_sent(len, wakers));
                }
                Ok(())
            }
        };
        if let Err(error) = understood {
            shared.fail(wire::about(
                format_args!("a rank's message to rank {}", shared.rank),
                &error,
            ));
        }
    }
}

impl Future for Operation {
    type Output = Completion;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Completion> {
        let receive = |receive: &mut PostedReceive<Vec<u8>>| {
            let closed = || Error::new(ErrorKind::Closed, "the group's endpoint was shut down");
            receive
                .poll_passive(cx.waker())
                .map(|received| Ok(received?.ok_or_else(closed)?.into_buffer()))
        };
        Poll::Ready(match self.get_mut() {
            Self::Frame(frame) => Completion::Frame(ready!(receive(frame))),
            Self::Fetch(rank, fetch, data) => {
                Completion::Fetch(*rank, *fetch, ready!(receive(data)))
            }
            Self::Send(send) => {
                let sent = ready!(send.transfer.poll_passive(cx.waker()));
                Completion::Send(send.rank, send.held, sent.map(drop).map_err(Error::from))
            }
        })
    }
}

fn read_frame(mail: &Mail, frame: &[u8]) -> Result<()> {
    let mut reader = Reader(frame);
    let header = Header::read(&mut reader)?;
    mail.shared.check_rank(header.sender)?;
    mail.update(header.sender, |link, wakers| {
        link.on_frame(header, reader.0, wakers)
    })?;
    mail.announce_arrival();
    Ok(())
}

fn receive_frame(shared: &Shared, buffer: Vec<u8>) -> Operation {
    let filter = Filter::tag(frame_tag(shared, shared.rank));
    Operation::Frame(shared.endpoint.recv_matching(buffer, filter))
}

fn frame_tag(shared: &Shared, receiver: usize) -> u64 {
    shared.tag_to(receiver, Protocol::Mail, 0)
}

/// Ranks take at most 20 bits. Messages whose ids agree in the rest are sent in the order of their receives.
fn data_tag(shared: &Shared, sender: usize, receiver: usize, id: u64) -> u64 {
    const ID_BITS: u32 = 24;
    let bits = (sender as u64) << ID_BITS | id & ((1 << ID_BITS) - 1);
    shared.tag_to(receiver, Protocol::Rendezvous, bits)
}
