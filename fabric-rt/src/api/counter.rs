//! Counters of completed operations.

use std::fmt;
use std::sync::Arc;

use fabric_sys as sys;

use crate::api::Domain;
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::Annotate;
use crate::runtime::Pace;

bitflags::bitflags! {
    /// What a [`Counter`] counts on an endpoint. A transfer that is split counts once for each piece.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct CounterEvents: u64 {
        /// Messages sent.
        const SEND = sys::FI_SEND;
        /// Messages received. shm, and rxm before libfabric 2, count an oversized one too.
        const RECV = sys::FI_RECV;
        /// Reads and fetching atomics made.
        const READ = sys::FI_READ;
        /// Writes and plain atomics made. On tcp, closing or removing a peer may add one, and
        /// under rxm so does a send that waits to be delivered.
        const WRITE = sys::FI_WRITE;
        /// Peers' reads. It needs [`RMA_EVENT`](crate::Capabilities::RMA_EVENT).
        const REMOTE_READ = sys::FI_REMOTE_READ;
        /// Peers' writes. It needs [`RMA_EVENT`](crate::Capabilities::RMA_EVENT).
        const REMOTE_WRITE = sys::FI_REMOTE_WRITE;
    }
}

/// Counts an endpoint's operations as they succeed or fail. It comes from [`Domain::counter`], and
/// clones share the counts.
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

    /// The number of operations that have succeeded.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    pub fn count(&self) -> Result<u64> {
        Ok(self.read()?.0)
    }

    /// The number of operations that have failed.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    pub fn errors(&self) -> Result<u64> {
        Ok(self.read()?.1)
    }

    /// Sets the number of successes. Operations that complete meanwhile may be missed.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) if the domain was shut down.
    pub fn set(&self, count: u64) -> Result<()> {
        let Handle { domain, id } = &*self.0;
        let result = domain
            .shared()
            .with(|reactor| reactor.counters.set(&mut reactor.core, *id, count));
        result.during("set a counter").on(domain.provider())
    }

    /// Waits until at least `threshold` operations have succeeded, and gives their number.
    ///
    /// # Errors
    ///
    /// Fails if an operation fails during the wait, since the threshold may then never be reached.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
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
