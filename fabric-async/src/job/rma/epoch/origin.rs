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

/// A rank's access to one [`Window`](super::Window), which shows how the two are used.
///
/// Dropping it lets an epoch whose [`complete`](Epoch::complete) has been polled finish. A target that
/// waits for any other gets an error.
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

/// An [`Origin`] between [`start`](Origin::start) and [`complete`](Self::complete).
///
/// Each put is posted at once. Where two of an exposure overlap, either may win. Dropping this leaves
/// the epoch open, and the next `start` goes on with it.
#[derive(Debug)]
#[must_use = "the target waits until the epoch is completed"]
pub struct Epoch<'a, T>(&'a mut Origin<T>);

/// A put that was checked once, from [`Origin::prepare`], and can be started in every epoch.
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
    /// Starts to configure access to the window that rank `target` opens with this `id`.
    pub fn builder(group: &Group, id: u64, target: usize) -> OriginBuilder<T> {
        OriginBuilder::new(group, id, target)
    }

    /// The protocol that the target chose.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The number of elements in the window.
    pub fn window_len(&self) -> usize {
        self.caller.region.len() / size_of::<T>()
    }

    /// Prepares a put of `source`, as it will be whenever the put is started, to the element `at` and
    /// those after it. A region of this origin's domain is never copied.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless it is one or more whole elements that fit there.
    pub fn prepare(&self, source: Region, at: usize) -> Result<PreparedPut> {
        self.prepare_bytes(source.len(), Either::Left(source), at)
    }

    /// Like [`prepare`](Self::prepare), for memory on a device.
    ///
    /// # Errors
    ///
    /// As for [`prepare`](Self::prepare).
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

    /// Waits until the target has posted its window. If the last epoch was not completed, it gives that
    /// one again.
    ///
    /// # Errors
    ///
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the window was dropped, and the group's
    /// [failure](Group::failed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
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
    /// Puts `source` to the element `at` and those after it, and drops it when that is over.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless it is one or more whole elements that fit there,
    /// or if the epoch takes no more puts. Nothing is posted then, and the epoch goes on.
    pub fn put(&mut self, source: impl Source, at: usize) -> Result<()> {
        let to = self.0.place(source.byte_len(), at);
        let put = |to| (self.0).put((source, to), None::<Pending<_>>, Started::other);
        to.and_then(put).during("put")
    }

    /// Puts a copy of `elements`.
    ///
    /// # Errors
    ///
    /// As for [`put`](Self::put).
    pub fn put_slice(&mut self, elements: &[T], at: usize) -> Result<()> {
        self.put(bytemuck::cast_slice::<T, u8>(elements).to_vec(), at)
    }

    /// Starts a prepared put. Leave its source alone until the epoch is complete.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if another origin prepared it, or the epoch takes no
    /// more puts.
    #[inline]
    pub fn put_prepared(&mut self, put: &PreparedPut) -> Result<()> {
        (self.0.put_prepared(put, None::<Pending<_>>)).during("put")
    }

    /// Like [`put_prepared`](Self::put_prepared), but the put goes only once `condition` has ended; see
    /// [`Transfer::after`]. Later puts and the close wait behind it. So with a flag that a kernel sets,
    /// the kernel releases the whole epoch while you await [`complete`](Self::complete).
    ///
    /// # Errors
    ///
    /// As for [`put_prepared`](Self::put_prepared). A condition that fails is a put that fails.
    pub fn put_prepared_after(
        &mut self,
        put: &PreparedPut,
        condition: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        self.0.put_prepared(put, Some(condition)).during("put")
    }

    /// Closes the epoch, and waits until the sources of its puts are free.
    ///
    /// # Errors
    ///
    /// The error of a put that fails, which fails the group, or else the group's [failure](Group::failed).
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a protocol without a close needs more puts; the
    /// epoch then stays open.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the epoch takes no more puts, and the target may or may not see its end.
    /// [`start`](Origin::start) gives it again, to be completed.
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
