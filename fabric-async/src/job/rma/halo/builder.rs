//! Opens halo channels, alone or as opposites.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{mem, slice};

use bytemuck::Pod;

use super::{DeviceHalo, Halo, Pair, Sender};
use crate::device::Device;
use crate::job::Group;
use crate::job::rma::lend::{Home, Outgoing};
use crate::job::rma::pairing::{DEFAULT_LIMIT, Subject};
use crate::job::rma::slots::flow::{self, Shape};
use crate::job::rma::slots::{self, Inbound, Outbound, Terms};
use crate::{Domain, Error, ErrorKind, Result};

/// Configures and opens a [`Halo`]. Get one from [`Halo::builder`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Halo;
///
/// // The ranks form a line, so the first and the last rank each lack a neighbour.
/// let left = group.rank().checked_sub(1);
/// let right = Some(group.rank() + 1).filter(|&right| right < group.size());
/// let mut halo = Halo::<f64>::builder(&group, 0, 100)
///     .send_to(right)
///     .recv_from(left)
///     .open()
///     .await?;
///
/// halo.start_send().await?;
/// assert_eq!(halo.wait_recv().await?.is_some(), left.is_some());
/// halo.wait_send().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct HaloBuilder<T> {
    group: Group,
    id: u64,
    len: usize,
    to: Option<usize>,
    from: Option<usize>,
    sending_domain: Domain,
    receiving_domain: Domain,
    limit: Duration,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> HaloBuilder<T> {
    pub(super) fn new(group: &Group, id: u64, len: usize) -> Self {
        Self {
            group: group.clone(),
            id,
            len,
            to: None,
            from: None,
            sending_domain: group.domain().clone(),
            receiving_domain: group.domain().clone(),
            limit: DEFAULT_LIMIT,
            element: PhantomData,
        }
    }

    /// Sets the rank to which the channel sends, which may be this rank. With `None`, which is the default,
    /// sending does nothing.
    pub fn send_to(mut self, rank: impl Into<Option<usize>>) -> Self {
        self.to = rank.into();
        self
    }

    /// Sets the rank from which the channel receives, which may be this rank. With `None`, which is the
    /// default, [`Halo::wait_recv`] returns `None` at once.
    pub fn recv_from(mut self, rank: impl Into<Option<usize>>) -> Self {
        self.from = rank.into();
        self
    }

    /// Sends and receives on this domain in place of the group's domain. The neighbours' domains must have
    /// the same provider.
    ///
    /// The group opens one endpoint on each domain other than its own, and keeps it open for as long as the
    /// group exists.
    pub fn domain(mut self, domain: &Domain) -> Self {
        (self.sending_domain, self.receiving_domain) = (domain.clone(), domain.clone());
        self
    }

    /// Swaps the domains on which this channel and `other` send. The domains on which they receive stay the
    /// same.
    ///
    /// Use this for two [opposite channels](Self::open_with_opposite) that each have their own
    /// [`domain`](Self::domain). After the swap, all traffic to and from one neighbour uses the same network
    /// interface.
    pub fn swap_sending_domains<U>(&mut self, other: &mut HaloBuilder<U>) {
        mem::swap(&mut self.sending_domain, &mut other.sending_domain);
    }

    /// Sets how long opening waits for the neighbours. The default is one minute. The limit does not apply to
    /// sending and receiving.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Opens a single channel. Its receiver sends a flow-control message back for each message that it
    /// releases.
    ///
    /// The call waits until both neighbours have opened their channels. If you need several channels, open
    /// them in the same order on every rank, or open them concurrently.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if a neighbour's rank
    ///   does not exist, or if a neighbour's channel has different settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if a neighbour does not open its channel within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. A neighbour that had
    /// already been contacted gets an error.
    pub async fn open(&self) -> Result<Halo<T>> {
        self.open_as(None, None).await
    }

    /// Opens a single channel whose buffers are in the memory of `device`.
    ///
    /// The call waits until both neighbours have opened their channels. Their buffers may be in host memory
    /// or in device memory.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if a neighbour's rank
    ///   does not exist, or if a neighbour's channel has different settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if a neighbour does not open its channel within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    /// - The device's error if it cannot allocate the memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. A neighbour that had
    /// already been contacted gets an error.
    pub async fn open_on(&self, device: impl Device) -> Result<DeviceHalo<T>> {
        let halo = self.open_as(None, Some(&device)).await?;
        Ok(DeviceHalo::new(halo, device))
    }

    /// Opens this channel together with `opposite`, which carries data in the other direction.
    ///
    /// `opposite` must send to the rank from which this channel receives, and receive from the rank to which
    /// this channel sends. The neighbours must open their two channels with this method too.
    ///
    /// Such a pair needs no flow-control messages: receiving a neighbour's data proves that its next receive
    /// buffer is free. A step therefore costs only one write on each channel. In return, every step must use
    /// both channels, and must call [`Halo::start_recv`] on each channel before it calls [`Halo::start_send`]
    /// on the other.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Halo;
    ///
    /// let (rank, size) = (group.rank(), group.size());
    /// let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    /// let rightward = Halo::<usize>::builder(&group, 0, 2).send_to(right).recv_from(left);
    /// let leftward = Halo::<usize>::builder(&group, 1, 2).send_to(left).recv_from(right);
    /// let (mut rightward, mut leftward) = rightward.open_with_opposite(&leftward).await?;
    ///
    /// for step in 0..3 {
    ///     rightward.start_recv()?;
    ///     leftward.start_recv()?;
    ///     for halo in [&mut rightward, &mut leftward] {
    ///         halo.send_buffer()?.copy_from_slice(&[rank, step]);
    ///         halo.start_send().await?;
    ///     }
    ///     // Compute the interior here, while the writes are on their way.
    ///     assert_eq!(rightward.wait_recv().await?, Some(&[left, step][..]));
    ///     assert_eq!(leftward.wait_recv().await?, Some(&[right, step][..]));
    ///     rightward.wait_send().await?;
    ///     leftward.wait_send().await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if a neighbour's rank
    ///   does not exist, or if a neighbour's channel has different settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if a neighbour does not open its channel within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the two channels have the same id, belong to different
    ///   groups, or do not run in opposite directions.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. A neighbour that had
    /// already been contacted gets an error.
    pub async fn open_with_opposite<U: Pod>(
        &self,
        opposite: &HaloBuilder<U>,
    ) -> Result<(Halo<T>, Halo<U>)> {
        self.open_pair(opposite, None).await
    }

    /// Opens this channel together with `opposite`, with the buffers of both in the memory of `device`.
    ///
    /// The two channels must carry data in opposite directions between the same neighbours. They follow the
    /// rules of [`open_with_opposite`](Self::open_with_opposite): every step must use both, and must start to
    /// receive before it sends.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if a neighbour's rank
    ///   does not exist, or if a neighbour's channel has different settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain does not support RMA with immediate data.
    /// - [`TimedOut`](ErrorKind::TimedOut) if a neighbour does not open its channel within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the two channels have the same id, belong to different
    ///   groups, or do not run in opposite directions.
    /// - The device's error if it cannot allocate the memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. A neighbour that had
    /// already been contacted gets an error.
    pub async fn open_with_opposite_on<U: Pod>(
        &self,
        opposite: &HaloBuilder<U>,
        device: impl Device + Clone,
    ) -> Result<(DeviceHalo<T>, DeviceHalo<U>)> {
        let (this, that) = self.open_pair(opposite, Some(&device)).await?;
        Ok((
            DeviceHalo::new(this, device.clone()),
            DeviceHalo::new(that, device),
        ))
    }

    async fn open_pair<U: Pod>(
        &self,
        opposite: &HaloBuilder<U>,
        home: Home<'_>,
    ) -> Result<(Halo<T>, Halo<U>)> {
        static PAIRS: AtomicU64 = AtomicU64::new(0);
        let ids = format!("halos {} and {}", self.id, opposite.id);
        if (self.to, self.from) != (opposite.from, opposite.to)
            || self.id == opposite.id
            || !Arc::ptr_eq(self.group.shared(), opposite.group.shared())
        {
            return Err(invalid(format!(
                "{ids} are not opposites, which have one group, different ids and mirrored ranks"
            )));
        }
        let pair = Some(PAIRS.fetch_add(1, Ordering::Relaxed));
        let (mut this, mut that) =
            tokio::try_join!(self.open_as(pair, home), opposite.open_as(pair, home))?;
        // A message proves nothing unless the neighbour keeps these very two in step.
        if !is_mirrored(&this, &that) || !is_mirrored(&that, &this) {
            return Err(invalid(format!(
                "a neighbour has other opposites for {ids}"
            )));
        }
        let released = Arc::<[AtomicU64; 2]>::default();
        [this.pair, that.pair] = [0, 1].map(|own| {
            let released = Arc::clone(&released);
            Some(Pair { released, own })
        });
        Ok((this, that))
    }

    async fn open_as(&self, pair: Option<u64>, home: Home<'_>) -> Result<Halo<T>> {
        let (group, id) = (&self.group, self.id);
        let subject = Subject { kind: "halo", id };
        let opening = async {
            for rank in self.neighbours() {
                group.shared().check_rank(rank)?;
            }
            let terms = Terms {
                subject,
                shape: Shape {
                    slots: 2,
                    capacity: flow::bytes_in::<T>(self.len)?,
                    header: 0,
                    rails: 1,
                }
                .checked()?,
                element_size: size_of::<T>(),
                pair,
            };
            let sender = async {
                let rails = slots::rails(group, slice::from_ref(&self.sending_domain)).await?;
                let buffers = Outgoing::new(&rails, home, terms.shape, 1).await?;
                Ok(match self.to {
                    Some(to) => {
                        Sender::To(Outbound::open(group, to, &rails, terms, buffers).await?)
                    }
                    None => Sender::Absent(buffers),
                })
            };
            let receiver = async {
                let Some(from) = self.from else {
                    return Ok(None);
                };
                let rails = slots::rails(group, slice::from_ref(&self.receiving_domain)).await?;
                Inbound::open(group, from, &rails, home, terms)
                    .await
                    .map(Some)
            };
            let (sender, receiver) = tokio::try_join!(sender, receiver)?;
            Ok(Halo {
                id,
                bytes: terms.shape.capacity,
                is_sending: false,
                sender,
                receiver,
                pair: None,
                element: PhantomData,
            })
        };
        subject.open(self.neighbours(), self.limit, opening).await
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + use<T> {
        let other = self.from.filter(|&from| Some(from) != self.to);
        self.to.into_iter().chain(other)
    }
}

/// Whether what `sending` writes to and what `receiving` hears from belong to one pair.
fn is_mirrored<T, U>(sending: &Halo<T>, receiving: &Halo<U>) -> bool {
    sending.outbound().map(|outbound| outbound.peers_pair)
        == (receiving.receiver.as_ref()).map(|inbound| inbound.peers_pair)
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}
