//! Double-buffered channels between neighbours.

mod builder;
mod device;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Annotate;
use bytemuck::Pod;

pub use self::builder::HaloBuilder;
pub use self::device::DeviceHalo;
use super::lend::{self, Outgoing};
use super::slots::{Inbound, Outbound};
use crate::job::Group;
use crate::{Error, ErrorKind, Result};

/// A channel for the halo exchange of a simulation. At every step it sends a fixed number of elements to one
/// rank, and receives the same number from another.
///
/// The channel has one send buffer and two receive buffers, which it uses alternately. Each message is a
/// single RMA write into a receive buffer of the neighbour. If data flows in both directions, open two
/// channels with [`HaloBuilder::open_with_opposite`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Halo;
///
/// let (rank, size) = (group.rank(), group.size());
/// let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
/// let mut halo = Halo::builder(&group, 0, 3).send_to(right).recv_from(left).open().await?;
///
/// halo.send_buffer()?.fill(rank as f64);
/// halo.start_send().await?;
/// // Compute here.
/// assert_eq!(halo.wait_recv().await?, Some(&[left as f64; 3][..]));
/// halo.wait_send().await?;
/// # Ok(()) }
/// ```
///
/// Dropping a channel lets the sends that have already started finish, even if the group is dropped too. A
/// neighbour that waits for a further message gets an error.
///
/// # Borrowing the buffers
///
/// The buffers are borrowed from the channel, so you cannot hold one while a transfer may be using it. You
/// cannot keep a received message after the next receive has started. This does not compile:
///
/// ```compile_fail,E0499
/// # async fn step(halo: &mut fabric_async::job::Halo<f64>) -> fabric_async::Result<()> {
/// let received = halo.wait_recv().await?;
/// halo.start_recv()?;
/// println!("{received:?}");
/// # Ok(()) }
/// ```
///
/// Nor can you keep the send buffer after a send has started:
///
/// ```compile_fail,E0499
/// # async fn step(halo: &mut fabric_async::job::Halo<f64>) -> fabric_async::Result<()> {
/// let buffer = halo.send_buffer()?;
/// halo.start_send().await?;
/// buffer[0] = 1.0;
/// # Ok(()) }
/// ```
#[doc(alias = "ghost_cells")]
pub struct Halo<T> {
    id: u64,
    /// The size of a message.
    bytes: usize,
    /// A small send is over at once, but a program that counted on that would fail with a large one.
    is_sending: bool,
    sender: Sender,
    receiver: Option<Inbound>,
    pair: Option<Pair>,
    element: PhantomData<fn() -> T>,
}

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Sender {
    To(Outbound),
    /// There is a buffer even so, which spares the user a special case.
    Absent(Outgoing),
}

/// How many messages each of two opposite channels has released.
struct Pair {
    released: Arc<[AtomicU64; 2]>,
    own: usize,
}

impl<T: Pod> Halo<T> {
    /// Returns a builder for a channel whose messages have `len` elements. The channel is matched with the
    /// neighbours' channels that have the same `id`.
    pub fn builder(group: &Group, id: u64, len: usize) -> HaloBuilder<T> {
        HaloBuilder::new(group, id, len)
    }

    /// Returns the send buffer, for you to fill with the next message.
    ///
    /// The buffer holds zeros at first, and sending does not change its contents.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::ErrorKind;
    ///
    /// # let builder = fabric_async::job::Halo::<u32>::builder(&group, 0, 3);
    /// # let mut halo = builder.send_to(group.rank()).recv_from(group.rank()).open().await?;
    /// halo.send_buffer()?.copy_from_slice(&[1, 2, 3]);
    /// halo.start_send().await?;
    /// assert_eq!(halo.send_buffer().unwrap_err().kind(), ErrorKind::WouldBlock);
    ///
    /// halo.wait_send().await?;
    /// assert_eq!(*halo.send_buffer()?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](ErrorKind::WouldBlock) if you have called [`start_send`](Self::start_send) and
    /// have not yet awaited [`wait_send`](Self::wait_send). If an earlier send has failed, the call returns
    /// the error of that send.
    #[inline]
    pub fn send_buffer(&mut self) -> Result<&mut [T]> {
        let bytes = match &mut self.sender {
            Sender::To(outbound) => outbound.buffer(),
            Sender::Absent(buffers) => buffers.lend(0),
        };
        match bytes.during("send_buffer")? {
            _ if self.is_sending => Err(lend::being_sent().during("send_buffer")),
            bytes => Ok(bytemuck::cast_slice_mut(bytes)),
        }
    }

    /// Starts to write the send buffer to the neighbour. The write then continues in the background.
    ///
    /// The call usually returns at once. It waits if an earlier send is still using the buffer. On a channel
    /// without an opposite, it also waits while both of the neighbour's receive buffers are in use.
    ///
    /// # Errors
    ///
    /// - [`ConnectionLost`](ErrorKind::ConnectionLost) if the receiver has dropped its channel.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the channel has an
    ///   [opposite](HaloBuilder::open_with_opposite) on which you have not yet called
    ///   [`start_recv`](Self::start_recv) in this step. Nothing is sent in that case.
    /// - [The group's error](Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future before it finishes, nothing is sent.
    #[inline]
    pub async fn start_send(&mut self) -> Result<()> {
        const CALL: &str = "start_send";
        if let Sender::To(outbound) = &mut self.sender {
            match &self.pair {
                Some(pair) if outbound.is_in_step(pair.opposite_released()) => {}
                Some(_) => return Err(out_of_step().during(CALL)),
                None => outbound.await_credit().await.during(CALL)?,
            }
            if !outbound.has_buffer() {
                outbound.await_buffer().await.during(CALL)?;
            }
            outbound.write(self.bytes).during(CALL)?;
        }
        self.is_sending = true;
        Ok(())
    }

    /// Waits until the send buffer may be changed again. That does not prove that the message has arrived.
    ///
    /// # Errors
    ///
    /// If the group fails, the call returns [the group's error](Group::failed). A write that fails makes the
    /// group fail. Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if a write is still unfinished when
    /// the receiver has been gone for the group's [`timeout`](crate::job::GroupBuilder::timeout).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, the send continues, and another call waits for it
    /// again.
    #[inline]
    pub async fn wait_send(&mut self) -> Result<()> {
        if let Sender::To(outbound) = &mut self.sender
            && !outbound.has_buffer()
        {
            outbound.await_buffer().await.during("wait_send")?;
        }
        self.is_sending = false;
        Ok(())
    }

    /// Releases the message that was last received, so that the sender may write into its buffer again.
    ///
    /// Calling this method again before the next message has been received does nothing.
    ///
    /// # Errors
    ///
    /// On a channel without an opposite, this method sends a flow-control message. It fails only if that
    /// message has to be queued and the library cannot start its background thread.
    #[inline]
    pub fn start_recv(&mut self) -> Result<()> {
        if let Some(inbound) = &mut self.receiver {
            let released = inbound.release().during("start_recv")?;
            if let Some(pair) = &self.pair {
                pair.released[pair.own].store(released, Ordering::Release);
            }
        }
        Ok(())
    }

    /// Waits for the next message, and returns it as a slice of the receive buffer. Returns `None` at once if
    /// the channel has no rank to receive from.
    ///
    /// This method first calls [`start_recv`](Self::start_recv) if you have not done so.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let builder = fabric_async::job::Halo::<u32>::builder(&group, 0, 3);
    /// # let mut halo = builder.send_to(group.rank()).recv_from(group.rank()).open().await?;
    /// // This channel receives its own messages.
    /// halo.send_buffer()?.fill(7);
    /// halo.start_send().await?;
    /// assert_eq!(halo.wait_recv().await?, Some(&[7_u32; 3][..]));
    ///
    /// // The message stays available until it is released.
    /// assert_eq!(halo.received(), Some(&[7_u32; 3][..]));
    /// halo.start_recv()?;
    /// assert_eq!(halo.received(), None);
    /// # halo.wait_send().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if the sender has dropped its channel without
    /// sending the message. If the group fails, the call returns [the group's error](Group::failed). A
    /// message that is lost on its way fails the group.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, no message is lost, and the next call returns it.
    #[inline]
    pub async fn wait_recv(&mut self) -> Result<Option<&[T]>> {
        self.start_recv()?;
        if let Some(inbound) = &mut self.receiver
            && !inbound.try_take()
        {
            inbound.take().await.during("wait_recv")?;
        }
        Ok(self.received())
    }

    /// Returns the message that [`wait_recv`](Self::wait_recv) last returned. Returns `None` before the first
    /// message, and once the next receive has started.
    #[inline]
    pub fn received(&self) -> Option<&[T]> {
        self.receiver.as_ref()?.held().map(bytemuck::cast_slice)
    }
}

impl<T> Halo<T> {
    fn outbound(&self) -> Option<&Outbound> {
        match &self.sender {
            Sender::To(outbound) => Some(outbound),
            Sender::Absent(_) => None,
        }
    }
}

impl Pair {
    #[inline]
    fn opposite_released(&self) -> u64 {
        self.released[1 - self.own].load(Ordering::Acquire)
    }
}

#[cold]
fn out_of_step() -> Error {
    let cause = "the opposite halo must wait for the last step's message and call start_recv \
                 first; traffic that goes one way needs a lone halo, from `open`";
    Error::new(ErrorKind::InvalidInput, cause)
}

impl<T> fmt::Debug for Halo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Halo")
            .field("id", &self.id)
            .field("to", &self.outbound().map(Outbound::rank))
            .field("from", &self.receiver.as_ref().map(Inbound::rank))
            .field("has_opposite", &self.pair.is_some())
            .finish_non_exhaustive()
    }
}
