//! The calls that libfabric's headers define inline: each jumps through an object's ops table.

#![allow(clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::*;

/// Defines calls whose first argument holds the table. A null entry gives `-FI_ENOSYS`.
macro_rules! dispatch {
    ($($table:ident.$entry:ident =>
        $name:ident($object:ident: $Object:ty $(as $First:ty)? $(, $arg:ident: $Arg:ty)*) -> $Ret:ty;)*
    ) => {$(
        #[doc = concat!("Calls `", stringify!($name), "`.")]
        ///
        /// # Safety
        ///
        /// The object must be open and have this table, and the arguments must be valid as the
        /// call's manual page describes.
        #[inline]
        pub unsafe fn $name($object: *mut $Object $(, $arg: $Arg)*) -> $Ret {
            // SAFETY: the caller upholds the contract above.
            unsafe {
                match (*(*$object).$table).$entry {
                    Some(entry) => entry($object $(as *mut $First)? $(, $arg)*),
                    None => (-(FI_ENOSYS as i64)) as $Ret,
                }
            }
        }
    )*};
}

type Context = *mut c_void;
type Descriptor = *mut c_void;
type Descriptors = *mut *mut c_void;

dispatch! {
    ops.close => fi_close(fid: fid) -> c_int;
    ops.bind => fi_bind(fid: fid, other: *mut fid, flags: u64) -> c_int;
    ops.control => fi_control(fid: fid, command: c_int, arg: *mut c_void) -> c_int;

    ops.domain => fi_domain(fabric: fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain, context: Context) -> c_int;
    ops.passive_ep => fi_passive_ep(fabric: fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep, context: Context) -> c_int;
    ops.eq_open => fi_eq_open(fabric: fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq, context: Context) -> c_int;
    ops.trywait => fi_trywait(fabric: fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int;

    ops.av_open => fi_av_open(domain: fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av, context: Context) -> c_int;
    ops.cq_open => fi_cq_open(domain: fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq, context: Context) -> c_int;
    ops.endpoint => fi_endpoint(domain: fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep, context: Context) -> c_int;
    ops.cntr_open => fi_cntr_open(domain: fid_domain, attr: *mut fi_cntr_attr, cntr: *mut *mut fid_cntr, context: Context) -> c_int;
    ops.query_atomic => fi_query_atomic(domain: fid_domain, datatype: fi_datatype, op: fi_op, attr: *mut fi_atomic_attr, flags: u64) -> c_int;
    mr.reg => fi_mr_reg(domain: fid_domain as fid, buf: *const c_void, len: usize, access: u64, offset: u64, key: u64, flags: u64, mr: *mut *mut fid_mr, context: Context) -> c_int;
    mr.regattr => fi_mr_regattr(domain: fid_domain as fid, attr: *const fi_mr_attr, flags: u64, mr: *mut *mut fid_mr) -> c_int;

    ops.insert => fi_av_insert(av: fid_av, addr: *const c_void, count: usize, fi_addr: *mut fi_addr_t, flags: u64, context: Context) -> c_int;
    ops.remove => fi_av_remove(av: fid_av, fi_addr: *mut fi_addr_t, count: usize, flags: u64) -> c_int;

    ops.read => fi_eq_read(eq: fid_eq, event: *mut u32, buf: *mut c_void, len: usize, flags: u64) -> isize;
    ops.readerr => fi_eq_readerr(eq: fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize;
    ops.read => fi_cq_read(cq: fid_cq, buf: *mut c_void, count: usize) -> isize;
    ops.readfrom => fi_cq_readfrom(cq: fid_cq, buf: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize;
    ops.readerr => fi_cq_readerr(cq: fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize;
    ops.read => fi_cntr_read(cntr: fid_cntr) -> u64;
    ops.readerr => fi_cntr_readerr(cntr: fid_cntr) -> u64;
    ops.add => fi_cntr_add(cntr: fid_cntr, value: u64) -> c_int;
    ops.set => fi_cntr_set(cntr: fid_cntr, value: u64) -> c_int;

    // As in C, the calls that take a `fid_ep as fid` also accept a `fid_pep`, which starts alike.
    ops.cancel => fi_cancel(ep: fid_ep as fid, context: Context) -> isize;
    ops.getopt => fi_getopt(ep: fid_ep as fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int;
    ops.setopt => fi_setopt(ep: fid_ep as fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int;
    cm.setname => fi_setname(ep: fid_ep as fid, addr: *mut c_void, len: usize) -> c_int;
    cm.getname => fi_getname(ep: fid_ep as fid, addr: *mut c_void, len: *mut usize) -> c_int;
    cm.getpeer => fi_getpeer(ep: fid_ep, addr: *mut c_void, len: *mut usize) -> c_int;
    cm.connect => fi_connect(ep: fid_ep, addr: *const c_void, data: *const c_void, len: usize) -> c_int;
    cm.accept => fi_accept(ep: fid_ep, data: *const c_void, len: usize) -> c_int;
    cm.shutdown => fi_shutdown(ep: fid_ep, flags: u64) -> c_int;
    cm.listen => fi_listen(pep: fid_pep) -> c_int;
    cm.reject => fi_reject(pep: fid_pep, handle: fid_t, data: *const c_void, len: usize) -> c_int;

    msg.recv => fi_recv(ep: fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, source: fi_addr_t, context: Context) -> isize;
    msg.recvmsg => fi_recvmsg(ep: fid_ep, msg: *const fi_msg, flags: u64) -> isize;
    msg.send => fi_send(ep: fid_ep, buf: *const c_void, len: usize, desc: Descriptor, peer: fi_addr_t, context: Context) -> isize;
    msg.sendmsg => fi_sendmsg(ep: fid_ep, msg: *const fi_msg, flags: u64) -> isize;
    msg.inject => fi_inject(ep: fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t) -> isize;

    tagged.recv => fi_trecv(ep: fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, source: fi_addr_t, tag: u64, ignore: u64, context: Context) -> isize;
    tagged.recvmsg => fi_trecvmsg(ep: fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize;
    tagged.send => fi_tsend(ep: fid_ep, buf: *const c_void, len: usize, desc: Descriptor, peer: fi_addr_t, tag: u64, context: Context) -> isize;
    tagged.sendmsg => fi_tsendmsg(ep: fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize;
    tagged.inject => fi_tinject(ep: fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, tag: u64) -> isize;

    rma.read => fi_read(ep: fid_ep, buf: *mut c_void, len: usize, desc: Descriptor, peer: fi_addr_t, addr: u64, key: u64, context: Context) -> isize;
    rma.readmsg => fi_readmsg(ep: fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
    rma.write => fi_write(ep: fid_ep, buf: *const c_void, len: usize, desc: Descriptor, peer: fi_addr_t, addr: u64, key: u64, context: Context) -> isize;
    rma.writemsg => fi_writemsg(ep: fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
    rma.writedata => fi_writedata(ep: fid_ep, buf: *const c_void, len: usize, desc: Descriptor, data: u64, peer: fi_addr_t, addr: u64, key: u64, context: Context) -> isize;
    rma.inject => fi_inject_write(ep: fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, addr: u64, key: u64) -> isize;
    rma.injectdata => fi_inject_writedata(ep: fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t, addr: u64, key: u64) -> isize;

    atomic.writemsg => fi_atomicmsg(ep: fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize;
    atomic.readwritemsg => fi_fetch_atomicmsg(ep: fid_ep, msg: *const fi_msg_atomic, results: *mut fi_ioc, result_descs: Descriptors, result_count: usize, flags: u64) -> isize;
    atomic.compwritemsg => fi_compare_atomicmsg(ep: fid_ep, msg: *const fi_msg_atomic, compares: *const fi_ioc, compare_descs: Descriptors, compare_count: usize, results: *mut fi_ioc, result_descs: Descriptors, result_count: usize, flags: u64) -> isize;
    atomic.writevalid => fi_atomicvalid(ep: fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int;
    atomic.readwritevalid => fi_fetch_atomicvalid(ep: fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int;
    atomic.compwritevalid => fi_compare_atomicvalid(ep: fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int;
}

/// Calls `fi_enable` on an endpoint, or `fi_mr_enable` on a region.
///
/// # Safety
///
/// The object must be open.
#[inline]
pub unsafe fn fi_enable(fid: *mut fid) -> c_int {
    // SAFETY: the object is open, and this command takes no argument.
    unsafe { fi_control(fid, FI_ENABLE as c_int, ptr::null_mut()) }
}
