//! The settings of a group, and the ways of joining one.

use std::fmt;
use std::time::Duration;

use fabric_rt::driver::Annotate;

use super::Group;
use super::joining::{self, Exchange};
use super::launch;
use super::placement::Wishes;
use crate::{Domain, Error, ErrorKind, HostPort, Result, host_port};

const JOIN: &str = "join the group";

/// Configures a [`Group`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder {
    pub(super) wishes: Wishes,
    pub(super) limit: Duration,
    join_limit: Option<Duration>,
}

/// The user's own all-gather.
struct Supplied<F>(F);

impl Default for GroupBuilder {
    fn default() -> Self {
        Self {
            wishes: Wishes::default(),
            limit: Duration::from_secs(30),
            join_limit: None,
        }
    }
}

impl GroupBuilder {
    /// Uses this provider. The default is shm if all ranks are on one host, and else RDMA hardware or
    /// tcp. This and [`domain`](Self::domain) replace each other.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.wishes.provider = Some(name.into());
        self.wishes.domain = None;
        self
    }

    /// Uses this domain, which must serve reliable endpoints with tags.
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.wishes.domain = Some(domain.clone());
        self
    }

    /// Spreads a host's ranks over these interfaces or devices, in turn. It overrides
    /// `FABRIC_ASYNC_INTERFACES`. The default is every RDMA device, or on tcp the one interface that
    /// leads to rank 0 or has the default route.
    pub fn interfaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.wishes.interfaces = names.into_iter().map(Into::into).collect();
        self
    }

    /// Sets how long a rank may be frozen or cut off before the group fails, 30 s by default. The
    /// longest that any rank sets counts. It is also the [endpoint's](crate::EndpointBuilder::timeout)
    /// time limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Sets how long each stage of joining waits for the other ranks. The default is the
    /// [`timeout`](Self::timeout).
    pub fn join_timeout(mut self, limit: Duration) -> Self {
        self.join_limit = Some(limit);
        self
    }

    /// Joins the job that `mpiexec`, `srun`, `mpirun` or torchrun started. With no launcher, it makes
    /// a group of one. Under `mpiexec` a process can join only once.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), with the remedy, if the launcher's variables are
    /// malformed or do not say how to reach the others. Otherwise as for [`join_at`](Self::join_at).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future may fail the other ranks, as if this one had died.
    pub async fn join(&self) -> Result<Group> {
        launch::join(self).await.during(JOIN)
    }

    /// Joins as `rank` of `size`, with no launcher. Rank 0 listens at `address` until all have come.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) naming the ranks that did not come,
    /// [`InvalidInput`](ErrorKind::InvalidInput) if ranks disagree about their numbers or their provider,
    /// [`InvalidData`](ErrorKind::InvalidData) if something else answers at the address, and
    /// [`AddrInUse`](ErrorKind::AddrInUse) if rank 0 cannot have it. A rank that cannot open its
    /// endpoint fails all of them.
    ///
    /// # Cancel safety
    ///
    /// As for [`join`](Self::join).
    pub async fn join_at(&self, rank: usize, size: usize, address: impl HostPort) -> Result<Group> {
        let meeting = launch::Meeting::at(host_port::text_of(address));
        (launch::meet(self, rank, size, meeting).await).during(JOIN)
    }

    /// Joins as `rank` of `size` through an all-gather of your own, such as MPI's. It is called a few
    /// times with up to 512 bytes, and must give every rank's bytes in the order of ranks.
    ///
    /// # Errors
    ///
    /// [`Other`](ErrorKind::Other) if `all_gather` fails, and [`InvalidData`](ErrorKind::InvalidData) if it
    /// gives something else. Otherwise as for [`join_at`](Self::join_at), except that a time-out cannot
    /// say who is missing.
    ///
    /// # Cancel safety
    ///
    /// As for [`join`](Self::join).
    pub async fn join_with<F, E>(
        &self,
        rank: usize,
        size: usize,
        all_gather: impl FnMut(Vec<u8>) -> F,
    ) -> Result<Group>
    where
        F: Future<Output = std::result::Result<Vec<Vec<u8>>, E>>,
        E: fmt::Display,
    {
        let joined = joining::join(self, rank, size, &mut Supplied(all_gather)).await;
        joined.during(JOIN)
    }

    pub(super) fn join_limit(&self) -> Duration {
        self.join_limit.unwrap_or(self.limit)
    }
}

impl<C, F, E> Exchange for Supplied<C>
where
    C: FnMut(Vec<u8>) -> F,
    F: Future<Output = std::result::Result<Vec<Vec<u8>>, E>>,
    E: fmt::Display,
{
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let failed =
            |error| Error::new(ErrorKind::Other, format!("the all-gather failed: {error}"));
        let gathering = (self.0)(own);
        let gathered = async { gathering.await.map_err(failed) };
        crate::background::within(limit, "the all-gather's result", gathered).await
    }
}
