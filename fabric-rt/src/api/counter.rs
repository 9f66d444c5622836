//! Counters of completed operations.

use std::fmt;
use std::sync::Arc;

use fabric_sys as sys;

use crate::api::Domain;
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;
use crate::runtime::Pace;

bitflags::bitflags! {
    /// The kinds of operation that a [`Counter`] counts on an endpoint.
    ///
    /// Combine them with `|`. If the library splits a transfer into several operations, each one is counted.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct CounterEvents: u64 {
        /// Messages that this endpoint has sent.
        const SEND = sys::FI_SEND;
        /// Messages that this endpoint has received. shm, and rxm before libfabric 2, also count an oversized
        /// message as a success.
        const RECV = sys::FI_RECV;
        /// Reads and fetching atomics that this endpoint has made.
        const READ = sys::FI_READ;
        /// Writes and non-fetching atomics that this endpoint has made. On tcp, closing the endpoint or
        /// removing a peer may add one to the count. Under rxm, so does a send that waits for delivery.
        const WRITE = sys::FI_WRITE;
        /// Reads that peers have made of local memory. The provider needs the
        /// [`RMA_EVENT`](crate::Capabilities::RMA_EVENT) capability.
        const REMOTE_READ = sys::FI_REMOTE_READ;
        /// Writes that peers have made to local memory. The provider needs the
        /// [`RMA_EVENT`](crate::Capabilities::RMA_EVENT) capability.
        const REMOTE_WRITE = sys::FI_REMOTE_WRITE;
    }
}

/// Counts how many of an endpoint's operations have succeeded, and how many have failed.
///
/// Open a counter with [`Domain::counter`], and pass it to the `count` method of an endpoint's builder
/// together with the [`CounterEvents`] to count. You can then wait for many operations without keeping a
/// future for each. Clones share the same counts.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
/// # let remote = region.remote();
/// # let domain = target.domain();
/// use fabric_async::{CounterEvents, Endpoint};
///
/// let writes = domain.counter()?;
/// let builder = Endpoint::builder().domain(domain).count(CounterEvents::WRITE, &writes);
/// let peer = builder.open().await?.insert(target.address())?;
///
/// // Nothing awaits these writes. The counter shows when they have completed.
/// for offset in [0, 8, 16] {
///     peer.ready().await?;
///     peer.write("data", remote.slice(offset..)?).try_detach()?;
/// }
/// assert_eq!(writes.wait(3).await?, 3);
/// assert_eq!(writes.errors()?, 0);
/// # Ok(()) }
/// ```
#[doc(alias = "fid_cntr")]
#[derive(Clone)]
pub struct Counter(Arc<Handle>);

struct Handle {
    domain: Domain,
    id: usize,
}

impl Counter {
    pub(crate) fn open(domain: &Domain) -> Result<Self> {
        let id = domain
            .shared()
            .with(|reactor| reactor.counters.open(&reactor.core));
        let id = id.during("open a counter").on(domain.provider())?;
        Ok(Self(Arc::new(Handle {
            domain: domain.clone(),
            id,
        })))
    }

    /// Returns the number of operations that have succeeded.
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](ErrorKind::Closed) if the domain has been shut down.
    #[doc(alias = "fi_cntr_read")]
    pub fn count(&self) -> Result<u64> {
        Ok(self.read()?.0)
    }

    /// Returns the number of operations that have failed.
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](ErrorKind::Closed) if the domain has been shut down.
    #[doc(alias = "fi_cntr_readerr")]
    pub fn errors(&self) -> Result<u64> {
        Ok(self.read()?.1)
    }

    /// Sets the number of successes, and leaves the number of failures unchanged. Operations that complete
    /// during the call may not be counted.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// let counter = domain.counter()?;
    /// counter.set(10)?;
    /// assert_eq!(counter.count()?, 10);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](ErrorKind::Closed) if the domain has been shut down.
    #[doc(alias = "fi_cntr_set")]
    pub fn set(&self, count: u64) -> Result<()> {
        let Handle { domain, id } = &*self.0;
        let result = domain
            .shared()
            .with(|reactor| reactor.counters.set(&mut reactor.core, *id, count));
        result.during("set a counter").on(domain.provider())
    }

    /// Waits until at least `threshold` operations have succeeded, and returns the count.
    ///
    /// The wait does not reset the counter, and it has no time limit. Providers do not signal a change in a
    /// counter, so the domain polls while a task is waiting.
    ///
    /// # Errors
    ///
    /// Returns [`Other`](ErrorKind::Other) if a counted operation fails during the wait, because the
    /// threshold may then never be reached. It returns [`Closed`](ErrorKind::Closed) if the domain has been
    /// shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it does not change the counter.
    #[doc(alias = "fi_cntr_wait")]
    pub async fn wait(&self, threshold: u64) -> Result<u64> {
        let Handle { domain, id } = &*self.0;
        let mut errors_at_first = None;
        let waited = domain.shared().until(Pace::Eager, |reactor, ticket| {
            let (count, errors) = match reactor.counters.read(&mut reactor.core, *id) {
                Ok(counts) => counts,
                Err(error) => return Some(Err(error)),
            };
            if count >= threshold {
                return Some(Ok(count));
            }
            if errors != *errors_at_first.get_or_insert(errors) {
                let cause =
                    format!("an operation failed after {count} of {threshold} had succeeded");
                return Some(Err(Error::new(ErrorKind::Other, cause)));
            }
            reactor
                .counters
                .watch(&mut reactor.core, *id, (count, errors), ticket)
        });
        waited
            .await
            .during("wait for a counter")
            .on(domain.provider())
    }

    /// The counter's place in `domain`, if that is where it was opened.
    pub(crate) fn id_in(&self, domain: &Domain) -> Result<usize> {
        let elsewhere = || Error::invalid("the counter belongs to another domain");
        (self.0.domain == *domain)
            .then_some(self.0.id)
            .ok_or_else(elsewhere)
    }

    fn read(&self) -> Result<(u64, u64)> {
        let Handle { domain, id } = &*self.0;
        let counts = domain
            .shared()
            .with(|reactor| reactor.counters.read(&mut reactor.core, *id));
        counts.during("read a counter").on(domain.provider())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.shared().lock().counters.release(self.id);
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").finish_non_exhaustive()
    }
}
