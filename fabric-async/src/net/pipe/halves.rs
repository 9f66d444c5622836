//! The two handles to a pipe, and how they wait.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::carrier::Sending;
use super::machine::Side;
use super::{Chunk, Loan, Medium, Pipe, State};
use crate::{Assist, Error, Result};

/// After this many reads with no write between them, the reader is taken to be only listening.
const ONE_WAY_READS: u32 = 8;
/// The loans that may be out, in number and in bytes. One is allowed whatever its size.
const MOST_LOANS: usize = 16;
const MOST_LENT_BYTES: usize = 32 << 20;

pub(crate) struct Reader {
    half: Half,
    /// Our own frames so far, as of the last poll.
    frames_sent: u64,
    reads_since_write: u32,
}

pub(crate) struct Writer {
    half: Half,
    /// A send that must finish before more is written.
    overdue: Option<Sending>,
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
        assist: match &pipe.medium {
            Medium::Fabric { domain, .. } => Some(domain.assist()),
            Medium::Socket { .. } => None,
        },
    };
    let reader = Reader {
        half: half(Side::Reader),
        frames_sent: 0,
        reads_since_write: 0,
    };
    (
        reader,
        Writer {
            half: half(Side::Writer),
            overdue: None,
        },
    )
}

impl Reader {
    /// The next bytes, or `None` at the end of the stream.
    #[inline]
    pub(crate) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Chunk>>> {
        let permit = ready!(coop::poll_proceed(cx));
        let mut frames_sent = 0;
        let first_look = self.half.look(|state| {
            let chunk = state.machine.read();
            frames_sent = state.machine.flow.issued().frames;
            chunk
        });
        if std::mem::replace(&mut self.frames_sent, frames_sent) != frames_sent {
            // A reply is due, so this is a new wait.
            self.reads_since_write = 0;
            self.half.stop_waiting();
        }
        // Between a request and its reply, spinning would only hold up the task that is to write it.
        let may_spin = !(1..ONE_WAY_READS).contains(&self.reads_since_write);
        let chunk = match first_look {
            Ok(chunk) => chunk,
            Err(seen) => ready!(
                self.half
                    .wait(cx, seen, may_spin, |state| state.machine.read())
            ),
        };
        self.reads_since_write = self.reads_since_write.saturating_add(1);
        permit.made_progress();
        Poll::Ready(chunk)
    }

    /// Tells the peer that its oldest loan has been read. An error means that the peer may have
    /// withdrawn it first, in which case shm reports a read that moved nothing as done.
    pub(crate) fn return_loan(&self) -> Result<()> {
        self.half.pipe.update(|state| state.machine.return_loan())
    }

    /// Ready if the stream has failed. It takes the place of a wait for bytes.
    pub(crate) fn poll_failure(&self, cx: &mut Context<'_>) -> Poll<Error> {
        let failure = |state: &mut State| state.machine.failure().cloned();
        self.half.look_or_enlist(cx, failure)
    }

    pub(crate) fn abort(&self, error: Error) {
        self.half.pipe.abort(error);
    }
}

impl Writer {
    #[inline]
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.overdue.is_some() {
            ready!(self.poll_overdue(cx))?;
        }
        self.half.poll(cx, |state| {
            let written = state.machine.write(slices)?;
            self.overdue = state.machine.take_overdue();
            Some(written)
        })
    }

    #[inline]
    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Not charged to the task's budget, since frameworks flush in every poll.
        match self.half.look(|state| state.machine.flush()) {
            Ok(flushed) => Poll::Ready(flushed),
            Err(seen) => self
                .half
                .wait(cx, seen, true, |state| state.machine.flush()),
        }
    }

    pub(crate) fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.half.poll(cx, |state| state.machine.finish())
    }

    /// Waits until a loan of `len` bytes may be made.
    pub(crate) fn poll_room_to_lend(
        &mut self,
        cx: &mut Context<'_>,
        len: usize,
    ) -> Poll<io::Result<()>> {
        self.half.poll(cx, |state| {
            let lent: usize = state.loans.iter().map(Loan::len).sum();
            let has_room = state.loans.is_empty()
                || state.loans.len() < MOST_LOANS && lent.saturating_add(len) <= MOST_LENT_BYTES;
            Some(state.machine.check_writable()).filter(|checked| has_room || checked.is_err())
        })
    }

    /// Keeps `loan` until the peer returns it. The peer must be told of it through the stream.
    pub(crate) fn lend(&self, loan: Loan) {
        self.half.pipe.update(|state| {
            state.machine.flow.lent();
            state.loans.push_back(loan);
        });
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

    #[cold]
    fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(Poll::Ready(sent)) = self.overdue.as_mut().map(|sending| sending.poll(cx)) else {
            let refusal = |state: &mut State| state.machine.check_writable().err();
            return self.half.look_or_enlist(cx, refusal).map(Err);
        };
        self.overdue = None;
        if let Err(error) = sent {
            self.half.pipe.update(|state| state.machine.mute(error));
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.overdue.take().into_iter().for_each(Sending::detach);
    }
}

impl Half {
    #[inline]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let permit = ready!(coop::poll_proceed(cx));
        let output = match self.look(&mut attempt) {
            Ok(output) => output,
            Err(seen) => ready!(self.wait(cx, seen, true, attempt)),
        };
        permit.made_progress();
        Poll::Ready(output)
    }

    /// Tries once. Failing that, it gives the count of news so far.
    #[inline]
    fn look<T>(
        &mut self,
        attempt: impl FnOnce(&mut State) -> Option<T>,
    ) -> std::result::Result<T, u32> {
        let (pipe, side) = (&*self.pipe, self.side as usize);
        // Without its waker, a task that finds its own frame is not polled again for nothing.
        let (outcome, _waker) = pipe.update(|state| {
            let seen = pipe.news[side].load(Ordering::Relaxed);
            (attempt(state).ok_or(seen), state.wakers[side].take())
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
            (None, _) => Poll::Pending,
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
        let (outcome, _old_waker) = self.pipe.update(|state| match attempt(state) {
            Some(output) => (Poll::Ready(output), None),
            None => (
                Poll::Pending,
                state.wakers[self.side as usize].replace(cx.waker().clone()),
            ),
        });
        outcome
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
        let _waker = self.pipe.update(|state| {
            state.halves -= 1;
            match (state.halves, self.side) {
                (0, _) => state.machine.drop_handles(),
                (_, Side::Writer) => drop(state.machine.finish()),
                (_, Side::Reader) => {}
            }
            state.wakers[self.side as usize].take()
        });
    }
}
