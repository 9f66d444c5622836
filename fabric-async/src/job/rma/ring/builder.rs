//! Opens either end of a ring.

use std::time::Duration;

use super::{HEADER, RingReceiver, RingSender};
use crate::job::Group;
use crate::job::rma::lend::Outgoing;
use crate::job::rma::pairing::{DEFAULT_LIMIT, Subject};
use crate::job::rma::slots::flow::Shape;
use crate::job::rma::slots::{self, Inbound, Outbound, Terms};
use crate::{Domain, Error, ErrorKind, Result};

/// Each slot has an immediate value on each domain.
const MOST_SLOTS: usize = 4096;
/// Their addresses must fit one set-up message.
const MOST_DOMAINS: usize = 16;

/// Configures a [`Ring`], and opens its sending end or its receiving end. Get one from [`Ring::builder`].
///
/// Both ends must use the same settings. Each end allocates memory for all of the slots.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Ring;
///
/// let ring = Ring::builder(&group, 0).slots(4).slot_size(1024);
/// // Here one rank opens both ends, so it must open them concurrently.
/// let own = group.rank();
/// let (sender, _receiver) = tokio::try_join!(ring.send_to(own), ring.recv_from(own))?;
/// assert_eq!(sender.slot_size(), 1024);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RingBuilder {
    group: Group,
    subject: Subject,
    slots: usize,
    slot_size: usize,
    domains: Vec<Domain>,
    limit: Duration,
}

/// A one-way queue of messages from one rank to another. The sender writes each message directly into a slot
/// in the receiver's memory.
///
/// This type has no values. Its [`builder`](Self::builder) opens a [`RingSender`] on one rank and a
/// [`RingReceiver`] on the other.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Ring;
///
/// let (rank, size) = (group.rank(), group.size());
/// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
/// let ring = Ring::builder(&group, 0);
/// let (mut sender, mut receiver) = tokio::try_join!(ring.send_to(next), ring.recv_from(previous))?;
///
/// sender.send(b"hello").await?;
/// sender.close().await?;
/// assert_eq!(receiver.recv().await?, Some(&b"hello"[..]));
/// assert_eq!(receiver.recv().await?, None);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub enum Ring {}

impl Ring {
    /// Returns a builder for a ring. The two ends of a ring find each other by their ranks and by `id`, which
    /// must be the same at both ends.
    pub fn builder(group: &Group, id: u64) -> RingBuilder {
        RingBuilder {
            group: group.clone(),
            subject: Subject { kind: "ring", id },
            slots: 16,
            slot_size: 64 << 10,
            domains: vec![group.domain().clone()],
            limit: DEFAULT_LIMIT,
        }
    }
}

impl RingBuilder {
    /// Sets the number of slots, which is how many messages the ring can hold. It may be from 1 to 4,096, and
    /// the default is 16.
    pub fn slots(mut self, count: usize) -> Self {
        self.slots = count;
        self
    }

    /// Sets the size of the largest message, in bytes. The default is 64 KiB.
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.slot_size = bytes;
        self
    }

    /// Uses these domains in place of the group's domain, for example to combine several network cards. There
    /// may be up to 16.
    ///
    /// A large message is split over the domains in pieces of at least 64 KiB, and is received once all of
    /// its pieces have arrived. Each domain communicates with the domain at the same position in the other
    /// end's list.
    ///
    /// The group opens one endpoint on each domain other than its own, and keeps it open for as long as the
    /// group exists.
    #[doc(alias = "multi-rail")]
    pub fn domains<'a>(mut self, domains: impl IntoIterator<Item = &'a Domain>) -> Self {
        self.domains = domains.into_iter().cloned().collect();
        self
    }

    /// Sets how long opening waits for the other end. The default is one minute. The limit does not apply to
    /// sending and receiving messages.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Opens the sending end of a ring to `rank`. The call waits until that rank calls
    /// [`recv_from`](Self::recv_from).
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, if a setting is invalid, or if
    ///   the other end's settings differ.
    /// - [`Unsupported`](ErrorKind::Unsupported) if a domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if the other end is not opened within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. If the other end had
    /// already been contacted, it may get an error.
    pub async fn send_to(&self, rank: usize) -> Result<RingSender> {
        let opening = async {
            let terms = self.terms(rank)?;
            let rails = slots::rails(&self.group, &self.domains).await?;
            let buffers = Outgoing::new(&rails, None, terms.shape, self.slots).await?;
            Ok(RingSender {
                outbound: Outbound::open(&self.group, rank, &rails, terms, buffers).await?,
                slot_size: self.slot_size,
            })
        };
        self.subject.open([rank], self.limit, opening).await
    }

    /// Opens the receiving end of a ring from `rank`. The call waits until that rank calls
    /// [`send_to`](Self::send_to).
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank, if a setting is invalid, or if
    ///   the other end's settings differ.
    /// - [`Unsupported`](ErrorKind::Unsupported) if a domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if the other end is not opened within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. If the other end had
    /// already been contacted, it may get an error.
    pub async fn recv_from(&self, rank: usize) -> Result<RingReceiver> {
        let opening = async {
            let terms = self.terms(rank)?;
            let rails = slots::rails(&self.group, &self.domains).await?;
            let inbound = Inbound::open(&self.group, rank, &rails, None, terms).await?;
            Ok(RingReceiver { inbound })
        };
        self.subject.open([rank], self.limit, opening).await
    }

    fn terms(&self, rank: usize) -> Result<Terms> {
        self.group.shared().check_rank(rank)?;
        let invalid = |cause| Err(Error::new(ErrorKind::InvalidInput, cause));
        let (slots, rails) = (self.slots, self.domains.len());
        for (name, count, most) in [
            ("slots", slots, MOST_SLOTS),
            ("domains", rails, MOST_DOMAINS),
        ] {
            if !(1..=most).contains(&count) {
                return invalid(format!("{count} {name} are outside 1..={most}"));
            }
        }
        if (1..rails).any(|rail| self.domains[..rail].contains(&self.domains[rail])) {
            return invalid("a domain is listed twice".to_owned());
        }
        let shape = Shape {
            slots,
            capacity: self.slot_size,
            header: HEADER,
            rails,
        };
        Ok(Terms {
            subject: self.subject,
            shape: shape.checked()?,
            element_size: 1,
            pair: None,
        })
    }
}
