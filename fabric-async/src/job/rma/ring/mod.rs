//! A one-way ring of slots in the receiver's memory.

mod builder;

use std::fmt;

use crate::Annotate;

pub use self::builder::{Ring, RingBuilder};
use super::slots::{Inbound, Outbound};
use crate::{Error, ErrorKind, Result};

/// Each message starts with its length.
const HEADER: usize = size_of::<u64>();

/// The sending end of a [`Ring`], which [`RingBuilder::send_to`] opens.
///
/// It writes each message into the next slot of the [`RingReceiver`]. When all slots are full, it waits until
/// the receiver has released some.
///
/// Dropping the sender has the effect of [`close`](Self::close). The messages that it has sent are delivered
/// in the background, even if the group is dropped too.
pub struct RingSender {
    outbound: Outbound,
    slot_size: usize,
}

/// The receiving end of a [`Ring`], which [`RingBuilder::recv_from`] opens.
///
/// It returns the messages of a [`RingSender`] in order and without copying them, as slices of the slots into
/// which they were written.
///
/// A message is borrowed from the receiver, so you cannot keep it beyond the next call of
/// [`recv`](Self::recv). This does not compile:
///
/// ```compile_fail,E0499
/// # async fn two(ring: &mut fabric_async::job::RingReceiver) -> fabric_async::Result<()> {
/// let first = ring.recv().await?;
/// let second = ring.recv().await?;
/// assert_ne!(first, second);
/// # Ok(()) }
/// ```
pub struct RingReceiver {
    inbound: Inbound,
}

impl RingSender {
    /// Returns the size of the largest message that the ring accepts, in bytes.
    pub fn slot_size(&self) -> usize {
        self.slot_size
    }

    /// Waits until a slot is free, and sends a copy of `message`.
    ///
    /// The call returns once the write has been started, and the write then finishes in the background.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let (ring, own) = (fabric_async::job::Ring::builder(&group, 0), group.rank());
    /// # let (mut sender, mut receiver) = tokio::try_join!(ring.send_to(own), ring.recv_from(own))?;
    /// for word in ["one", "two"] {
    ///     sender.send(word.as_bytes()).await?;
    /// }
    /// assert_eq!(receiver.recv().await?, Some(&b"one"[..]));
    /// assert_eq!(receiver.recv().await?, Some(&b"two"[..]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `message` is longer than the
    /// [`slot_size`](Self::slot_size), and [`ConnectionLost`](ErrorKind::ConnectionLost) if the receiver has
    /// been dropped. If the group fails, the call returns [the group's error](crate::job::Group::failed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future before it finishes, nothing is sent.
    #[inline]
    pub async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.send_with(message.len(), |buffer| buffer.copy_from_slice(message))
            .await
    }

    /// Waits until a slot is free, and sends a message of `len` bytes that `fill` writes directly into the
    /// send buffer.
    ///
    /// This avoids the copy that [`send`](Self::send) makes. The buffer is registered memory, aligned to
    /// eight bytes. It still holds the bytes of an earlier message, so `fill` should overwrite all of it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let (ring, own) = (fabric_async::job::Ring::builder(&group, 0), group.rank());
    /// # let (mut sender, mut receiver) = tokio::try_join!(ring.send_to(own), ring.recv_from(own))?;
    /// sender.send_with(4096, |buffer| buffer.fill(9)).await?;
    /// assert_eq!(receiver.recv().await?, Some(&[9_u8; 4096][..]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `len` exceeds the
    /// [`slot_size`](Self::slot_size), and [`ConnectionLost`](ErrorKind::ConnectionLost) if the receiver has
    /// been dropped. If the group fails, the call returns [the group's error](crate::job::Group::failed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future before it finishes, `fill` is not called and
    /// nothing is sent.
    #[inline]
    pub async fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let sent = async {
            if len > self.slot_size {
                let cause = format!("{len} bytes exceed the slot size of {}", self.slot_size);
                return Err(Error::new(ErrorKind::MessageTooLarge, cause));
            }
            self.outbound.await_credit().await?;
            if !self.outbound.has_buffer() {
                self.outbound.await_buffer().await?;
            }
            let (header, body) = self.outbound.buffer()?.split_at_mut(HEADER);
            header.copy_from_slice(&(len as u64).to_le_bytes());
            fill(&mut body[..len]);
            self.outbound.write(len)
        };
        sent.await.during("send on a ring")
    }

    /// Waits until every message has left this rank, and closes the ring. The receiver gets `None` after the
    /// last message.
    ///
    /// # Errors
    ///
    /// If the group fails, the call returns [the group's error](crate::job::Group::failed). A write that
    /// fails makes the group fail. Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if a write is still
    /// unfinished when the receiver has been gone for the group's
    /// [`timeout`](crate::job::GroupBuilder::timeout).
    ///
    /// # Cancel safety
    ///
    /// If you drop the future, the ring is still closed, and its messages are delivered in the background.
    pub async fn close(mut self) -> Result<()> {
        self.outbound.close().await.during("close a ring")
    }
}

impl RingReceiver {
    /// Waits for the next message, and returns it as a slice that is aligned to eight bytes. Returns `None`
    /// once the sender has closed the ring and every message has been received.
    ///
    /// Each call first releases the slot of the previous message. The receiver tells the sender about
    /// released slots in batches of a quarter of the ring.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// # let (ring, own) = (fabric_async::job::Ring::builder(&group, 0), group.rank());
    /// # let (mut sender, mut receiver) = tokio::try_join!(ring.send_to(own), ring.recv_from(own))?;
    /// sender.send(b"short").await?;
    /// sender.send(&[0; 1000]).await?;
    /// sender.close().await?;
    ///
    /// let mut lengths = Vec::new();
    /// while let Some(message) = receiver.recv().await? {
    ///     lengths.push(message.len());
    /// }
    /// assert_eq!(lengths, [5, 1000]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](ErrorKind::ConnectionLost) if the sender failed or panicked. If the group
    /// fails, the call returns [the group's error](crate::job::Group::failed). A message that is lost on its
    /// way fails the group.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, no message is lost, and the next call returns it.
    #[inline]
    pub async fn recv(&mut self) -> Result<Option<&[u8]>> {
        self.inbound.release().during("recv on a ring")?;
        if self.inbound.try_take() {
            return Ok(self.inbound.held());
        }
        match self.inbound.take().await {
            Ok(()) => Ok(self.inbound.held()),
            Err(_) if self.inbound.has_ended() => Ok(None),
            Err(error) => Err(error.during("recv on a ring")),
        }
    }
}

impl fmt::Debug for RingSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingSender")
            .field("to", &self.outbound.rank())
            .field("slot_size", &self.slot_size)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RingReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingReceiver")
            .field("from", &self.inbound.rank())
            .finish_non_exhaustive()
    }
}
