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

/// Configures a [`Halo`]; from [`Halo::builder`].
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

    /// Sets the rank to send to, which may be this one. With none, the default, sending does nothing.
    pub fn send_to(mut self, rank: impl Into<Option<usize>>) -> Self {
        self.to = rank.into();
        self
    }

    /// Sets the rank to receive from, which may be this one. With none, the default, nothing comes.
    pub fn recv_from(mut self, rank: impl Into<Option<usize>>) -> Self {
        self.from = rank.into();
        self
    }

    /// Sends and receives on this domain, rather than on the group's. The group opens one endpoint for
    /// each further domain, and keeps it. The neighbours' domains must have the same provider.
    pub fn domain(mut self, domain: &Domain) -> Self {
        (self.sending_domain, self.receiving_domain) = (domain.clone(), domain.clone());
        self
    }

    /// Has each of two channels send on the domain that the other would. For opposites on a domain
    /// each, all traffic with one neighbour then uses one interface.
    pub fn swap_sending_domains<U>(&mut self, other: &mut HaloBuilder<U>) {
        mem::swap(&mut self.sending_domain, &mut other.sending_domain);
    }

    /// Sets how long opening waits for the neighbours: a minute by default. Steps have no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Opens a lone channel, whose receiver returns a credit for each message.
    ///
    /// It waits for both neighbours. So open several channels in the same order on every rank, or at
    /// the same time.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad length or rank, or if a neighbour's channel
    /// differs. [`Unsupported`](ErrorKind::Unsupported) if the domain has no RMA with immediate data,
    /// [`TimedOut`](ErrorKind::TimedOut) if a neighbour does not come, and the group's
    /// [failure](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives the attempt up, and the id can be opened again. A neighbour that had
    /// already been met gets an error.
    pub async fn open(&self) -> Result<Halo<T>> {
        self.open_as(None, None).await
    }

    /// Like [`open`](Self::open), with the buffers on `device`.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open), and if the device has no memory.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
    pub async fn open_on(&self, device: impl Device) -> Result<DeviceHalo<T>> {
        let halo = self.open_as(None, Some(&device)).await?;
        Ok(DeviceHalo::new(halo, device))
    }

    /// Opens this channel and `opposite`, which sends to the rank that this one receives from and the
    /// other way round. The neighbours must do the same.
    ///
    /// Each one's messages then prove that the other's buffer is free, so a step is one write each and
    /// nothing else. In exchange, every step must use both, and call
    /// [`start_recv`](Halo::start_recv) on one before [`start_send`](Halo::start_send) on the other.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open), and if the two are not opposites or have the same id.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
    pub async fn open_with_opposite<U: Pod>(
        &self,
        opposite: &HaloBuilder<U>,
    ) -> Result<(Halo<T>, Halo<U>)> {
        self.open_pair(opposite, None).await
    }

    /// Like [`open_with_opposite`](Self::open_with_opposite), with the buffers on `device`.
    ///
    /// # Errors
    ///
    /// As for [`open_with_opposite`](Self::open_with_opposite), and if the device has no memory.
    ///
    /// # Cancel safety
    ///
    /// As for [`open`](Self::open).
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
