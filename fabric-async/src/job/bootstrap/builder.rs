//! The settings of a group, and the ways of joining one.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use crate::Annotate;

use super::joining::{self, Exchange};
use super::launch;
use super::placement::Preferences;
use crate::device::Device;
use crate::job::Group;
use crate::{Capabilities, Domain, Error, ErrorKind, HostPort, Result, environment, host_port};

const JOIN: &str = "join the group";

/// Configures a [`Group`] and joins it. Get one from [`Group::builder`].
///
/// There are three ways to join:
///
/// - [`join`](Self::join) finds the other ranks through the launcher that started the job.
/// - [`join_at`](Self::join_at) needs no launcher. You give each process its rank and the address of rank 0.
/// - [`join_with`](Self::join_with) uses an all-gather that you supply, such as MPI's.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use std::time::Duration;
///
/// use fabric_async::job::Group;
///
/// let group = Group::builder()
///     .provider("local")
///     .timeout(Duration::from_secs(60))
///     .join()
///     .await?;
/// assert_eq!(group.domain().provider().name(), "local");
/// group.leave().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupBuilder {
    pub(crate) preferences: Preferences,
    limit: Option<Duration>,
    join_limit: Option<Duration>,
    collective_limit: Option<Duration>,
    pub(crate) job_id: Option<String>,
}

/// The user's own all-gather.
struct Supplied<F>(F);

impl GroupBuilder {
    /// Sets the provider, which must be the same on every rank.
    ///
    /// If all ranks are on one host, the default is `local`. Otherwise it is RDMA hardware where there is
    /// some, and tcp where there is none. This call replaces an earlier call of [`domain`](Self::domain).
    pub fn provider(mut self, name: impl Into<String>) -> Self {
        self.preferences.provider = Some(name.into());
        self.preferences.domain = None;
        self
    }

    /// Opens the group's endpoint on an existing domain, which must support reliable endpoints and tagged
    /// messages.
    ///
    /// This call takes the place of [`provider`](Self::provider). Of the two, the one that you call last
    /// applies.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::Group;
    /// use fabric_async::{Domain, EndpointKind};
    ///
    /// let domain = Domain::builder()
    ///     .provider("local")
    ///     .endpoint_kind(EndpointKind::Reliable)
    ///     .build()?;
    /// let group = Group::builder().domain(&domain).join().await?;
    /// assert_eq!(group.domain(), &domain);
    /// group.leave().await?;
    /// # Ok(()) }
    /// ```
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.preferences.domain = Some(domain.clone());
        self
    }

    /// Spreads the ranks of each host over these network interfaces or RDMA devices, which they take in turn.
    ///
    /// This setting overrides the variable `FABRIC_ASYNC_INTERFACES`. By default, each rank uses one of the
    /// RDMA devices that are nearest to its cores. On tcp, it uses the interface that leads to the other
    /// ranks.
    pub fn interfaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.preferences.interfaces = names.into_iter().map(Into::into).collect();
        self
    }

    /// Sets how long a rank may be frozen or cut off before the group fails. The default is 30 seconds.
    ///
    /// If the ranks set different values, the longest applies to all of them. The value is also the
    /// [time limit of the group's endpoint](crate::EndpointBuilder::timeout). Raise it before you stop a rank
    /// in a debugger.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = Some(limit);
        self
    }

    /// Sets how long each stage of joining waits for the other ranks.
    ///
    /// This setting overrides the variable `FABRIC_ASYNC_JOIN_TIMEOUT`. If neither is set, the limit is the
    /// [`timeout`](Self::timeout) if you have set one, and otherwise 10 minutes.
    pub fn join_timeout(mut self, limit: Duration) -> Self {
        self.join_limit = Some(limit);
        self
    }

    /// Sets how long a collective may wait without making any progress. The default is 30 minutes.
    ///
    /// When the limit runs out, the group fails with a [`TimedOut`](ErrorKind::TimedOut) error that names the
    /// collective and the ranks that did not call it. This setting overrides the variable
    /// `FABRIC_ASYNC_COLLECTIVE_TIMEOUT`.
    pub fn collective_timeout(mut self, limit: Duration) -> Self {
        self.collective_limit = Some(limit);
        self
    }

    /// Requires these capabilities of the provider, in addition to those that the group itself needs.
    ///
    /// Use this if you need more from the group's [`endpoint`](Group::endpoint), such as atomics. Joining
    /// fails if no provider has the capabilities.
    pub fn capabilities(mut self, capabilities: Capabilities) -> Self {
        self.preferences.capabilities = Some(capabilities);
        self
    }

    /// Chooses the network card that is nearest to `device`, and lets transfers reach the device's memory
    /// directly where the provider can do so.
    ///
    /// The group builds its domain with [`DomainBuilder::for_device`](crate::DomainBuilder::for_device). This
    /// setting has no effect if you supply a [`domain`](Self::domain).
    pub fn for_device(mut self, device: impl Device) -> Self {
        let builder = AssertUnwindSafe(Domain::builder().for_device(device));
        self.preferences.near_device = Some(Arc::new(builder));
        self
    }

    /// Names the job, so that a rank of another job is refused if it comes to the same address.
    ///
    /// Give every rank the same id, and give each run a different one. This setting overrides the variable
    /// `FABRIC_ASYNC_JOB_ID`. Since [`join`](Self::join) also compares the ids that the launcher provides,
    /// your own id matters most for [`join_at`](Self::join_at) and for ranks that a script starts.
    pub fn job_id(mut self, id: impl Into<String>) -> Self {
        self.job_id = Some(id.into());
        self
    }

    /// Joins the job that `mpiexec`, `mpirun`, `srun` or torchrun started. Without a launcher, it returns a
    /// group of one rank.
    ///
    /// Under MPICH's `mpiexec`, and other launchers that use PMI-1, a process can join only once. Clone or
    /// [`duplicate`](Group::duplicate) the group if you need another.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the launcher's variables are malformed or do not say
    ///   how to reach the other ranks. The error says how to correct that.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if a setting is invalid, if a rank joins twice, or if the
    ///   ranks disagree about the size of the job or the provider.
    /// - [`TimedOut`](ErrorKind::TimedOut) if some ranks do not join within the
    ///   [`join_timeout`](Self::join_timeout).
    /// - [`InvalidData`](ErrorKind::InvalidData) if another job or another program answers at the address
    ///   where the ranks meet.
    /// - [`AddrInUse`](ErrorKind::AddrInUse) if rank 0 cannot listen at that address because it is taken.
    ///
    /// If any rank cannot open its endpoint, the join fails on every rank.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. Dropping the future makes the other ranks fail, as if this rank had
    /// died. The exception is a rank that has not yet reached rank 0: the others go on waiting for it, and it
    /// can try again.
    #[doc(alias = "MPI_Init_thread")]
    #[doc(alias = "init_process_group")]
    pub async fn join(&self) -> Result<Group> {
        launch::join(self).await.during(JOIN)
    }

    /// Joins a group of `size` ranks as the given `rank`, without a launcher.
    ///
    /// Every rank passes the same `address`. Rank 0 listens there until all ranks have joined, and the others
    /// connect to it.
    ///
    /// Rank 0 refuses a rank that has a different [`job_id`](Self::job_id), and goes on waiting for its own
    /// ranks. If two jobs have the same id or none, any sign of the second job fails the join on every rank.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::Group;
    ///
    /// # let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    /// // Each rank is usually a process of its own, but here one process is both.
    /// let builder = Group::builder().provider("local").job_id("example");
    /// let (first, second) = tokio::try_join!(
    ///     builder.join_at(0, 2, address),
    ///     builder.join_at(1, 2, address),
    /// )?;
    ///
    /// let (from_first, from_second) = ([10_u32], [20_u32]);
    /// let gathered = tokio::try_join!(first.all_gather(&from_first), second.all_gather(&from_second))?;
    /// assert_eq!(gathered, (vec![10, 20], vec![10, 20]));
    /// tokio::try_join!(first.leave(), second.leave())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`TimedOut`](ErrorKind::TimedOut) if some ranks do not join within the
    ///   [`join_timeout`](Self::join_timeout). The error names them.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `rank` is not below `size`, if a setting is invalid, if
    ///   a rank joins twice, or if the ranks disagree about the size or the provider.
    /// - [`InvalidData`](ErrorKind::InvalidData) if another job or another program answers at the address.
    /// - [`AddrInUse`](ErrorKind::AddrInUse) if rank 0 cannot listen at the address because it is taken.
    ///
    /// If any rank cannot open its endpoint, the join fails on every rank.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. Dropping the future makes the other ranks fail, as if this rank had
    /// died. The exception is a rank that has not yet reached rank 0: the others go on waiting for it, and it
    /// can try again.
    pub async fn join_at(&self, rank: usize, size: usize, address: impl HostPort) -> Result<Group> {
        // A launcher's ids do not count, since it need not have started these ranks together.
        let point = launch::RendezvousPoint {
            address: host_port::text_of(address),
            lookup: launch::Lookup::Direct,
            job: launch::JobIdentity::given(self.job_id.as_deref()).during(JOIN)?,
        };
        (launch::join_at(self, rank, size, point).await).during(JOIN)
    }

    /// Joins a group of `size` ranks as the given `rank`, through an all-gather that you supply.
    ///
    /// Use this in a program whose processes can already communicate, for example through MPI. The function
    /// `all_gather` is called a few times, each time with up to 512 bytes from this rank. It must return the
    /// bytes of every rank, in the order of the ranks.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::Group;
    ///
    /// // With a single rank, an all-gather only has to return that rank's own bytes.
    /// let all_gather = |own: Vec<u8>| async move { Ok::<_, std::io::Error>(vec![own]) };
    /// let group = Group::builder().provider("local").join_with(0, 1, all_gather).await?;
    /// assert_eq!(group.size(), 1);
    /// group.leave().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Other`](ErrorKind::Other) if `all_gather` returns an error.
    /// - [`InvalidData`](ErrorKind::InvalidData) if `all_gather` returns anything but the bytes of every
    ///   rank.
    /// - [`TimedOut`](ErrorKind::TimedOut) if `all_gather` does not finish within the
    ///   [`join_timeout`](Self::join_timeout). The error cannot say which ranks are missing.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `rank` is not below `size`, if a setting is invalid, or
    ///   if the ranks disagree about their numbers, the size, the job id or the provider.
    ///
    /// If any rank cannot open its endpoint, the join fails on every rank.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. Dropping the future also drops the all-gather that is in progress. The
    /// other ranks' joins then fail, at the latest when their [`join_timeout`](Self::join_timeout) runs out.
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

    pub(crate) fn limit(&self) -> Duration {
        self.limit.unwrap_or(Duration::from_secs(30))
    }

    pub(crate) fn join_limit(&self) -> Result<Duration> {
        let default = self.limit.unwrap_or(Duration::from_secs(10 * 60));
        limit_from(self.join_limit, "FABRIC_ASYNC_JOIN_TIMEOUT", default)
    }

    pub(crate) fn collective_limit(&self) -> Result<Duration> {
        limit_from(
            self.collective_limit,
            "FABRIC_ASYNC_COLLECTIVE_TIMEOUT",
            Duration::from_secs(30 * 60),
        )
    }
}

fn limit_from(given: Option<Duration>, variable: &str, default: Duration) -> Result<Duration> {
    given.map_or_else(
        || Ok(environment::duration(variable)?.unwrap_or(default)),
        Ok,
    )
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
