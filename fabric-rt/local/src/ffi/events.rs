//! Event queues. The provider has no events, so they carry only what the application writes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use fabric_sys::*;

use super::entry::describe_entry;
use super::object::{Object, header};
use super::{array, code, copy_out};
use crate::error::Error;

type EventsObject = Object<fid_eq, Events>;

#[derive(Default)]
struct Events {
    queue: Mutex<VecDeque<(u32, Vec<u8>)>>,
    written: Condvar,
}

pub(super) unsafe extern "C" fn open(
    _: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    let head = fid_eq {
        fid: header(
            FI_CLASS_EQ,
            context,
            table!(fi_ops { close; bind, control, ops_open, tostr, ops_set }),
        ),
        ops: table!(fi_ops_eq {
            read,
            readerr: read_error,
            write,
            sread: wait,
            strerror: describe_entry
        }),
    };
    // SAFETY: rule 1.
    unsafe {
        if ![FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&(*attributes).wait_obj) {
            return code(Err(Error::NOT_IMPLEMENTED));
        }
        EventsObject::open(head, Events::default(), out);
    }
    0
}

unsafe extern "C" fn close(events: *mut fid) -> c_int {
    // SAFETY: rule 4.
    unsafe { EventsObject::close(events) }
}

unsafe extern "C" fn write(
    events: *mut fid_eq,
    kind: u32,
    entry: *const c_void,
    len: usize,
    _: u64,
) -> isize {
    // SAFETY: rules 1 and 4.
    let (events, entry) = unsafe { (EventsObject::get(events), array(entry.cast::<u8>(), len)) };
    (events.queue.lock().unwrap_or_else(PoisonError::into_inner)).push_back((kind, entry.to_vec()));
    events.written.notify_all();
    len as isize
}

unsafe extern "C" fn read(
    events: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: rules 1 and 4.
    unsafe { wait(events, kind, buffer, len, 0, flags) }
}

extern "C" fn read_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    -(FI_EAGAIN as isize)
}

unsafe extern "C" fn wait(
    events: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    mut len: usize,
    limit: c_int,
    flags: u64,
) -> isize {
    // SAFETY: rule 4.
    let events = unsafe { EventsObject::get(events) };
    let queue = events.queue.lock().unwrap_or_else(PoisonError::into_inner);
    let limit = u64::try_from(limit).map_or(Duration::MAX, Duration::from_millis);
    let waited = events
        .written
        .wait_timeout_while(queue, limit, |queue| queue.is_empty());
    let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
    let Some((own_kind, entry)) = queue.front() else {
        return -(FI_EAGAIN as isize);
    };
    // SAFETY: rule 1.
    let copied = unsafe {
        kind.write(*own_kind);
        copy_out(entry, buffer, &raw mut len)
    };
    if copied.is_ok() && flags & FI_PEEK == 0 {
        queue.pop_front();
    }
    copied.map_or_else(|error| -error.0 as isize, |()| len as isize)
}
