//! A provider of one endpoint, whose peer is the model.
//!
//! Its descriptor is as stingy as libfabric allows: it fires once after each `fi_trywait`, and not at
//! all if the queue was read or something was sent since.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, SocketAddr};

use fabric_sys::*;

use super::world::{QUEUE, World};
use crate::Address;

#[derive(Default)]
pub(super) struct Nic {
    pub(super) has_fired: bool,
    is_armed: bool,
    /// How many more sends get `EAGAIN`.
    pub(super) refusals: usize,
    /// Whether a send completes by itself, as it is posted.
    pub(super) is_prompt: bool,
    /// The sends whose buffers it has, since their entries have not been read.
    pub(super) lent: Vec<*mut c_void>,
    pub(super) sent: usize,
    receives: VecDeque<(*mut c_void, *mut u8)>,
    /// Each message is one byte.
    unexpected: VecDeque<u8>,
    entries: VecDeque<fi_cq_err_entry>,
}

impl Nic {
    pub(super) fn deliver(&mut self, message: u8) {
        self.unexpected.push_back(message);
        self.match_up();
    }

    pub(super) fn complete_send(&mut self) {
        self.report(self.lent[0], FI_SEND, 0);
    }

    fn match_up(&mut self) {
        if !self.receives.is_empty()
            && let Some(message) = self.unexpected.pop_front()
            && let Some((context, room)) = self.receives.pop_front()
        {
            // SAFETY: the receive is posted, so its buffer is ours.
            unsafe { room.write(message) };
            self.report(context, FI_RECV, 0);
        }
    }

    fn report(&mut self, op_context: *mut c_void, flags: u64, err: i32) {
        self.entries.push_back(fi_cq_err_entry {
            op_context,
            flags,
            len: 1,
            err,
            ..Default::default()
        });
        self.has_fired |= std::mem::take(&mut self.is_armed);
    }
}

pub(super) fn address(endpoint: u16) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, endpoint)).into()
}

/// A static ops table whose other entries are null.
macro_rules! table {
    ($Table:ident { $($entry:ident),* }) => {{
        static TABLE: $Table = {
            // SAFETY: a table is a size and optional functions, for which zeros are valid.
            let mut table: $Table = unsafe { std::mem::zeroed() };
            $(table.$entry = Some($entry);)*
            table
        };
        (&raw const TABLE).cast_mut()
    }};
}

/// Defines entries that return the value of their body.
macro_rules! entries {
    ($($name:ident($($argument:tt)*) -> $Returned:ty $body:block)*) => {$(
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument)*) -> $Returned {
            // SAFETY: the library calls as the manual pages require.
            unsafe { $body }
        }
    )*};
}

/// Opens an object with these tables. Any object fits an endpoint's size.
macro_rules! open {
    ($out:expr, $Object:ident { $($tables:tt)* }) => {{
        let fid = fid { ops: table!(fi_ops { close, bind, control }), ..Default::default() };
        *$out = Box::into_raw(Box::<fid_ep>::default()).cast();
        #[allow(clippy::needless_update)]
        (*$out).write($Object { fid, $($tables)*, ..Default::default() });
        0
    }};
}

const AGAIN: isize = -(FI_EAGAIN as isize);

/// # Safety
///
/// `out` must be writable.
pub(crate) unsafe fn open_fabric(
    _: &Library,
    _: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe {
        open!(
            out,
            fid_fabric {
                ops: table!(fi_ops_fabric { domain, trywait })
            }
        )
    }
}

entries! {
    domain(_: *mut fid_fabric, _: *mut fi_info, out: *mut *mut fid_domain, _: *mut c_void) -> c_int {
        open!(out, fid_domain { ops: table!(fi_ops_domain { av_open, cq_open, endpoint }) })
    }
    av_open(_: *mut fid_domain, _: *mut fi_av_attr, out: *mut *mut fid_av, _: *mut c_void) -> c_int {
        open!(out, fid_av { ops: table!(fi_ops_av { insert }) })
    }
    cq_open(_: *mut fid_domain, _: *mut fi_cq_attr, out: *mut *mut fid_cq, _: *mut c_void) -> c_int {
        open!(out, fid_cq { ops: table!(fi_ops_cq { read, readerr }) })
    }
    endpoint(_: *mut fid_domain, _: *mut fi_info, out: *mut *mut fid_ep, _: *mut c_void) -> c_int {
        open!(out, fid_ep {
            ops: table!(fi_ops_ep { cancel }),
            cm: table!(fi_ops_cm { getname }),
            msg: table!(fi_ops_msg { sendmsg, recvmsg })
        })
    }
    close(this: *mut fid) -> c_int {
        drop(Box::from_raw(this.cast::<fid_ep>()));
        0
    }
    bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
        0
    }
    control(_: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        if command == FI_GETWAIT as c_int {
            argument.cast::<c_int>().write(QUEUE);
        }
        0
    }
    getname(_: *mut fid, name: *mut c_void, len: *mut usize) -> c_int {
        let (_, bytes) = address(1).to_native();
        name.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        *len = bytes.len();
        0
    }
    insert(_: *mut fid_av, _: *const c_void, _: usize, place: *mut u64, _: u64, _: *mut c_void) -> c_int {
        *place = 0;
        1
    }

    sendmsg(_: *mut fid_ep, message: *const fi_msg, _: u64) -> isize {
        World::with(|state| {
            let nic = &mut state.nic;
            nic.is_armed = false;
            if nic.refusals > 0 {
                nic.refusals -= 1;
                return AGAIN;
            }
            nic.sent += 1;
            nic.lent.push((*message).context);
            if nic.is_prompt {
                nic.complete_send();
            }
            0
        })
    }
    recvmsg(_: *mut fid_ep, message: *const fi_msg, _: u64) -> isize {
        let receive = ((*message).context, (*(*message).msg_iov).iov_base.cast());
        World::change(|state| {
            state.nic.receives.push_back(receive);
            state.nic.match_up();
        });
        0
    }
    cancel(_: *mut fid, context: *mut c_void) -> isize {
        World::change(|state| {
            let nic = &mut state.nic;
            if let Some(place) = nic.receives.iter().position(|&(own, _)| own == context) {
                nic.receives.remove(place);
                nic.report(context, FI_RECV, libc::ECANCELED);
            }
        });
        0
    }

    trywait(_: *mut fid_fabric, _: *mut *mut fid, _: c_int) -> c_int {
        World::with(|state| {
            let nic = &mut state.nic;
            (nic.is_armed, nic.has_fired) = (nic.entries.is_empty(), false);
            if nic.is_armed { 0 } else { AGAIN as c_int }
        })
    }
    read(_: *mut fid_cq, out: *mut c_void, _: usize) -> isize {
        World::with(|state| {
            let nic = &mut state.nic;
            (nic.is_armed, nic.has_fired) = (false, false);
            match nic.entries.front() {
                None => AGAIN,
                Some(entry) if entry.err != 0 => -(FI_EAVAIL as isize),
                Some(entry) => {
                    nic.lent.retain(|&context| context != entry.op_context);
                    out.copy_from(std::ptr::from_ref(entry).cast(), size_of::<fi_cq_data_entry>());
                    nic.entries.pop_front();
                    1
                }
            }
        })
    }
    readerr(_: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
        *out = World::with(|state| state.nic.entries.pop_front()).expect("a read said so");
        1
    }
}
