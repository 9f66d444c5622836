//! Completion queues.

use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use super::code;
use super::entry::describe_entry;
use super::fabric::DomainObject;
use super::object::{Object, Shared, header};
use super::wait::Waiter;
use crate::completion;
use crate::domain::Domain;
use crate::error::Error;

pub(super) type QueueObject = Object<fid_cq, Queue>;

pub(super) struct Queue {
    pub(super) domain: Shared,
    pub(super) id: usize,
    format: fi_cq_format,
    waiter: Waiter,
}

impl Queue {
    pub(super) fn has_entries(&self, domain: &Domain) -> bool {
        domain.completions.has_entries(Some(self.id))
    }
}

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    let head = fid_cq {
        fid: header(
            FI_CLASS_CQ,
            context,
            table!(fi_ops { close, control; bind, ops_open, tostr, ops_set }),
        ),
        ops: table!(fi_ops_cq {
            read,
            readfrom: read_from,
            readerr: read_error,
            sread: wait,
            sreadfrom: wait_from,
            signal,
            strerror: describe_entry
        }),
    };
    // SAFETY: rules 1 and 4.
    let open = || unsafe {
        let (domain, attributes) = (DomainObject::get(domain).clone(), &mut *attributes);
        Error::BAD_FLAGS.unless(attributes.flags & !FI_AFFINITY == 0)?;
        Error::INVALID.unless(attributes.format <= FI_CQ_FORMAT_TAGGED)?;
        let waiter = Waiter::new(domain.get(), attributes.wait_obj)?;
        let format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
        attributes.format = format;
        let id = (domain.get().completions.queues).insert(completion::Queue::new(attributes.size));
        QueueObject::open(
            head,
            Queue {
                domain,
                id,
                format,
                waiter,
            },
            out,
        );
        Ok(())
    };
    code(open())
}

unsafe extern "C" fn close(object: *mut fid) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let queue = QueueObject::get(object);
        let (domain, id) = (queue.domain.get(), Some(queue.id));
        if (domain.endpoints.iter())
            .any(|(_, own)| own.bindings.transmit == id || own.bindings.receive == id)
        {
            return code(Err(Error::BUSY));
        }
        domain.completions.queues.remove(queue.id);
        QueueObject::close(object)
    }
}

unsafe extern "C" fn control(queue: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe { QueueObject::get(queue).waiter.control(command, argument) }
}

unsafe extern "C" fn read(queue: *mut fid_cq, buffer: *mut c_void, count: usize) -> isize {
    // SAFETY: rules 1 and 4.
    unsafe { read_from(queue, buffer, count, ptr::null_mut()) }
}

unsafe extern "C" fn read_from(
    queue: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: rules 1 and 4.
    let (queue, domain) = unsafe {
        let queue = QueueObject::get(queue);
        (queue, queue.domain.get())
    };
    domain.progress();
    let entries = &mut domain.completions.queues[queue.id].entries;
    let mut taken = 0;
    while let Some(next) = entries.front() {
        match (next.result, taken) {
            (Err(_), 0) => return -(FI_EAVAIL as isize),
            (Ok(()), _) if taken < count => {}
            _ => return taken as isize,
        }
        // SAFETY: rule 1, and each format starts as the tagged one does.
        unsafe {
            unsafe fn put<T>(entry: &fi_cq_tagged_entry, buffer: *mut c_void, index: usize) {
                // SAFETY: as above.
                unsafe {
                    buffer
                        .cast::<T>()
                        .add(index)
                        .write(ptr::from_ref(entry).cast::<T>().read())
                }
            }
            match queue.format {
                FI_CQ_FORMAT_TAGGED => put::<fi_cq_tagged_entry>(&next.entry, buffer, taken),
                FI_CQ_FORMAT_DATA => put::<fi_cq_data_entry>(&next.entry, buffer, taken),
                FI_CQ_FORMAT_MSG => put::<fi_cq_msg_entry>(&next.entry, buffer, taken),
                _ => put::<fi_cq_entry>(&next.entry, buffer, taken),
            }
            if !sources.is_null() {
                sources.add(taken).write(next.source);
            }
        }
        entries.pop_front();
        taken += 1;
    }
    if taken == 0 {
        -(FI_EAGAIN as isize)
    } else {
        taken as isize
    }
}

unsafe extern "C" fn read_error(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: rules 1 and 4. Each field is written alone, since older versions have a shorter structure.
    unsafe {
        let queue = QueueObject::get(queue);
        let entries = &mut queue.domain.get().completions.queues[queue.id].entries;
        let Some(&completion::Completion {
            entry,
            result: Err(error),
            overflow,
            ..
        }) = entries.front()
        else {
            return -(FI_EAGAIN as isize);
        };
        entries.pop_front();
        out.cast::<fi_cq_tagged_entry>().write(entry);
        ((*out).olen, (*out).err, (*out).prov_errno) = (overflow, error.0, 0);
        if (*out).err_data_size == 0 {
            (*out).err_data = ptr::null_mut();
        }
        (*out).err_data_size = 0;
    }
    1
}

unsafe extern "C" fn wait(
    queue: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    condition: *const c_void,
    limit: c_int,
) -> isize {
    // SAFETY: rules 1 and 4.
    unsafe { wait_from(queue, buffer, count, ptr::null_mut(), condition, limit) }
}

unsafe extern "C" fn wait_from(
    object: *mut fid_cq,
    buffer: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _: *const c_void,
    limit: c_int,
) -> isize {
    // SAFETY: rules 1 and 4.
    unsafe {
        let queue = QueueObject::get(object);
        match (queue.waiter).block(queue.domain.get(), limit, |domain| {
            queue.has_entries(domain)
        }) {
            Ok(_) => read_from(object, buffer, count, sources),
            Err(error) => -error.0 as isize,
        }
    }
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    // SAFETY: rule 4, and a queue's own state never changes.
    code(unsafe { QueueObject::get(queue) }.waiter.signal())
}
