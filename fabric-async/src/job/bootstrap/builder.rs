//! The settings of a group, and the ways of joining one.

use std::fmt;
use std::time::Duration;

use crate::Annotate;

use super::joining::{self, Exchange};
use super::launch;
use super::placement::Preferences;
use crate::job::Group;
use crate::{Domain, Error, ErrorKind, HostPort, Result, host_port};

const JOIN: &str = "join the group";

/// Configures a [`Group`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder {
    pub(crate) preferences: Preferences,
    pub(crate) limit: Duration,
    join_limit: Option<Duration>,
    pub(crate) job_id: Option<String>,
}

/// The user's own all-gather.
struct Supplied<F>(F);

impl Default for GroupBuilder {
    fn default() -> Self {
        Self {
            preferences: Preferences::default(),
            limit: Duration::from_secs(30),
            join_limit: None,
            job_id: None,
        }
    }
}

impl GroupBuilder {
    /// Uses this provider. The default is local if all ranks are on one host, and else RDMA hardware or
    /// tcp. This and [`domain`](Self::domain) replace each other.
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.preferences.provider = Some(name.into());
        self.preferences.domain = None;
        self
    }

    /// Uses this domain, which must serve reliable endpoints with tags.
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.preferences.domain = Some(domain.clone());
        self
    }

    /// Spreads a host's ranks over these interfaces or devices, in turn. It overrides
    /// `FABRIC_ASYNC_INTERFACES`. The default is every RDMA device, or on tcp the one interface that
    /// leads to the other ranks.
    pub fn interfaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.preferences.interfaces = names.into_iter().map(Into::into).collect();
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

    /// Names the job, so that a rank of another job which comes to the same address is refused. It
    /// overrides `FABRIC_ASYNC_JOB_ID`.
    ///
    /// Give every rank the same id, and each run a different one. [`join`](Self::join) also uses the
    /// ids that the launcher gives, so this matters most for [`join_at`](Self::join_at) and for ranks
    /// that a script starts.
    pub fn job_id(mut self, id: impl Into<String>) -> Self {
        self.job_id = Some(id.into());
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
    /// Dropping the future fails the other ranks, as if this one had died. If it had yet to reach rank 0,
    /// they go on waiting for it, and it can join again.
    pub async fn join(&self) -> Result<Group> {
        launch::join(self).await.during(JOIN)
    }

    /// Joins as `rank` of `size`, with no launcher. Rank 0 listens at `address` while the ranks join.
    ///
    /// It refuses a rank that has another [`job_id`](Self::job_id), and goes on. Among ranks with the
    /// same id or none, any sign of a second job fails them all.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) naming the ranks that did not come,
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a rank comes twice or ranks disagree about the size or
    /// the provider, [`InvalidData`](ErrorKind::InvalidData) if another job or something else answers at
    /// the address, and [`AddrInUse`](ErrorKind::AddrInUse) if rank 0 cannot have it. A rank that cannot
    /// open its endpoint fails all of them.
    ///
    /// # Cancel safety
    ///
    /// As for [`join`](Self::join).
    pub async fn join_at(&self, rank: usize, size: usize, address: impl HostPort) -> Result<Group> {
        // A launcher's ids do not count, since it need not have started these ranks together.
        let point = launch::RendezvousPoint {
            address: host_port::text_of(address),
            job: launch::JobIdentity::given(self.job_id.as_deref()).during(JOIN)?,
        };
        (launch::join_at(self, rank, size, point).await).during(JOIN)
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

    pub(crate) fn join_limit(&self) -> Duration {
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
