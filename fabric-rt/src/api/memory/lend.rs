//! Which types can be lent to a provider, and how.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::api::device::{DeviceRegion, Work};
use crate::base::error::{Error, Result};
use crate::mem::{Body, Buffer, Direction, Memory, Message, Place};

/// An owned buffer that can be sent as a message or written to a peer's memory.
///
/// A transfer takes its buffer by value, because the provider may go on reading it after the future has been
/// dropped. To send borrowed bytes, use [`Peer::send_slice`](crate::Peer::send_slice).
///
/// The trait is sealed. These types implement it:
///
/// - `Vec<u8>`, `[u8; N]`, `String`, `Arc<[u8]>`, [`Bytes`] and [`BytesMut`];
/// - `&'static str`, `&'static [u8]` and `&'static [u8; N]`;
/// - [`Buffer`], [`Message`], [`Region`](crate::Region) and [`DeviceRegion`];
/// - `cuda::CudaBuffer`, which needs the `cuda` feature.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use fabric_async::{Peer, Result, Source};
///
/// async fn send_counted(peer: &Peer, buffer: impl Source) -> Result<usize> {
///     Ok(peer.send(buffer).await?.byte_len())
/// }
///
/// assert_eq!(send_counted(&peer, "hello").await?, 5);
/// assert_eq!(send_counted(&peer, 7u64.to_le_bytes()).await?, 8);
/// # assert_eq!(receiver.recv().await?.unwrap(), "hello");
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    note = "a transfer takes bytes that it can own, such as a `Vec<u8>`, an array, `Bytes` or `Buffer`; \
            `send_slice` copies borrowed ones, and `Group::send` takes numbers"
)]
pub trait Source: Part {
    /// Returns the number of bytes that sending or writing this buffer transfers.
    #[inline]
    fn byte_len(&self) -> usize {
        self.contents().len()
    }

    /// Returns whether the buffer is in the memory of a device, such as a GPU. A transfer of such a buffer
    /// waits for the device, and fails if a kernel or a copy on the device fails.
    #[inline]
    fn is_on_device(&self) -> bool {
        self.contents().place() == Place::Device
    }
}

/// An owned buffer that a receive or a read can fill.
///
/// The operation may use the buffer's whole capacity, and it overwrites the contents from the start.
/// Afterwards the buffer's length is that of the data, except that regions and device buffers keep their own
/// length. A buffer never grows, so `Vec::new()` can hold only an empty message.
///
/// The trait is sealed. `Vec<u8>`, [`BytesMut`], [`Buffer`], [`Region`](crate::Region) and [`DeviceRegion`]
/// implement it. So does `cuda::CudaBuffer`, which needs the `cuda` feature.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// use fabric_async::Access;
///
/// let region = target.register(b"new".to_vec(), Access::READ).await?;
/// let buffer = peer.read(b"old contents".to_vec(), region.remote()).await?;
/// assert_eq!(buffer, b"new");
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    note = "a transfer must own what it writes into, such as a `Vec<u8>`, `BytesMut` or `Buffer`"
)]
pub trait Target: Source {}

/// The workings of [`Source`] and [`Target`].
///
/// # Safety
///
/// Unless marked as moving with the value, the memory returned stays valid and in place until the
/// value is next used or dropped, even if it is moved or forgotten.
pub unsafe trait Part: Send + Sync + Unpin + 'static {
    /// The contents, for reading.
    fn contents(&self) -> Memory;

    /// The whole capacity, for writing.
    fn room(&mut self) -> Result<Memory> {
        Err(Error::invalid("the buffer is read-only"))
    }

    /// Sets the length within the capacity, zeroing bytes that were never initialised.
    fn set_length(&mut self, _len: usize) {}

    /// For memory that is on a device: its range, and the kernels that must end first.
    /// `has_condition` says that the user has named something to wait for.
    fn device_range(
        &mut self,
        _direction: Direction,
        _has_condition: bool,
    ) -> Option<(DeviceRegion, Option<Work>)> {
        None
    }

    /// Sets the length after a receive.
    ///
    /// # Safety
    ///
    /// The first `len` bytes of the room must have been written.
    unsafe fn assume_filled(&mut self, len: usize) {
        self.set_length(len);
    }
}

macro_rules! read_only {
    ($([$($generics:tt)*] $Type:ty),* $(,)?) => {$(
        impl<$($generics)*> Source for $Type {}

        // SAFETY: the bytes are on the heap or static, and immutable while the value is untouched.
        unsafe impl<$($generics)*> Part for $Type {
            #[inline]
            fn contents(&self) -> Memory {
                Memory::of(self.as_ref())
            }
        }
    )*};
}

read_only! {
    [] Bytes,
    [] String,
    [] Arc<[u8]>,
    [] &'static str,
    [] &'static [u8],
    [const N: usize] &'static [u8; N],
}

impl<const N: usize> Source for [u8; N] {}

// SAFETY: the bytes are marked as moving with the value.
unsafe impl<const N: usize> Part for [u8; N] {
    #[inline]
    fn contents(&self) -> Memory {
        Memory::of(self).in_value()
    }
}

macro_rules! growable {
    ($($Type:ty => $start:expr),*) => {$(
        impl Source for $Type {}
        impl Target for $Type {}

        // SAFETY: the bytes are on the heap, and the value alone owns its capacity.
        unsafe impl Part for $Type {
            #[inline]
            fn contents(&self) -> Memory {
                Memory::of(self)
            }

            fn room(&mut self) -> Result<Memory> {
                let capacity = self.capacity();
                Ok(Memory::new($start(self), capacity))
            }

            fn set_length(&mut self, len: usize) {
                self.resize(len.min(self.capacity()), 0);
            }

            unsafe fn assume_filled(&mut self, len: usize) {
                // SAFETY: the caller says that these bytes were written.
                unsafe { self.set_len(len.min(self.capacity())) }
            }
        }
    )*};
}

growable! {
    Vec<u8> => Vec::as_mut_ptr,
    BytesMut => whole_capacity
}

/// A pointer to the start that is good for the spare capacity too.
fn whole_capacity(bytes: &mut BytesMut) -> *mut u8 {
    let len = bytes.len();
    bytes.clear();
    let start = bytes.spare_capacity_mut().as_mut_ptr().cast();
    // SAFETY: these bytes were initialised a moment ago.
    unsafe { bytes.set_len(len) };
    start
}

impl Source for Buffer {}
impl Target for Buffer {}

// SAFETY: the bytes are in a slab that the value keeps alive, and it alone owns its piece.
unsafe impl Part for Buffer {
    #[inline]
    fn contents(&self) -> Memory {
        self.memory(self.len)
    }

    fn room(&mut self) -> Result<Memory> {
        Ok(self.memory(self.capacity))
    }

    fn set_length(&mut self, len: usize) {
        self.fit(len);
    }
}

impl Source for Message {}

// SAFETY: inline bytes are marked as moving with the value; the others are as for their types.
unsafe impl Part for Message {
    #[inline]
    fn contents(&self) -> Memory {
        match &self.0 {
            Body::Registered(buffer, _) => buffer.contents(),
            Body::Heap(bytes, _) => bytes.contents(),
            Body::Inline { .. } => Memory::of(self).in_value(),
        }
    }
}
