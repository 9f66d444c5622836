//! Which types can be lent to a provider, and how.

use std::ffi::c_void;
use std::sync::Arc;
use std::{hint, ptr};

use bytes::{Bytes, BytesMut};

use super::{Binding, Buffer};
use crate::device::{DeviceRegion, Work};
use crate::error::{Error, Result};
use crate::message::{Body, Message};

/// An owned buffer that can be sent, or written to a peer.
///
/// A transfer takes its buffer by value, because the provider may go on reading it after the future
/// is dropped. The trait is sealed.
#[diagnostic::on_unimplemented(
    note = "a transfer takes bytes that it can own, such as a `Vec<u8>`, an array, `Bytes` or `Buffer`; \
            `send_slice` copies borrowed ones, and `Group::send` takes numbers"
)]
pub trait Source: Part {}

/// An owned buffer that can be received or read into.
///
/// Its whole capacity is offered, and afterwards its length is that of the data. The trait is sealed.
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

    /// For memory that is [`Place::Device`]: its range, and the kernels that must end first.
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

/// A range of a buffer, as its owner describes it.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
    binding: Option<Binding>,
    place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// The bytes are inside the value, so they must be copied before the call returns.
    InValue,
    /// It has only a length. [`Part::device_range`] leads to one of the next two.
    Device,
    /// It is on the host, but is filled and emptied later, so no copy can stand in for it.
    Mirror,
    /// It has a device's addresses, which only the provider may follow.
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The provider reads the memory.
    Outgoing,
    /// The provider writes the memory.
    Incoming,
}

/// A range as a provider takes it. The descriptor is null where there is none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) descriptor: *mut c_void,
}

// SAFETY: a span is only an address; whoever follows it says why that is sound.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Memory {
    #[inline]
    pub(crate) fn new(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            binding: None,
            place: Place::Host,
        }
    }

    #[inline]
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    #[inline]
    pub(crate) fn bound(self, binding: Option<Binding>) -> Self {
        Self { binding, ..self }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn truncated(self, len: usize) -> Self {
        let len = self.len.min(len);
        Self { len, ..self }
    }

    #[inline]
    pub(crate) fn place(&self) -> Place {
        self.place
    }

    pub(crate) fn on_device(len: usize) -> Self {
        let place = Place::Device;
        Self {
            place,
            ..Self::new(ptr::null_mut(), len)
        }
    }

    pub(crate) fn mirrored(self) -> Self {
        let place = Place::Mirror;
        Self { place, ..self }
    }

    pub(crate) fn direct(self) -> Self {
        let place = Place::Direct;
        Self { place, ..self }
    }

    /// The range without its descriptor.
    #[inline]
    pub(crate) fn bare(&self) -> Span {
        Span::new(self.start, self.len)
    }

    /// The range with its descriptor, if it is registered with `domain`.
    pub(crate) fn on_domain(&self, domain: u64) -> Option<Span> {
        (self.binding?.domain == domain).then(|| self.on_own_domain())
    }

    pub(super) fn on_own_domain(&self) -> Span {
        let descriptor = self.binding.map_or(ptr::null_mut(), |own| own.descriptor);
        Span {
            descriptor,
            ..self.bare()
        }
    }
}

impl Span {
    pub(crate) const EMPTY: Self = Self::new(ptr::dangling_mut(), 0);

    pub(crate) const fn new(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            descriptor: ptr::null_mut(),
        }
    }

    /// At most `len` bytes from `offset`, and never beyond this span.
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self {
            start: self.start.wrapping_add(offset),
            len: len.min(self.len - offset),
            descriptor: self.descriptor,
        }
    }

    /// Copies as much of `source` as fits.
    ///
    /// A peer may be writing either side (rule 6). The copy is therefore made by foreign code that
    /// the compiler cannot see into, which to it is no different from relaxed atomic bytes.
    ///
    /// # Safety
    ///
    /// Both spans must be valid, and no reference to this one may exist.
    pub(crate) unsafe fn copy_from(self, source: Self) {
        type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
        let memmove = hint::black_box(libc::memmove as Copy);
        let len = self.len.min(source.len);
        if len > 0 {
            // SAFETY: passed on from the caller.
            unsafe { memmove(self.start.cast(), source.start.cast(), len) };
        }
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
        Memory {
            place: Place::InValue,
            ..Memory::of(self)
        }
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
        match &self.body {
            Body::Registered(buffer) => buffer.contents(),
            Body::Heap(bytes) => bytes.contents(),
            Body::Inline(_) => Memory {
                place: Place::InValue,
                ..Memory::of(self)
            },
        }
    }
}
