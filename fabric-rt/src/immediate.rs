//! The target's view of writes with immediate data.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;

use crate::domain::Domain;
use crate::drive::{Pace, Wait};
use crate::error::{Annotate, ErrorKind, Result};
use crate::reactor::{Holder, Reactor, Ticket};

/// The immediate data of peers' writes, in the order in which they landed; from [`Domain::arrivals`].
///
/// Each arrival goes to one reader, and the bytes of its write are in place by then. About a million
/// wait for a reader, whether or not there is one yet. As a [`Stream`] it ends with the domain.
#[derive(Debug)]
pub struct Arrivals {
    domain: Domain,
    wait: Wait,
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
        }
    }

    /// Takes the next arrival.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted), once, if arrivals were lost for want of a reader, and
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no arrival.
    pub async fn recv(&self) -> Result<u64> {
        let arrival = self
            .domain
            .shared()
            .until(Pace::Eager, check_unreserved)
            .await;
        arrival
            .during("await an arrival")
            .on(self.domain.provider())
    }
}

fn check_unreserved(reactor: &mut Reactor, ticket: Option<Ticket>) -> Option<Result<u64>> {
    reactor.arrivals.check_unreserved(&reactor.waiters, ticket)
}

impl Stream for Arrivals {
    type Item = Result<u64>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { domain, wait } = self.get_mut();
        wait.poll(domain.shared(), cx, Pace::Eager, check_unreserved)
            .map(|arrival| match arrival {
                Err(error) if error.kind() == ErrorKind::Closed => None,
                arrival => Some(arrival.during("await an arrival").on(domain.provider())),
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

    /// Waits until `count` arrivals are [pending](Self::pending), and takes them.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// It takes all of them or none.
    pub async fn wait(&self, count: u64) -> Result<()> {
        let waited = self.domain.shared().until(Pace::Eager, |reactor, ticket| {
            reactor
                .arrivals
                .check_reserved(self.id, count, &reactor.waiters, ticket)
        });
        waited
            .await
            .during("await arrivals")
            .on(self.domain.provider())
    }
}

/// Reserves a value that only [`own_immediate`](crate::driver::own_immediate) can send.
pub fn assign_own_immediate(domain: &Domain) -> Immediate {
    Immediate::assign(domain, Holder::Library)
}

/// Takes `count` arrivals if that can be done at once, which costs less than [`Immediate::wait`].
///
/// In steady traffic it reads the queues for some microseconds. `false` must be followed by that wait,
/// since it can also mean that the task is due to yield.
#[inline]
#[must_use]
pub fn glance_at(immediate: &Immediate, count: u64) -> bool {
    let Immediate { domain, id, .. } = immediate;
    (domain.shared()).glance(|reactor| reactor.arrivals.take(*id, count))
}

impl Drop for Immediate {
    fn drop(&mut self) {
        self.domain.shared().lock().arrivals.release(self.value);
    }
}
