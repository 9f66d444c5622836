//! A buffer from a domain's pool.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use super::pool::{Piece, UNIT};
use super::{INLINE_CAPACITY, Memory, Pool, Span};
use crate::base::error::{Error, Result};

/// A buffer of registered memory from a domain's pool.
///
/// You get one from [`Domain::buffer`](crate::Domain::buffer). Transfers on that domain use it without a
/// copy, even if the provider needs registered memory. Dropping it returns it to the pool. Peers cannot
/// access it; use a [`Region`](crate::Region) for that.
///
/// It dereferences to `[u8]`, and behaves like a `Vec<u8>` whose capacity is fixed. A new buffer is not
/// zeroed: it holds whatever an earlier user of the pool left there.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// let mut buffer = peer.domain().buffer(4096).await?;
/// buffer[..5].copy_from_slice(b"hello");
/// buffer.truncate(5);
///
/// let buffer = peer.send(buffer).await?;
/// assert_eq!(receiver.recv().await?.unwrap(), "hello");
/// assert_eq!((buffer.len(), buffer.capacity()), (5, 4096));
/// # Ok(()) }
/// ```
pub struct Buffer {
    piece: Piece,
    pool: Arc<Pool>,
    /// Whether it counts against the pool's limit.
    pub(super) charged: bool,
    pub(crate) len: usize,
    pub(crate) capacity: usize,
}

impl Buffer {
    pub(super) fn new(piece: Piece, pool: &Arc<Pool>, len: usize) -> Self {
        Self {
            piece,
            pool: Arc::clone(pool),
            charged: false,
            len,
            capacity: len,
        }
    }

    /// Returns the size that was requested from the pool, which is the most that a receive or a read can put
    /// into the buffer.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length without changing any bytes. Use it to restore a buffer's full length after a receive
    /// or [`truncate`](Self::truncate) has shortened it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let endpoint = local.open().await?;
    /// # let domain = endpoint.domain();
    /// let mut buffer = domain.buffer(64).await?;
    /// buffer.truncate(5);
    /// buffer.set_len(buffer.capacity())?;
    /// assert_eq!(buffer.len(), 64);
    /// assert!(buffer.set_len(65).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len` exceeds the capacity.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            let cause = format!("{len} bytes exceed the capacity of {}", self.capacity);
            return Err(Error::invalid(cause).with_call("set_len".into()));
        }
        self.len = len;
        Ok(())
    }

    /// Shortens the buffer to `len` bytes, or does nothing if it is not longer than that. The capacity does
    /// not change.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sets the length to `len`, or to the capacity if that is less.
    pub(crate) fn fit(&mut self, len: usize) {
        self.len = len.min(self.capacity);
    }

    /// The first bytes, whatever the length. A copy of fixed size needs no call.
    #[inline]
    pub(crate) fn head(&self) -> [u8; INLINE_CAPACITY] {
        const { assert!(INLINE_CAPACITY <= UNIT) };
        // SAFETY: as for `deref`, and no piece is smaller than a unit.
        unsafe { self.piece.start().cast::<[u8; INLINE_CAPACITY]>().read() }
    }

    /// Trades places, as far as the pool's limit goes, with a buffer of the same capacity.
    pub(crate) fn swap_charge(&mut self, other: &mut Self) {
        debug_assert_eq!(self.capacity, other.capacity);
        std::mem::swap(&mut self.charged, &mut other.charged);
    }

    #[inline]
    pub(crate) fn memory(&self, len: usize) -> Memory {
        Memory::new(self.piece.start(), len.min(self.capacity)).bound(self.piece.binding())
    }

    /// The whole capacity, for use on the pool's own domain.
    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.memory(self.capacity).on_own_domain()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the piece is initialised, and ours alone: a transfer takes the whole `Buffer`
        // away while the provider has it (rule 1), and pooled memory is never exposed (rule 6).
        unsafe { slice::from_raw_parts(self.piece.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.piece.start(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool
            .give_back(self.piece.clone(), self.capacity, self.charged);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish()
    }
}
