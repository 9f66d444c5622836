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

/// Configures a one-way ring between two ranks. Both ends need the same settings, and each has memory
/// for all the slots.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::RingBuilder;
///
/// let (ring, own) = (RingBuilder::new(&group, 0), group.rank());
/// let (mut sender, mut receiver) = tokio::try_join!(ring.send_to(own), ring.recv_from(own))?;
///
/// sender.send(b"hello").await?;
/// sender.close().await?;
/// assert_eq!(receiver.recv().await?, Some(&b"hello"[..]));
/// assert_eq!(receiver.recv().await?, None);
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

impl RingBuilder {
    /// Starts to configure a ring, whose ends are matched by their ranks and `id`.
    pub fn new(group: &Group, id: u64) -> Self {
        Self {
            group: group.clone(),
            subject: Subject { kind: "ring", id },
            slots: 16,
            slot_size: 64 << 10,
            domains: vec![group.domain().clone()],
            limit: DEFAULT_LIMIT,
        }
    }

    /// Sets the number of slots: 16 by default, and from 1 to 4,096.
    pub fn slots(mut self, count: usize) -> Self {
        self.slots = count;
        self
    }

    /// Sets the most bytes in a message: 64 KiB by default.
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.slot_size = bytes;
        self
    }

    /// Uses up to 16 domains, rather than the group's. A large message is striped over them in pieces
    /// of at least 64 KiB, and is received once all have landed.
    ///
    /// Each talks to the one in the same place of the other end's list. The group opens one endpoint
    /// for each further domain, and keeps it.
    pub fn domains<'a>(mut self, domains: impl IntoIterator<Item = &'a Domain>) -> Self {
        self.domains = domains.into_iter().cloned().collect();
        self
    }

    /// Sets how long opening waits for the other end: a minute by default. Messages have no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Opens the sending end, once `rank` has opened the other.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad setting or rank, or if the other end's
    /// settings differ. [`Unsupported`](ErrorKind::Unsupported) if a domain has no RMA with immediate
    /// data, [`TimedOut`](ErrorKind::TimedOut) if the other end does not come, and the group's
    /// [failure](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives the attempt up, and the id can be opened again. If the other end had
    /// already been met, it may get an error.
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

    /// Opens the receiving end, once `rank` has opened the other.
    ///
    /// # Errors
    ///
    /// As for [`send_to`](Self::send_to).
    ///
    /// # Cancel safety
    ///
    /// As for [`send_to`](Self::send_to).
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
