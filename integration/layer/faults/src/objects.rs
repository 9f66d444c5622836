//! Our entries in the tables of the fabric, the domain and its completion queues.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::{ptr, slice};

use fabric_sys::*;

use crate::table::{Table, call};
use crate::{Injector, error, posts};

/// How many entries one read takes from the real queue.
const BATCH: usize = 64;

/// # Safety
///
/// As for [`Injector::install`].
pub(crate) unsafe fn take_over(
    injector: &Injector,
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
) {
    // SAFETY: the caller's contract.
    unsafe {
        Table::install(injector, &mut (*fabric).fid.ops, |ops| {
            ops.close = Some(close_fabric);
        });
        Table::install(injector, &mut (*fabric).ops, |ops| {
            ops.trywait = Some(trywait);
        });
        Table::install(injector, &mut (*domain).ops, |ops| {
            ops.cq_open = Some(open_queue);
            ops.endpoint = Some(posts::open_endpoint);
        });
    }
}

unsafe extern "C" fn close_fabric(this: *mut fid) -> c_int {
    // SAFETY: rules 1 and 2. A fabric closes only after all that was opened on it.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let status = call!(real.close, this);
            if let (0, Some(injector)) = (status, injector) {
                injector.drop_tables();
            }
            status
        })
    }
}

/// No descriptor fires for the entries that we hold.
unsafe extern "C" fn trywait(this: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: rules 1 and 2.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let status = call!(real.trywait, this, fids, count);
            let Some(state) = injector.map(Injector::state) else {
                return status;
            };
            let queues = slice::from_raw_parts(fids, count as usize).iter();
            let held = queues.filter_map(|fid| state.queues.get(&fid.addr()));
            match held.map(|queue| queue.rest()).min() {
                Some(refusal @ ..0) if status == 0 => refusal,
                _ => status,
            }
        })
    }
}

unsafe extern "C" fn open_queue(
    this: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 2, and nobody else has the queue yet.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let entry_size = match (*attr).format {
                FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
                FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
                _ if injector.is_some() => return error(libc::ENOSYS) as c_int,
                _ => 0,
            };
            let status = call!(real.cq_open, this, attr, out, context);
            if let (0, Some(injector)) = (status, injector) {
                Table::install(injector, &mut (**out).ops, |ops| {
                    ops.read = Some(read);
                    ops.readfrom = Some(readfrom);
                    ops.readerr = Some(readerr);
                });
                injector.state().add_queue((*out).addr(), entry_size);
            }
            status
        })
    }
}

unsafe extern "C" fn read(this: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: rules 1 and 2.
    unsafe { readfrom(this, out, count, ptr::null_mut()) }
}

unsafe extern "C" fn readfrom(
    this: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: rules 1 and 2. Each format is a prefix of an error entry, and the arrays hold `BATCH` of any.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let Some(mut state) = injector.map(Injector::state) else {
                return call!(real.readfrom, this, out, count, sources);
            };
            let (queue, blank) = (this.addr(), fi_cq_err_entry::default());
            let size = state.age(queue);
            let mut batch = [fi_cq_tagged_entry::default(); BATCH];
            let mut senders = [FI_ADDR_NOTAVAIL; BATCH];
            let start = batch.as_mut_ptr().cast::<c_void>();
            let pulled: isize = call!(real.readfrom, this, start, BATCH, senders.as_mut_ptr());
            for (position, &src_addr) in senders.iter().enumerate().take(pulled.max(0) as usize) {
                let mut entry = fi_cq_err_entry { src_addr, ..blank };
                let found = start.byte_add(position * size);
                found.copy_to((&raw mut entry).cast(), size);
                state.complete(queue, entry);
            }
            let has_failure = pulled == error(FI_EAVAIL as i32);
            let mut entry = blank;
            if has_failure
                && real
                    .readerr
                    .is_some_and(|read| read(this, &mut entry, 0) > 0)
            {
                state.complete(queue, entry);
            }

            let mut taken = 0;
            while taken < count
                && let Some(entry) = state.take(queue, false)
            {
                let place = out.byte_add(taken * size);
                place.copy_from((&raw const entry).cast(), size);
                if !sources.is_null() {
                    *sources.add(taken) = entry.src_addr;
                }
                taken += 1;
            }
            match state.queues[&queue].ready.front() {
                _ if taken > 0 => taken as isize,
                Some(next) if next.err != 0 => error(FI_EAVAIL as i32),
                _ if pulled < 0 && !has_failure => pulled,
                _ => error(libc::EAGAIN),
            }
        })
    }
}

unsafe extern "C" fn readerr(this: *mut fid_cq, out: *mut fi_cq_err_entry, flags: u64) -> isize {
    // SAFETY: rules 1 and 2. Every version's entry has the fields that are written.
    unsafe {
        Table::enter((*this).ops, |real, injector| {
            let Some(injector) = injector else {
                return call!(real.readerr, this, out, flags);
            };
            let Some(entry) = injector.state().take(this.addr(), true) else {
                return error(libc::EAGAIN);
            };
            // The provider's error data is gone by now, so there is none.
            let size = offset_of!(fi_cq_err_entry, err_data);
            out.cast::<u8>().copy_from((&raw const entry).cast(), size);
            (*out).err_data_size = 0;
            1
        })
    }
}
