//! Ranges of memory, as their owners describe them and as a provider takes them.

use std::ffi::c_void;
use std::{hint, ptr};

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
    /// It has only a length. `Part::device_range` leads to one of the next two.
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

/// A descriptor, with the domain for which it is good.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub(crate) domain: u64,
    pub(crate) descriptor: *mut c_void,
}

// SAFETY: a descriptor is an opaque token that only the provider follows, under the lock.
unsafe impl Send for Binding {}
// SAFETY: as above.
unsafe impl Sync for Binding {}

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

    #[inline]
    pub(crate) fn in_value(self) -> Self {
        let place = Place::InValue;
        Self { place, ..self }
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

    pub(crate) fn on_own_domain(&self) -> Span {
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
