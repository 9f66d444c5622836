//! The side that puts.

use std::collections::VecDeque;
use std::future::Pending;
use std::marker::PhantomData;
use std::{fmt, mem};

use crate::Annotate;
use bytemuck::Pod;
use futures_util::future::Either;

use super::signal::{Caller, Listener, Means, Started};
use super::{Landing, OriginBuilder, Protocol};
use crate::device::DeviceRegion;
use crate::job::Group;
use crate::job::rma::lend;
use crate::job::rma::pairing::Pairing;
use crate::{CompletionLevel, Error, ErrorKind, Region, RemoteRegion, Result, Source, Transfer};

/// One rank's access to a [`Window`](crate::job::Window), through which it writes into that window.
///
/// For each epoch, call [`start`](Self::start), make any puts through the [`Epoch`] that it returns, and call
/// [`Epoch::complete`].
///
/// If you drop an origin, an epoch whose `complete` future has been polled still finishes in the background.
/// A target that waits for any other epoch gets an error.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::{Origin, Window};
///
/// // Each rank writes into the window of the next rank.
/// let (rank, size) = (group.rank(), group.size());
/// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
/// let window = Window::<usize>::builder(&group, 0, 2).origins([previous]);
/// let origin = Origin::<usize>::builder(&group, 0, next);
/// let (mut window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
///
/// for step in 0..3 {
///     let exposure = window.post();
///     let mut epoch = origin.start().await?;
///     epoch.put_slice(&[rank, step], 0)?;
///     epoch.complete().await?;
///     window = exposure.wait().await?;
///     assert_eq!(*window, [previous, step]);
/// }
/// # Ok(()) }
/// ```
pub struct Origin<T> {
    pairing: Pairing,
    protocol: Protocol,
    caller: Caller,
    listener: Listener,
    /// What an atomic ready adds to.
    word: Region,
    /// Epochs that are complete.
    epochs: u64,
    stage: Stage,
    puts: usize,
    /// Whether the puts must be over before the close is sent.
    close_waits: bool,
    started: VecDeque<Started>,
    element: PhantomData<fn() -> T>,
}

/// An open epoch, during which an [`Origin`] may write into its window. It lasts from [`Origin::start`] until
/// [`complete`](Self::complete).
///
/// Each put is posted at once. If two puts overlap during one exposure of the window, either of them may win.
///
/// Dropping this value does not end the epoch. The next call of `start` returns the same epoch again.
#[derive(Debug)]
#[must_use = "the target waits until the epoch is completed"]
pub struct Epoch<'a, T>(&'a mut Origin<T>);

/// A put whose source and destination have been checked once, so that it can be started cheaply in every
/// epoch.
///
/// Get one from [`Origin::prepare`], and start it with [`Epoch::put_prepared`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::Access;
///
/// # let window = fabric_async::job::Window::<u8>::builder(&group, 0, 4).origins([group.rank()]);
/// # let origin = fabric_async::job::Origin::<u8>::builder(&group, 0, group.rank());
/// # let (mut window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
/// let source = group.endpoint().register(4, Access::empty()).await?;
/// let put = origin.prepare(source.clone(), 0)?;
///
/// for step in 0..3 {
///     source.copy_from(0, &[step; 4])?;
///     let exposure = window.post();
///     let mut epoch = origin.start().await?;
///     epoch.put_prepared(&put)?;
///     epoch.complete().await?;
///     window = exposure.wait().await?;
///     assert_eq!(*window, [step; 4]);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PreparedPut {
    source: Either<Region, DeviceRegion>,
    to: RemoteRegion,
    /// The window that it was prepared for.
    window: (RemoteRegion, crate::PeerId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Idle,
    Open,
    /// No more puts are taken.
    Completing,
    /// The close has been started too.
    Closed,
}

impl<T: Pod> Origin<T> {
    /// Returns a builder for access to the window that rank `target` opens with the same `id`.
    pub fn builder(group: &Group, id: u64, target: usize) -> OriginBuilder<T> {
        OriginBuilder::new(group, id, target)
    }

    /// Returns the protocol that the target chose for the window.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Returns the number of elements in the target's window.
    pub fn window_len(&self) -> usize {
        self.caller.region.len() / size_of::<T>()
    }

    /// Prepares a put of `source` into the window, starting at the element with the index `at`.
    ///
    /// Each time you start the put with [`Epoch::put_prepared`], it sends what `source` holds at that time. A
    /// region that is registered on this origin's domain is never copied.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `source` is empty, is not a whole number of
    /// elements, or does not fit into the window at `at`.
    pub fn prepare(&self, source: Region, at: usize) -> Result<PreparedPut> {
        self.prepare_bytes(source.len(), Either::Left(source), at)
    }

    /// Prepares a put of device memory into the window, starting at the element with the index `at`.
    ///
    /// Each time you start the put with [`Epoch::put_prepared`], it sends what `source` holds at that time.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `source` is empty, is not a whole number of
    /// elements, or does not fit into the window at `at`.
    pub fn prepare_from_device(&self, source: DeviceRegion, at: usize) -> Result<PreparedPut> {
        self.prepare_bytes(source.len(), Either::Right(source), at)
    }

    fn prepare_bytes(
        &self,
        bytes: usize,
        source: Either<Region, DeviceRegion>,
        at: usize,
    ) -> Result<PreparedPut> {
        Ok(PreparedPut {
            to: self.place(bytes, at).during("prepare a put")?,
            source,
            window: self.window(),
        })
    }

    /// Waits until the target has posted its window, and returns the epoch in which you can make puts.
    ///
    /// If the previous epoch has not been completed, the call returns that epoch again without waiting.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if the target has dropped its window. If the
    /// group fails, the call returns [the group's error](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, the next call still sees that the window was
    /// posted.
    #[doc(alias = "MPI_Win_start")]
    #[inline]
    pub async fn start(&mut self) -> Result<Epoch<'_, T>> {
        if self.stage == Stage::Idle {
            let ready = async {
                match self.protocol.ready().into() {
                    Means::Atomic => self.word.wait_u64(0, self.epochs + 1).await,
                    means => self.listener.recv(means).await,
                }
            };
            (self.pairing.expect(self.epochs, ready).await).during("start an epoch")?;
            self.close_waits = self.protocol.landing() == Landing::Delivery;
            (self.stage, self.puts) = (Stage::Open, 0);
        }
        Ok(Epoch(self))
    }

    pub(super) fn new(
        pairing: Pairing,
        protocol: Protocol,
        (caller, mut listener): (Caller, Listener),
        word: Region,
    ) -> Self {
        listener.expect(protocol.ready().into());
        Self {
            pairing,
            protocol,
            caller,
            listener,
            word,
            epochs: 0,
            stage: Stage::Idle,
            puts: 0,
            close_waits: false,
            started: VecDeque::new(),
            element: PhantomData,
        }
    }

    fn window(&self) -> (RemoteRegion, crate::PeerId) {
        (self.caller.region, self.caller.peer.id())
    }

    #[inline]
    fn place(&self, bytes: usize, at: usize) -> Result<RemoteRegion> {
        let (size, room) = (size_of::<T>(), self.window_len());
        let len = bytes / size;
        let cause = if len == 0 || !bytes.is_multiple_of(size) {
            format!("{bytes} bytes are not one or more elements of {size}")
        } else if at.saturating_add(len) > room {
            format!("{len} elements at {at} do not fit a window of {room}")
        } else if self.protocol.landing() == Landing::Counter
            && bytes > self.caller.peer.domain().provider().max_message_size()
        {
            format!("{bytes} bytes would be split, and a counter would count each piece")
        } else {
            return self.caller.region.slice(at * size..at * size + bytes);
        };
        Err(invalid(cause))
    }

    /// Starts a put that has been placed.
    #[inline]
    fn put<B: Source>(
        &mut self,
        (source, to): (B, RemoteRegion),
        condition: Option<impl Future<Output = Result<()>> + Send + 'static>,
        keep: fn(Transfer<B>) -> Started,
    ) -> Result<()> {
        if self.stage != Stage::Open {
            return Err(invalid("the epoch is being completed".into()));
        }
        if self.protocol.fixed_puts() == Some(self.puts) {
            return Err(invalid(format!("the protocol allows {} puts", self.puts)));
        }
        self.puts += 1;
        // Here the close is all that the target checks, so it must not follow a put that never left.
        let is_unchecked = matches!(self.protocol.landing(), Landing::Order | Landing::Fence);
        self.close_waits |= is_unchecked && (condition.is_some() || source.is_on_device());
        let mut write = match condition {
            Some(condition) => self.write(source, to).after(condition).start(),
            None => self.write(source, to).start(),
        };
        let started = match is_unchecked.then(|| write.try_finish()).flatten() {
            Some(result) => {
                self.close_waits |= result.is_err();
                Started::Over(result.map(drop).map_err(Error::from))
            }
            None => keep(write),
        };
        self.started.push_back(started);
        if self.protocol.fixed_puts() == Some(self.puts) {
            self.pairing.count_signal();
        }
        Ok(())
    }

    #[inline]
    fn write<B: Source>(&mut self, source: B, to: RemoteRegion) -> Transfer<B> {
        let (peer, landing) = (&self.caller.peer, self.protocol.landing());
        let is_out_of_order =
            landing == Landing::Order && to.len() > peer.domain().provider().ordered_write_size();
        self.close_waits |= is_out_of_order;
        if landing == Landing::CqData {
            return lend::signal(peer, source, to, self.caller.number.into());
        }
        let write = peer.write(source, to);
        match landing {
            Landing::Delivery => write,
            _ if is_out_of_order => write,
            Landing::Counter => write.unchunked().completion(CompletionLevel::Injected),
            _ => write.completion(CompletionLevel::Injected),
        }
    }

    #[inline]
    fn put_prepared(
        &mut self,
        put: &PreparedPut,
        condition: Option<impl Future<Output = Result<()>> + Send + 'static>,
    ) -> Result<()> {
        if put.window != self.window() {
            return Err(invalid("it was prepared for another window".into()));
        }
        match &put.source {
            Either::Left(source) => {
                self.put((source.clone(), put.to), condition, Started::Prepared)
            }
            Either::Right(source) => self.put((source.clone(), put.to), condition, Started::other),
        }
    }

    #[inline]
    async fn complete(&mut self) -> Result<()> {
        if let Some(due) = self.protocol.fixed_puts().filter(|&due| due != self.puts) {
            return Err(invalid(format!(
                "the protocol needs {due} puts, not {}",
                self.puts
            )));
        }
        if self.stage != Stage::Closed {
            self.stage = Stage::Completing;
            if self.close_waits {
                self.finish_started().await?;
            }
            if let Some(close) = close(&self.caller, self.protocol, self.puts) {
                self.started.push_back(close);
                self.pairing.count_signal();
            }
            self.listener.expect(self.protocol.ready().into());
            self.stage = Stage::Closed;
        }
        self.finish_started().await?;
        (self.stage, self.epochs) = (Stage::Idle, self.epochs + 1);
        Ok(())
    }

    #[inline]
    async fn finish_started(&mut self) -> Result<()> {
        let finished = self.pairing.finish(finish_all(&mut self.started)).await;
        finished.inspect_err(|error| self.pairing.fail_group(error))
    }
}

impl<T: Pod> Epoch<'_, T> {
    /// Starts to write the bytes of `source` into the window, beginning at the element with the index `at`.
    ///
    /// The call does not wait. The epoch keeps `source` until the write has finished, and then drops it. If
    /// the write fails, [`complete`](Self::complete) returns the error.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let window = fabric_async::job::Window::<u8>::builder(&group, 0, 4).origins([group.rank()]);
    /// # let origin = fabric_async::job::Origin::<u8>::builder(&group, 0, group.rank());
    /// # let (mut window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
    /// let exposure = window.post();
    /// let mut epoch = origin.start().await?;
    /// epoch.put(vec![1_u8, 2], 2)?;
    /// // This put does not fit into the window of four bytes, but the epoch stays open.
    /// assert!(epoch.put(vec![1_u8, 2], 3).is_err());
    /// epoch.complete().await?;
    ///
    /// window = exposure.wait().await?;
    /// assert_eq!(*window, [0, 0, 1, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `source` is empty, is not a whole number of
    /// elements, or does not fit into the window at `at`. The same error is returned if the epoch accepts no
    /// more puts, because it is being completed or has had all the puts that its protocol allows. After such
    /// an error, nothing has been posted and the epoch stays open.
    #[doc(alias = "MPI_Put")]
    pub fn put(&mut self, source: impl Source, at: usize) -> Result<()> {
        let to = self.0.place(source.byte_len(), at);
        let put = |to| (self.0).put((source, to), None::<Pending<_>>, Started::other);
        to.and_then(put).during("put")
    }

    /// Starts to write a copy of `elements` into the window, beginning at the element with the index `at`.
    ///
    /// The call does not wait. If the write fails, [`complete`](Self::complete) returns the error.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let window = fabric_async::job::Window::<u32>::builder(&group, 0, 4).origins([group.rank()]);
    /// # let origin = fabric_async::job::Origin::<u32>::builder(&group, 0, group.rank());
    /// # let (window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
    /// let exposure = window.post();
    /// let mut epoch = origin.start().await?;
    /// epoch.put_slice(&[1, 2], 0)?;
    /// epoch.put_slice(&[4], 3)?;
    /// epoch.complete().await?;
    /// assert_eq!(*exposure.wait().await?, [1, 2, 0, 4]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `elements` is empty, or does not fit into the
    /// window at `at`. The same error is returned if the epoch accepts no more puts, because it is being
    /// completed or has had all the puts that its protocol allows. After such an error, nothing has been
    /// posted and the epoch stays open.
    pub fn put_slice(&mut self, elements: &[T], at: usize) -> Result<()> {
        self.put(bytemuck::cast_slice::<T, u8>(elements).to_vec(), at)
    }

    /// Starts a put that [`Origin::prepare`] or [`Origin::prepare_from_device`] has prepared.
    ///
    /// Do not change the put's source until the epoch has been completed.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if the put was prepared for another window. The same
    /// error is returned if the epoch accepts no more puts, because it is being completed or has had all the
    /// puts that its protocol allows. After such an error, nothing has been posted and the epoch stays open.
    #[inline]
    pub fn put_prepared(&mut self, put: &PreparedPut) -> Result<()> {
        (self.0.put_prepared(put, None::<Pending<_>>)).during("put")
    }

    /// Starts a prepared put that is held back until `condition` has finished, as with [`Transfer::after`].
    ///
    /// Later puts and the end of the epoch wait behind this put. If the condition is a flag that a kernel
    /// sets, that kernel therefore releases the whole epoch while you await [`complete`](Self::complete).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::Access;
    ///
    /// # let window = fabric_async::job::Window::<u8>::builder(&group, 0, 4).origins([group.rank()]);
    /// # let origin = fabric_async::job::Origin::<u8>::builder(&group, 0, group.rank());
    /// # let (mut window, mut origin) = tokio::try_join!(window.open(), origin.open())?;
    /// let source = group.endpoint().register(4, Access::empty()).await?;
    /// let put = origin.prepare(source.clone(), 0)?;
    /// let (filled, is_filled) = tokio::sync::oneshot::channel::<()>();
    ///
    /// let exposure = window.post();
    /// let mut epoch = origin.start().await?;
    /// epoch.put_prepared_after(&put, async move {
    ///     _ = is_filled.await;
    ///     Ok(())
    /// })?;
    /// source.copy_from(0, b"late")?;
    /// _ = filled.send(());
    /// epoch.complete().await?;
    ///
    /// window = exposure.wait().await?;
    /// assert_eq!(*window, *b"late");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if the put was prepared for another window. The same
    /// error is returned if the epoch accepts no more puts, because it is being completed or has had all the
    /// puts that its protocol allows. After such an error, nothing has been posted and the epoch stays open.
    ///
    /// If `condition` returns an error, the put fails. That fails the group, and `complete` returns an error.
    pub fn put_prepared_after(
        &mut self,
        put: &PreparedPut,
        condition: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        self.0.put_prepared(put, Some(condition)).during("put")
    }

    /// Ends the epoch, and waits until the sources of its puts may be changed again.
    ///
    /// The data need not have arrived when this call returns. The target learns of its arrival from
    /// [`Exposure::wait`](crate::job::Exposure::wait).
    ///
    /// # Errors
    ///
    /// If a put has failed, the call returns that put's error and the group fails. If the group has failed
    /// for another reason, the call returns [the group's error](Group::failed).
    ///
    /// With a protocol from [`Protocol::without_close`], the call returns
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the epoch has had too few puts. The epoch then stays
    /// open.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the epoch accepts no more puts. If you then drop the future, the
    /// target may or may not see the epoch end. Call [`Origin::start`] to get the same epoch again, and
    /// complete it.
    #[doc(alias = "MPI_Win_complete")]
    #[inline]
    pub async fn complete(self) -> Result<()> {
        self.0.complete().await.during("complete an epoch")
    }
}

/// Starts the close, if the protocol has one.
#[inline]
fn close(caller: &Caller, protocol: Protocol, puts: usize) -> Option<Started> {
    let is_fenced = protocol.landing() == Landing::Fence;
    Some(caller.signal(protocol.close()?.into(), puts as u64, is_fenced))
}

/// A transfer that fails stays at the front, so that the epoch can never be completed.
#[inline]
async fn finish_all(started: &mut VecDeque<Started>) -> Result<()> {
    while let Some(oldest) = started.front_mut() {
        oldest.finish().await?;
        started.pop_front();
    }
    Ok(())
}

impl<T> Drop for Origin<T> {
    fn drop(&mut self) {
        let is_full = self.stage != Stage::Idle && self.protocol.fixed_puts() == Some(self.puts);
        let is_completed = matches!(self.stage, Stage::Completing | Stage::Closed);
        let epochs = self.epochs + u64::from(is_full || is_completed);
        let (mut started, protocol, puts) =
            (mem::take(&mut self.started), self.protocol, self.puts);
        let closer = (self.stage == Stage::Completing).then(|| self.caller.clone());
        self.pairing.end_with(async move {
            finish_all(&mut started).await.ok()?;
            started.extend(closer.and_then(|caller| close(&caller, protocol, puts)));
            finish_all(&mut started).await.ok().map(|()| epochs)
        });
        self.listener.expect(self.protocol.ready().into());
        self.pairing.afterwards(self.listener.retire());
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

/// It does not show the window's key.
impl fmt::Debug for PreparedPut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedPut")
            .field("bytes", &self.to.len())
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Origin<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Origin")
            .field("target", &self.pairing.rank())
            .field("protocol", &format_args!("{}", self.protocol))
            .field("stage", &self.stage)
            .finish_non_exhaustive()
    }
}
