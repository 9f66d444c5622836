//! The entries of a completion queue, and the calls that read them.

use std::ffi::c_void;

use fabric_sys as sys;

use crate::base::error::Error;
use crate::base::fid::Fid;
use crate::provider::{Capabilities, Provider};

/// Entries read in one call. It bounds how long one read holds the lock.
const BATCH: usize = 64;

/// What one read of a queue fills. It is zeroed once, because providers leave some fields unwritten.
pub(super) struct Batch {
    entries: [sys::fi_cq_tagged_entry; BATCH],
    sources: [sys::fi_addr_t; BATCH],
    /// 1.17's verbs, which has no tags, refuses the tagged format.
    pub(super) is_tagged: bool,
    has_sources: bool,
}

// SAFETY: the pointers in `entries` are copies of the provider's, which are only compared.
unsafe impl Send for Batch {}

/// An entry of either kind.
#[derive(Clone, Copy)]
pub(in crate::reactor) struct Completion {
    pub(in crate::reactor) flags: u64,
    pub(in crate::reactor) len: usize,
    /// Where the message starts, within a buffer that takes many.
    pub(in crate::reactor) address: usize,
    pub(in crate::reactor) data: u64,
    pub(in crate::reactor) tag: u64,
    pub(in crate::reactor) source: sys::fi_addr_t,
    /// Zero on success, and never negative.
    pub(in crate::reactor) code: i32,
    pub(in crate::reactor) provider_code: i32,
}

impl Completion {
    /// Stands in for the entry of an operation that vanished when its endpoint was closed.
    pub(in crate::reactor) const VANISHED: Self = Self {
        flags: sys::FI_MULTI_RECV,
        len: 0,
        address: 0,
        data: 0,
        tag: 0,
        source: sys::FI_ADDR_NOTAVAIL,
        code: libc::ECANCELED,
        provider_code: 0,
    };

    /// Whether it has any of these.
    #[inline]
    pub(in crate::reactor) fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    #[cold]
    pub(in crate::reactor) fn error(&self) -> Error {
        match self.provider_code {
            0 => Error::of_entry(self.code),
            detail => Error::from_code(&format!("provider's code {detail}"), self.code),
        }
    }
}

impl Batch {
    pub(super) fn new(provider: &Provider) -> Box<Self> {
        Box::new(Self {
            entries: [sys::fi_cq_tagged_entry::default(); BATCH],
            sources: [sys::FI_ADDR_NOTAVAIL; BATCH],
            is_tagged: provider.capabilities().contains(Capabilities::TAGGED),
            has_sources: provider.capabilities().contains(Capabilities::SOURCE),
        })
    }

    /// Gives the number of entries, or else libfabric's code.
    #[inline(always)]
    pub(super) fn read(&mut self, queue: &Fid<sys::fid_cq>) -> Result<usize, u32> {
        let (queue, entries) = (queue.as_ptr(), self.entries.as_mut_ptr().cast());
        // SAFETY: the lock; both arrays hold `BATCH` entries of the largest format.
        let returned = unsafe {
            match self.has_sources {
                true => sys::fi_cq_readfrom(queue, entries, BATCH, self.sources.as_mut_ptr()),
                false => sys::fi_cq_read(queue, entries, BATCH),
            }
        };
        usize::try_from(returned).map_or(Err(-returned as u32), |count| Ok(count.min(BATCH)))
    }

    /// An entry of the last read, with its context.
    #[inline(always)]
    pub(super) fn get(&self, position: usize) -> (*mut c_void, Completion) {
        let (source, start) = (self.sources[position], self.entries.as_ptr());
        let (tag, stride) = match self.is_tagged {
            true => (self.entries[position].tag, size_of_val(&self.entries[0])),
            false => (0, size_of::<sys::fi_cq_data_entry>()),
        };
        // SAFETY: the position is within the array, and both formats start with a data entry.
        let entry = unsafe {
            (start
                .byte_add(position * stride)
                .cast::<sys::fi_cq_data_entry>())
            .read()
        };
        let completion = Completion {
            flags: entry.flags,
            len: entry.len,
            address: entry.buf.addr(),
            data: entry.data,
            tag,
            source,
            code: 0,
            provider_code: 0,
        };
        (entry.op_context, completion)
    }
}

/// The error entry at the head of the queue, with its context.
pub(super) fn read_error(queue: &Fid<sys::fid_cq>) -> Option<(*mut c_void, Completion)> {
    let mut entry = sys::fi_cq_err_entry::default();
    // SAFETY: the lock; the entry has the layout of the API version that we asked for, or more.
    let returned = unsafe { sys::fi_cq_readerr(queue.as_ptr(), &raw mut entry, 0) };
    (returned >= 0).then(|| (entry.op_context, of_error(&entry)))
}

fn of_error(entry: &sys::fi_cq_err_entry) -> Completion {
    // psm3 reports a whole message so if it does not know the sender, even without `FI_SOURCE_ERR`.
    let is_whole =
        entry.err == libc::EADDRNOTAVAIL && entry.flags & sys::FI_RECV != 0 && entry.olen == 0;
    Completion {
        flags: entry.flags,
        len: entry.len,
        address: entry.buf.addr(),
        data: entry.data,
        tag: entry.tag,
        source: sys::FI_ADDR_NOTAVAIL,
        code: if is_whole {
            0
        } else {
            entry.err.saturating_abs().max(1)
        },
        provider_code: entry.prov_errno,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_from_an_unknown_sender_is_no_failure() {
        let code = |err, flags| {
            of_error(&sys::fi_cq_err_entry {
                err,
                flags,
                ..Default::default()
            })
            .code
        };
        assert_eq!(code(libc::EADDRNOTAVAIL, sys::FI_RECV), 0);
        assert_eq!(code(libc::EADDRNOTAVAIL, sys::FI_SEND), libc::EADDRNOTAVAIL);
        assert_eq!(code(libc::EIO, sys::FI_RECV), libc::EIO);
    }
}
