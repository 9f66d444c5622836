//! The memory that a collective works on.

use std::ops::Range;

use bytemuck::allocation::BoxBytes;

use crate::{Error, ErrorKind, Result};

/// A plan's buffer, in two parts. The plan only reads the second, which is empty unless it is the caller's own input.
#[derive(Default)]
pub(super) struct Memory<'a> {
    pub(super) data: &'a mut [u8],
    pub(super) input: &'a [u8],
}

impl Memory<'_> {
    pub(super) fn len(&self) -> usize {
        self.data.len() + self.input.len()
    }

    /// The range lies in one of the parts.
    #[inline]
    pub(super) fn read(&self, range: Range<usize>) -> &[u8] {
        let split = self.data.len();
        match range.end <= split {
            true => &self.data[range],
            false => &self.input[range.start - split..range.end - split],
        }
    }

    pub(super) fn copy(&mut self, from: Range<usize>, to: usize) {
        let split = self.data.len();
        match from.end <= split {
            true => self.data.copy_within(from, to),
            false => self.data[to..][..from.len()]
                .copy_from_slice(&self.input[from.start - split..from.end - split]),
        }
    }

    /// Gives both parts as one buffer of the collective's own.
    pub(super) fn to_owned(&self) -> Result<BoxBytes> {
        concatenate(&[self.data, self.input])
    }
}

/// `len` bytes, which can become a `Vec<T>`.
pub(super) fn zeroed<T: bytemuck::Pod>(len: usize) -> Result<BoxBytes> {
    let all = bytemuck::allocation::try_zeroed_slice_box::<T>(len / size_of::<T>().max(1));
    all.map(BoxBytes::from).map_err(|()| no_memory())
}

#[inline]
pub(super) fn copy_of(data: &[u8]) -> Result<BoxBytes> {
    concatenate(&[data])
}

#[inline]
fn concatenate(parts: &[&[u8]]) -> Result<BoxBytes> {
    let (mut all, len) = (Vec::new(), parts.iter().map(|part| part.len()).sum());
    all.try_reserve_exact(len).map_err(|_| no_memory())?;
    parts.iter().for_each(|part| all.extend_from_slice(part));
    Ok(all.into_boxed_slice().into())
}

fn no_memory() -> Error {
    Error::new(
        ErrorKind::Exhausted,
        "there is no memory for a collective's data",
    )
}
