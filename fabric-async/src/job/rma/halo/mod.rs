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

/// A channel that sends the same number of elements to one rank, and receives as many from another,
/// step after step. Each message is one write into one of two alternating buffers.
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
/// A buffer cannot be kept while it may be in use. What was received ends with the next receive:
///
/// ```compile_fail,E0499
/// # async fn step(halo: &mut fabric_async::job::Halo<f64>) -> fabric_async::Result<()> {
/// let received = halo.wait_recv().await?;
/// halo.start_recv()?;
/// println!("{received:?}");
/// # Ok(()) }
/// ```
///
/// and the send buffer with the next send:
///
/// ```compile_fail,E0499
/// # async fn step(halo: &mut fabric_async::job::Halo<f64>) -> fabric_async::Result<()> {
/// let buffer = halo.send_buffer()?;
/// halo.start_send().await?;
/// buffer[0] = 1.0;
/// # Ok(()) }
/// ```
///
/// Dropping a channel lets the sends that have started finish, even if the group is dropped too. A neighbour that needs more from it
/// gets an error.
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
    /// Starts to configure a channel of `len` elements. It is matched with the channels of the same
    /// `id` on its neighbours.
    pub fn builder(group: &Group, id: u64, len: usize) -> HaloBuilder<T> {
        HaloBuilder::new(group, id, len)
    }

    /// Lends the send buffer. It starts as zeros, and sending leaves it as it is.
    ///
    /// # Errors
    ///
    /// [`WouldBlock`](ErrorKind::WouldBlock) between [`start_send`](Self::start_send) and
    /// [`wait_send`](Self::wait_send), and the error of any send that has failed.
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

    /// Posts the write of the send buffer, which then goes on by itself.
    ///
    /// It waits only for an earlier send that was not waited for, and on a lone channel for a receiver
    /// that has yet to release the message before last.
    ///
    /// # Errors
    ///
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the receiver has dropped its channel, and the
    /// group's [failure](Group::failed). [`InvalidInput`](ErrorKind::InvalidInput) if the channel has
    /// an [opposite](HaloBuilder::open_with_opposite) that has not started this step's receive; nothing
    /// is sent then.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was sent.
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

    /// Waits until the send buffer is free again. That does not show that the message has arrived.
    ///
    /// # Errors
    ///
    /// The group's [failure](Group::failed), which a write that fails brings about.
    ///
    /// # Cancel safety
    ///
    /// The send goes on, and another call waits for it again.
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

    /// Releases the last message, so that the sender may use its buffer again. Calling it twice does
    /// no more than once.
    ///
    /// # Errors
    ///
    /// Fails only if a lone channel's credit has to wait, and the library cannot start its own thread.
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

    /// Waits for the next message, and lends it. It gives `None` at once if there is no rank to receive
    /// from. It calls [`start_recv`](Self::start_recv) if you have not.
    ///
    /// # Errors
    ///
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the sender has dropped its channel without
    /// sending it, and the group's [failure](Group::failed), which a message that is lost brings about.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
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

    /// What [`wait_recv`](Self::wait_recv) gave, until the next receive starts.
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
    let cause = "the opposite channel must wait for the last step's message and call start_recv \
                 first; traffic that goes one way needs a lone channel";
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
