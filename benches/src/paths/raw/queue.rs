//! The completion queue.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use anyhow::{Error, Result};
use fabric_sys::*;

use super::object::{AGAIN, Object, failure};
use crate::case::WINDOW;

/// The queue of both directions.
#[derive(Debug)]
pub(super) struct Queue {
    pub(super) object: Object<fid_cq>,
    /// At most a tagged entry's. Every format in use starts with an `fi_cq_msg_entry`.
    entry_size: usize,
    pub(super) has_fd: bool,
}

impl Queue {
    /// Reads it once, and gives `take` the address of each entry's context, its flags, and the length of
    /// its message if it has one.
    #[inline(always)]
    pub(super) fn read(&self, mut take: impl FnMut(usize, u64, usize)) -> Result<()> {
        let mut entries = [const { MaybeUninit::<fi_cq_tagged_entry>::uninit() }; WINDOW];
        let start = entries.as_mut_ptr().cast();
        // SAFETY: rule 1, and there is room for that many entries of the queue's format.
        let count = match unsafe { fi_cq_read(self.object.ptr(), start, WINDOW) } {
            AGAIN => return Ok(()),
            count @ 0.. => count as usize,
            code => return Err(self.error(code as c_int)),
        };
        for offset in (0..count).map(|index| index * self.entry_size) {
            // SAFETY: the provider wrote this entry. It may leave out what does not apply, so only
            // the context and the flags are read, and the length of a receive.
            unsafe {
                let entry = entries.as_ptr().byte_add(offset).cast::<fi_cq_msg_entry>();
                let flags = (*entry).flags;
                let len = if flags & FI_RECV == 0 {
                    0
                } else {
                    (*entry).len
                };
                take((*entry).op_context.addr(), flags, len);
            }
        }
        Ok(())
    }

    #[cold]
    fn error(&self, code: c_int) -> Error {
        if code.unsigned_abs() != FI_EAVAIL {
            return failure("fi_cq_read", code);
        }
        let mut entry = fi_cq_err_entry::default();
        // SAFETY: rule 1, and a zeroed entry offers no buffer for error data.
        unsafe { fi_cq_readerr(self.object.ptr(), &mut entry, 0) };
        failure("a transfer", entry.err)
    }
}

pub(super) fn open_cq(domain: &Object<fid_domain>, want_fd: bool) -> Result<Queue> {
    let open_as = |format, entry_size, wait_obj| {
        let mut attr = fi_cq_attr {
            format,
            wait_obj,
            ..Default::default()
        };
        // SAFETY: rule 1.
        let object = Object::open("fi_cq_open", |out| unsafe {
            fi_cq_open(domain.ptr(), &mut attr, out, null_mut())
        })?;
        anyhow::Ok(Queue {
            object,
            entry_size,
            has_fd: wait_obj == FI_WAIT_FD,
        })
    };
    // verbs on 1.17 refuses the tagged format.
    let open = |wait| {
        open_as(FI_CQ_FORMAT_TAGGED, size_of::<fi_cq_tagged_entry>(), wait)
            .or_else(|_| open_as(FI_CQ_FORMAT_DATA, size_of::<fi_cq_data_entry>(), wait))
    };
    let gives_fd = |cq: &Queue| {
        let mut fd: c_int = -1;
        // SAFETY: rule 1, and the wait object of `FI_WAIT_FD` is an `int`.
        unsafe { fi_control(cq.object.fid(), FI_GETWAIT as c_int, (&raw mut fd).cast()) == 0 }
    };
    if want_fd && let Some(cq) = open(FI_WAIT_FD).ok().filter(gives_fd) {
        return Ok(cq);
    }
    open(FI_WAIT_NONE)
}
