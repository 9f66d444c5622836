//! Counters.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use fabric_sys::*;

use super::code;
use super::fabric::DomainObject;
use super::object::{Object, Shared, header};
use super::wait::Waiter;
use crate::completion;
use crate::domain::Domain;
use crate::error::Error;

pub(super) type CounterObject = Object<fid_cntr, Counter>;

pub(super) struct Counter {
    pub(super) domain: Shared,
    pub(super) id: usize,
    waiter: Waiter,
    /// Its values when `fi_trywait` last looked.
    seen: Cell<completion::Counter>,
}

impl Counter {
    pub(super) fn has_moved(&self, domain: &Domain) -> bool {
        let now = domain.completions.counters[self.id];
        self.seen.replace(now) != now
    }
}

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    let head = fid_cntr {
        fid: header(
            FI_CLASS_CNTR,
            context,
            table!(fi_ops { close, control; bind, ops_open, tostr, ops_set }),
        ),
        ops: table!(fi_ops_cntr {
            read: read::<false>,
            readerr: read::<true>,
            wait,
            add: change::<false, true>,
            set: change::<false, false>,
            adderr: change::<true, true>,
            seterr: change::<true, false>
        }),
    };
    // SAFETY: rules 1 and 4.
    let open = || unsafe {
        let (domain, attributes) = (DomainObject::get(domain).clone(), &*attributes);
        Error::BAD_FLAGS.unless(attributes.flags == 0)?;
        Error::NOT_IMPLEMENTED.unless(attributes.events == FI_CNTR_EVENTS_COMP)?;
        let waiter = Waiter::new(domain.get(), attributes.wait_obj)?;
        let id = domain.get().completions.counters.insert(Default::default());
        CounterObject::open(
            head,
            Counter {
                domain,
                id,
                waiter,
                seen: Cell::default(),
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
        let counter = CounterObject::get(object);
        let domain = counter.domain.get();
        if (domain.endpoints.iter())
            .any(|(_, own)| own.bindings.counters.contains(&Some(counter.id)))
        {
            return code(Err(Error::BUSY));
        }
        domain.completions.counters.remove(counter.id);
        CounterObject::close(object)
    }
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        CounterObject::get(counter)
            .waiter
            .control(command, argument)
    }
}

unsafe extern "C" fn read<const ERRORS: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: rules 1 and 4.
    unsafe {
        let counter = CounterObject::get(counter);
        let domain = counter.domain.get();
        domain.progress();
        let values = domain.completions.counters[counter.id];
        if ERRORS {
            values.errors
        } else {
            values.successes
        }
    }
}

unsafe extern "C" fn change<const ERRORS: bool, const ADDS: bool>(
    counter: *mut fid_cntr,
    value: u64,
) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let counter = CounterObject::get(counter);
        let values = &mut counter.domain.get().completions.counters[counter.id];
        let count = if ERRORS {
            &mut values.errors
        } else {
            &mut values.successes
        };
        *count = if ADDS {
            count.wrapping_add(value)
        } else {
            value
        };
    }
    0
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, limit: c_int) -> c_int {
    // SAFETY: rules 1 and 4.
    let (counter, domain) = unsafe {
        let counter = CounterObject::get(counter);
        (counter, counter.domain.get())
    };
    let errors = domain.completions.counters[counter.id].errors;
    let outcome = |domain: &Domain| match domain.completions.counters[counter.id] {
        values if values.successes >= threshold => Some(Ok(())),
        values if values.errors != errors => Some(Err(Error(FI_EAVAIL as i32))),
        _ => None,
    };
    let blocked = counter
        .waiter
        .block(domain, limit, |domain| outcome(domain).is_some());
    code(blocked.and_then(|_| outcome(domain).unwrap_or(Err(Error(libc::ETIMEDOUT)))))
}
