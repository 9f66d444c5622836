//! The two handles to a pipe, and how they wait.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use fabric_rt::internal::take_direct;
use tokio::io::ReadBuf;
use tokio::task::coop;

use super::exit::hide_error;
use super::fetch::Claim;
use super::{Medium, Pipe, RendezvousBuffer, State};
use crate::net::proto::machine::Side;
use crate::net::proto::{Chunk, Header, Kind};
use crate::{Assist, Error, RemoteRegion, Result};

/// After this many reads with no write between them, the reader is taken to be only listening.
const ONE_WAY_READS: u32 = 8;
/// A half that moves this much at once keeps the domain going itself, whether or not it has to wait.
const BULK: usize = 32 << 10;
/// The rendezvous buffers that may be out, in number and in bytes. One is allowed whatever its size.
const MOST_RENDEZVOUS: usize = 16;
const MOST_LENT_BYTES: usize = 32 << 20;

pub(crate) struct Reader {
    half: Half,
    waiting: Option<Waiting>,
}

#[derive(Clone, Copy)]
struct Waiting {
    is_for_reply: bool,
    may_spin: bool,
}

pub(crate) struct Writer {
    half: Half,
    /// A send must finish before more is written.
    is_congested: bool,
}

struct Half {
    pipe: Arc<Pipe>,
    side: Side,
    assist: Option<Assist>,
}

pub(super) fn split(pipe: &Arc<Pipe>) -> (Reader, Writer) {
    let half = |side| Half {
        pipe: Arc::clone(pipe),
        side,
        assist: pipe.assist(),
    };
    let reader = Reader {
        half: half(Side::Reader),
        waiting: None,
    };
    (
        reader,
        Writer {
            half: half(Side::Writer),
            is_congested: false,
        },
    )
}

impl Reader {
    pub(crate) fn pipe(&self) -> &Pipe {
        &self.half.pipe
    }

    /// The next bytes. `None` means the end of the stream, unless they have all gone straight into `buffer`.
    #[inline]
    pub(crate) fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<Result<Option<Chunk>>> {
        let permit = ready!(coop::poll_proceed(cx));
        let (mut reads_since_send, mut next_frame) = (0, (0, 0));
        let first_look = self.half.look(|state| {
            let chunk = state.machine.read();
            (reads_since_send, next_frame) =
                (state.machine.reads_since_send, state.machine.next_frame());
            chunk
        });
        let chunk = match first_look {
            Ok(chunk) => chunk,
            Err(seen) => {
                let is_first_poll = self.waiting.is_none();
                let may_spin = self.plan_wait(reads_since_send);
                match is_first_poll
                    .then(|| self.read_direct(next_frame, may_spin, buffer))
                    .flatten()
                {
                    Some(rest) => {
                        self.waiting = None;
                        permit.made_progress();
                        self.set_has_unread(!rest.is_empty());
                        return Poll::Ready(Ok((!rest.is_empty()).then(|| rest.into())));
                    }
                    None => ready!(
                        self.half
                            .wait(cx, seen, may_spin, |state| state.machine.read())
                    ),
                }
            }
        };
        self.waiting = None;
        if let Ok(Some(chunk)) = &chunk {
            self.set_has_unread(true);
            self.half.moved(chunk.len());
        }
        permit.made_progress();
        hide_error(cx, chunk)
    }

    /// Copies the next frame's payload from the provider's ring into `buffer`, and gives what did not fit.
    #[inline]
    fn read_direct(
        &self,
        next_frame: (u64, u32),
        may_spin: bool,
        buffer: &mut ReadBuf<'_>,
    ) -> Option<Vec<u8>> {
        let Medium::Fabric { peer, .. } = &self.half.pipe.medium else {
            return None;
        };
        let (filled, mut rest) = (buffer.filled().len(), Vec::new());
        let (header, len) = take_direct(peer, may_spin, |mut arrived| {
            let mut start = [0; Header::LEN];
            (arrived.remaining() > Header::LEN).then(|| arrived.copy_to(&mut &mut start[..]))?;
            let header = Header::decode(&start).ok()?;
            (header.kind == Kind::Data && (header.token, header.sequence) == next_frame)
                .then_some(())?;
            arrived.skip(header.payload_start() - Header::LEN);
            let len = arrived.remaining();
            arrived.copy_to(buffer);
            rest.reserve_exact(arrived.remaining());
            arrived.copy_to(&mut rest);
            Some((header, len))
        })?;
        if !self
            .half
            .pipe
            .update(|state| state.machine.receive_and_read(&header, len))
        {
            buffer.set_filled(filled);
            return None;
        }
        Some(rest)
    }

    /// Says whether the program has yet to read part of what it was given. The peer of a stream that
    /// closes meanwhile gets a reset.
    #[inline]
    pub(crate) fn set_has_unread(&self, has_unread: bool) {
        (self.half.pipe.has_unread).store(has_unread, Ordering::Relaxed);
    }

    /// Reads the peer's oldest rendezvous buffer, which is at `remote`, and returns it to the peer.
    pub(crate) fn poll_rendezvous(
        &mut self,
        cx: &mut Context<'_>,
        remote: RemoteRegion,
    ) -> Poll<Result<Bytes>> {
        let message = ready!(self.poll_fetch(cx, remote));
        hide_error(cx, message)
    }

    fn poll_fetch(&mut self, cx: &mut Context<'_>, remote: RemoteRegion) -> Poll<Result<Bytes>> {
        let pipe = &self.half.pipe;
        let mut fetch = match ready!(self.half.look_or_enlist(cx, State::claim_rendezvous))? {
            Claim::Prefetched(message) => return Poll::Ready(Ok(message)),
            Claim::Turn(unfinished) => unfinished.unwrap_or_else(|| pipe.fetch(remote)),
        };
        match fetch.as_mut().poll(cx)? {
            Poll::Ready(message) => {
                Poll::Ready(pipe.update(State::return_rendezvous).map(|()| message))
            }
            Poll::Pending => self.half.look_or_enlist(cx, |state| {
                state.suspend_fetch(fetch);
                state.machine.check_borrowing().err().map(Err)
            }),
        }
    }

    pub(crate) fn abort(&self, error: Error) {
        self.half.pipe.abort(error);
    }

    /// Says whether to spin within this poll. That suits a task that writes and then reads, or only reads.
    /// One that is always reading, as HTTP/2's is, would hold up its own writes and its handlers.
    #[inline]
    fn plan_wait(&mut self, reads_since_send: u32) -> bool {
        let is_for_reply = reads_since_send == 0;
        let may_spin = match self.waiting {
            None => is_for_reply || reads_since_send >= ONE_WAY_READS,
            Some(waiting) if waiting.is_for_reply == is_for_reply => waiting.may_spin,
            Some(_) => {
                self.half.stop_waiting();
                false
            }
        };
        self.waiting = Some(Waiting {
            is_for_reply,
            may_spin,
        });
        may_spin
    }
}

impl Writer {
    pub(crate) fn pipe(&self) -> &Pipe {
        &self.half.pipe
    }

    #[inline]
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_congested {
            ready!(self.poll_overdue(cx));
        }
        let mut is_holding = false;
        let written = ready!(self.half.poll(cx, |state| {
            let written = state.machine.write(slices)?;
            is_holding = state.machine.take_has_begun_holding();
            self.is_congested = state.machine.is_congested();
            Some(written)
        }))?;
        if is_holding {
            self.half.pipe.dismiss_watcher();
        }
        self.half.moved(written);
        Poll::Ready(Ok(written))
    }

    #[inline]
    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Not charged to the task's budget, since frameworks flush in every poll.
        let flush = |state: &mut State| state.machine.flush();
        let flushed = match self.half.look(flush) {
            Ok(flushed) => flushed,
            Err(seen) => ready!(self.half.wait(cx, seen, true, flush)),
        };
        hide_error(cx, flushed)
    }

    pub(crate) fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.half.poll(cx, |state| state.machine.finish())
    }

    /// Ends this direction for good, without waiting.
    pub(crate) fn finish(&self) {
        let unannounced = self.half.pipe.update(|state| {
            let unannounced = state.take_unannounced_rendezvous();
            drop(state.machine.finish());
            unannounced
        });
        unannounced.into_iter().for_each(RendezvousBuffer::release);
    }

    /// Waits until a rendezvous buffer of `len` bytes may be made.
    pub(crate) fn poll_room_to_lend(
        &mut self,
        cx: &mut Context<'_>,
        len: usize,
    ) -> Poll<io::Result<()>> {
        self.half.poll(cx, |state| {
            let lent: usize = state
                .rendezvous_buffers
                .iter()
                .map(RendezvousBuffer::len)
                .sum();
            let has_room = state.rendezvous_buffers.is_empty()
                || state.rendezvous_buffers.len() < MOST_RENDEZVOUS
                    && lent.saturating_add(len) <= MOST_LENT_BYTES;
            Some(state.machine.check_writable()).filter(|checked| has_room || checked.is_err())
        })
    }

    /// Keeps `rendezvous` until the peer returns it. The next `announcement` bytes must tell the peer of it.
    pub(crate) fn lend(&self, rendezvous: RendezvousBuffer, announcement: usize) {
        let refused = self.half.pipe.update(|state| {
            // The write of the announcement will fail too.
            if state.machine.check_writable().is_err() {
                return Some(rendezvous);
            }
            state.rendezvous_announced_at = state.machine.flow.issued().bytes + announcement as u64;
            state.machine.flow.lent();
            state.rendezvous_buffers.push_back(rendezvous);
            None
        });
        refused.into_iter().for_each(RendezvousBuffer::release);
    }

    pub(crate) fn set_eager(&self, is_eager: bool) {
        self.half.pipe.update(|state| {
            state.machine.is_eager = is_eager;
            state.machine.push(is_eager);
        });
    }

    pub(crate) fn is_eager(&self) -> bool {
        self.half.pipe.lock().machine.is_eager
    }

    /// Ready once the oldest send is over, or a write would fail.
    #[cold]
    fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.half.pipe.poll_congestion(cx).is_pending() {
            let refusal = |state: &mut State| state.machine.check_writable().err();
            drop(ready!(self.half.look_or_enlist(cx, refusal)));
        }
        self.is_congested = false;
        Poll::Ready(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.half.pipe.lock().halves > 1 {
            self.finish();
        }
    }
}

impl Half {
    #[inline]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut State) -> Option<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let permit = ready!(coop::poll_proceed(cx));
        let output = match self.look(&mut attempt) {
            Ok(output) => output,
            Err(seen) => ready!(self.wait(cx, seen, true, attempt)),
        };
        permit.made_progress();
        hide_error(cx, output)
    }

    /// Tries once. Failing that, it gives the count of news so far.
    #[inline]
    fn look<T>(
        &mut self,
        attempt: impl FnOnce(&mut State) -> Option<T>,
    ) -> std::result::Result<T, u32> {
        let (pipe, side) = (&*self.pipe, self.side as usize);
        // Without its waker, a reader that finds its own frame is not polled again for nothing. A writer's
        // stays, since a flush can succeed while a write still waits.
        let is_reader = matches!(self.side, Side::Reader);
        let (outcome, _waker) = pipe.update(|state| {
            let seen = pipe.news[side].load(Ordering::Relaxed);
            (
                attempt(state).ok_or(seen),
                state.wakers[side].take_if(|_| is_reader),
            )
        });
        if outcome.is_ok() {
            self.stop_waiting();
        }
        outcome
    }

    #[inline]
    fn wait<T>(
        &mut self,
        cx: &mut Context<'_>,
        seen: u32,
        may_spin: bool,
        attempt: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let news = &self.pipe.news[self.side as usize];
        let has_news = || news.load(Ordering::Relaxed) != seen;
        let spun = match (&mut self.assist, may_spin) {
            (Some(assist), true) => assist.poll_spin(cx, has_news),
            (Some(assist), false) => assist.poll_once(cx, has_news),
            (None, _) => self.pipe.leave_to_others(),
        };
        let outcome = self.look_or_enlist(cx, attempt);
        match (&outcome, spun) {
            (Poll::Ready(_), _) => self.stop_waiting(),
            // The news was not enough, so spinning goes on.
            (Poll::Pending, Poll::Ready(())) => cx.waker().wake_by_ref(),
            (Poll::Pending, Poll::Pending) => {}
        }
        outcome
    }

    #[inline]
    fn look_or_enlist<T>(
        &self,
        cx: &Context<'_>,
        attempt: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<T> {
        self.pipe.look_or_enlist(cx, self.side, attempt)
    }

    #[inline]
    fn moved(&mut self, bytes: usize) {
        if let (Some(assist), BULK..) = (&mut self.assist, bytes) {
            assist.turn();
        }
    }

    #[inline]
    fn stop_waiting(&mut self) {
        if let Some(assist) = &mut self.assist {
            assist.reset();
        }
    }
}

impl Drop for Half {
    fn drop(&mut self) {
        let (halves, _waker) = self.pipe.update(|state| {
            state.halves -= 1;
            (state.halves, state.wakers[self.side as usize].take())
        });
        if halves == 0 {
            self.pipe.close();
        }
    }
}
