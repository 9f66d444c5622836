//! A rank's handle to its job.

pub(super) mod failure_detector;
pub(super) mod grace;
pub(super) mod health;
pub(super) mod hosts;
pub(super) mod loss;
pub(super) mod mail;
mod membership;
mod overdue;
pub(super) mod setup;

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use self::failure_detector::FailureDetector;
use self::health::{Alarm, Awaited, Health, LAST_MESSAGES, check_process, is_missed};
use self::hosts::Hosts;
use self::mail::Mail;
use self::membership::{Membership, Session};
use super::bootstrap::builder::GroupBuilder;
use super::collective::Collectives;
use super::tags::Protocol;
use super::{tags, wire};
use crate::{
    Address, Annotate, CancelScope, Domain, Endpoint, Error, ErrorKind, Peer, Result, background,
};

/// How long a failed transfer waits to hear whose death is behind it: the time limit, within these
/// bounds. A dying process loses its memory and its queues before its sockets, which can take seconds.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(10);

/// One process's handle to a job. It holds the process's rank, the size of the job, and a link to every other
/// rank.
///
/// Get one from [`join`](Self::join), or from [`builder`](Self::builder) to change the settings. Clones of a
/// `Group` are handles to the same rank.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::job::Group;
///
/// let group = Group::join().await?;
/// let ranks = group.all_gather(&[group.rank()]).await?;
/// assert_eq!(ranks, Vec::from_iter(0..group.size()));
/// group.leave().await?;
/// # Ok(()) }
/// ```
///
/// # Collectives
///
/// A collective is an operation in which every rank takes part, such as [`barrier`](Self::barrier),
/// [`broadcast`](Self::broadcast) or [`all_reduce`](Self::all_reduce). Every rank must call the same
/// collectives in the same order. The ranks compare their calls, so a different length, root, reduction or
/// element type is reported as an error.
///
/// Element types are compared by their size and their path, ignoring the name of the crate. If ranks mean to
/// read the same bytes as different types, they must cast them to one type first, for example with
/// `bytemuck`.
///
/// A collective takes its place in the order when you call the method, and not when you first poll its
/// future. You can therefore start several collectives and await them in any order. Up to 16 run at a time,
/// and the rest wait for their turn.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Reduction;
///
/// let (mut count, mut highest) = ([1_usize], [group.rank()]);
/// let counting = group.all_reduce(&mut count, Reduction::Sum);
/// let comparing = group.all_reduce(&mut highest, Reduction::Max);
/// comparing.await?;
/// counting.await?;
/// assert_eq!((count, highest), ([group.size()], [group.size() - 1]));
/// # group.leave().await }
/// ```
///
/// ## Errors of collectives
///
/// Every collective can return these errors:
///
/// - The [error with which the group failed](Self::failed). That includes
///   [`InvalidInput`](ErrorKind::InvalidInput) if the ranks' calls do not match, and
///   [`TimedOut`](ErrorKind::TimedOut) if a rank does not make the call within the
///   [`collective_timeout`](GroupBuilder::collective_timeout).
/// - [`ConnectionLost`](ErrorKind::ConnectionLost) if another rank has left the group without calling this
///   collective.
/// - [`Closed`](ErrorKind::Closed) if this rank has left the group.
/// - [`Exhausted`](ErrorKind::Exhausted) if there is no memory for a copy of the data or for the result. This
///   fails the group.
/// - [`InvalidInput`](ErrorKind::InvalidInput) if an argument is invalid. The ranks' calls then differ, so
///   this also fails the group unless every rank makes the same mistake. An element must have a size from 1
///   byte to 256 KiB, except in [`broadcast`](Self::broadcast), [`all_gather`](Self::all_gather) and
///   [`all_gather_into`](Self::all_gather_into).
///
/// ## Cancel safety of collectives
///
/// A collective cannot be cancelled. If its future is dropped or never polled, the collective finishes in the
/// background on a copy of the data, and the other ranks notice nothing. Calling the method again starts a
/// new collective. Note that `tokio::select!` makes the call even in a branch that is disabled.
///
/// The group fails if one rank has dropped more than 1,024 collectives that are still unfinished, and these
/// take more than 64 MiB.
///
/// Large collectives that write to a slice of yours need more care. These are [`broadcast`](Self::broadcast),
/// [`all_reduce`](Self::all_reduce), [`scan`](Self::scan) and the methods whose names end in `_into`. With
/// more than 256 KiB of data and no other collective unfinished, they can avoid the copy and work directly on
/// your slices. Such a collective makes progress only while you poll its future, or after you have dropped
/// it. The group fails if you leave that future unpolled for the group's [`timeout`](GroupBuilder::timeout)
/// while you await a later collective or [`leave`](Self::leave).
///
/// # Failure
///
/// If a rank dies, freezes or is cut off from the network, the group fails on all the other ranks, with an
/// error that names that rank. A failed group never recovers, but the surviving ranks can form a new one with
/// [`shrink`](Self::shrink). A rank that is only busy computing is not taken for frozen, however long it
/// computes.
///
/// # Leaving
///
/// Call [`leave`](Self::leave) when the rank has finished its work. Dropping the last clone also leaves the
/// group in an orderly way, but does not wait for the other ranks. The rank's messages and collectives then
/// finish in the background, and the process waits for them when it exits.
///
/// The other ranks treat a rank as dead if its process ends without leaving, or if its last clone is dropped
/// during a panic.
#[doc(alias = "MPI_Comm")]
#[doc(alias = "communicator")]
#[derive(Clone)]
pub struct Group(Arc<Membership>);

pub(super) struct Shared {
    pub(super) rank: usize,
    pub(super) local_rank: usize,
    pub(super) local_size: usize,
    pub(super) endpoint: Endpoint,
    /// The handle that every [`peer`](Self::peer) belongs to, and the scope of their sends.
    pub(super) sending: (Endpoint, CancelScope),
    /// Random, and known only to the ranks; see [`tag`](Self::tag).
    pub(super) secret: u64,
    pub(super) members: Vec<Member>,
    /// `None` unless collectives have two levels.
    pub(super) hosts: Option<Hosts>,
    /// The settings for the groups that are made from this one.
    pub(super) builder: GroupBuilder,
    pub(super) collective_limit: Duration,
    pub(super) has_shrunk: AtomicBool,
    /// Each unfinished split has a clone.
    pub(super) splits: Arc<()>,
    pub(super) health: Arc<Health>,
    pub(super) failure_detector: FailureDetector,
    pub(super) collectives: Collectives,
    pub(super) rails: super::rma::rail::Rails,
}

pub(super) struct Member {
    address: Address,
    peer: OnceLock<Box<Peer>>,
    /// The first rank on its host.
    pub(super) leader: usize,
    /// For a rank on this host, where collectives have two levels: its address and its link on the local provider.
    nearby: Option<Box<(Address, OnceLock<Peer>)>>,
    /// A collective has talked to it over the network.
    has_collectives: AtomicBool,
}

impl Group {
    /// The limit of the tags that you may use on the group's [`endpoint`](Self::endpoint), which is 2⁴⁷.
    ///
    /// Tags below this value are yours, and the library reserves the rest. A send or a receive with a
    /// reserved tag returns [`InvalidInput`](ErrorKind::InvalidInput), and so does a receive whose mask
    /// is not below this value.
    pub const TAG_LIMIT: u64 = tags::LIBRARY_BIT;

    /// Joins the job that a launcher started, with the default settings.
    ///
    /// The launcher may be `mpiexec`, `mpirun`, `srun` or torchrun. Without a launcher, the group has one
    /// rank. Under MPICH's `mpiexec` a process can join only once, so clone or [`duplicate`](Self::duplicate)
    /// the group if you need another. To change the settings, use [`builder`](Self::builder).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::job::Group;
    ///
    /// let group = Group::join().await?;
    /// println!("this is rank {} of {}", group.rank(), group.size());
    /// assert!(group.rank() < group.size());
    /// group.leave().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the launcher's variables are malformed or do not say
    ///   how to reach the other ranks. The error says how to correct that.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if a setting is invalid, if a rank joins twice, or if the
    ///   ranks disagree about the size of the job or the provider.
    /// - [`TimedOut`](ErrorKind::TimedOut) if some ranks do not join within the
    ///   [`join_timeout`](GroupBuilder::join_timeout).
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
    #[doc(alias = "MPI_Init")]
    #[doc(alias = "MPI_COMM_WORLD")]
    pub async fn join() -> Result<Self> {
        Self::builder().join().await
    }

    /// Returns a builder for a group, with which you can choose the provider, the time limits and the way in
    /// which the ranks find each other.
    pub fn builder() -> GroupBuilder {
        GroupBuilder::default()
    }

    /// Returns the number of this rank, from 0 to one less than the group's [`size`](Self::size).
    #[doc(alias = "MPI_Comm_rank")]
    pub fn rank(&self) -> usize {
        self.shared().rank
    }

    /// Returns the number of ranks in the group.
    #[doc(alias = "MPI_Comm_size")]
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.shared().members.len()
    }

    /// Returns the number of this rank among the group's ranks on the same host, counting from 0.
    ///
    /// Use it to share out the resources of a host, such as its GPUs.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let gpus_on_each_host = 8;
    /// let gpu = group.local_rank() % gpus_on_each_host;
    /// assert!(gpu < group.local_size());
    /// # group.leave().await }
    /// ```
    pub fn local_rank(&self) -> usize {
        self.shared().local_rank
    }

    /// Returns the number of the group's ranks that run on this host, including this rank.
    pub fn local_size(&self) -> usize {
        self.shared().local_size
    }

    /// Returns the domain on which the group's [`endpoint`](Self::endpoint) is open.
    pub fn domain(&self) -> &Domain {
        self.endpoint().domain()
    }

    /// Returns this rank's reliable endpoint, which the other ranks reach through [`peer`](Self::peer).
    ///
    /// Use it for RMA, or for messages that should not be copied. All of its untagged messages are yours, and
    /// so are the tags below [`TAG_LIMIT`](Self::TAG_LIMIT). You cannot shut this endpoint down or remove a
    /// rank from it.
    ///
    /// One second after the group has [failed](Self::failed), the endpoint's receives and transfers fail with
    /// the group's error. So do waits for arrivals on the group's [`domain`](Self::domain).
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// Returns the peer through which you send to `rank` or access its memory. `rank` may be this rank.
    ///
    /// The first call for a rank inserts its address into the group's [`endpoint`](Self::endpoint).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// group.peer(next)?.send("hello").await?;
    /// let message = group.wait_on(previous, group.endpoint().recv()).await??;
    /// assert_eq!(message.as_deref(), Some(&b"hello"[..]));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank. If the provider cannot
    /// insert the rank's address, the call returns the provider's error, or
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if that rank has left the group.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        self.endpoint().peer(self.shared().peer(rank)?.id())
    }

    /// Checks whether the group has failed, without waiting.
    ///
    /// The check only reads two values from memory, so it is cheap enough for an inner loop.
    ///
    /// # Errors
    ///
    /// Returns the error with which the group failed, which is the one that [`failed`](Self::failed)
    /// describes.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared().health.check()
    }

    /// Waits until the group fails, and returns the error. Race it against your own work to stop that work
    /// when another rank dies.
    ///
    /// The kind of the error tells what happened:
    ///
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) means that a rank died or aborted, or that a message
    ///   was lost.
    /// - [`TimedOut`](ErrorKind::TimedOut) means that a rank froze, was cut off, or did not call a collective
    ///   in time.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) means that the ranks' collectives did not match.
    /// - [`Exhausted`](ErrorKind::Exhausted) means that a rank ran out of memory in a collective, or had too
    ///   many unfinished collectives.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let work = tokio::task::spawn_blocking(|| (1..=100_u64).sum::<u64>());
    /// tokio::select! {
    ///     sum = work => assert_eq!(sum.unwrap(), 5050),
    ///     error = group.failed() => return Err(error),
    /// }
    /// # group.leave().await }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. A failure is permanent, so a later call still returns it.
    pub async fn failed(&self) -> Error {
        let mut alarm = Alarm::default();
        poll_fn(|cx| alarm.poll(&self.shared().health, Awaited::default(), cx)).await
    }

    /// Awaits a `future` that depends on `rank`, and gives up if that rank can no longer complete it.
    ///
    /// Use it around your own waits for a message or a write from another rank, so that they cannot hang when
    /// that rank has gone.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// group.peer(next)?.send("done").await?;
    /// // The first `?` is for the group's error, and the second is for that of the receive.
    /// let message = group.wait_on(previous, group.endpoint().recv()).await??;
    /// assert_eq!(message.as_deref(), Some(&b"done"[..]));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, and
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if `rank` has left and this call has then waited for the
    /// group's [`timeout`](GroupBuilder::timeout). Each call has that much time, because a rank that waits in
    /// [`leave`](Self::leave) still serves RMA. If the group fails, the call returns
    /// [the group's error](Self::failed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the returned future drops `future` and does nothing else. The method is therefore cancel safe
    /// if `future` is.
    #[inline]
    pub async fn wait_on<F: IntoFuture>(&self, rank: usize, future: F) -> Result<F::Output> {
        self.shared().check_rank(rank)?;
        let (mut future, mut alarm) = (pin!(future.into_future()), Alarm::default());
        let awaited = Awaited {
            rank: Some(rank),
            collective: None,
        };
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => alarm.poll(&self.shared().health, awaited, cx).map(Err),
        })
        .await
    }

    /// Fails the group on every rank, with a [`ConnectionLost`](ErrorKind::ConnectionLost) error that names
    /// this rank and includes `reason`.
    ///
    /// The call returns, and does not end the process. If the ranks joined through PMI or PMIx, this process
    /// asks the launcher to end the whole job when it later exits.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::ErrorKind;
    ///
    /// group.abort("the input file is missing");
    ///
    /// let error = group.check().unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::ConnectionLost);
    /// assert!(error.to_string().contains("aborted: the input file is missing"));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "MPI_Abort")]
    pub fn abort(&self, reason: impl fmt::Display) {
        self.shared().health.note_giving_up();
        let cause = format!("rank {} aborted: {reason}", self.rank());
        (self.shared()).fail(Error::new(ErrorKind::ConnectionLost, cause));
    }

    /// Leaves the group in an orderly way, and waits until every other rank has left too.
    ///
    /// During the wait, the other ranks can still reach this rank's memory, the messages that it has sent are
    /// still delivered, and its unfinished collectives continue. A collective that this rank calls afterwards
    /// returns [`Closed`](ErrorKind::Closed).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::ErrorKind;
    ///
    /// group.leave().await?;
    /// assert_eq!(group.barrier().await.unwrap_err().kind(), ErrorKind::Closed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [the group's error](Self::failed) if the group fails before every rank has left.
    ///
    /// # Cancel safety
    ///
    /// The rank leaves when the future is first polled, and dropping the future does not undo that. Call the
    /// method again to go on waiting for the other ranks.
    #[doc(alias = "MPI_Finalize")]
    #[doc(alias = "MPI_Comm_free")]
    pub async fn leave(&self) -> Result<()> {
        check_process().during("leave the group")?;
        let shared = self.shared();
        shared.collectives.close(shared);
        let left = tokio::select! {
            biased;
            left = shared.health.until(|| shared.health.departed() == self.size()) => left,
            failure = shared.collectives.until_stalled(shared) => Err(failure),
        };
        left.during("leave the group")
    }

    pub(super) fn new(shared: Shared) -> Result<Self> {
        let shared = Arc::new(shared);
        let endpoint = shared.endpoint_for_user()?;
        let session = Session::start(shared);
        Ok(Self(Arc::new(Membership { session, endpoint })))
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.session.shared
    }

    #[inline]
    pub(super) fn mail(&self) -> &Mail {
        &self.0.session.mail
    }
}

impl Shared {
    /// A tag of the library's. The secret in it keeps any other endpoint from sending one.
    #[inline]
    pub(super) fn tag(&self, protocol: Protocol, bits: u64) -> u64 {
        protocol.tag(bits ^ self.secret)
    }

    /// The same for a message to one rank. Ranks may share a domain, in which some providers let an endpoint
    /// take a message that is waiting at another.
    #[inline]
    pub(super) fn tag_to(&self, receiver: usize, protocol: Protocol, bits: u64) -> u64 {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        self.tag(protocol, bits ^ (receiver as u64).wrapping_mul(SPREAD))
    }

    fn endpoint_for_user(self: &Arc<Self>) -> Result<Endpoint> {
        let (shared, health) = (Arc::downgrade(self), Arc::clone(&self.health));
        let is_rank = move |address: &Address| {
            (shared.upgrade())
                .is_some_and(|shared| shared.members.iter().any(|one| one.address == *address))
        };
        let (endpoint, scope) = self.endpoint.restricted(Group::TAG_LIMIT, is_rank)?;
        // Without the runtime, the failure detector could not have started.
        _ = background::detach(async move {
            let mut alarm = Alarm::default();
            let failure = poll_fn(|cx| alarm.poll(&health, Awaited::default(), cx)).await;
            // What was sent before the group was dropped is still delivered.
            if failure.kind() != ErrorKind::Closed {
                tokio::time::sleep(LAST_MESSAGES).await;
                scope.fail(failure);
            }
        });
        Ok(endpoint)
    }

    #[inline]
    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.members.len();
        if rank < size {
            return Ok(());
        }
        let cause = format!("there is no rank {rank} in a group of {size}");
        Err(Error::new(ErrorKind::InvalidInput, cause))
    }

    #[inline]
    pub(super) fn peer(&self, rank: usize) -> Result<&Peer> {
        self.check_rank(rank)?;
        let Member { address, peer, .. } = &self.members[rank];
        if let Some(peer) = peer.get() {
            return Ok(peer);
        }
        let inserted = match self.sending.0.insert(address) {
            Ok(inserted) => inserted,
            Err(_) if self.health.has_left(rank) => return Err(is_missed(rank)),
            Err(error) => return Err(wire::about(format!("rank {rank}"), &error)),
        };
        Ok(peer.get_or_init(|| Box::new(inserted)))
    }

    /// The endpoint and the link on which collectives talk to `rank`.
    #[inline]
    pub(super) fn route(&self, rank: usize) -> Result<(&Endpoint, &Peer)> {
        let member = &self.members[rank];
        let Some((Hosts { endpoint, .. }, (address, peer))) =
            self.hosts.as_ref().zip(member.nearby.as_deref())
        else {
            member.has_collectives.store(true, Ordering::Relaxed);
            return Ok((&self.endpoint, self.peer(rank)?));
        };
        if peer.get().is_none() {
            _ = peer.set(endpoint.insert(address)?);
        }
        Ok((endpoint, peer.wait()))
    }

    /// The ranks to which collectives may have sent something that the network could lose.
    pub(super) fn collective_receivers(&self) -> Vec<usize> {
        let has_some = |&rank: &usize| {
            self.members[rank].has_collectives.load(Ordering::Relaxed) && self.is_inserted(rank)
        };
        (0..self.members.len()).filter(has_some).collect()
    }

    pub(super) fn skip_delivery_at_exit(&self) {
        self.endpoint.skip_delivery_at_exit();
        self.hosts
            .iter()
            .for_each(|hosts| hosts.endpoint.skip_delivery_at_exit());
    }

    pub(super) fn is_inserted(&self, rank: usize) -> bool {
        self.members[rank].peer.get().is_some()
    }

    /// Fails the group on every rank. It gives the failure, which may be an earlier one.
    pub(super) fn fail(&self, error: Error) -> Error {
        // A child shares the failure detector's sockets with the rank that it was forked from.
        if let Err(error) = check_process() {
            return error;
        }
        self.failure_detector.fail(error.clone());
        self.health.fail(error)
    }

    /// Fails the group because a transfer with `rank` did, unless that rank has left.
    pub(super) async fn blame(&self, rank: usize, error: Error) -> Error {
        tokio::select! {
            biased;
            left = self.health.until_left(rank) => left.err().unwrap_or_else(|| is_missed(rank)),
            failure = self.blame_in(rank, None, error) => failure,
        }
    }

    /// Fails the group because a transfer with `rank` did. That rank may only have given up because
    /// another died, so the failure detector gets time to say so. A collective that some rank left before
    /// fails alone.
    pub(super) async fn blame_in(
        &self,
        rank: usize,
        collective: Option<u64>,
        error: Error,
    ) -> Error {
        let (mut alarm, awaited) = (
            Alarm::default(),
            Awaited {
                rank: None,
                collective,
            },
        );
        let verdict = poll_fn(|cx| alarm.poll(&self.health, awaited, cx).map(Ok));
        let patience = self.health.limit().clamp(LEAST_PATIENCE, MOST_PATIENCE);
        let verdict = background::within(patience, "a verdict", verdict).await;
        verdict.unwrap_or_else(|_| {
            let cause = format!("rank {} lost touch with rank {rank}: {error}", self.rank);
            self.fail(Error::new(ErrorKind::ConnectionLost, cause))
        })
    }
}

impl Member {
    pub(super) fn new(address: Address, leader: usize, nearby: Option<Address>) -> Self {
        Self {
            address,
            peer: OnceLock::new(),
            leader,
            nearby: nearby.map(|address| Box::new((address, OnceLock::new()))),
            has_collectives: AtomicBool::new(false),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("endpoint", self.endpoint())
            .finish()
    }
}
