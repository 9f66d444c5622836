//! A one-way ring of slots in the receiver's memory.

mod builder;

use std::fmt;

use crate::Annotate;

pub use self::builder::RingBuilder;
use super::slots::{Inbound, Outbound};
use crate::{Error, ErrorKind, Result};

/// Each message starts with its length.
const HEADER: usize = size_of::<u64>();

/// Writes messages into the slots of a [`RingReceiver`], and waits for credits when they are full.
/// It comes from a [`RingBuilder`].
///
/// Dropping it is like [`close`](Self::close), in the background, even if the group is dropped too.
pub struct RingSender {
    outbound: Outbound,
    slot_size: usize,
}

/// Lends the messages of a [`RingSender`] where they landed, in order. It comes from a [`RingBuilder`].
///
/// A message ends with the next call:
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
    /// The most bytes in a message.
    pub fn slot_size(&self) -> usize {
        self.slot_size
    }

    /// Sends a copy of `message`, once a slot is free. The write then goes on by itself.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above the slot size, and as for
    /// [`send_with`](Self::send_with).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was sent.
    #[inline]
    pub async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.send_with(message.len(), |buffer| buffer.copy_from_slice(message))
            .await
    }

    /// Sends the `len` bytes that `fill` makes in registered memory, with no copy. They start as
    /// whatever an earlier message left there, and are aligned to eight bytes.
    ///
    /// # Errors
    ///
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above the slot size,
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the receiver was dropped, and the group's
    /// [failure](crate::job::Group::failed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, `fill` was not called and nothing was sent.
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

    /// Waits until every message has left, and ends the ring. The receiver gets `None` after the last.
    ///
    /// # Errors
    ///
    /// The group's [failure](crate::job::Group::failed), which a write that fails brings about.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, closing goes on in the background.
    pub async fn close(mut self) -> Result<()> {
        self.outbound.close().await.during("close a ring")
    }
}

impl RingReceiver {
    /// Releases the last message, and lends the next once all of it has landed. It is aligned to eight
    /// bytes. `None` means that the sender has closed.
    ///
    /// Credits go back a quarter of the ring at a time.
    ///
    /// # Errors
    ///
    /// [`ConnectionLost`](ErrorKind::ConnectionLost) if the sender failed or panicked, and the group's
    /// [failure](crate::job::Group::failed), which a message that is lost brings about.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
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
