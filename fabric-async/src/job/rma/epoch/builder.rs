//! Opens windows and their origins. The target calls with its protocol, so the two cannot differ.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use futures_util::future::try_join_all;

use super::signal::{Caller, Listener};
use super::tally::Tally;
use super::window::{Link, Target};
use super::{DeviceWindow, Landing, Origin, Protocol, Window};
use crate::device::Device;
use crate::job::Group;
use crate::job::rma::lend::{Home, Private};
use crate::job::rma::pairing::{Call, DEFAULT_LIMIT, Offer, Pairing, Subject, unexpected};
use crate::job::rma::rail::{Doorbell, Rail};
use crate::job::rma::slots::flow;
use crate::{Counter, CounterEvents, Domain, Endpoint, Error, ErrorKind, Result};

/// Configures and opens a [`Window`]. Get one from [`Window::builder`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::{Origin, Window};
///
/// // Every rank, including rank 0, writes one element of a window on rank 0.
/// let origin = Origin::<usize>::builder(&group, 0, 0);
/// let put = async {
///     let mut origin = origin.open().await?;
///     let mut epoch = origin.start().await?;
///     epoch.put_slice(&[group.rank() + 1], group.rank())?;
///     epoch.complete().await
/// };
/// let collect = async {
///     if group.rank() == 0 {
///         let builder = Window::<usize>::builder(&group, 0, group.size()).origins(0..group.size());
///         let window = builder.open().await?.post().wait().await?;
///         assert_eq!(window.to_vec(), Vec::from_iter(1..=group.size()));
///     }
///     fabric_async::Result::Ok(())
/// };
/// tokio::try_join!(put, collect)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct WindowBuilder<T> {
    end: End,
    len: usize,
    origins: Vec<usize>,
    protocol: Option<Protocol>,
    element: PhantomData<fn() -> T>,
}

/// Configures and opens an [`Origin`]. Get one from [`Origin::builder`].
///
/// An origin learns the length of the window and the protocol from its target, so there are no settings for
/// those.
#[derive(Clone, Debug)]
#[must_use]
pub struct OriginBuilder<T> {
    end: End,
    target: usize,
    element: PhantomData<fn() -> T>,
}

/// What either end has.
#[derive(Clone, Debug)]
struct End {
    group: Group,
    subject: Subject,
    domain: Domain,
    limit: Duration,
}

impl<T: Pod> WindowBuilder<T> {
    pub(super) fn new(group: &Group, id: u64, len: usize) -> Self {
        Self {
            end: End::new(group, id),
            len,
            origins: Vec::new(),
            protocol: None,
            element: PhantomData,
        }
    }

    /// Sets the ranks that write into the window, which may include this rank. Each of them must take part in
    /// every epoch.
    ///
    /// By default there are no origins, and an exposure then ends at once.
    pub fn origins(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.origins = ranks.into_iter().collect();
        self
    }

    /// Sets the protocol of the window's epochs, which its origins then use too. The default is the one that
    /// [`Protocol::best`] chooses.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = Some(protocol);
        self
    }

    /// Opens the window on this domain in place of the group's domain. The origins' domains must have the
    /// same provider.
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.end.domain = domain.clone();
        self
    }

    /// Sets how long opening waits for the origins. The default is one minute. The limit does not apply to
    /// epochs.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.end.limit = limit;
        self
    }

    /// Allocates the window, and waits until every origin has called [`OriginBuilder::open`].
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if an origin's rank
    ///   does not exist or is listed twice, or if an origin uses another provider or elements of another
    ///   size.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain of either end does not
    ///   [support](Protocol::check) the protocol.
    /// - [`TimedOut`](ErrorKind::TimedOut) if an origin is not opened within the [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. An origin that had
    /// already been contacted gets an error when it starts an epoch.
    #[doc(alias = "MPI_Win_allocate")]
    #[doc(alias = "MPI_Win_create")]
    pub async fn open(&self) -> Result<Window<T>> {
        let (memory, target) = self.open_at(None).await?;
        Ok(Window::new(memory, target))
    }

    /// Allocates the window in the memory of `device`, and waits until every origin has called
    /// [`OriginBuilder::open`].
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the length is zero or too large, if an origin's rank
    ///   does not exist or is listed twice, or if an origin uses another provider or elements of another
    ///   size.
    /// - [`Unsupported`](ErrorKind::Unsupported) if the domain of either end does not
    ///   [support](Protocol::check) the protocol.
    /// - [`TimedOut`](ErrorKind::TimedOut) if an origin is not opened within the [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    /// - The device's error if it cannot allocate the memory.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. An origin that had
    /// already been contacted gets an error when it starts an epoch.
    pub async fn open_on(&self, device: impl Device) -> Result<DeviceWindow<T>> {
        let (memory, target) = self.open_at(Some(&device)).await?;
        let region = memory.on_device(self.len * size_of::<T>())?;
        Ok(DeviceWindow::new(Window::new(memory, target), region))
    }

    async fn open_at(&self, home: Home<'_>) -> Result<(Private, Target)> {
        let End {
            subject,
            domain,
            limit,
            ..
        } = &self.end;
        let opening = async {
            self.check_origins()?;
            let bytes = flow::bytes_in::<T>(self.len)?;
            let protocol = self
                .protocol
                .map_or_else(|| Protocol::best(domain.provider()), Ok)?;
            protocol.check(domain.provider())?;
            let is_counted = protocol.landing() == Landing::Counter;
            let counter = is_counted.then(|| domain.counter()).transpose()?;
            let rail = self.end.rail(protocol, counter.as_ref()).await?;
            let memory = Private::new(&rail, home, bytes).await?;
            let links =
                (self.origins.iter()).map(|&rank| self.call(rank, protocol, &rail, &memory));
            let target = Target {
                id: subject.id,
                protocol,
                origins: try_join_all(links).await?,
                counter,
                tally: Tally::new(protocol, self.origins.len()),
            };
            Ok((memory, target))
        };
        subject.open(self.origins.clone(), *limit, opening).await
    }

    fn check_origins(&self) -> Result<()> {
        let mut seen = std::collections::BTreeSet::new();
        for &rank in &self.origins {
            self.end.group.shared().check_rank(rank)?;
            if !seen.insert(rank) {
                let cause = format!("rank {rank} is listed twice");
                return Err(Error::new(ErrorKind::InvalidInput, cause));
            }
        }
        Ok(())
    }

    async fn call(
        &self,
        rank: usize,
        protocol: Protocol,
        rail: &Arc<Rail>,
        memory: &Private,
    ) -> Result<Link> {
        let End {
            group,
            subject,
            domain,
            ..
        } = &self.end;
        let immediate = Arc::new(domain.assign_protected_immediate());
        let offer = Offer {
            terms: [&[size_of::<T>() as u64], &protocol.encode()[..]].concat(),
            rma_addresses: vec![rail.rma_address(memory.remote(), &immediate)],
        };
        let keepsake = (memory.keepsake(), Arc::clone(rail), Arc::clone(&immediate));
        let (mut pairing, offer) = Pairing::call(group, rank, *subject, offer, keepsake).await?;
        let caller = Caller::new(group, pairing.session(), rail, &offer.rma_addresses(1)?[0])?;
        pairing.report_signals([&caller.peer])?;
        Ok(Link {
            listener: Listener::new(group, pairing.session(), rail, immediate),
            caller,
            pairing,
            ready: None,
        })
    }
}

impl<T: Pod> OriginBuilder<T> {
    pub(super) fn new(group: &Group, id: u64, target: usize) -> Self {
        Self {
            end: End::new(group, id),
            target,
            element: PhantomData,
        }
    }

    /// Opens the origin on this domain in place of the group's domain. The target's domain must have the same
    /// provider.
    pub fn domain(mut self, domain: &Domain) -> Self {
        self.end.domain = domain.clone();
        self
    }

    /// Sets how long opening waits for the target. The default is one minute. The limit does not apply to
    /// epochs.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.end.limit = limit;
        self
    }

    /// Opens the origin. The call waits until the target opens its window with this rank among the
    /// [`origins`](WindowBuilder::origins).
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the target rank does not exist, if the window's
    ///   elements have a different size, or if the two ends use different providers.
    /// - [`Unsupported`](ErrorKind::Unsupported) if this end's domain does not [support](Protocol::check) the
    ///   target's protocol.
    /// - [`TimedOut`](ErrorKind::TimedOut) if the target does not open its window within the
    ///   [`timeout`](Self::timeout).
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt, and you can open the same id again. If the target had
    /// already been contacted, it gets an error.
    pub async fn open(&self) -> Result<Origin<T>> {
        let End {
            group,
            subject,
            limit,
            ..
        } = &self.end;
        let opening = async {
            group.shared().check_rank(self.target)?;
            loop {
                let call = Call::next(group, self.target, *subject).await?;
                let (protocol, rail, caller, bell) = match self.prepare(&call).await {
                    Ok(prepared) => prepared,
                    Err(error) => return Err(call.refuse(error)),
                };
                let offer = Offer {
                    terms: Vec::new(),
                    rma_addresses: vec![rail.rma_address(bell.word.remote(), &bell.rung)],
                };
                // The first ready can overtake the confirmation.
                let listener = Listener::new(group, call.session(), &rail, Arc::clone(&bell.rung));
                if let Some(mut pairing) = call.accept(offer, (bell.clone(), rail)).await? {
                    pairing.report_signals([&caller.peer])?;
                    return Ok(Origin::new(
                        pairing,
                        protocol,
                        (caller, listener),
                        bell.word,
                    ));
                }
            }
        };
        subject.open([self.target], *limit, opening).await
    }

    async fn prepare(&self, call: &Call) -> Result<(Protocol, Arc<Rail>, Caller, Doorbell)> {
        let offer = call.offer();
        let [size, protocol @ ..] = offer.terms::<5>()?;
        if size != size_of::<T>() as u64 || size == 0 {
            let ours = size_of::<T>();
            let cause =
                format!("the window has elements of {size} bytes, and the origin of {ours}");
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        let protocol = Protocol::decode(protocol).ok_or_else(unexpected)?;
        protocol.check(self.end.domain.provider())?;
        let rail = self.end.rail(protocol, None).await?;
        let caller = Caller::new(
            &self.end.group,
            call.session(),
            &rail,
            &offer.rma_addresses(1)?[0],
        )?;
        let bell = rail.doorbell().await?;
        Ok((protocol, rail, caller, bell))
    }
}

impl End {
    fn new(group: &Group, id: u64) -> Self {
        Self {
            group: group.clone(),
            subject: Subject { kind: "window", id },
            domain: group.domain().clone(),
            limit: DEFAULT_LIMIT,
        }
    }

    async fn rail(&self, protocol: Protocol, counter: Option<&Counter>) -> Result<Arc<Rail>> {
        let (group, domain) = (&self.group, &self.domain);
        match counter {
            // A counter counts every write to its endpoint.
            Some(counter) => {
                let builder = Endpoint::builder().count(CounterEvents::REMOTE_WRITE, counter);
                Rail::private(domain, builder).await
            }
            // A shared one would fill up with the addresses of windows that are gone.
            None if protocol.landing() == Landing::Counter => {
                Rail::private(domain, Endpoint::builder()).await
            }
            None if protocol.has_plain_messages() => Rail::with_mailboxes(group, domain).await,
            None => Rail::on(group, domain).await,
        }
    }
}
