//! The target's view of writes with immediate data.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use crate::api::Domain;
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;
use crate::reactor::{Holder, Reactor};
use crate::runtime::{Pace, Wait};

/// Receives the immediate data that peers attach to their writes into this domain.
///
/// You get one from [`Domain::arrivals`]. An *arrival* is the [immediate value](crate::Transfer::immediate)
/// of one write, and it is reported only after all the bytes of that write are in memory. Arrivals are
/// reported in the order in which the writes completed here. A value that is reserved by an [`Immediate`] is
/// not reported.
///
/// Each arrival goes to exactly one reader. The domain keeps up to 2²⁰ unread arrivals, even if no reader
/// exists yet, and loses any beyond that.
///
/// `Arrivals` is also a [`Stream`], which ends when the domain shuts down. If the domain handle came from a
/// stream's link or from a group, reading fails once that stream has ended or that group has failed, and the
/// `Stream` ends after that error. Use [`Domain::unscoped`] for a reader that outlasts them.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// use fabric_async::Access;
///
/// let region = target.register(5, Access::WRITE).await?;
/// let arrivals = target.domain().arrivals();
///
/// peer.write("hello", region.remote()).immediate(42).await?;
///
/// assert_eq!(arrivals.recv().await?, 42);
/// assert_eq!(region.to_vec(), b"hello");
/// # Ok(()) }
/// ```
#[doc(alias = "FI_REMOTE_CQ_DATA")]
#[derive(Debug)]
pub struct Arrivals {
    domain: Domain,
    wait: Wait,
    has_ended: bool,
}

/// A reserved immediate value, with a count of the writes that have arrived with that value.
///
/// You get one from [`Domain::assign_immediate`] or [`Domain::reserve_immediate`]. Tell its
/// [`value`](Self::value) to the writers, and [`wait`](Self::wait) for the number of writes that you expect.
/// Those writes are not reported through [`Arrivals`]. Dropping the `Immediate` ends the reservation.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// use fabric_async::Access;
///
/// let region = target.register(6, Access::WRITE).await?;
/// let done = target.domain().assign_immediate();
///
/// for (offset, part) in [(0, "ab"), (2, "cd"), (4, "ef")] {
///     peer.write(part, region.remote().slice(offset..)?).immediate(done.value()).await?;
/// }
///
/// // Writes are counted even if they arrive before the wait begins.
/// done.wait(3).await?;
/// assert_eq!(region.to_vec(), b"abcdef");
/// assert_eq!(done.pending(), 0);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Immediate {
    domain: Domain,
    value: u64,
    id: usize,
}

impl Arrivals {
    pub(crate) fn new(domain: &Domain) -> Self {
        Self {
            domain: domain.clone(),
            wait: Wait::default(),
            has_ended: false,
        }
    }

    /// Waits for the next write with immediate data, and returns its value. The wait has no time limit.
    ///
    /// # Errors
    ///
    /// Returns [`Exhausted`](ErrorKind::Exhausted) once if arrivals were lost because too many were unread;
    /// the next call continues with those that were kept. When no arrival is left, it returns
    /// [`Closed`](ErrorKind::Closed) if the domain has been shut down, or the error of the stream or group
    /// from which the domain handle came. That error can be `Exhausted` too, and then comes at every call.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. Dropping the future loses no arrival.
    pub async fn recv(&self) -> Result<u64> {
        let check = |reactor: &mut Reactor, ticket| {
            let Reactor { arrivals, core, .. } = reactor;
            (arrivals.check_unreserved(&mut core.waiters, ticket))
                .or_else(|| self.domain.check_scope(reactor, ticket).map(Err))
        };
        let arrival = self.domain.shared().until(Pace::Eager, check).await;
        arrival
            .during("await an arrival")
            .on(self.domain.provider())
    }
}

impl Stream for Arrivals {
    type Item = Result<u64>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self {
            domain,
            wait,
            has_ended,
        } = self.get_mut();
        if *has_ended {
            return Poll::Ready(None);
        }
        // A scope may fail with any kind of error, even that of an overflow.
        let check = |reactor: &mut Reactor, ticket| {
            let Reactor { arrivals, core, .. } = reactor;
            (arrivals.check_unreserved(&mut core.waiters, ticket)).or_else(|| {
                let failure = domain.check_scope(reactor, ticket)?;
                *has_ended = true;
                Some(Err(failure))
            })
        };
        let arrival = ready!(wait.poll(domain.shared(), cx, Pace::Eager, check));
        let failure = arrival.as_ref().err().map(Error::kind);
        *has_ended |= failure.is_some_and(|kind| kind != ErrorKind::Exhausted);
        Poll::Ready(match failure {
            Some(ErrorKind::Closed) => None,
            _ => Some(arrival.during("await an arrival").on(domain.provider())),
        })
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.wait.cancel(self.domain.shared());
    }
}

impl Immediate {
    pub(crate) fn assign(domain: &Domain, holder: Holder) -> Self {
        let (value, id) = domain.shared().lock().arrivals.assign(holder);
        Self {
            domain: domain.clone(),
            value,
            id,
        }
    }

    pub(crate) fn reserve(domain: &Domain, value: u64) -> Result<Self> {
        let reserved = (domain.provider().check_immediate(value))
            .and_then(|()| domain.shared().lock().arrivals.reserve(value));
        Ok(Self {
            domain: domain.clone(),
            value,
            id: reserved.during("reserve_immediate").on(domain.provider())?,
        })
    }

    /// Returns the value that writers must pass to [`Transfer::immediate`](crate::Transfer::immediate).
    pub fn value(&self) -> u64 {
        self.value
    }

    /// Returns the number of writes that have arrived with this value and that no wait has consumed yet.
    pub fn pending(&self) -> u64 {
        self.domain.shared().lock().arrivals.count(self.id)
    }

    /// Consumes `count` arrivals if they are available now, and returns whether it did so. This costs less
    /// than [`wait`](Self::wait).
    ///
    /// While traffic is steady, it polls the completion queues for a few microseconds before it gives up.
    /// After `false`, call `wait` instead of looping, because `false` can also mean that the task must yield
    /// to others.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let done = target.domain().assign_immediate();
    /// peer.write("hello", remote).immediate(done.value()).await?;
    ///
    /// if !done.try_wait(1) {
    ///     done.wait(1).await?;
    /// }
    /// assert_eq!(region.slice(..5)?.to_vec(), b"hello");
    /// # Ok(()) }
    /// ```
    #[inline]
    #[must_use]
    pub fn try_wait(&self, count: u64) -> bool {
        (self.domain.shared()).try_fast_poll(|reactor| reactor.arrivals.take(self.id, count))
    }

    /// Waits until at least `count` arrivals are [pending](Self::pending), and subtracts `count` from them.
    /// The wait has no time limit.
    ///
    /// # Errors
    ///
    /// If too few writes have arrived, it returns [`Closed`](ErrorKind::Closed) once the domain has been shut
    /// down. If the value was reserved through the domain handle of a stream's link or of a group, it also
    /// returns the error that ends that stream or group.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. It consumes all `count` arrivals when it completes, and none if it is
    /// dropped before that.
    pub async fn wait(&self, count: u64) -> Result<()> {
        let waited = self.domain.shared().until(Pace::Eager, |reactor, ticket| {
            (reactor.arrivals)
                .check_reserved(self.id, count, &mut reactor.core.waiters, ticket)
                .or_else(|| self.domain.check_scope(reactor, ticket).map(Err))
        });
        waited
            .await
            .during("await arrivals")
            .on(self.domain.provider())
    }
}

impl Drop for Immediate {
    fn drop(&mut self) {
        self.domain.shared().lock().arrivals.release(self.value);
    }
}
