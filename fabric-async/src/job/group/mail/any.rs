//! A receive from whichever rank has a message, and a send together with a receive.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::atomic::Ordering;

use bytemuck::Pod;
use futures_util::FutureExt;
use futures_util::future::try_join;

use super::link::Link;
use super::link::Ticket;
use super::{Mail, Tag, into_elements};
use super::{RECHECK, Wait, catch_up};
use crate::job::Group;
use crate::job::group::health::{LAST_MESSAGES, check_process};
use crate::{Annotate, Error, ErrorKind, Result, background};

impl Group {
    /// Receives the next message with `tag` from any rank, and returns the sender's rank and the message.
    ///
    /// The message may have any length. If several ranks have messages waiting, they take turns.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// // Every rank reports to rank 0, including rank 0 itself.
    /// group.send(0, 1, &[group.rank(); 3]).await?;
    /// if group.rank() == 0 {
    ///     for _ in 0..group.size() {
    ///         let (from, report) = group.recv_any::<usize>(1).await?;
    ///         assert_eq!(report, [from; 3]);
    ///     }
    /// }
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidData`](ErrorKind::InvalidData) if the message is not a whole number of elements, and
    /// that message is then lost. Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if every other rank
    /// has left, and you have then waited for this tag for the group's
    /// [`timeout`](crate::job::GroupBuilder::timeout). If the group fails, the call returns
    /// [the group's error](Self::failed) once no message can come, as [`recv`](Self::recv) does.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, no message is lost, and a later call receives it.
    #[doc(alias = "MPI_ANY_SOURCE")]
    #[doc(alias = "MPI_Probe")]
    pub async fn recv_any<T: Pod>(&self, tag: u16) -> Result<(usize, Vec<T>)> {
        let received = async {
            let (from, bytes) = self.mail().recv_any(tag.into()).await?;
            let mut elements = vec![T::zeroed(); bytes.len() / size_of::<T>().max(1)];
            into_elements(&bytes, &mut elements).map(|_| (from, elements))
        };
        received.await.during("receive from any rank")
    }

    /// Sends `data` to rank `to` while it receives a message from rank `from` into the start of `into`.
    /// Returns the number of elements received.
    ///
    /// Both messages use `tag`. The [`send`](Self::send) and the [`recv`](Self::recv) run concurrently, so
    /// all ranks may make this call at the same time with any amount of data.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let mut theirs = [0_usize];
    /// let len = group.send_recv(next, previous, 0, &[rank], &mut theirs).await?;
    /// assert_eq!((len, theirs), (1, [previous]));
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if either rank does not exist. Nothing is sent in that
    ///   case.
    /// - [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `data` exceeds the provider's largest message, or
    ///   if the incoming message does not fit into `into`. An incoming message that does not fit is lost.
    /// - [`InvalidData`](ErrorKind::InvalidData) if the incoming message is not a whole number of elements.
    ///   The message is lost.
    /// - [`Exhausted`](ErrorKind::Exhausted) if there is no memory to copy `data`.
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) if the call waits for a rank that has left, and the
    ///   group's [`timeout`](crate::job::GroupBuilder::timeout) passes.
    /// - [The group's error](Self::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. If you drop the future, `data` may already have been sent. Normally
    /// the send finishes first, so no incoming message is lost. If the send had to wait for room, however,
    /// the incoming message may already have been taken and copied to `into`.
    #[doc(alias = "MPI_Sendrecv")]
    pub async fn send_recv<T: Pod>(
        &self,
        to: usize,
        from: usize,
        tag: u16,
        data: &[T],
        into: &mut [T],
    ) -> Result<usize> {
        self.shared()
            .check_rank(to)
            .and(self.shared().check_rank(from))
            .during("send_recv")?;
        Ok(
            try_join(self.send(to, tag, data), self.recv(from, tag, into))
                .await?
                .1,
        )
    }
}

impl Mail {
    async fn recv_any(&self, tag: Tag) -> Result<(usize, Vec<u8>)> {
        check_process()?;
        let (health, size) = (&self.shared.health, self.shared.members.len());
        let give_up = async {
            let is_other = |rank| rank != self.shared.rank;
            let is_last =
                || size > 1 && (0..size).all(|rank| !is_other(rank) || health.is_leaving(rank));
            if health.until(is_last).await.is_ok() {
                let taken = self.sum(|rank, link| is_other(rank).then_some(link.taken));
                let end = self
                    .graces
                    .end_of(Wait::ReceiveAny(tag), taken, health.limit());
                background::enter(|| tokio::time::sleep_until(end))?.await;
            }
            loop {
                catch_up(self.shared.endpoint.domain());
                if !self.may_any_still_come() {
                    break;
                }
                background::enter(|| tokio::time::sleep(RECHECK))?.await;
            }
            health.check()?;
            let cause = "every other rank has left the group";
            Err::<Infallible, _>(Error::new(ErrorKind::ConnectionLost, cause))
        };
        let find = async {
            let mut assist = self.shared.endpoint.domain().assist();
            loop {
                let (mut arrived, seen) =
                    (self.arrivals.listen(), self.frames.load(Ordering::SeqCst));
                if let Some(found) = self.post_where_waiting(tag) {
                    return Result::Ok(found);
                }
                self.check()?;
                let has_news = || self.frames.load(Ordering::SeqCst) != seen;
                poll_fn(|cx| {
                    if assist.poll_spin(cx, has_news).is_ready() {
                        ().into()
                    } else {
                        arrived.poll_unpin(cx)
                    }
                })
                .await;
            }
        };
        let (from, posted) = tokio::select! {
            biased;
            found = find => found?,
            // Catching up may have brought a message.
            Err(error) = give_up => self.post_where_waiting(tag).ok_or(error)?,
        };
        Ok((from, self.finish_recv(from, tag, posted, usize::MAX).await?))
    }

    /// Whether a message may come though the group has failed, or every other rank has left.
    fn may_any_still_come(&self) -> bool {
        let health = &self.shared.health;
        let any_sender = |holds: fn(&Link) -> bool| {
            self.ranks_with(holds)
                .into_iter()
                .any(|rank| !health.is_gone(rank))
        };
        match health.since_failure() {
            None => any_sender(|link| link.inbound.has_more),
            Some(since) => {
                since < LAST_MESSAGES
                    || since < health.limit() && any_sender(|link| link.inbound.has_unheard())
            }
        }
    }

    /// Posts a receive at a rank whose message has none yet. A sender that is blocked is asked for one.
    fn post_where_waiting(&self, tag: Tag) -> Option<(usize, (Ticket, bool))> {
        let mut ranks = self.ranks_with(|link| link.inbound.may_offer(tag));
        let (size, last) = (
            self.shared.members.len(),
            self.last_sender.load(Ordering::Relaxed),
        );
        ranks.sort_by_key(|rank| (rank + size - last - 1) % size);
        ranks.into_iter().find_map(|rank| {
            let posted = self.update(rank, |link, wakers| {
                link.inbound
                    .probe(tag)
                    .then(|| self.post(link, tag, usize::MAX, wakers))
            })?;
            self.last_sender.store(rank, Ordering::Relaxed);
            Some((rank, posted))
        })
    }
}
