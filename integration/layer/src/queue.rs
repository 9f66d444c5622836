//! Completion queues: no wait object, and entries that may be late.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use crate::domain::Domain;
use crate::error;
use crate::object::{Id, Object, header, without_wait_object};

/// How many entries one read takes from the real queue.
const BATCH: usize = 64;

pub(crate) struct Queue {
    real: *mut fid_cq,
    /// Every format is a prefix of `fi_cq_err_entry`, this long.
    entry_size: usize,
    ready: VecDeque<Completion>,
    /// Each with the number of reads that it has yet to miss.
    late: Vec<(u64, Completion)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Completion {
    /// A success if `err` is 0.
    pub(crate) entry: fi_cq_err_entry,
    /// The endpoint, if reading this entry gives the context back.
    pub(crate) last_of: Option<Id>,
}

impl Queue {
    pub(crate) fn push(&mut self, completion: Completion, delay: u64) {
        match delay {
            0 => self.ready.push_back(completion),
            _ => self.late.push((delay, completion)),
        }
    }

    fn age(&mut self) {
        self.late.retain_mut(|(reads, completion)| {
            *reads -= 1;
            if *reads == 0 {
                self.ready.push_back(*completion);
            }
            *reads != 0
        });
    }
}

impl Domain {
    /// Reads a real queue once, and returns the real provider's answer.
    pub(crate) fn pull(&mut self, queue: Id) -> isize {
        let real = self.queues[&queue].real;
        let mut entries = [fi_cq_tagged_entry::default(); BATCH];
        let mut sources = [FI_ADDR_NOTAVAIL; BATCH];
        // SAFETY: rule 3, and the arrays have the queue's format and the length given.
        let count = unsafe {
            fi_cq_readfrom(
                real,
                entries.as_mut_ptr().cast(),
                BATCH,
                sources.as_mut_ptr(),
            )
        };
        let blank = fi_cq_err_entry {
            src_addr: FI_ADDR_NOTAVAIL,
            ..Default::default()
        };
        if count == error(FI_EAVAIL) as isize {
            let mut entry = blank;
            // SAFETY: rule 3, and no version's entry is longer.
            let count = unsafe { fi_cq_readerr(real, &mut entry, 0) };
            if count > 0 {
                self.complete(queue, entry);
            }
            return count;
        }
        for (entry, src_addr) in entries.into_iter().zip(sources).take(count.max(0) as usize) {
            let fi_cq_tagged_entry {
                op_context,
                flags,
                len,
                buf,
                data,
                tag,
            } = entry;
            self.complete(
                queue,
                fi_cq_err_entry {
                    op_context,
                    flags,
                    len,
                    buf,
                    data,
                    tag,
                    src_addr,
                    ..blank
                },
            );
        }
        count
    }

    /// Takes the next entry, if it is of the sort wanted.
    fn take(&mut self, queue: Id, failed: bool) -> Option<fi_cq_err_entry> {
        let ready = &mut self.queues.get_mut(&queue)?.ready;
        let Completion { entry, last_of } = *ready
            .front()
            .filter(|next| (next.entry.err != 0) == failed)?;
        ready.pop_front();
        if let Some(endpoint) = last_of {
            self.contexts.give_back(entry.op_context, endpoint);
        }
        Some(entry)
    }
}

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        let parent = Object::<fid_domain>::of(domain);
        let mut domain = parent.lock();
        demand!(
            (*attr).size == 0 || (*attr).size >= domain.profile.least_queue_size,
            "a completion queue of {} entries can overflow, which is fatal",
            (*attr).size
        );
        let entry_size = match (*attr).format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return error(FI_EINVAL),
        };
        let mut attr = match without_wait_object((*attr).wait_obj) {
            Ok(wait_obj) => fi_cq_attr {
                wait_obj,
                format: FI_CQ_FORMAT_TAGGED,
                ..*attr
            },
            Err(status) => return status,
        };
        let mut real = ptr::null_mut();
        let status = fi_cq_open(domain.real, &mut attr, &mut real, context);
        if status == 0 {
            let face = fid_cq {
                fid: header(FI_CLASS_CQ, context, table!(fi_ops { close })),
                ops: table!(fi_ops_cq {
                    read,
                    readfrom,
                    readerr
                }),
            };
            let (face, id) = Object::open(face, real, &parent.domain);
            domain.queues.insert(
                id,
                Queue {
                    real,
                    entry_size,
                    ready: VecDeque::new(),
                    late: Vec::new(),
                },
            );
            *out = face;
        }
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        Object::<fid_cq>::close(this, |this, domain| {
            let status = fi_close(this.real.cast());
            if status == 0 {
                domain.queues.remove(&this.id);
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
    // SAFETY: rule 2.
    let this = unsafe { Object::<fid_cq>::of(this) };
    let mut domain = this.lock();
    domain.release_writes();
    let queue = domain.queues.get_mut(&this.id).expect("it is open");
    queue.age();
    let size = queue.entry_size;
    let pulled = domain.pull(this.id);

    let mut taken = 0;
    while taken < count
        && let Some(entry) = domain.take(this.id, false)
    {
        // SAFETY: by rule 1 there is room for `count` entries, and as many sources if wanted.
        unsafe {
            out.byte_add(taken * size)
                .copy_from((&raw const entry).cast(), size);
            if !sources.is_null() {
                *sources.add(taken) = entry.src_addr;
            }
        }
        taken += 1;
    }
    match domain.queues[&this.id].ready.front() {
        _ if taken > 0 => taken as isize,
        Some(next) if next.entry.err != 0 => error(FI_EAVAIL) as isize,
        Some(_) => 0,
        None if pulled < 0 => pulled,
        None => error(FI_EAGAIN) as isize,
    }
}

unsafe extern "C" fn readerr(this: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: rule 2.
    let this = unsafe { Object::<fid_cq>::of(this) };
    let mut domain = this.lock();
    let Some(entry) = domain.take(this.id, true) else {
        return error(FI_EAGAIN) as isize;
    };
    // SAFETY: rule 1. The source is written only for the versions whose entry has it.
    unsafe {
        // The real provider's error data is gone by now, so there is none.
        out.cast::<u8>().copy_from(
            (&raw const entry).cast(),
            std::mem::offset_of!(fi_cq_err_entry, err_data),
        );
        (*out).err_data_size = 0;
        if domain.api_version >= version(1, 20) {
            (*out).src_addr = entry.src_addr;
        }
    }
    1
}
