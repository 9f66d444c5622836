//! The future of an outgoing transfer.

mod options;
mod plan;
mod staging_task;

use std::fmt;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

pub(crate) use self::options::Action;
use self::options::Options;
use self::plan::Planner;
use crate::api::Peer;
use crate::api::memory::{Part, Staging};
use crate::base::error::{Error, ErrorKind, Result, TransferError, TransferResult};
use crate::mem::Place;
use crate::provider::Annotate;
use crate::reactor::{Handoff, Outcome, Reactor, Ticket};
use crate::runtime::{Pace, Wait, budget};

/// What it means for a send or a write to have completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionLevel {
    /// The provider has taken it, and the buffer is free. A transfer of up to the
    /// [inject size](crate::Provider::inject_size) completes at once. The default for sends.
    Injected,
    /// It has reached the peer's host, as far as the provider can tell.
    Transmitted,
    /// It is in the peer's memory. The default for writes, because at the lower levels a wrong key
    /// can pass for success.
    Delivered,
}

/// A send, a write, a read or a batch of them. It gives its buffer back when it is over.
///
/// It does nothing until it is polled or [started](Self::start). That gives it its place among the
/// transfers to the same peer, and from then on it proceeds whether or not it is polled again. If too
/// many are in flight, it waits for its turn.
///
/// # Errors
///
/// The [`TransferError`] has the buffer too, unless the provider may still be using it.
///
/// | Kind | Cause |
/// |---|---|
/// | `InvalidInput`, `PermissionDenied` | The remote range is too short, or lacks the right |
/// | `MessageTooLarge`, `Unsupported` | The provider cannot do it, or an untagged message exceeds `max_send_size` |
/// | `TimedOut` | Its [time limit](Self::timeout) ran out. It may still happen |
/// | `ConnectionLost`, `Closed` | The link broke, or was closed on this side |
///
/// If the peer came from a stream's link or from a group, the transfer also fails when that does, with the
/// same error. The part of it that had been posted may still happen.
///
/// # Cancel safety
///
/// Dropping it is always safe: the library keeps the buffer for as long as the provider needs it. A
/// transfer that was still waiting for its turn does not happen; any other happens whole. To know
/// which, use [`try_detach`](Self::try_detach).
#[must_use = "a transfer does nothing until it is awaited"]
pub struct Transfer<B: Send + 'static> {
    // Declared before the buffers, so that their registrations close first.
    staging: Staging,
    buffers: Option<B>,
    part: PartAt<B>,
    peer: Peer,
    action: Action,
    options: Options,
    state: State,
    wait: Wait,
    handoff: Option<Handoff<()>>,
}

/// Gives the buffers of a transfer one by one. It must reach them without moving their bytes.
type PartAt<B> = fn(&mut B, usize) -> Option<&mut dyn Part>;

enum State {
    Unstarted,
    InFlight(usize),
    Over(Result<()>),
}

impl<B: Part> Transfer<B> {
    #[inline]
    pub(crate) fn of_one(peer: &Peer, buffer: B, action: Action) -> Self {
        Self::new(peer, buffer, action, |buffer, position| {
            (position == 0).then_some(buffer)
        })
    }
}

impl<B: Part> Transfer<Vec<B>> {
    pub(crate) fn of_many(peer: &Peer, buffers: Vec<B>, action: Action) -> Self {
        Self::new(peer, buffers, action, |buffers, position| {
            Some(buffers.get_mut(position)?)
        })
    }
}

impl<B: Send + 'static> Transfer<B> {
    #[inline]
    fn new(peer: &Peer, buffers: B, action: Action, part: PartAt<B>) -> Self {
        Self {
            staging: Staging::default(),
            buffers: Some(buffers),
            part,
            peer: peer.clone(),
            action,
            options: Options::default(),
            state: State::Unstarted,
            wait: Wait::default(),
            handoff: None,
        }
    }

    /// Gives a send a tag, so that only a receive for that tag takes it. It needs
    /// [`TAGGED`](crate::Capabilities::TAGGED). To a rank of a group, it must be below `Group::TAG_LIMIT`.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.options.tag = Some(tag);
        self
    }

    /// Attaches immediate data, which must fit the provider's
    /// [`immediate_size`](crate::Provider::immediate_size).
    ///
    /// On a send, it comes with the message. On a write, the peer sees one [arrival](crate::Arrivals)
    /// once every byte has landed, even if the write was split or is a batch. A write cannot have a
    /// value from `0xFA00_0000` to `0xFAFF_FFFF`, which halos, rings and epochs use.
    #[inline]
    pub fn immediate(mut self, value: u64) -> Self {
        self.options.immediate = Some(value);
        self.options.is_own_immediate = false;
        self
    }

    /// Sets what completion means for a send or a write.
    #[inline]
    pub fn completion(mut self, level: CompletionLevel) -> Self {
        self.options.level = Some(level);
        self
    }

    /// Holds the transfer until all earlier ones to this peer have completed there. It needs
    /// [`FENCE`](crate::Capabilities::FENCE).
    pub fn fence(mut self) -> Self {
        self.options.is_fenced = true;
        self
    }

    /// Sets a time limit in place of the endpoint's. A send on a connection has none otherwise. The
    /// limit fires up to 50 ms late, and a transfer that had been posted may still happen.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.options.limit = Some(limit);
        self
    }

    /// Holds the transfer until `condition` has ended, and fails it if that does. The transfer has its
    /// place in the order meanwhile, so later ones to the same peer wait too, and its time limit runs.
    ///
    /// The condition is polled on the domain's thread. It may be a kernel's end, or a
    /// [word](crate::Region::wait_u64) that a kernel sets. A second call replaces the first.
    pub fn after(mut self, condition: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        self.options.condition = Some(Box::new(Mutex::new(Box::pin(condition))));
        self
    }

    /// Like [`immediate`](Self::immediate), for a value from the peer's
    /// [`assign_protected_immediate`](crate::Domain::assign_protected_immediate).
    ///
    /// # Safety
    ///
    /// The peer may lend memory as a slice once such a value arrives. So it must have given `value` to the
    /// caller, and the write must be one that its protocol allows now.
    #[inline]
    pub unsafe fn protected_immediate(mut self, value: u64) -> Self {
        self = self.immediate(value);
        self.options.is_own_immediate = true;
        self
    }

    /// Keeps a write from a device from being staged in chunks, each of which the peer's
    /// [`Counter`](crate::Counter) would count. Copying and writing then no longer overlap.
    pub fn unchunked(mut self) -> Self {
        self.options.is_unchunked = true;
        self
    }

    /// Starts the transfer now, rather than at its first poll. Settings made later have no effect.
    #[inline]
    pub fn start(mut self) -> Self {
        self.ensure_started();
        self
    }

    /// Starts the transfer if it need not wait for its turn, and lets it run with nobody waiting.
    /// Closing the endpoint waits for it, and reports if it failed.
    ///
    /// # Errors
    ///
    /// [`WouldBlock`](ErrorKind::WouldBlock) if it would have to wait; await `ready` and try again.
    /// That, or an error in its arguments, means that nothing was sent.
    pub fn try_detach(mut self) -> std::result::Result<(), TransferError<B>> {
        if let State::Unstarted = self.state {
            self.state = self
                .submit(false)
                .unwrap_or_else(|error| State::Over(Err(error)));
        }
        if let State::InFlight(id) = self.state {
            let peer = self.peer.clone();
            let mut locked = peer.shared().lock();
            self.wait.leave(&mut locked);
            let reactor = &mut *locked;
            self.state = State::Over(match reactor.tx.check(id, None) {
                Some(Outcome::Finished(result)) => result,
                unfinished => {
                    reactor.tx.detach(&mut reactor.core, id, self.take_memory());
                    if let Some(Outcome::Stuck(error)) = unfinished {
                        Err(error)
                    } else {
                        Ok(())
                    }
                }
            });
        }
        match std::mem::replace(&mut self.state, State::Over(Ok(()))) {
            State::Over(Err(error)) => Err(self.fail(error)),
            _ => Ok(()),
        }
    }

    /// Starts the transfer if need be, and gives its result if it is over. It reads no queue, so it
    /// sees only the completions that somebody else has found.
    ///
    /// # Errors
    ///
    /// Those of awaiting it.
    #[inline]
    pub fn try_finish(&mut self) -> Option<TransferResult<B>> {
        self.ensure_started();
        if let State::InFlight(id) = self.state {
            let outcome = self.peer.shared().lock().tx.check(id, None)?;
            self.settle(outcome);
        }
        Some(self.take_result())
    }

    /// Polls it without spinning, reading a queue or yielding, so that a waker or a
    /// [handler](crate::Messages::dispatch) may call this. Whoever finds the completion wakes `waker`.
    ///
    /// # Errors
    ///
    /// Those of awaiting it.
    pub fn poll_passive(&mut self, waker: &Waker) -> Poll<TransferResult<B>> {
        self.ensure_started();
        if let State::InFlight(id) = self.state {
            let check = |reactor: &mut Reactor, ticket| reactor.tx.check(id, ticket);
            let outcome =
                ready!((self.wait).check_or_enlist(&mut self.peer.shared().lock(), waker, check));
            self.settle(outcome);
        }
        Poll::Ready(self.take_result())
    }

    #[inline]
    fn settle(&mut self, outcome: Outcome<()>) {
        self.state = State::Over(match outcome {
            Outcome::Finished(result) => {
                if result.is_ok() {
                    // SAFETY: the provider is done, and we still have the buffers (rule 1).
                    unsafe { self.staging.copy_home(usize::MAX) };
                }
                self.state = State::Over(Ok(()));
                self.staging = Staging::default();
                result
            }
            Outcome::Stuck(error) => {
                self.abandon();
                Err(error)
            }
        });
    }

    #[inline]
    fn take_result(&mut self) -> TransferResult<B> {
        let State::Over(result) = &mut self.state else {
            unreachable!("a result is taken only from a transfer that is over");
        };
        let finished = || Error::invalid("the transfer was polled after it had finished");
        let result = std::mem::replace(result, Ok(()));
        match result.and_then(|()| self.buffers.take().ok_or_else(finished)) {
            Ok(buffers) => Ok(buffers),
            Err(error) => Err(self.fail(error)),
        }
    }

    #[inline]
    fn ensure_started(&mut self) {
        if let State::Unstarted = self.state {
            self.state = self
                .submit(true)
                .unwrap_or_else(|error| State::Over(Err(error)));
        }
    }

    #[inline]
    fn submit(&mut self, may_queue: bool) -> Result<State> {
        let (shared, to) = (self.peer.shared(), self.peer.destination());
        let Some(buffers) = &mut self.buffers else {
            return Ok(State::Over(Ok(())));
        };
        let is_send = matches!(self.action, Action::Send);
        let scope = self.peer.admit(is_send, self.options.tag)?;
        self.options.check(&self.action, &shared.provider)?;
        if (self.part)(buffers, 1).is_none()
            && let Some(only) = (self.part)(buffers, 0).map(|only| only.contents())
            && only.place() != Place::Device
            && let Some(step) = self.options.injection(&self.action, only.len(), &shared.provider)
            // SAFETY: we own the buffer, and it stays in place during the call.
            && unsafe { self.peer.try_inject(&step, only.bare())? }
        {
            return Ok(State::Over(Ok(())));
        }

        let mut planner = Planner::new(self.peer.endpoint(), &mut self.options, &mut self.staging);
        // SAFETY: the buffers stay ours, untouched, for as long as the staging does.
        unsafe { planner.lay_out(&self.action, buffers, self.part)? };
        let is_patient = is_send && self.peer.is_connection();
        let (mut plan, staging_plan) = planner.finish();
        let limit = self
            .options
            .limit
            .or((!is_patient).then(|| self.peer.time_limit()));
        let mut locked = shared.lock();
        let Reactor { tx, core, .. } = &mut *locked;
        if let Some(scope) = scope {
            // Under the lock, it either has failed or will find this transfer when it does.
            scope.check()?;
            plan.scope = Some(scope.id());
        }
        if !may_queue && !tx.is_clear(core, to)? {
            return Err(Error::new(
                ErrorKind::WouldBlock,
                "the peer is still being connected to, or too many transfers are in flight",
            ));
        }
        // SAFETY: the buffers and the staging leave `self` only once the reactor says `Finished`, or
        // for the reactor itself. Forgetting `self` leaks them (rule 1).
        let id = unsafe { tx.submit(core, to, plan, limit)? };
        if let Some(staging_plan) = staging_plan
            && let Some(gate) = tx.gate_of(id)
        {
            drop(locked);
            staging_plan.start(&self.peer, gate);
        }
        Ok(State::InFlight(id))
    }

    fn take_memory(&mut self) -> Box<dyn Send> {
        Box::new((std::mem::take(&mut self.staging), self.buffers.take()))
    }

    /// Leaves the transfer and its memory to the reactor.
    fn abandon(&mut self) {
        if let State::InFlight(id) = self.state {
            self.state = State::Over(Ok(()));
            let memory = self.take_memory();
            let mut locked = self.peer.shared().lock();
            self.wait.leave(&mut locked);
            let reactor = &mut *locked;
            reactor.tx.abandon(&mut reactor.core, id, memory);
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) -> TransferError<B> {
        self.staging = Staging::default();
        let error = error
            .during(self.action.name())
            .on(&self.peer.shared().provider);
        tracing::debug!(%error, "a transfer failed");
        TransferError::new(error, self.buffers.take())
    }
}

impl<B: Send + Unpin + 'static> Future for Transfer<B> {
    type Output = TransferResult<B>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // One that was started by hand has no siblings waiting behind it to be posted.
        let pace = match this.state {
            State::Unstarted => Pace::AfterYield,
            _ => Pace::Eager,
        };
        // Before anything can return `Pending` (rule 4).
        this.ensure_started();
        if let State::InFlight(id) = this.state {
            let is_handed = this.wait.take(this.handoff.as_ref()).is_some();
            let check = |reactor: &mut Reactor, ticket: Option<Ticket>| {
                if ticket.is_some() && this.handoff.is_none() {
                    this.handoff = Some(reactor.tx.handoff(id));
                }
                reactor.tx.check(id, ticket)
            };
            let outcome = match is_handed {
                true => Outcome::Finished(Ok(())),
                false => ready!(this.wait.poll(this.peer.shared(), cx, pace, check)),
            };
            this.settle(outcome);
        } else {
            ready!(budget::poll_charge(cx));
        }
        Poll::Ready(this.take_result())
    }
}

impl<B: Send + 'static> Drop for Transfer<B> {
    #[inline]
    fn drop(&mut self) {
        self.abandon();
        self.wait.cancel(self.peer.shared());
    }
}

impl<B: Send + 'static> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("action", &self.action.name())
            .field("is_started", &!matches!(self.state, State::Unstarted))
            .finish_non_exhaustive()
    }
}
