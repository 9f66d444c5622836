//! Messages from one rank to another.

mod any;
mod engine;
mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod inbound;
mod link;
mod outbound;
mod progress;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::Annotate;
use bytemuck::Pod;
use tokio::task::coop;
use tokio::time::{Sleep, sleep};

pub(crate) use self::engine::Mail;
use self::frame::Tag;
use self::inbound::{Delivery, Inbound};
pub(crate) use self::link::Gap;
use self::link::{Link, Ticket, Wakers};
use super::health::{Alarm, Awaited, LAST_MESSAGES, check_process};
use super::loss::catch_up;
use crate::job::Group;
use crate::{Error, ErrorKind, Result, background};

/// How often a receive that outlasts its alarm checks whether its message may still come.
const RECHECK: Duration = Duration::from_millis(20);

/// What may be waited for in vain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    Send(usize),
    Receive(usize, Tag),
    ReceiveAny(Tag),
}

/// The place of a send or a receive among those with its rank and tag. Dropping it gives that up.
struct Place<'a> {
    mail: &'a Mail,
    rank: usize,
    tag: Tag,
    ticket: Option<Ticket>,
    give_up: fn(&mut Link, Tag, Ticket, &mut Wakers),
    alarm: Alarm,
    recheck: Option<Pin<Box<Sleep>>>,
}

impl Group {
    /// Sends a copy of `data` to rank `to`, which receives it by calling [`recv`](Self::recv) or
    /// [`recv_any`](Self::recv_any) with the same `tag`.
    ///
    /// The call does not wait for the matching receive, so all ranks may send before they receive. A message
    /// for which the receiver has no room stays with this rank, and does not delay any other message or
    /// collective.
    ///
    /// Once this rank holds both 256 messages and 64 MiB for one receiver, a further send waits until there
    /// is room or until its matching receive is called. To have more than that outstanding, run the sends
    /// concurrently with each other and with your receives.
    ///
    /// Messages to one rank with one tag arrive in the order in which their futures were first polled. Once a
    /// send has returned, its message is delivered even if this rank then leaves, drops the group, panics or
    /// exits.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let group = fabric_async::job::Group::join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    ///
    /// let mut theirs = [0.0; 2];
    /// group.send(next, 0, &[rank as f64, 0.5]).await?;
    /// group.recv(previous, 0, &mut theirs).await?;
    /// assert_eq!(theirs, [previous as f64, 0.5]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank.
    /// - [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `data` exceeds the provider's largest message.
    /// - [`Exhausted`](ErrorKind::Exhausted) if there is no memory for the copy.
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) if the send has to wait for a rank that has left, and
    ///   the group's [`timeout`](crate::job::GroupBuilder::timeout) passes.
    /// - [The group's error](Self::failed) if the group has failed.
    ///
    /// If a message cannot be delivered after its send has returned, the group fails.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe: if you drop the future before it finishes, nothing is sent. While a send
    /// waits, later sends with the same rank and tag wait behind it.
    #[doc(alias = "MPI_Send")]
    #[doc(alias = "MPI_Bsend")]
    #[doc(alias = "MPI_Isend")]
    pub async fn send<T: Pod>(&self, to: usize, tag: u16, data: &[T]) -> Result<()> {
        let sent = self.mail().send(to, tag.into(), bytemuck::cast_slice(data));
        sent.await.during(format_args!("send to rank {to}"))
    }

    /// Receives the next message that rank `from` sent with `tag`, and returns its number of elements.
    ///
    /// The message is copied to the start of `into`, which may be longer than the message. To receive a
    /// message of unknown length, use [`recv_any`](Self::recv_any).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// group.send(next, 7, &[1_u32, 2, 3]).await?;
    ///
    /// let mut buffer = [0_u32; 16];
    /// let len = group.recv(previous, 7, &mut buffer).await?;
    /// assert_eq!(buffer[..len], [1, 2, 3]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank.
    /// - [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the message does not fit into `into`. The message
    ///   is lost.
    /// - [`InvalidData`](ErrorKind::InvalidData) if the message is not a whole number of elements. The
    ///   message is lost.
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) if rank `from` has left, and you have then waited for
    ///   this tag for the group's [`timeout`](crate::job::GroupBuilder::timeout). That time begins with your first
    ///   call, even if you cancel it. The call goes on waiting while that rank is still delivering the message.
    /// - [The group's error](Self::failed) if the group has failed and the message does not arrive within a
    ///   second. If the message is already on its way, or its sender still holds messages for this rank, the
    ///   call waits for up to the group's timeout.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, no message is lost, and the next call receives it.
    #[doc(alias = "MPI_Recv")]
    #[doc(alias = "MPI_Irecv")]
    pub async fn recv<T: Pod>(&self, from: usize, tag: u16, into: &mut [T]) -> Result<usize> {
        let received = async {
            let bytes = self
                .mail()
                .recv(from, tag.into(), size_of_val(into))
                .await?;
            into_elements(&bytes, into)
        };
        (received.await).during(format_args!("receive from rank {from}"))
    }
}

/// Fills the start of `into`, which has room, and gives the number of elements.
fn into_elements<T: Pod>(bytes: &[u8], into: &mut [T]) -> Result<usize> {
    let (len, width) = (bytes.len(), size_of::<T>().max(1));
    if len % width != 0 || len > size_of_val(into) {
        let cause = format!(
            "{len} bytes are no whole number of elements of {}",
            size_of::<T>()
        );
        return Err(Error::new(ErrorKind::InvalidData, cause));
    }
    bytemuck::cast_slice_mut(into)[..len].copy_from_slice(bytes);
    Ok(len / width)
}

impl Mail {
    pub(crate) async fn send(&self, to: usize, tag: Tag, bytes: &[u8]) -> Result<()> {
        self.shared.health.check()?;
        self.shared.peer(to)?;
        let (len, most) = (
            bytes.len(),
            self.shared.endpoint.domain().provider().max_message_size(),
        );
        if len > most {
            let cause = format!("{len} bytes exceed the provider's largest message of {most}");
            return Err(Error::new(ErrorKind::MessageTooLarge, cause));
        }
        let mut place = Place::new(self, to, tag, |link, tag, ticket, wakers| {
            link.outbound.stop_waiting(tag, ticket, wakers);
        });
        poll_fn(|cx| {
            self.shared.health.check()?;
            // A send that has to yield still takes its place in the order.
            let permit = coop::poll_proceed(cx);
            let may_send = self.update(to, |link, wakers| {
                let may_send = permit.is_ready() && link.outbound.may_send(tag, place.ticket);
                if !may_send {
                    let ticket = *place.ticket.get_or_insert_with(|| self.ticket());
                    link.outbound.wait(tag, ticket, cx.waker(), wakers);
                }
                may_send
            });
            self.check()?;
            if !may_send {
                return place.poll_alarm(Wait::Send(to), cx).map(Err);
            }
            permit.map(|permit| permit.made_progress()).map(Ok)
        })
        .await?;

        let mut copy = Vec::new();
        let no_memory = |_| {
            Error::new(
                ErrorKind::Exhausted,
                format!("there is no memory for {len} bytes"),
            )
        };
        copy.try_reserve_exact(len).map_err(no_memory)?;
        copy.extend_from_slice(bytes);
        self.update(to, |link, _| {
            link.given += 1;
            link.outbound.push(tag, copy);
        });
        Ok(())
    }

    /// Takes a message of up to `room` bytes.
    pub(crate) async fn recv(&self, from: usize, tag: Tag, room: usize) -> Result<Vec<u8>> {
        check_process()?;
        self.shared.check_rank(from)?;
        let posted = self.update(from, |link, wakers| self.post(link, tag, room, wakers));
        self.finish_recv(from, tag, posted, room).await
    }

    /// Gives the receive's ticket, and whether its message is there.
    fn post(&self, link: &mut Link, tag: Tag, room: usize, wakers: &mut Wakers) -> (Ticket, bool) {
        let ticket = self.ticket();
        link.inbound.post(tag, ticket, room, wakers);
        (ticket, link.inbound.is_ready(tag, ticket))
    }

    /// It must be polled at once, since only then does it own the ticket.
    async fn finish_recv(
        &self,
        from: usize,
        tag: Tag,
        (ticket, mut is_ready): (Ticket, bool),
        room: usize,
    ) -> Result<Vec<u8>> {
        let mut place = Place::new(self, from, tag, |link, tag, ticket, wakers| {
            link.inbound.cancel(tag, ticket, wakers);
        });
        place.ticket = Some(ticket);
        let mut assist = self.shared.endpoint.domain().assist();
        let has_come = || self.inspect(from, |link| link.inbound.is_ready(tag, ticket));
        let delivery = poll_fn(|cx| {
            let permit = ready!(coop::poll_proceed(cx));
            if !std::mem::take(&mut is_ready) && !has_come() {
                _ = assist.poll_spin(cx, has_come);
            }
            // After a failure it looks once more, for a message that came just before.
            let mut failure = None;
            loop {
                let delivery = self.update(from, |link, wakers| {
                    let delivery = link.inbound.take(tag, ticket, wakers);
                    link.taken += u64::from(delivery.is_some());
                    if delivery.is_none() {
                        link.inbound.wait(tag, ticket, cx.waker(), wakers);
                    }
                    delivery
                });
                if let Some(delivery) = delivery {
                    permit.made_progress();
                    return Poll::Ready(Ok(delivery));
                }
                failure = Some(match (failure, self.check()) {
                    (Some(error), _) => return Poll::Ready(Err(error)),
                    (None, Err(error)) => error,
                    (None, Ok(())) => ready!(place.poll_receive_alarm(ticket, cx)),
                });
            }
        })
        .await?;
        place.ticket = None;
        match delivery {
            Delivery::Message(bytes) => Ok(bytes),
            Delivery::TooLarge => Err(Error::new(
                ErrorKind::MessageTooLarge,
                format!("its message was larger than the {room} bytes given, and is lost"),
            )),
        }
    }
}

impl<'a> Place<'a> {
    fn new(
        mail: &'a Mail,
        rank: usize,
        tag: Tag,
        give_up: fn(&mut Link, Tag, Ticket, &mut Wakers),
    ) -> Self {
        Self {
            mail,
            rank,
            tag,
            ticket: None,
            give_up,
            alarm: Alarm::default(),
            recheck: None,
        }
    }

    fn poll_alarm(&mut self, wait: Wait, cx: &mut Context<'_>) -> Poll<Error> {
        let awaited = Awaited {
            rank: Some(self.rank),
            collective: None,
        };
        let (mail, rank) = (self.mail, self.rank);
        let grace_end = || {
            let progress = mail.sum(|other, link| match wait {
                _ if other != rank => None,
                Wait::Send(_) => Some(link.given),
                _ => Some(link.taken),
            });
            (mail.graces).end_of(wait, progress, mail.shared.health.limit())
        };
        (self.alarm).poll_with(&mail.shared.health, awaited, cx, grace_end)
    }

    /// The alarm, held back for as long as the receive's message may still come.
    fn poll_receive_alarm(&mut self, ticket: Ticket, cx: &mut Context<'_>) -> Poll<Error> {
        let error = ready!(self.poll_alarm(Wait::Receive(self.rank, self.tag), cx));
        loop {
            if let Some(recheck) = &mut self.recheck {
                ready!(recheck.as_mut().poll(cx));
            }
            catch_up(self.mail.shared.endpoint.domain());
            let recheck = || background::enter(|| Box::pin(sleep(RECHECK))).ok();
            self.recheck = self.may_still_come(ticket).then(recheck).flatten();
            if self.recheck.is_none() {
                return Poll::Ready(error);
            }
        }
    }

    fn may_still_come(&self, ticket: Ticket) -> bool {
        let (health, rank) = (&self.mail.shared.health, self.rank);
        let holds = |test: &dyn Fn(&Inbound) -> bool| {
            !health.is_gone(rank) && self.mail.inspect(rank, |link| test(&link.inbound))
        };
        let is_coming = holds(&|inbound| inbound.is_coming(self.tag, ticket));
        health.since_failure().map_or(is_coming, |since| {
            since < LAST_MESSAGES
                || (is_coming || holds(&Inbound::has_unheard)) && since < health.limit()
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let (tag, give_up) = (self.tag, self.give_up);
            (self.mail).update(self.rank, |link, wakers| give_up(link, tag, ticket, wakers));
            self.mail.announce_arrival();
        }
    }
}
