//! Receiving: from an endpoint's own pool, and into the caller's buffers.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_core::Stream;

use crate::api::device::Landing;
use crate::api::memory::{Staging, Target};
use crate::api::{Dispatcher, EndpointHandle};
use crate::base::error::{Error, ErrorKind, Result, TransferError};
use crate::mem::{
    Body, Buffer, Direction, Envelope, Filter, INLINE_CAPACITY, Message, Place, Pool,
};
use crate::provider::Capabilities;
use crate::reactor::{Delivery, Handoff, Match, Outcome, Reactor, Ticket};
use crate::runtime::{Locked, Pace, Wait, budget};

/// The untagged messages of a connection or an endpoint, as a [`Stream`].
///
/// You get one from `Connection::messages` or `Endpoint::messages`. The stream ends after the last message of
/// a connection or endpoint that has closed. If it closed because of an error, that error is the last item.
/// An oversized message produces a [`MessageTooLarge`](ErrorKind::MessageTooLarge) item, which does not
/// itself end the stream.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// # use futures_core::Stream;
/// use std::future::poll_fn;
/// use std::pin::Pin;
///
/// let mut messages = receiver.messages();
/// peer.send("hello").await?;
///
/// // With `StreamExt` from `futures` or `tokio-stream`, this is `messages.next().await`.
/// let message = poll_fn(|cx| Pin::new(&mut messages).poll_next(cx)).await;
/// assert_eq!(message.unwrap()?, "hello");
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Dropping the stream, or a future that waits for its next item, loses no message.
#[derive(Debug)]
pub struct Messages {
    endpoint: EndpointHandle,
    wait: Wait,
    has_ended: bool,
}

/// A receive that has been posted with one of your buffers. Await it to get the message.
///
/// The methods `recv_into` and `recv_matching` of a connection or an endpoint post the receive at once, so it
/// can match a message before it is first polled. The handle owns the buffer until the receive completes.
/// Awaiting it returns a [`Received`], or `None` if the connection or endpoint has been closed without an
/// error.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use fabric_async::Filter;
///
/// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(7));
/// peer.send("hello").tag(7).await?;
/// assert_eq!(receive.await?.unwrap().buffer(), b"hello");
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The [`TransferError`] contains the buffer, unless the provider may still be using it.
///
/// | Kind | Cause |
/// |---|---|
/// | `MessageTooLarge` | The message exceeded the buffer's capacity, and is lost |
/// | `InvalidInput` | The filter's tag or peer is invalid, or the receive is untagged and the endpoint has its own pool |
/// | `Unsupported` | The provider cannot apply the filter |
/// | `Exhausted` | 1,024 messages that matched dropped receives have yet to be received |
/// | `ConnectionLost`, `TimedOut`, `Closed` | The connection failed, or the domain was shut down |
///
/// # Cancel safety
///
/// Awaiting `&mut PostedReceive` is cancel safe. Dropping the handle cancels the receive. If a message had
/// already matched it, that message goes to the next receive that accepts it.
///
/// Some providers, such as verbs and udp, cannot cancel a receive. There a dropped receive stays posted and
/// passes its message on. If the next receive has already been posted by then, it gets that message only when
/// a further message arrives.
#[must_use = "dropping a receive cancels it"]
pub struct PostedReceive<B: Target> {
    // Declared before the buffer, so that its registration closes first.
    staging: Staging,
    buffer: Option<B>,
    pending: Pending,
    /// For a buffer that is on a device.
    landing: Option<Box<Landing>>,
}

/// The result of a [`PostedReceive`]: your buffer with a message in it, and the message's [`Envelope`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use fabric_async::Filter;
///
/// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(7));
/// peer.send("hello").tag(7).await?;
///
/// let received = receive.await?.unwrap();
/// assert_eq!(received.envelope().size(), 5);
/// assert_eq!(received.envelope().tag(), Some(7));
/// assert_eq!(received.into_buffer(), b"hello");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received<B> {
    buffer: B,
    envelope: Envelope,
}

/// The outcome of [`PostedReceive::cancel`].
#[derive(Debug)]
#[allow(
    clippy::exhaustive_enums,
    reason = "a receive either has a message or has none"
)]
pub enum Cancelled<B> {
    /// The receive ended without a message. This is its buffer.
    Unused(B),
    /// A message matched the receive before it could be cancelled. This is that message.
    TooLate(Received<B>),
}

struct NextMessage<'a> {
    endpoint: &'a EndpointHandle,
    wait: Wait,
}

/// A receive or a peek in the reactor.
struct Pending {
    endpoint: EndpointHandle,
    state: std::result::Result<usize, Option<Error>>,
    wait: Wait,
    handoff: Option<Handoff<Envelope>>,
}

impl EndpointHandle {
    /// Takes the next message from the pool.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Message>>> + Send + Sync {
        NextMessage {
            endpoint: self,
            wait: Wait::default(),
        }
    }

    /// The messages from the pool.
    pub fn messages(&self) -> Messages {
        Messages {
            endpoint: self.clone(),
            wait: Wait::default(),
            has_ended: false,
        }
    }

    /// Posts a receive.
    #[inline]
    pub fn recv_into<B: Target>(&self, mut buffer: B, filter: Filter) -> PostedReceive<B> {
        let (mut staging, mut landing) = (Staging::default(), None);
        let mut post = || {
            self.check_filter(&filter)?;
            let (shared, id) = (self.shared(), self.id());
            let mut room = buffer.room()?;
            if room.place() == Place::Device {
                room = landing.insert(Landing::for_buffer(&mut buffer)?).room()?;
            }
            let room = room.truncated(shared.provider.max_message_size());
            // SAFETY: the buffer and the staging leave the handle only once the reactor says
            // `Finished`, or for the reactor itself. Forgetting the handle leaks them (rule 1).
            unsafe {
                let span = match shared.provider.prefix_size {
                    0 => staging.lend(shared, id, room, Direction::Incoming)?,
                    prefix => staging.stand_in_for(shared, id, prefix, room)?,
                };
                shared.with(|reactor| reactor.rx.start(&mut reactor.core, id, filter, Some(span)))
            }
        };
        let pending = Pending::new(self, post());
        PostedReceive {
            staging,
            buffer: Some(buffer),
            pending,
            landing,
        }
    }

    /// Describes a tagged message that has come and has no receive, if there is one.
    pub async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        let started = self.check_filter(&filter).and_then(|()| match filter.tag {
            Some(_) if !self.shared().provider.quirks.peeks => {
                let cause = "peeking would lose the message; tcp;ofi_rxm can peek, and shm from libfabric 2";
                Err(Error::new(ErrorKind::Unsupported, cause))
            }
            // SAFETY: a peek has no memory.
            Some(_) => unsafe { self.shared().with(|reactor| reactor.rx.start(&mut reactor.core, self.id(), filter, None)) },
            None => Err(Error::invalid("only tagged messages can be peeked at")),
        });
        let mut pending = Pending::new(self, started);
        match poll_fn(|cx| pending.poll(cx)).await {
            Outcome::Finished(Ok(Match::Message(envelope))) => Ok(Some(envelope)),
            Outcome::Finished(Ok(Match::Nothing | Match::EndOfStream)) => Ok(None),
            Outcome::Finished(Err(error)) | Outcome::Stuck(error) => {
                Err(self.explain(error, "peek"))
            }
        }
    }

    #[inline]
    fn check_filter(&self, filter: &Filter) -> Result<()> {
        let provider = &self.shared().provider;
        if let Some(restriction) = self.restriction() {
            restriction.check_filter(filter)?;
        }
        (filter.tag).map_or(Ok(()), |tag| provider.check_tag(tag & !filter.ignore))?;
        if filter.ignore != 0 && !provider.quirks.masks_tags {
            let cause = "a mask would send messages to the wrong receives; \
                         tcp;ofi_rxm takes masks, and shm from libfabric 1.19";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        if filter.source.is_none() {
            return Ok(());
        }
        if filter.tag.is_none() && !provider.quirks.directs_untagged {
            let cause = "the provider tells senders apart only in tagged messages; \
                         tcp;ofi_rxm and shm do in all";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        provider.require(Capabilities::DIRECTED_RECV)
    }

    #[inline]
    fn poll_recv(
        &self,
        wait: &mut Wait,
        cx: &mut Context<'_>,
        has_ended: &mut bool,
    ) -> Poll<Result<Option<Message>>> {
        if let Some(message) = wait.take(self.handoff()) {
            return Poll::Ready(Ok(Some(message)));
        }
        if !wait.is_pending()
            && self.shared().provider.quirks.built_in
            && let Some(permit) = budget::try_permit()
            && let Some(message) = self.take_small_message()
        {
            permit.spend();
            return Poll::Ready(Ok(Some(message)));
        }
        let is_ready = |reactor: &mut Reactor, ticket| self.is_readable(reactor, ticket);
        let mut reactor = ready!(wait.poll_locked(self.shared(), cx, Pace::Eager, is_ready));
        if reactor.rx.is_progress_due(self.id()) {
            self.shared().progress_once(&mut reactor);
        }
        let delivery = self.take_delivery(&mut reactor);
        *has_ended = delivery.is_none();
        Poll::Ready(self.unwrap_delivery(reactor, delivery))
    }

    #[inline(always)]
    fn take_small_message(&self) -> Option<Message> {
        let most = self.receive_buffers().message_size()?.min(INLINE_CAPACITY);
        let mut bytes = [0; INLINE_CAPACITY];
        let (size, source) = self.shared().take_direct(self.id(), true, |mut arrived| {
            let size = Some(arrived.remaining()).filter(|&size| size <= most)?;
            arrived.copy_to(&mut &mut bytes[..]);
            Some((size as u32, arrived.source))
        })?;
        Some(Message(Body::Inline {
            bytes,
            size,
            source,
        }))
    }

    /// Whether a reader of the pool would get a message, an error or the end.
    #[inline]
    pub(crate) fn is_readable(&self, reactor: &mut Reactor, ticket: Option<Ticket>) -> bool {
        reactor.rx.has_delivery(&reactor.core, self.id(), ticket)
            || self.domain().check_scope(reactor, ticket).is_some()
    }

    #[inline(always)]
    pub(crate) fn take_delivery(&self, reactor: &mut Reactor) -> Option<Delivery> {
        reactor.rx.take_delivery(&mut reactor.core, self.id())
    }

    /// A reader leaves, perhaps after it was woken for a message.
    #[inline]
    fn stop_receiving(&self, wait: &mut Wait) {
        if wait.is_pending() {
            let mut reactor = self.shared().lock();
            wait.leave(&mut reactor);
            reactor.rx.note_news(self.id());
        }
    }

    /// Turns what was taken from the pool into what a reader gets.
    #[inline(always)]
    pub(crate) fn unwrap_delivery(
        &self,
        reactor: Locked<'_>,
        delivery: Option<Delivery>,
    ) -> Result<Option<Message>> {
        match delivery {
            Some(Delivery::Copied(message)) => Ok(Some(message)),
            other => self.unwrap_any(reactor, other),
        }
    }

    #[inline(never)]
    fn unwrap_any(
        &self,
        reactor: Locked<'_>,
        delivery: Option<Delivery>,
    ) -> Result<Option<Message>> {
        let id = self.id();
        let result = match delivery {
            Some(Delivery::Copied(message)) => Ok(Some(message)),
            Some(Delivery::InPlace {
                slot,
                buffer,
                envelope,
            }) => {
                drop(reactor);
                let (body, replacement) = self.separate(buffer, envelope);
                self.shared()
                    .with(|reactor| reactor.rx.restock(&mut reactor.core, id, slot, replacement));
                Ok(Some(Message(body)))
            }
            Some(Delivery::Failed(error)) => Err(error),
            None => match self.domain().check_scope(&reactor, None) {
                Some(failure) => Err(failure),
                None => reactor.rx.end_of_pool(&reactor.core, id),
            },
        };
        result.map_err(|error| self.explain(error, "recv"))
    }

    /// Makes a message and an empty buffer out of a full one.
    fn separate(&self, mut full: Buffer, envelope: Envelope) -> (Body, Buffer) {
        // A reader that keeps small messages must not keep a large buffer with each.
        let is_worth_keeping = full.len() > full.capacity() / 16;
        let wanted = if is_worth_keeping {
            full.capacity()
        } else {
            full.len()
        };
        match Pool::try_take(self.shared(), wanted) {
            Ok(mut fresh) if is_worth_keeping => {
                full.swap_charge(&mut fresh);
                (Body::Registered(full, envelope), fresh)
            }
            Ok(mut copy) => {
                copy.copy_from_slice(&full);
                (Body::Registered(copy, envelope), full)
            }
            Err(_) => (Body::Heap(full.to_vec(), envelope), full),
        }
    }
}

impl Messages {
    /// Calls `handler` with each item of this stream as it arrives, and with `None` when the stream ends.
    ///
    /// The calls continue until you drop the returned [`Dispatcher`]. Use this to build a protocol of your
    /// own without waking a task for each message.
    ///
    /// The handler runs on whichever thread finds the message, as a waker does. That can happen inside this
    /// call, inside a poll of any of the domain's futures, or while an endpoint is being dropped. The handler
    /// must therefore not block, and must not take a lock that your code holds at any of those points. It may
    /// start transfers. Calls to the handler never overlap, and after it panics it is not called again.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// let (lengths, mut inbox) = tokio::sync::mpsc::unbounded_channel();
    /// let dispatcher = receiver.messages().dispatch(move |item| {
    ///     if let Some(Ok(message)) = item {
    ///         let _ = lengths.send(message.len());
    ///     }
    /// });
    ///
    /// peer.send("hello").await?;
    /// assert_eq!(inbox.recv().await, Some(5));
    /// drop(dispatcher);
    /// # Ok(()) }
    /// ```
    pub fn dispatch(
        self,
        handler: impl Fn(Option<Result<Message>>) + Send + Sync + 'static,
    ) -> Dispatcher {
        Dispatcher::start(self.endpoint.clone(), handler)
    }
}

impl Stream for Messages {
    type Item = Result<Message>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self {
            endpoint,
            wait,
            has_ended,
        } = self.get_mut();
        if *has_ended {
            return Poll::Ready(None);
        }
        endpoint
            .poll_recv(wait, cx, has_ended)
            .map(Result::transpose)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.endpoint.stop_receiving(&mut self.wait);
    }
}

impl Future for NextMessage<'_> {
    type Output = Result<Option<Message>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { endpoint, wait } = self.get_mut();
        endpoint.poll_recv(wait, cx, &mut false)
    }
}

impl Drop for NextMessage<'_> {
    #[inline]
    fn drop(&mut self) {
        self.endpoint.stop_receiving(&mut self.wait);
    }
}

impl Pending {
    #[inline]
    fn new(endpoint: &EndpointHandle, started: Result<usize>) -> Self {
        Self {
            endpoint: endpoint.clone(),
            state: started.map_err(Some),
            handoff: None,
            wait: Wait::default(),
        }
    }

    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<Match>> {
        let id = match &mut self.state {
            Ok(id) => *id,
            Err(error) => {
                let finished = || Error::invalid("the receive was polled after it had finished");
                return Poll::Ready(Outcome::Finished(Err(error
                    .take()
                    .unwrap_or_else(finished))));
            }
        };
        if let Some(envelope) = self.wait.take(self.handoff.as_ref()) {
            self.state = Err(None);
            return Poll::Ready(Outcome::Finished(Ok(Match::Message(envelope))));
        }
        let domain = self.endpoint.domain();
        let check = |reactor: &mut Reactor, ticket: Option<Ticket>| {
            if ticket.is_some() && self.handoff.is_none() {
                self.handoff = Some(reactor.rx.handoff(id));
            }
            (reactor.rx.check(id, ticket))
                .or_else(|| domain.check_scope(reactor, ticket).map(Outcome::Stuck))
        };
        let outcome = ready!(
            self.wait
                .poll(self.endpoint.shared(), cx, Pace::Eager, check)
        );
        if let Outcome::Finished(_) = outcome {
            self.state = Err(None);
        }
        Poll::Ready(outcome)
    }

    /// Leaves the receive, if it is still there, and its memory to the reactor.
    #[inline]
    fn abandon<M: Send + 'static>(&mut self, memory: impl FnOnce() -> M) {
        if let Ok(id) = std::mem::replace(&mut self.state, Err(None)) {
            let memory = Box::new(memory());
            let mut locked = self.endpoint.shared().lock();
            self.wait.leave(&mut locked);
            let reactor = &mut *locked;
            reactor.rx.abandon(&mut reactor.core, id, memory);
        }
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        self.abandon(|| ());
    }
}

impl<B: Target> PostedReceive<B> {
    /// Cancels the receive, and returns either the unused buffer or the message that matched first.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::{Cancelled, Filter};
    ///
    /// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(9));
    /// match receive.cancel().await? {
    ///     Cancelled::Unused(buffer) => assert!(buffer.is_empty()),
    ///     Cancelled::TooLate(message) => panic!("nobody sent {message:?}"),
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider cannot cancel receives. The receive
    /// then stays posted, and its message goes to a later receive. If the receive had already failed, this
    /// returns that failure, such as [`MessageTooLarge`](ErrorKind::MessageTooLarge) or
    /// [`ConnectionLost`](ErrorKind::ConnectionLost).
    ///
    /// # Cancel safety
    ///
    /// Dropping this future still cancels the receive. You lose the buffer, but a message that had matched
    /// goes to the next receive that accepts it.
    #[doc(alias = "fi_cancel")]
    pub async fn cancel(mut self) -> std::result::Result<Cancelled<B>, TransferError<B>> {
        if let Ok(id) = self.pending.state {
            let withdrawn = (self.pending.endpoint.shared())
                .with(|reactor| reactor.rx.withdraw(&mut reactor.core, id));
            withdrawn.map_err(|error| {
                TransferError::new(self.pending.endpoint.explain(error, "cancel"), None)
            })?;
        }
        poll_fn(|cx| self.poll_outcome(cx)).await
    }

    #[inline]
    fn poll_outcome(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<std::result::Result<Cancelled<B>, TransferError<B>>> {
        let outcome = match self.landing.is_some() {
            true => ready!(self.poll_landing(cx)),
            false => ready!(self.pending.poll(cx)),
        };
        Poll::Ready(self.conclude(outcome))
    }

    #[inline]
    fn conclude(
        &mut self,
        outcome: Outcome<Match>,
    ) -> std::result::Result<Cancelled<B>, TransferError<B>> {
        let result = match outcome {
            Outcome::Finished(result) => result,
            Outcome::Stuck(error) => {
                self.abandon();
                Err(error)
            }
        };
        let staging = std::mem::take(&mut self.staging);
        let mut buffer = self.buffer.take();
        if let (Ok(Match::Message(envelope)), Some(buffer)) = (&result, &mut buffer) {
            // SAFETY: the provider is done (rule 1), and has written that many bytes.
            unsafe {
                staging.copy_home(envelope.size);
                buffer.assume_filled(envelope.size);
            }
        }
        drop(staging);
        match (result, buffer) {
            (Ok(Match::Message(envelope)), Some(buffer)) => {
                Ok(Cancelled::TooLate(Received { buffer, envelope }))
            }
            (Ok(_), Some(buffer)) => Ok(Cancelled::Unused(buffer)),
            (Ok(_), None) => unreachable!("the buffer is taken only once the receive has finished"),
            (Err(error), buffer) => Err(TransferError::new(
                self.pending.endpoint.explain(error, "receive"),
                buffer,
            )),
        }
    }

    /// The message stays in the reactor until it is on the device, so that dropping loses nothing (rule 3).
    #[cold]
    fn poll_landing(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<Match>> {
        let Pending {
            endpoint,
            state,
            wait,
            ..
        } = &mut self.pending;
        if let (Ok(id), Some(landing)) = (state, &mut self.landing) {
            let peek = |reactor: &mut Reactor, ticket| {
                (reactor.rx.check_size(*id, ticket).map(Ok))
                    .or_else(|| endpoint.domain().check_scope(reactor, ticket).map(Err))
            };
            let landed = match ready!(wait.poll(endpoint.shared(), cx, Pace::Eager, peek)) {
                Ok(Some(size)) => ready!(landing.poll(cx, size)),
                no_message => no_message.map(drop),
            };
            if let Err(error) = landed {
                return Poll::Ready(Outcome::Stuck(error));
            }
        }
        self.landing = None;
        self.pending.poll(cx)
    }

    #[inline]
    fn abandon(&mut self) {
        self.pending
            .abandon(|| (std::mem::take(&mut self.staging), self.buffer.take()));
    }
}

impl PostedReceive<Vec<u8>> {
    /// Returns the receive's result if it has completed, and otherwise registers `waker`.
    ///
    /// Unlike an ordinary poll, this does not read the completion queue, spin or yield, so a waker or a
    /// [message handler](crate::Messages::dispatch) may call it. The thread that finds the completion wakes
    /// `waker`.
    ///
    /// # Errors
    ///
    /// The result is the same as that of awaiting the receive: [`InvalidInput`](ErrorKind::InvalidInput),
    /// [`Unsupported`](ErrorKind::Unsupported) or [`Exhausted`](ErrorKind::Exhausted) if it could not be
    /// posted, [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message exceeded the buffer, or the
    /// error that ended the connection.
    pub fn poll_passive(&mut self, waker: &Waker) -> Poll<<Self as Future>::Output> {
        let Pending {
            endpoint,
            state,
            wait,
            ..
        } = &mut self.pending;
        let Ok(id) = *state else {
            return Pin::new(self).poll(&mut Context::from_waker(waker));
        };
        let check = |reactor: &mut Reactor, ticket| reactor.rx.check(id, ticket);
        let outcome = ready!(wait.check_or_enlist(&mut endpoint.shared().lock(), waker, check));
        if let Outcome::Finished(_) = outcome {
            *state = Err(None);
        }
        Poll::Ready(self.conclude(outcome).map(Cancelled::received))
    }
}

impl<B> Cancelled<B> {
    #[inline]
    fn received(self) -> Option<Received<B>> {
        match self {
            Self::TooLate(received) => Some(received),
            Self::Unused(_) => None,
        }
    }
}

impl<B: Target> Future for PostedReceive<B> {
    type Output = std::result::Result<Option<Received<B>>, TransferError<B>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_outcome(cx).map_ok(Cancelled::received)
    }
}

impl<B: Target> Drop for PostedReceive<B> {
    #[inline]
    fn drop(&mut self) {
        self.abandon();
    }
}

impl<B: Target> fmt::Debug for PostedReceive<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostedReceive").finish_non_exhaustive()
    }
}

impl<B> Received<B> {
    /// Returns the message's size, source, tag and immediate data.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Borrows the buffer. Its length is that of the message, unless it is a [`Region`](crate::Region). A
    /// region keeps its own length, so take the message's size from the [`envelope`](Self::envelope).
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// Returns the buffer with the message in it, for example to post it again.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}
