//! Atomic operations.

use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;
use smallvec::SmallVec;

use super::endpoint::EndpointObject;
use super::request::{Flags, MAX_PARTS};
use super::{array, code, size};
use crate::atomic::{Atomic, Form, MAX_LEN};
use crate::error::{Error, Result};
use crate::link::{Input, Verb};
use crate::region::Target;
use crate::span::{Span, total_len};

type Ep = *mut fid_ep;
type Context = *mut c_void;
type Buffer = *const c_void;
type Parts = *const fi_ioc;
type Descriptor = *mut c_void;
type Descriptors = *mut *mut c_void;

/// The operands, the values to compare with, and the results.
type Buffers<'a> = [&'a [fi_ioc]; 3];
/// The peer, the offset and the key.
type Place = (fi_addr_t, u64, u64);
type Kind = (Form, fi_datatype, fi_op);

pub(super) fn table() -> *mut fi_ops_atomic {
    use Form::{Comparing, Fetching, Plain};
    const DEFAULT: Flags = Flags::Default(0);
    entries! {
        write(ep: Ep, start: Buffer, count: usize, _d: Descriptor, peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context) =>
            apply(ep, (Plain, ty, op), [&one(start, count), &[], &[]], (peer, offset, key), (0, context), DEFAULT);
        writev(ep: Ep, parts: Parts, _d: Descriptors, count: usize, peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context) =>
            apply(ep, (Plain, ty, op), [array(parts, count), &[], &[]], (peer, offset, key), (0, context), DEFAULT);
        writemsg(ep: Ep, message: *const fi_msg_atomic, flags: u64) => apply_message(ep, Plain, &*message, &[], &[], flags);
        inject(ep: Ep, start: Buffer, count: usize, peer: u64, offset: u64, key: u64, ty: u32, op: u32) =>
            apply(ep, (Plain, ty, op), [&one(start, count), &[], &[]], (peer, offset, key), (0, ptr::null_mut()), Flags::Inject(0));
        readwrite(
            ep: Ep, start: Buffer, count: usize, _d: Descriptor, results: *mut c_void, _r: Descriptor,
            peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context
        ) => apply(ep, (Fetching, ty, op), [&one(start, count), &[], &one(results, count)], (peer, offset, key), (0, context), DEFAULT);
        readwritev(
            ep: Ep, parts: Parts, _d: Descriptors, count: usize, results: *mut fi_ioc, _r: Descriptors, result_count: usize,
            peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context
        ) => {
            let buffers = [array(parts, count), &[], array(results, result_count)];
            apply(ep, (Fetching, ty, op), buffers, (peer, offset, key), (0, context), DEFAULT)
        };
        readwritemsg(ep: Ep, message: *const fi_msg_atomic, results: *mut fi_ioc, _r: Descriptors, result_count: usize, flags: u64) =>
            apply_message(ep, Fetching, &*message, &[], array(results, result_count), flags);
        compwrite(
            ep: Ep, start: Buffer, count: usize, _d: Descriptor, compares: Buffer, _c: Descriptor, results: *mut c_void,
            _r: Descriptor, peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context
        ) => {
            let buffers: Buffers<'_> = [&one(start, count), &one(compares, count), &one(results, count)];
            apply(ep, (Comparing, ty, op), buffers, (peer, offset, key), (0, context), DEFAULT)
        };
        compwritev(
            ep: Ep, parts: Parts, _d: Descriptors, count: usize, compares: Parts, _c: Descriptors, compare_count: usize,
            results: *mut fi_ioc, _r: Descriptors, result_count: usize,
            peer: u64, offset: u64, key: u64, ty: u32, op: u32, context: Context
        ) => {
            let buffers = [array(parts, count), array(compares, compare_count), array(results, result_count)];
            apply(ep, (Comparing, ty, op), buffers, (peer, offset, key), (0, context), DEFAULT)
        };
        compwritemsg(
            ep: Ep, message: *const fi_msg_atomic, compares: Parts, _c: Descriptors, compare_count: usize,
            results: *mut fi_ioc, _r: Descriptors, result_count: usize, flags: u64
        ) => apply_message(ep, Comparing, &*message, array(compares, compare_count), array(results, result_count), flags);
    }
    table!(fi_ops_atomic {
        write,
        writev,
        writemsg,
        inject,
        readwrite,
        readwritev,
        readwritemsg,
        compwrite,
        compwritev,
        compwritemsg,
        writevalid: is_valid::<0>,
        readwritevalid: is_valid::<FI_FETCH_ATOMIC>,
        compwritevalid: is_valid::<FI_COMPARE_ATOMIC>
    })
}

pub(super) unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    let form = match flags {
        0 => Form::Plain,
        FI_FETCH_ATOMIC => Form::Fetching,
        FI_COMPARE_ATOMIC => Form::Comparing,
        _ => return code(Err(Error::UNSUPPORTED)),
    };
    let size = Atomic::new(form, datatype, op).map(Atomic::element_size);
    // SAFETY: rule 1.
    let answer = |size| unsafe {
        out.write(fi_atomic_attr {
            count: MAX_LEN / size,
            size,
        })
    };
    code(size.map(answer).ok_or(Error::UNSUPPORTED))
}

unsafe extern "C" fn is_valid<const FLAGS: u64>(
    _: Ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    let mut attributes = fi_atomic_attr::default();
    // SAFETY: rule 1.
    unsafe {
        let returned = query(ptr::null_mut(), datatype, op, &raw mut attributes, FLAGS);
        count.write(attributes.count);
        returned
    }
}

fn one(start: Buffer, count: usize) -> [fi_ioc; 1] {
    [fi_ioc {
        addr: start.cast_mut(),
        count,
    }]
}

unsafe fn apply_message(
    endpoint: Ep,
    form: Form,
    message: &fi_msg_atomic,
    compares: &[fi_ioc],
    results: &[fi_ioc],
    flags: u64,
) -> Result {
    // SAFETY: rules 1 and 4.
    unsafe {
        let [target] = array(message.rma_iov, message.rma_iov_count) else {
            return Err(Error::INVALID);
        };
        let operands = array(
            message.msg_iov,
            if message.op == FI_ATOMIC_READ {
                0
            } else {
                message.iov_count
            },
        );
        let (kind, place) = (
            (form, message.datatype, message.op),
            (message.addr, target.addr, target.key),
        );
        apply(
            endpoint,
            kind,
            [operands, compares, results],
            place,
            (message.data, message.context),
            Flags::Given(flags),
        )
    }
}

unsafe fn apply(
    endpoint: Ep,
    (form, datatype, op): Kind,
    buffers: Buffers<'_>,
    (peer, offset, key): Place,
    (data, context): (u64, Context),
    flags: Flags,
) -> Result {
    let atomic = Atomic::new(form, datatype, op).ok_or(Error::UNSUPPORTED)?;
    Error::INVALID.unless(buffers.iter().all(|parts| parts.len() <= MAX_PARTS))?;
    // SAFETY: rule 1.
    let to_span = |part: &fi_ioc| unsafe {
        Span::new(
            part.addr.cast(),
            part.count.saturating_mul(atomic.element_size()),
        )
    };
    let [operands, compares, results] =
        buffers.map(|parts| SmallVec::<[_; MAX_PARTS]>::from_iter(parts.iter().map(to_span)));
    let len = total_len(if atomic.only_reads() {
        &results
    } else {
        &operands
    });
    Error::TOO_LARGE.unless(len <= MAX_LEN)?;
    let is_whole = (form != Form::Comparing || total_len(&compares) >= len)
        && (form == Form::Plain || total_len(&results) >= len);
    Error::INVALID.unless(is_whole)?;
    let mut input = Input::from_elem(0, atomic.input_len(len));
    Span::of(&mut input).take(len).gather(&operands, 0);
    Span::of(&mut input).skip(len).gather(&compares, 0);
    // SAFETY: rules 1 and 4.
    unsafe {
        let endpoint = EndpointObject::get(endpoint);
        let options = endpoint.options(flags, data, context, true)?;
        let verb = Verb::Atomic(Target { key, offset }, atomic, input);
        (endpoint.domain.get()).access((endpoint.id, peer), verb, (&results, len), options)
    }
}
