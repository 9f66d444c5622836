//! The target's view of writes with immediate data.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use crate::api::Domain;
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;
use crate::reactor::{Holder, Reactor, Ticket};
use crate::runtime::{Pace, Wait};

/// The immediate data of peers' writes, in the order in which they landed; from [`Domain::arrivals`].
///
/// Each arrival goes to one reader, and the bytes of its write are in place by then. About a million
/// wait for a reader, whether or not there is one yet. As a [`Stream`] it ends with the domain.
///
/// Made from the domain of a stream's link or of a group, it fails when that stream ends or that group
/// fails; see [`Domain::unscoped`]. As a [`Stream`] it ends after that error.
#[derive(Debug)]
pub struct Arrivals {
    domain: Domain,
    wait: Wait,
    has_ended: bool,
}

/// A reserved immediate value, whose arrivals are counted for its holder and for nobody else. It
/// comes from [`Domain::assign_immediate`] or [`Domain::reserve_immediate`], until it is dropped.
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

    /// Takes the next arrival.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted), once, if arrivals were lost for want of a reader, and
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down. Once all arrivals have been taken, also
    /// the error of the stream or the group from which the domain's handle came.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no arrival.
    pub async fn recv(&self) -> Result<u64> {
        let check = |reactor: &mut Reactor, ticket| check_unreserved(&self.domain, reactor, ticket);
        let arrival = self.domain.shared().until(Pace::Eager, check).await;
        arrival
            .during("await an arrival")
            .on(self.domain.provider())
    }
}

fn check_unreserved(
    domain: &Domain,
    reactor: &mut Reactor,
    ticket: Option<Ticket>,
) -> Option<Result<u64>> {
    (reactor
        .arrivals
        .check_unreserved(&mut reactor.core.waiters, ticket))
    .or_else(|| domain.check_scope(reactor, ticket).map(Err))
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
        let check = |reactor: &mut Reactor, ticket| check_unreserved(domain, reactor, ticket);
        let arrival = ready!(wait.poll(domain.shared(), cx, Pace::Eager, check));
        let failure = arrival.as_ref().err().map(Error::kind);
        *has_ended = failure.is_some_and(|kind| kind != ErrorKind::Exhausted);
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

    /// The value that writers must attach.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The number of arrivals that have come and not been waited for.
    pub fn pending(&self) -> u64 {
        self.domain.shared().lock().arrivals.count(self.id)
    }

    /// Takes `count` arrivals if that can be done at once, which costs less than [`wait`](Self::wait).
    ///
    /// In steady traffic it reads the queues for some microseconds. After `false`, call `wait` rather than
    /// this again, because `false` can also mean that the task is due to yield.
    #[inline]
    #[must_use]
    pub fn try_wait(&self, count: u64) -> bool {
        (self.domain.shared()).try_fast_poll(|reactor| reactor.arrivals.take(self.id, count))
    }

    /// Waits until `count` arrivals are [pending](Self::pending), and takes them.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down. If the value was reserved through the
    /// domain of a stream's link or of a group, and too few have come, also that stream's or group's error.
    ///
    /// # Cancel safety
    ///
    /// It takes all of them or none.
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
