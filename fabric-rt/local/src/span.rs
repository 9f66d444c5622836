//! Memory that somebody else may be changing, and that is therefore only ever copied.

use std::marker::PhantomData;
use std::ptr;

use smallvec::SmallVec;

/// A range that stays mapped for `'a`. The application's are `'static`, and end as rule 1 says.
#[derive(Clone, Copy)]
#[repr(C)] // As an `iovec`.
pub(crate) struct Span<'a> {
    start: *mut u8,
    len: usize,
    owner: PhantomData<&'a ()>,
}

/// The buffers of one operation.
pub(crate) type Spans = SmallVec<[Span<'static>; 1]>;

impl<'a> Span<'a> {
    pub(crate) const EMPTY: Self = Self {
        start: ptr::null_mut(),
        len: 0,
        owner: PhantomData,
    };

    /// # Safety
    ///
    /// The range must stay readable while the span is in use, and writable if it is copied to.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        let owner = PhantomData;
        Self { start, len, owner }
    }

    #[inline(always)]
    pub(crate) fn of(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the bytes are borrowed for as long as the span lives.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// A span that must only be copied from.
    #[inline(always)]
    pub(crate) fn of_source(bytes: &'a [u8]) -> Self {
        // SAFETY: the bytes are borrowed for as long as the span lives.
        unsafe { Self::new(bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    #[inline(always)]
    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// `None` unless the part lies within the span.
    #[inline(always)]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
        let start = self.start.wrapping_add(offset);
        (offset <= self.len && len <= self.len - offset).then_some(Self { start, len, ..self })
    }

    /// What follows the first `count` bytes, if anything does.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self {
            start: self.start.wrapping_add(count),
            len: self.len - count,
            ..self
        }
    }

    /// At most the first `count` bytes.
    #[inline(always)]
    pub(crate) fn take(self, count: usize) -> Self {
        let len = count.min(self.len);
        Self { len, ..self }
    }

    /// Copies as much as both have, and says how much that was.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Span<'_>) -> usize {
        let len = self.len.min(source.len);
        if len > 0 {
            // SAFETY: both are valid for `len` bytes. One is always a ring or a buffer of the provider's,
            // and the other is not. A peer that writes meanwhile changes only which bytes arrive (rule 3).
            unsafe { ptr::copy_nonoverlapping(source.start, self.start, len) };
        }
        len
    }

    /// Adds a copy of the span to `bytes`.
    pub(crate) fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve_exact(self.len);
        // SAFETY: there is room for the copy, which initialises what the new length takes in.
        unsafe {
            Span::new(bytes.as_mut_ptr().add(bytes.len()), self.len).copy_from(self);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// Fills the span from `parts`, less their first `skip` bytes.
    #[inline(always)]
    pub(crate) fn gather(mut self, parts: &[Span<'_>], mut skip: usize) {
        for part in parts {
            self = self.skip(self.copy_from(part.skip(skip)));
            skip = skip.saturating_sub(part.len);
        }
    }

    /// Copies as much of the span as fits into `parts`, after their first `skip` bytes.
    #[inline(always)]
    pub(crate) fn scatter(mut self, parts: &[Span<'_>], mut skip: usize) {
        for part in parts {
            self = self.skip(part.skip(skip).copy_from(self));
            skip = skip.saturating_sub(part.len);
        }
    }
}

#[inline(always)]
pub(crate) fn total_len(parts: &[Span<'_>]) -> usize {
    (parts.iter()).fold(0, |sum, part| sum.saturating_add(part.len))
}
