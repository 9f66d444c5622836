//! The target's side.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::Annotate;
use bytemuck::Pod;
use futures_util::future::{join_all, select_all};

use super::signal::{Caller, Listener, Started};
use super::tally::{Landed, Need, Tally};
use super::{Protocol, WindowBuilder};
use crate::job::rma::lend::{Exposed, Private};
use crate::job::rma::pairing::{Pairing, unless};
use crate::job::{Group, wire};
use crate::{Counter, Error, Result};

/// A buffer into which other ranks write directly, during periods called *epochs*.
///
/// The rank that owns the window is the *target*, and each rank that writes into it has an
/// [`Origin`](crate::job::Origin). An epoch follows MPI's pattern of post, start, complete and wait:
///
/// 1. The target calls [`post`](Self::post), which turns the window into an [`Exposure`].
/// 2. Each origin calls [`Origin::start`](crate::job::Origin::start), makes its puts, and calls
///    [`Epoch::complete`](crate::job::Epoch::complete).
/// 3. The target calls [`Exposure::wait`], which returns the window once all puts have arrived.
///
/// Between epochs, the window dereferences to a slice of its elements, which are zeros at first.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::{Origin, Window};
///
/// let window = Window::<u32>::builder(&group, 0, 4).origins([group.rank()]);
/// let origin = Origin::<u32>::builder(&group, 0, group.rank());
/// let (window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
///
/// let exposure = window.post();
/// let mut epoch = origin.start().await?;
/// epoch.put_slice(&[7, 8], 1)?;
/// epoch.complete().await?;
/// let window = exposure.wait().await?;
/// assert_eq!(*window, [0, 7, 8, 0]);
/// # Ok(()) }
/// ```
///
/// # Borrowing the elements
///
/// Posting consumes the window, so you cannot keep a slice while origins may be writing. This does not
/// compile:
///
/// ```compile_fail,E0505
/// # fn expose(window: fabric_async::job::Window<u32>) {
/// let first = &window[0];
/// let exposure = window.post();
/// println!("{first}");
/// # }
/// ```
///
/// Nor does an exposure give access to the elements:
///
/// ```compile_fail,E0608
/// # fn expose(window: fabric_async::job::Window<u32>) {
/// let exposure = window.post();
/// println!("{}", exposure[0]);
/// # }
/// ```
#[doc(alias = "MPI_Win")]
pub struct Window<T> {
    memory: Private,
    target: Box<Target>,
    element: PhantomData<fn() -> T>,
}

/// A [`Window`] that has been posted, so that its origins may write into it.
///
/// An exposure gives no access to the elements. Call [`wait`](Self::wait) to get the window back. Dropping
/// the exposure drops the window.
#[must_use = "waiting gives the window back"]
pub struct Exposure<T> {
    memory: Exposed,
    target: Box<Target>,
    landed: Option<Landed>,
    element: PhantomData<fn() -> T>,
}

pub(super) struct Target {
    pub(super) id: u64,
    pub(super) protocol: Protocol,
    pub(super) origins: Vec<Link>,
    pub(super) counter: Option<Counter>,
    pub(super) tally: Tally,
}

/// The target's tie to one origin.
pub(super) struct Link {
    pub(super) pairing: Pairing,
    pub(super) caller: Caller,
    pub(super) listener: Listener,
    pub(super) ready: Option<Started>,
}

impl<T: Pod> Window<T> {
    /// Returns a builder for a window of `len` elements. Origins find the window by this rank's number and by
    /// `id`.
    pub fn builder(group: &Group, id: u64, len: usize) -> WindowBuilder<T> {
        WindowBuilder::new(group, id, len)
    }

    /// Returns the protocol that the window's epochs use.
    pub fn protocol(&self) -> Protocol {
        self.target.protocol
    }

    /// Begins an epoch, and tells each origin at once that it may write into the window.
    ///
    /// The window keeps its contents, except where a put overwrites them. If an origin cannot be told,
    /// [`Exposure::wait`] reports the error.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let window = fabric_async::job::Window::<u32>::builder(&group, 0, 4).origins([group.rank()]);
    /// # let origin = fabric_async::job::Origin::<u32>::builder(&group, 0, group.rank());
    /// # let (window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
    /// # let mut window = window;
    /// window.fill(1);
    /// let exposure = window.post();
    ///
    /// let mut epoch = origin.start().await?;
    /// epoch.put_slice(&[9], 3)?;
    /// epoch.complete().await?;
    ///
    /// assert_eq!(*exposure.wait().await?, [1, 1, 1, 9]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "MPI_Win_post")]
    #[inline]
    pub fn post(self) -> Exposure<T> {
        let (memory, mut target) = (self.memory.expose(), self.target);
        for link in &mut target.origins {
            if let Some(close) = target.protocol.close() {
                link.listener.expect(close.into());
            }
            link.ready = Some(link.caller.signal(target.protocol.ready().into(), 0, false));
            link.pairing.count_signal();
        }
        Exposure {
            memory,
            target,
            landed: None,
            element: PhantomData,
        }
    }

    pub(super) fn new(memory: Private, target: Target) -> Self {
        Self {
            memory,
            target: Box::new(target),
            element: PhantomData,
        }
    }
}

impl<T> Exposure<T> {
    /// Waits until every origin has completed its epoch and all of their puts have arrived, and returns the
    /// window.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if an origin was dropped before it had
    /// completed the epoch. If the group fails, the call returns [the group's error](Group::failed). After an
    /// error the window is lost, because a put could still arrive in it.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. The future owns the window, so dropping the future drops the window.
    /// To wait in `tokio::select!` or with a time limit, await [`landed`](Self::landed) first.
    #[doc(alias = "MPI_Win_wait")]
    #[inline]
    pub async fn wait(mut self) -> Result<Window<T>> {
        let proof = match self.landed.take() {
            Some(proof) => proof,
            None => self.target.wait().await.during("wait for an epoch")?,
        };
        Ok(Window {
            memory: self.memory.reclaim(proof),
            target: self.target,
            element: PhantomData,
        })
    }

    /// Waits until every origin has completed its epoch and all of their puts have arrived, without consuming
    /// the exposure.
    ///
    /// Afterwards, [`wait`](Self::wait) returns the window at once. Use this method in `tokio::select!` or
    /// with a time limit, where dropping the future of `wait` would lose the window.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use std::time::Duration;
    ///
    /// # let window = fabric_async::job::Window::<u32>::builder(&group, 0, 4).origins([group.rank()]);
    /// # let origin = fabric_async::job::Origin::<u32>::builder(&group, 0, group.rank());
    /// # let (window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
    /// let mut exposure = window.post();
    /// # let mut epoch = origin.start().await?;
    /// # epoch.put_slice(&[5; 4], 0)?;
    /// # epoch.complete().await?;
    /// loop {
    ///     match tokio::time::timeout(Duration::from_secs(10), exposure.landed()).await {
    ///         Ok(landed) => break landed?,
    ///         Err(_) => eprintln!("still waiting for the origins"),
    ///     }
    /// }
    /// let window = exposure.wait().await?;
    /// assert_eq!(*window, [5; 4]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if an origin was dropped before it had
    /// completed the epoch. If the group fails, the call returns [the group's error](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, the epoch continues, and another call waits for it
    /// again.
    #[doc(alias = "MPI_Win_test")]
    pub async fn landed(&mut self) -> Result<()> {
        if self.landed.is_none() {
            self.landed = Some(self.target.wait().await.during("wait for an epoch")?);
        }
        Ok(())
    }
}

impl Target {
    #[inline]
    async fn wait(&mut self) -> Result<Landed> {
        let epoch = self.tally.epoch();
        for link in &mut self.origins {
            if let Some(ready) = &mut link.ready {
                link.pairing.expect(epoch, ready.finish()).await?;
                link.ready = None;
            }
        }
        loop {
            match (self.tally.need(), self.protocol.close(), &self.counter) {
                (Need::Nothing(landed), ..) => return Ok(landed),
                (Need::Close { origin }, Some(close), _) => {
                    let Link {
                        pairing, listener, ..
                    } = &mut self.origins[origin];
                    let puts = pairing.expect(epoch, listener.recv(close.into())).await?;
                    self.tally.closed(puts);
                }
                (Need::Arrivals { origin, count }, ..) => {
                    let Link {
                        pairing, listener, ..
                    } = &self.origins[origin];
                    pairing
                        .expect(epoch, listener.immediate.wait(count))
                        .await?;
                    self.tally.next_origin();
                }
                (Need::Count(due), _, Some(counter)) => {
                    let count = unless(counter.wait(due), || self.any_lost(epoch)).await??;
                    if count != due {
                        let cause = format!("{count} writes were counted for {due} puts");
                        return Err(wire::malformed(cause));
                    }
                    self.tally.counted(count);
                }
                _ => unreachable!("the tally asks only for what its protocol has"),
            }
        }
    }

    /// A counter does not tell whose puts are missing, so none is overdue until all are.
    async fn any_lost(&self, epoch: u64) -> Error {
        let pairings = || self.origins.iter().map(|link| &link.pairing);
        let gone = select_all(pairings().map(|pairing| Box::pin(pairing.gone_before(epoch))));
        let overdue = join_all(pairings().map(|pairing| pairing.overdue(epoch)));
        tokio::select! {
            biased;
            (error, ..) = gone => error,
            _ = overdue => self.origins[0].pairing.fail_for_loss("an origin"),
        }
    }

    fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origins = Vec::from_iter(self.origins.iter().map(|link| link.pairing.rank()));
        f.debug_struct(name)
            .field("id", &self.id)
            .field("protocol", &format_args!("{}", self.protocol))
            .field("origins", &origins)
            .finish_non_exhaustive()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.pairing.afterwards(self.listener.retire());
    }
}

impl<T: Pod> Deref for Window<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.memory.bytes())
    }
}

impl<T: Pod> DerefMut for Window<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.memory.bytes_mut())
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.describe("Window", f)
    }
}

impl<T> fmt::Debug for Exposure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.describe("Exposure", f)
    }
}
