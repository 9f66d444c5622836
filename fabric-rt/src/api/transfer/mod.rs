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

/// How far a send or a write must have got before its [`Transfer`] completes. Choose a level with
/// [`Transfer::completion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionLevel {
    /// The provider has taken the data, and the buffer can be reused. A transfer of up to the [inject
    /// size](crate::Provider::inject_size) completes at once, unless it has to be queued. This is the default
    /// for sends.
    #[doc(alias = "FI_INJECT_COMPLETE")]
    Injected,
    /// The data has reached the peer's host, as far as the provider can tell.
    #[doc(alias = "FI_TRANSMIT_COMPLETE")]
    Transmitted,
    /// The data is in the peer's memory. This is the default for writes, because at the other levels a write
    /// with a wrong key can appear to succeed.
    #[doc(alias = "FI_DELIVERY_COMPLETE")]
    Delivered,
}

/// The future of a send, a write, a read or a [`Batch`](crate::Batch). It owns the buffer, and returns it on
/// completion.
///
/// The methods of [`Peer`] create transfers, and the methods here set their options. A transfer does nothing
/// until it is first polled or [started](Self::start). That moment fixes its order among the transfers to the
/// same peer, and from then on it proceeds even if it is not polled again. If too many transfers are in
/// flight to the peer, the library queues it until there is room.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use std::time::Duration;
///
/// use fabric_async::CompletionLevel;
///
/// let buffer = peer
///     .send(b"hello".to_vec())
///     .immediate(7)
///     .completion(CompletionLevel::Delivered)
///     .timeout(Duration::from_secs(10))
///     .await?;
/// assert_eq!(buffer, b"hello");
/// assert_eq!(receiver.recv().await?.unwrap().envelope().immediate(), Some(7));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The [`TransferError`] contains the buffer, unless the provider may still be using it.
///
/// | Kind | Cause |
/// |---|---|
/// | `InvalidInput` | The remote range or the buffer is too short, an option is invalid, or the peer was removed |
/// | `PermissionDenied` | The remote range lacks the necessary right |
/// | `MessageTooLarge` | The message exceeds the provider's limit, or has no tag and exceeds `max_send_size` |
/// | `Unsupported` | The provider lacks the operation or one of its options |
/// | `Exhausted` | There was no memory for a copy that the provider needs |
/// | `TimedOut` | The [time limit](Self::timeout) expired. The transfer may still take effect |
/// | `ConnectionLost`, `Closed` | The link broke, or was closed on this side |
///
/// Providers report a wrong or revoked key differently: `local` returns `PermissionDenied`, whereas tcp and
/// verbs drop the link and return `ConnectionLost`.
///
/// If the peer came from a stream's link or from a group, the transfer also fails when that stream or group
/// does, with the same error. Any part that had already been posted may still take effect.
///
/// # Cancel safety
///
/// Dropping a transfer is always memory safe, because the library keeps the buffer for as long as the
/// provider needs it. If the transfer was still queued, it does not happen. If any part had been posted, all
/// of it goes ahead. Dropping does not tell you which was the case; use [`try_detach`](Self::try_detach) if
/// you need to know.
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

    /// Gives a send a tag, so that only a receive whose [`Filter`](crate::Filter) accepts that tag gets the
    /// message.
    ///
    /// The transfer fails with [`Unsupported`](ErrorKind::Unsupported) if the provider lacks the
    /// [`TAGGED`](crate::Capabilities::TAGGED) capability. It fails with
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is not a send, or if the tag has more bits than the
    /// provider supports. On a group's endpoint, the tag must be below `Group::TAG_LIMIT`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::Filter;
    ///
    /// let one = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(1));
    /// let two = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(2));
    /// peer.send("for two").tag(2).await?;
    /// peer.send("for one").tag(1).await?;
    ///
    /// assert_eq!(one.await?.unwrap().buffer(), b"for one");
    /// assert_eq!(two.await?.unwrap().buffer(), b"for two");
    /// # Ok(()) }
    /// ```
    #[doc(alias = "fi_tsend")]
    #[doc(alias = "fi_tsendmsg")]
    #[doc(alias = "fi_tinject")]
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.options.tag = Some(tag);
        self
    }

    /// Attaches immediate data, a number that the peer receives separately from the bytes.
    ///
    /// The receiver of a send finds the value in the message's [`Envelope`](crate::Envelope). The target of a
    /// write gets it once through [`Arrivals`](crate::Arrivals) or an [`Immediate`](crate::Immediate), after
    /// every byte is in memory. That is also so if the write was split or is a batch.
    ///
    /// The transfer fails with [`InvalidInput`](ErrorKind::InvalidInput) if it is a read or a batch that ends
    /// in one, or if the value does not fit the provider's
    /// [`immediate_size`](crate::Provider::immediate_size). A write also fails if its value is from
    /// `0xFA00_0000` to `0xFAFF_FFFF`, because halos, rings and epochs use that range.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// peer.write("hello", remote).immediate(42).await?;
    ///
    /// assert_eq!(target.domain().arrivals().recv().await?, 42);
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    #[doc(alias = "fi_senddata")]
    #[doc(alias = "fi_writedata")]
    #[doc(alias = "FI_REMOTE_CQ_DATA")]
    #[inline]
    pub fn immediate(mut self, value: u64) -> Self {
        self.options.immediate = Some(value);
        self.options.is_own_immediate = false;
        self
    }

    /// Sets how far a send or a write must have got before the transfer completes.
    ///
    /// The default is [`CompletionLevel::Injected`] for sends and [`CompletionLevel::Delivered`] for writes.
    /// Reads ignore the setting. On a datagram endpoint, `Delivered` makes the transfer fail with
    /// [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::CompletionLevel;
    ///
    /// // This completes only when the message is in the receiver's memory.
    /// peer.send("hello").completion(CompletionLevel::Delivered).await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn completion(mut self, level: CompletionLevel) -> Self {
        self.options.level = Some(level);
        self
    }

    /// Delays the transfer until all earlier transfers to this peer have completed at the peer.
    ///
    /// The transfer fails with [`Unsupported`](ErrorKind::Unsupported) if the provider lacks the
    /// [`FENCE`](crate::Capabilities::FENCE) capability, or if it is a write with immediate data on cxi.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let write = peer.write("hello", remote).start();
    /// peer.send("written").fence().await?;
    ///
    /// assert_eq!(target.recv().await?.unwrap(), "written");
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// write.await?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "FI_FENCE")]
    pub fn fence(mut self) -> Self {
        self.options.is_fenced = true;
        self
    }

    /// Sets a time limit for this transfer, which replaces that of the peer or the endpoint. Without this
    /// call, a send on a connection has no limit.
    ///
    /// The time counts from the start of the transfer. When it expires, the transfer fails with
    /// [`TimedOut`](ErrorKind::TimedOut), up to 50 ms late. A transfer that had already been posted may still
    /// take effect.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use std::time::Duration;
    ///
    /// use fabric_async::ErrorKind;
    ///
    /// // This send waits for a condition that is never met.
    /// let send = peer.send("hello").after(std::future::pending());
    /// let error = send.timeout(Duration::from_millis(10)).await.unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::TimedOut);
    /// # Ok(()) }
    /// ```
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.options.limit = Some(limit);
        self
    }

    /// Delays posting the transfer until the future `condition` has completed. If `condition` returns an
    /// error, the transfer fails with that error.
    ///
    /// The transfer keeps its place in the order while it waits, so later transfers to the same peer wait
    /// too. Its time limit also runs.
    ///
    /// The domain's thread polls the condition. Typical conditions are the end of a GPU kernel, or a [word in
    /// memory](crate::Region::wait_u64) that a kernel sets. A second call replaces the first condition.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let (release, released) = tokio::sync::oneshot::channel::<()>();
    /// let condition = async move {
    ///     let _ = released.await;
    ///     Ok(())
    /// };
    /// let mut send = peer.send("hello").after(condition).start();
    /// assert!(send.try_finish().is_none());
    ///
    /// release.send(()).unwrap();
    /// send.await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), "hello");
    /// # Ok(()) }
    /// ```
    pub fn after(mut self, condition: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        self.options.condition = Some(Box::new(Mutex::new(Box::pin(condition))));
        self
    }

    /// Attaches an immediate value that the peer obtained from
    /// [`Domain::assign_protected_immediate`](crate::Domain::assign_protected_immediate). The safe method
    /// [`immediate`](Self::immediate) refuses such values on a write.
    ///
    /// # Safety
    ///
    /// When a protected value arrives, the peer may start to use the written memory as a plain slice. The
    /// peer must therefore have given `value` to the caller, and its protocol must allow this write at this
    /// moment.
    #[inline]
    pub unsafe fn protected_immediate(mut self, value: u64) -> Self {
        self = self.immediate(value);
        self.options.is_own_immediate = true;
        self
    }

    /// Stops the library from splitting a transfer of device memory into chunks.
    ///
    /// When device memory is staged through the host, the library normally uses chunks so that copying
    /// overlaps with transmission. The peer's [`Counter`](crate::Counter) counts each chunk as an operation.
    /// Use this option if the peer relies on that count, at the cost of the overlap. A transfer above the
    /// provider's largest message is still split.
    pub fn unchunked(mut self) -> Self {
        self.options.is_unchunked = true;
        self
    }

    /// Allows several ranges of a [`Batch`](crate::Batch) to share one libfabric operation, if the provider
    /// accepts a list of remote ranges.
    ///
    /// A [`Counter`](crate::Counter) then counts those ranges as one. The option has no effect on other
    /// transfers.
    pub fn coalesced(mut self) -> Self {
        self.options.is_coalesced = matches!(self.action, Action::Batch(_));
        self
    }

    /// Starts the transfer now instead of at its first poll. Options that are set afterwards have no effect.
    ///
    /// Use it to have several transfers in flight in a known order. You must still await the transfer to get
    /// its buffer or its error.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let first = peer.send("first").start();
    /// let second = peer.send("second").start();
    /// // The order in which they are awaited no longer matters.
    /// second.await?;
    /// first.await?;
    ///
    /// assert_eq!(receiver.recv().await?.unwrap(), "first");
    /// assert_eq!(receiver.recv().await?.unwrap(), "second");
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn start(mut self) -> Self {
        self.ensure_started();
        self
    }

    /// Starts the transfer if it need not be queued, and lets it finish in the background.
    ///
    /// The library drops the buffer when the transfer completes. Shutting the endpoint down waits for the
    /// transfer, and reports a failure. A transfer that has already started is detached even if it is queued.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// peer.ready().await?;
    /// peer.write("hello", remote).immediate(1).try_detach()?;
    ///
    /// assert_eq!(target.domain().arrivals().recv().await?, 1);
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](ErrorKind::WouldBlock) if the transfer would have to be queued. Await
    /// [`Peer::ready`] and then try again. It returns [`InvalidInput`](ErrorKind::InvalidInput),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), [`MessageTooLarge`](ErrorKind::MessageTooLarge) or
    /// [`Unsupported`](ErrorKind::Unsupported) if the transfer's arguments are refused. In those cases
    /// nothing was sent, and the error contains the buffer. If the link or the transfer has already failed,
    /// it returns that failure.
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

    /// Starts the transfer if necessary, and returns its result if it has completed, or `None` if it has not.
    ///
    /// This does not read the completion queue, so it sees only completions that the domain's thread or
    /// another future has found. Do not use the transfer again once it has returned a result.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let mut send = peer.send("hello");
    /// let buffer = match send.try_finish() {
    ///     Some(result) => result?,
    ///     None => send.await?,
    /// };
    /// assert_eq!(receiver.recv().await?.unwrap(), buffer);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The result is the same as that of awaiting the transfer: [`InvalidInput`](ErrorKind::InvalidInput),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), [`MessageTooLarge`](ErrorKind::MessageTooLarge) or
    /// [`Unsupported`](ErrorKind::Unsupported) if the transfer was refused, and
    /// [`TimedOut`](ErrorKind::TimedOut), [`ConnectionLost`](ErrorKind::ConnectionLost) or
    /// [`Closed`](ErrorKind::Closed) if it failed later.
    #[inline]
    pub fn try_finish(&mut self) -> Option<TransferResult<B>> {
        self.ensure_started();
        if let State::InFlight(id) = self.state {
            let outcome = self.peer.shared().lock().tx.check(id, None)?;
            self.settle(outcome);
        }
        Some(self.take_result())
    }

    /// Starts the transfer if necessary, and returns its result if it has completed. Otherwise it registers
    /// `waker`.
    ///
    /// Unlike an ordinary poll, this does not read the completion queue, spin or yield, so a waker or a
    /// [message handler](crate::Messages::dispatch) may call it. The thread that finds the completion wakes
    /// `waker`.
    ///
    /// # Errors
    ///
    /// The result is the same as that of awaiting the transfer: [`InvalidInput`](ErrorKind::InvalidInput),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), [`MessageTooLarge`](ErrorKind::MessageTooLarge) or
    /// [`Unsupported`](ErrorKind::Unsupported) if the transfer was refused, and
    /// [`TimedOut`](ErrorKind::TimedOut), [`ConnectionLost`](ErrorKind::ConnectionLost) or
    /// [`Closed`](ErrorKind::Closed) if it failed later.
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

        let mut planner = Planner::new(&self.peer, &mut self.options, &mut self.staging);
        // SAFETY: the buffers stay ours, untouched, for as long as the staging does.
        unsafe { planner.lay_out(&self.action, buffers, self.part)? };
        let is_patient = is_send && self.peer.is_connection();
        let (mut plan, staging_plan) = planner.finish();
        let limit = self
            .options
            .limit
            .or((!is_patient).then(|| self.peer.time_limit()));
        plan.is_limit_renewed =
            to.is_bulk && self.options.limit.is_none() && !self.peer.has_own_time_limit();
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
