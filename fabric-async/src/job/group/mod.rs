//! A rank's handle to its job.

pub(super) mod failure_detector;
pub(super) mod health;
pub(super) mod loss;
pub(super) mod mail;
mod membership;
pub(super) mod setup;

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use self::failure_detector::FailureDetector;
use self::health::{Alarm, Awaited, Health, LAST_MESSAGES, check_process, is_missed};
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

/// One rank of a job: its number, the job's size, and a link to every other rank.
///
/// Every rank must call the same collectives in the same order. If a rank dies, freezes or is cut off,
/// the group fails on all the others, for good, with an error that names it. One that merely computes
/// is alive for as long as it likes.
///
/// Clones are the same rank. Dropping the last one leaves the group in good order, without waiting as
/// [`leave`](Self::leave) does: its messages and collectives finish in the background, and the process
/// waits for those when it exits. A process that ends with neither, or drops it in a panic, has died.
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
    pub(super) health: Arc<Health>,
    pub(super) failure_detector: FailureDetector,
    pub(super) collectives: Collectives,
    pub(super) rails: super::rma::rail::Rails,
}

pub(super) struct Member {
    address: Address,
    peer: OnceLock<Box<Peer>>,
}

impl Group {
    /// The tags of the group's [`endpoint`](Self::endpoint) below this are yours. A send or a receive with
    /// any other gives [`InvalidInput`](ErrorKind::InvalidInput), and so does a mask that ignores this bit.
    pub const TAG_LIMIT: u64 = tags::LIBRARY_BIT;

    /// Joins the job that a launcher started, with the default settings; see [`GroupBuilder::join`].
    ///
    /// # Errors
    ///
    /// As for [`GroupBuilder::join`].
    ///
    /// # Cancel safety
    ///
    /// As for [`GroupBuilder::join`].
    pub async fn join() -> Result<Self> {
        Self::builder().join().await
    }

    /// Starts to configure a group.
    pub fn builder() -> GroupBuilder {
        GroupBuilder::default()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared().members.len()
    }

    /// This rank's number among those on its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.shared().local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.shared().local_size
    }

    /// The domain that the [`endpoint`](Self::endpoint) is on.
    pub fn domain(&self) -> &Domain {
        self.endpoint().domain()
    }

    /// The reliable endpoint at which the other ranks' [`peer`](Self::peer)s reach this one. Its
    /// untagged messages are yours, and so are tags below [`TAG_LIMIT`](Self::TAG_LIMIT). You cannot shut it
    /// down, or remove a rank from it.
    ///
    /// A second after the group has [failed](Self::failed), its receives and transfers fail with the same
    /// error, and so do waits for arrivals on the group's [`domain`](Self::domain).
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// The link to a rank, which may be this one. It is inserted at the first call.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, and as for
    /// [`Endpoint::insert`].
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        self.endpoint().peer(self.shared().peer(rank)?.id())
    }

    /// Says whether the group has failed, at the cost of two loads.
    ///
    /// # Errors
    ///
    /// What [`failed`](Self::failed) would give.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared().health.check()
    }

    /// Waits until the group fails, so that a wait of your own can be raced against that.
    ///
    /// The error is [`ConnectionLost`](ErrorKind::ConnectionLost) for a rank that died or aborted or a lost message,
    /// [`TimedOut`](ErrorKind::TimedOut) for one that froze or was cut off, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for collectives that did not match.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub async fn failed(&self) -> Error {
        let mut alarm = Alarm::default();
        poll_fn(|cx| alarm.poll(&self.shared().health, Awaited::default(), cx)).await
    }

    /// Awaits `future`, which needs something from `rank`, unless that can no longer come.
    ///
    /// # Errors
    ///
    /// The group's [failure](Self::failed), or [`ConnectionLost`](ErrorKind::ConnectionLost) if `rank`
    /// has left and the [time limit](GroupBuilder::timeout) has passed since.
    ///
    /// # Cancel safety
    ///
    /// As for `future`.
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

    /// Fails the group on every rank, with an error that names this one and gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        let cause = format!("rank {} aborted: {reason}", self.rank());
        (self.shared()).fail(Error::new(ErrorKind::ConnectionLost, cause));
    }

    /// Leaves in good order, and waits until every other rank has left too. Until then they can still
    /// reach this rank's memory, what it sent is still delivered, and its unfinished collectives go on.
    ///
    /// # Errors
    ///
    /// The group's [failure](Self::failed), if that comes first.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the rank has left. Another call waits again.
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
        let Member { address, peer } = &self.members[rank];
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
    pub(super) fn new(address: Address) -> Self {
        Self {
            address,
            peer: OnceLock::new(),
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
