//! Groups that are made from a group: its parts, its duplicates, and its survivors.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::BufMut;
use futures_util::FutureExt;

use super::Group;
use super::bootstrap::joining::{self, Exchange, ROUNDS};
use super::bootstrap::launch;
use super::group::health::Post;
use super::wire::{self, Reader};
use crate::{Annotate, Error, ErrorKind, Result, background};

/// More than a rank's bytes in a join, with their length.
const LONGEST_SHARE: usize = 1024;

/// An all-gather among some ranks of a group, through its messages.
struct ThroughMessages<'a> {
    parent: &'a Group,
    members: &'a [usize],
    /// The number of the collective that began the split.
    split: u64,
}

/// An all-gather among the ranks of a group that are left, through its failure detector, which outlasts a failure.
struct AmongSurvivors<'a> {
    parent: &'a Group,
    members: &'a [usize],
    rounds: usize,
}

impl Group {
    /// Divides the ranks into new groups by `colour`, and returns the group to which this rank belongs.
    ///
    /// Ranks that pass the same colour form one group, and a rank that passes `None` gets `None`. Within a
    /// new group, the ranks are numbered in the order of their `key`. Ranks with equal keys keep the order
    /// that they have in this group.
    ///
    /// This is a collective, so every rank must call it. The new group has its own endpoint and its own order
    /// of collectives, and only its own ranks can make it fail. It inherits this group's settings, and can
    /// outlive this group.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// // Arrange the ranks in rows of four.
    /// let colour = group.rank() as u64 / 4;
    /// let row = group.split(Some(colour), 0).await?.expect("this rank passed a colour");
    /// assert_eq!(row.rank(), group.rank() % 4);
    /// row.leave().await?;
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// The call fails if any rank of the new group cannot open its endpoint. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method, before the future is polled. If you drop the future,
    /// this rank still joins the new group in the background, and then leaves it.
    #[doc(alias = "MPI_Comm_split")]
    #[doc(alias = "new_group")]
    pub fn split(
        &self,
        colour: Option<u64>,
        key: u64,
    ) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let (parent, (sender, receiver)) = (self.clone(), tokio::sync::oneshot::channel());
        let unfinished = Arc::clone(&self.shared().splits);
        let mut splitting = Box::pin(async move {
            let own = [colour.is_some().into(), colour.unwrap_or(0), key];
            _ = sender
                .send(async { parent.join_part(parent.gather_for_split(own).await?).await }.await);
            // If this was the last handle, the rank has left before the process may exit.
            drop((parent, unfinished));
        });
        // The first poll gives it its place, and the rest runs in the background.
        let detached = (&mut splitting)
            .now_or_never()
            .map_or_else(|| background::detach(splitting), Ok);
        let shared = Arc::downgrade(self.shared());
        let stalled = async move {
            let shared = shared.upgrade()?;
            Some(shared.collectives.until_stalled(&shared).await)
        };
        async move {
            detached?;
            let panicked = |_| Err(Error::new(ErrorKind::Other, "it has panicked"));
            let part = tokio::select! {
                biased;
                part = receiver => part.unwrap_or_else(panicked),
                Some(failure) = stalled => Err(failure),
            };
            part.during("split")
        }
    }

    /// Returns a new group of the ranks that run on this rank's host, in the order that they have in this
    /// group.
    ///
    /// This is a [`split`](Self::split) with one colour for each host, so every rank must call it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let host = group.split_by_host().await?;
    /// assert_eq!((host.rank(), host.size()), (group.local_rank(), group.local_size()));
    /// host.leave().await?;
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// The call fails if any rank of the new group cannot open its endpoint. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method, before the future is polled. If you drop the future,
    /// this rank still joins the new group in the background, and then leaves it.
    #[doc(alias = "MPI_Comm_split_type")]
    #[doc(alias = "MPI_COMM_TYPE_SHARED")]
    pub fn split_by_host(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.split_by(self.shared().members[self.rank()].leader)
    }

    /// Returns a new group of the same ranks, whose collectives and messages are independent of this group's.
    ///
    /// A duplicate lets a library or a second task call collectives in an order of its own. This is a
    /// [`split`](Self::split) with a single colour, so every rank must call it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let copy = group.duplicate().await?;
    /// assert_eq!((copy.rank(), copy.size()), (group.rank(), group.size()));
    /// // The order of these two calls may differ from rank to rank.
    /// tokio::try_join!(group.barrier(), copy.barrier())?;
    /// copy.leave().await?;
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// The call fails if any rank of the new group cannot open its endpoint. Like
    /// [every collective](Group#errors-of-collectives), this call returns an error if the group fails, if the
    /// ranks' calls do not match, or if a rank has left the group.
    ///
    /// # Cancel safety
    ///
    /// The collective starts when you call the method, before the future is polled. If you drop the future,
    /// this rank still joins the new group in the background, and then leaves it.
    #[doc(alias = "MPI_Comm_dup")]
    pub fn duplicate(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.split_by(0)
    }

    /// Forms a new group of the ranks that remain after others have died, frozen or left.
    ///
    /// Every remaining rank must call this method, which works even after the group has failed. The ranks
    /// keep their order, but are numbered from 0 again. To learn who remains, all-gather the old rank numbers
    /// in the new group.
    ///
    /// Most launchers end the whole job when a rank dies. Tell yours to let the job go on, for example with
    /// `mpiexec -disable-auto-cleanup`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    /// # let builder = fabric_async::job::Group::builder().provider("local");
    /// # let (group, other) = tokio::try_join!(builder.join_at(0, 2, address), builder.join_at(1, 2, address))?;
    /// # drop(other);
    /// // This is rank 0 of two, and rank 1 has gone.
    /// assert!(group.barrier().await.is_err());
    ///
    /// let survivors = group.shrink().await?;
    /// let old_ranks = survivors.all_gather(&[group.rank()]).await?;
    /// assert_eq!(old_ranks, [0]);
    /// survivors.leave().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) if this rank has left, if the other ranks have already
    ///   given it up for dead, or if a rank dies in the last stage of the call.
    /// - [`TimedOut`](ErrorKind::TimedOut) if a living rank does not make the call within the
    ///   [`join_timeout`](crate::job::GroupBuilder::join_timeout).
    /// - [`TimedOut`](ErrorKind::TimedOut) if some ranks stopped responding and no more than half of the
    ///   group remains. The silent ranks may only be cut off, and could be forming a group of their own.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if this rank has already called the method on this group.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe, because a rank can call it only once. If you drop the future, drop the
    /// group too, so that the other ranks go on without this one. If they had nearly finished, their calls
    /// fail instead.
    #[doc(alias = "MPI_Comm_shrink")]
    #[doc(alias = "MPIX_Comm_shrink")]
    pub async fn shrink(&self) -> Result<Self> {
        self.join_survivors().await.during("shrink the group")
    }

    fn split_by(&self, colour: usize) -> impl Future<Output = Result<Self>> + Send + use<> {
        let part = self.split(Some(colour as u64), 0);
        async { Ok(part.await?.expect("it has a colour")) }
    }

    async fn join_part(&self, (split, all): (u64, Vec<[u64; 3]>)) -> Result<Option<Self>> {
        let [1, colour, _] = all[self.rank()] else {
            return Ok(None);
        };
        let mut members =
            Vec::from_iter((0..self.size()).filter(|&rank| all[rank][..2] == [1, colour]));
        members.sort_by_key(|&rank| all[rank][2]);
        let exchange = &mut ThroughMessages {
            parent: self,
            members: &members,
            split,
        };
        self.join_among(&members, exchange).await.map(Some)
    }

    async fn join_survivors(&self) -> Result<Self> {
        let shared = self.shared();
        background::refuse_forked_child()?;
        if shared.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a group can be shrunk only once",
            ));
        }
        loop {
            let members = self.survivors();
            if !members.contains(&self.rank()) {
                return Err(Error::new(
                    ErrorKind::ConnectionLost,
                    "this rank has left, or the others have given it up",
                ));
            }
            if shared.health.has_silent_ranks() && 2 * members.len() <= self.size() {
                launch::replace_job(self, None);
                let cause = format!(
                    "only {} of {} ranks are left, and the others may just be cut off",
                    members.len(),
                    self.size()
                );
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
            let mut exchange = AmongSurvivors {
                parent: self,
                members: &members,
                rounds: 0,
            };
            match self.join_among(&members, &mut exchange).await {
                // After the last round, another rank may have the new group already.
                Err(_) if exchange.rounds < ROUNDS && self.survivors() != members => {}
                joined => return joined.inspect(|group| launch::replace_job(self, Some(group))),
            }
        }
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.size())
            .filter(|&rank| !self.shared().health.has_left(rank))
            .collect()
    }

    async fn join_among(&self, members: &[usize], exchange: &mut impl Exchange) -> Result<Self> {
        let shared = self.shared();
        let rank = members
            .iter()
            .position(|&rank| rank == shared.rank)
            .expect("it is a member");
        let is_one_host = members
            .iter()
            .all(|&rank| shared.members[rank].leader == shared.members[shared.rank].leader);
        let mut builder = shared.builder.clone();
        // Only a part that is on one host has a better choice.
        let inherits = !is_one_host || self.local_size() == self.size();
        builder.preferences.inherited = inherits.then(|| shared.endpoint.domain().clone());
        joining::join(&builder, rank, members.len(), exchange).await
    }
}

impl Exchange for ThroughMessages<'_> {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let (parent, split, (&first, others)) = (
            self.parent,
            self.split,
            self.members.split_first().expect("it is a member"),
        );
        let (mail, tag) = (parent.mail(), super::group::setup::tag("split", split));
        let gather = async {
            let mut all = Vec::new();
            if parent.rank() == first {
                wire::put_bytes(&mut all, &own);
                for &rank in others {
                    wire::put_bytes(&mut all, &mail.recv(rank, tag, LONGEST_SHARE).await?);
                }
                for &rank in others {
                    mail.send(rank, tag, &all).await?;
                }
            } else {
                mail.send(first, tag, &own).await?;
                all = mail
                    .recv(first, tag, LONGEST_SHARE * self.members.len())
                    .await?;
            }
            let mut reader = Reader(&all);
            self.members
                .iter()
                .map(|_| reader.bytes().map(<[u8]>::to_vec))
                .collect()
        };
        background::within(limit, "the other ranks of the part", gather).await
    }
}

impl Exchange for AmongSurvivors<'_> {
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        // Ranks that differ about who is left do not hear each other, until the news has reached them all.
        let mut view = vec![self.rounds as u8];
        self.members
            .iter()
            .for_each(|&rank| view.put_u32_le(rank as u32));
        let (key, shared) = (
            wire::digest(&view).max(Post::FIRST_FREE),
            self.parent.shared(),
        );
        shared.failure_detector.post(key, own);
        let missing = || {
            Vec::from_iter(
                self.members
                    .iter()
                    .copied()
                    .filter(|&rank| shared.health.post(rank, key).is_none()),
            )
        };
        let has_changed = || {
            self.members
                .iter()
                .any(|&rank| shared.health.has_left(rank))
        };
        let waiting = shared
            .health
            .despite_failure(|| has_changed() || missing().is_empty());
        if background::enter(|| tokio::time::timeout(limit, waiting))?
            .await
            .is_err()
        {
            return Err(launch::did_not_come(&missing(), limit));
        }
        let all: Option<_> = self
            .members
            .iter()
            .map(|&rank| shared.health.post(rank, key))
            .collect();
        let all = all
            .filter(|_| !has_changed())
            .ok_or_else(|| Error::new(ErrorKind::ConnectionLost, "another rank has gone"))?;
        self.rounds += 1;
        Ok(all)
    }
}
