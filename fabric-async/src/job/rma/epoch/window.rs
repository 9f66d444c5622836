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

/// Memory that [`Origin`](super::Origin)s put into, in epochs. It dereferences to its elements, which
/// start as zeros. During an exposure it is an [`Exposure`], which does not.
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
/// No slice lasts into an exposure:
///
/// ```compile_fail,E0505
/// # fn expose(window: fabric_async::job::Window<u32>) {
/// let first = &window[0];
/// let exposure = window.post();
/// println!("{first}");
/// # }
/// ```
///
/// and none can be had during one:
///
/// ```compile_fail,E0608
/// # fn expose(window: fabric_async::job::Window<u32>) {
/// let exposure = window.post();
/// println!("{}", exposure[0]);
/// # }
/// ```
pub struct Window<T> {
    memory: Private,
    target: Box<Target>,
    element: PhantomData<fn() -> T>,
}

/// A [`Window`] while its origins may put into it. Dropping it drops the window.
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
    /// Starts to configure a window of `len` elements, which origins find by this rank and `id`.
    pub fn builder(group: &Group, id: u64, len: usize) -> WindowBuilder<T> {
        WindowBuilder::new(group, id, len)
    }

    /// The protocol of its epochs.
    pub fn protocol(&self) -> Protocol {
        self.target.protocol
    }

    /// Exposes the window, and tells each origin so at once. Any failure is reported by the wait.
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
    /// Waits until every origin has completed its epoch and all puts have landed, and gives the window
    /// back.
    ///
    /// # Errors
    ///
    /// As for [`landed`](Self::landed). The window is then lost, since a put may still land.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the window. To keep it, race [`landed`](Self::landed) instead.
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

    /// Waits until [`wait`](Self::wait) would end at once.
    ///
    /// # Errors
    ///
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if an origin was dropped before it had
    /// completed, and the group's [failure](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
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
