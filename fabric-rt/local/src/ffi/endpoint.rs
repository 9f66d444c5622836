//! Endpoints: their opening, bindings, options and names.

use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use super::addresses::VectorObject;
use super::counter::CounterObject;
use super::fabric::DomainObject;
use super::object::{Object, Shared, header};
use super::queue::QueueObject;
use super::{atomics, code, copy_out, info, messages, rma};
use crate::completion::Event;
use crate::error::{Error, Result};
use crate::name::Name;

pub(super) type EndpointObject = Object<fid_ep, Endpoint>;

pub(super) struct Endpoint {
    pub(super) domain: Shared,
    pub(super) id: usize,
    pub(super) is_directed: bool,
    pub(super) transmit: Direction,
    pub(super) receive: Direction,
}

pub(super) struct Direction {
    /// The flags of the calls that take none.
    pub(super) default_flags: u64,
    /// `FI_COMPLETION`, unless completions are selective.
    pub(super) forced_flags: u64,
}

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    let head = fid_ep {
        fid: header(
            FI_CLASS_EP,
            context,
            table!(fi_ops { close, bind, control; ops_open, tostr, ops_set }),
        ),
        ops: table!(fi_ops_ep {
            cancel, getopt: get_option, setopt: set_option; tx_ctx, rx_ctx, rx_size_left, tx_size_left
        }),
        cm: table!(fi_ops_cm {
            setname: set_name, getname: get_name; getpeer, connect, listen, accept, reject, shutdown, join
        }),
        msg: messages::untagged_table(),
        tagged: messages::tagged_table(),
        rma: rma::table(),
        atomic: atomics::table(),
        collective: ptr::null_mut(),
    };
    let direction = |default_flags: Option<u64>| Direction {
        default_flags: default_flags.unwrap_or(0),
        forced_flags: FI_COMPLETION,
    };
    // SAFETY: rules 1 and 4.
    let open = || unsafe {
        let (domain, info) = (DomainObject::get(domain), &*info);
        Error::INVALID.unless((info.ep_attr.as_ref()).is_some_and(|own| own.type_ == FI_EP_RDM))?;
        let given = info::name_at(info.src_addr, info.src_addrlen)?;
        let name = (given.filter(|name| *name != Name::any())).map_or_else(Name::random, Ok)?;
        let endpoint = Endpoint {
            domain: domain.clone(),
            id: domain.get().open_endpoint(name),
            is_directed: info.caps & FI_DIRECTED_RECV != 0,
            transmit: direction(info.tx_attr.as_ref().map(|own| own.op_flags)),
            receive: direction(info.rx_attr.as_ref().map(|own| own.op_flags)),
        };
        EndpointObject::open(head, endpoint, out);
        Ok(())
    };
    code(open())
}

unsafe extern "C" fn close(object: *mut fid) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(object);
        endpoint.domain.get().close_endpoint(endpoint.id);
        EndpointObject::close(object)
    }
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    let fill = |place: &mut Option<usize>, id| -> Result {
        Error::INVALID.unless(place.is_none())?;
        *place = Some(id);
        Ok(())
    };
    // SAFETY: rules 1 and 4, and an object's class tells its type.
    let bind = || unsafe {
        let endpoint = EndpointObject::get_mut(endpoint);
        let check_domain = |other| Error(FI_EDOMAIN as i32).unless(endpoint.domain.is(other));
        let own = &mut endpoint.domain.get().endpoints[endpoint.id];
        Error::BAD_STATE.unless(!own.is_enabled())?;
        match (*other).fclass as u32 {
            FI_CLASS_AV => {
                let (domain, id) = VectorObject::get(other);
                check_domain(domain)?;
                fill(&mut own.vector, *id)?;
            }
            FI_CLASS_CQ => {
                let queue = QueueObject::get(other);
                check_domain(&queue.domain)?;
                Error::BAD_FLAGS
                    .unless(flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) == 0)?;
                let forced_flags = if flags & FI_SELECTIVE_COMPLETION == 0 {
                    FI_COMPLETION
                } else {
                    0
                };
                if flags & FI_TRANSMIT != 0 {
                    fill(&mut own.bindings.transmit, queue.id)?;
                    endpoint.transmit.forced_flags = forced_flags;
                }
                if flags & FI_RECV != 0 {
                    fill(&mut own.bindings.receive, queue.id)?;
                    endpoint.receive.forced_flags = forced_flags;
                }
            }
            FI_CLASS_CNTR => {
                let counter = CounterObject::get(other);
                check_domain(&counter.domain)?;
                for (event, _) in Event::ALL.into_iter().filter(|(_, flag)| flags & flag != 0) {
                    fill(&mut own.bindings.counters[event as usize], counter.id)?;
                }
            }
            FI_CLASS_EQ => {}
            _ => return Err(Error::INVALID),
        }
        Ok(())
    };
    code(bind())
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: rules 1 and 4, and the commands for flags take a `u64`.
    let control = || unsafe {
        let (endpoint, command) = (EndpointObject::get_mut(endpoint), command as u32);
        if command == FI_ENABLE {
            return endpoint.domain.get().enable(endpoint.id);
        }
        Error::NOT_IMPLEMENTED.unless([FI_GETOPSFLAG, FI_SETOPSFLAG].contains(&command))?;
        let flags = &mut *argument.cast::<u64>();
        let direction = match *flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => &mut endpoint.transmit,
            FI_RECV => &mut endpoint.receive,
            _ => return Err(Error::INVALID),
        };
        match command {
            FI_GETOPSFLAG => *flags = direction.default_flags,
            _ => direction.default_flags = *flags & !(FI_TRANSMIT | FI_RECV),
        }
        Ok(())
    };
    code(control())
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        endpoint.domain.get().cancel(endpoint.id, context);
    }
    0
}

/// The one option that there is.
unsafe fn option<'a>(endpoint: *mut fid, level: c_int, name: c_int) -> Result<&'a mut usize> {
    let is_known = (level as u32, name as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
    Error(libc::ENOPROTOOPT).unless(is_known)?;
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        Ok(&mut endpoint.domain.get().endpoints[endpoint.id]
            .inbox
            .min_multi_receive)
    }
}

unsafe extern "C" fn get_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: rules 1 and 4.
    code(unsafe {
        option(endpoint, level, name).and_then(|own| copy_out(&own.to_ne_bytes(), value, len))
    })
}

unsafe extern "C" fn set_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: rules 1 and 4.
    let set = || unsafe {
        let own = option(endpoint, level, name)?;
        Error::INVALID.unless(len == size_of::<usize>())?;
        *own = value.cast::<usize>().read_unaligned();
        Ok(())
    };
    code(set())
}

unsafe extern "C" fn get_name(endpoint: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        code(copy_out(
            &endpoint.domain.get().endpoints[endpoint.id]
                .name
                .to_address(),
            buffer,
            len,
        ))
    }
}

unsafe extern "C" fn set_name(endpoint: *mut fid, address: *mut c_void, len: usize) -> c_int {
    // SAFETY: rules 1 and 4.
    let set = || unsafe {
        let endpoint = EndpointObject::get(endpoint);
        let own = &mut endpoint.domain.get().endpoints[endpoint.id];
        Error::BAD_STATE.unless(!own.is_enabled())?;
        own.name = info::name_at(address, len)?.ok_or(Error::INVALID)?;
        Ok(())
    };
    code(set())
}
