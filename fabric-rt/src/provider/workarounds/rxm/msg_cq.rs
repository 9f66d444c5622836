//! The hook on the core's completion queue, which sees every entry before rxm does.
//!
//! rxm closes a MSG endpoint and then drains this queue. Here the closing is deferred until the queue is
//! empty. Once it is empty again, each request that still waits on that connection gets an error entry.
//!
//! # Safety
//!
//! The rule of [`msg_ep`](super::msg_ep) holds here too.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;
use std::slice;

use fabric_sys as sys;

use super::endpoint::Endpoint;
use super::hook::{Hook, before_close};
use super::msg_ep::MsgEp;
use super::structures::RxmRxBuf;

type CqHook = Hook<sys::fi_ops_cq, MsgCq>;
/// rxm opens the queue with this format.
pub(super) type Entry = sys::fi_cq_data_entry;

#[derive(Default)]
pub(super) struct MsgCq {
    endpoint: Rc<Endpoint>,
    /// Those that rxm takes to be closed.
    pub(super) deferred_closes: RefCell<Vec<Rc<MsgEp>>>,
    /// Those that have been closed since the queue was last empty.
    just_closed: RefCell<Vec<Rc<MsgEp>>>,
    /// One has been closed since the last search for requests that can get no response.
    may_have_disconnected: Cell<bool>,
    /// What the next read of an error gives.
    error: Cell<Option<sys::fi_cq_err_entry>>,
}

const EMPTY: isize = -(sys::FI_EAGAIN as isize);
const HAS_ERROR: isize = -(sys::FI_EAVAIL as isize);

/// Installs the hook, unless the endpoint's queue has it.
///
/// # Safety
///
/// `cq` is open and belongs to `endpoint`. The result is used only until it closes.
pub(super) unsafe fn hook<'a>(cq: *mut sys::fid_cq, endpoint: &Rc<Endpoint>) -> &'a MsgCq {
    // SAFETY: the caller's promise, and the hook is removed before the queue closes.
    unsafe {
        if !endpoint.has_hooked_cq.replace(true) {
            let state = MsgCq {
                endpoint: Rc::clone(endpoint),
                ..Default::default()
            };
            CqHook::install(&raw mut (*cq).ops, state, |table| {
                table.read = Some(read);
                table.readerr = Some(read_error);
            });
            // Closes are still deferred only if an error cut rxm's last loop short.
            before_close(cq, |cq| CqHook::remove(&raw mut (*cq).ops).finish_closes());
        }
        &CqHook::of((*cq).ops).state
    }
}

impl MsgCq {
    fn finish_closes(&self) {
        for msg_ep in self.deferred_closes.take() {
            self.just_closed.borrow_mut().push(Rc::clone(&msg_ep));
            // SAFETY: rxm has closed it, and it was listed once.
            unsafe { msg_ep.close_now() };
            self.may_have_disconnected.set(true);
        }
    }

    /// A card can complete a receive while its MSG endpoint closes. rxm would post the buffer to that freed
    /// endpoint again, so it hears that the receive was cancelled, like the others.
    ///
    /// # Safety
    ///
    /// The entry is from the core's queue, and rxm has yet to hear of it.
    unsafe fn cancel_if_closed(&self, entry: &Entry) -> bool {
        let buf = RxmRxBuf(entry.op_context);
        // SAFETY: the caller's promise.
        let is_owner = |one: &Rc<MsgEp>| unsafe { one.was_last_to_post(buf) };
        let is_closed = entry.flags & (sys::FI_RECV | sys::FI_REMOTE_CQ_DATA) != 0
            && self.just_closed.borrow().iter().any(is_owner);
        self.error.set(is_closed.then(|| sys::fi_cq_err_entry {
            op_context: entry.op_context,
            err: libc::ECANCELED,
            ..Default::default()
        }));
        is_closed
    }

    /// Readies the error of one request that can get no response, and says whether there was one.
    ///
    /// # Safety
    ///
    /// No close is deferred, and the queue has been empty since the last.
    unsafe fn fail_a_request(&self) -> bool {
        // SAFETY: the caller's promise; only an open endpoint has a state.
        let buf = (self.endpoint).with(|state| unsafe { state.requests.take_disconnected() });
        let error = buf.flatten().map(|buf| sys::fi_cq_err_entry {
            op_context: buf.cast(),
            err: libc::ECONNRESET,
            ..Default::default()
        });
        self.error.set(error);
        self.may_have_disconnected.set(error.is_some());
        error.is_some()
    }

    /// # Safety
    ///
    /// The error is from the core's queue, and rxm has yet to hear of it.
    unsafe fn note_error(&self, error: sys::fi_cq_err_entry) {
        let context = error.op_context;
        let is_masked = self.endpoint.with(|state| {
            if self.endpoint.is_hardware {
                (state.msg_eps()).for_each(|one| one.shut_down_if_owner(RxmRxBuf(context)));
            }
            // SAFETY: the caller's promise.
            unsafe { state.requests.note_failure(context.cast()) };
            state.reads.mask_failure(context)
        });
        self.error.set((is_masked != Some(true)).then_some(error));
    }
}

unsafe extern "C" fn read(cq: *mut sys::fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the module's rule; `out` has room for `count` entries.
    unsafe {
        let hook = CqHook::of((*cq).ops);
        let (core, own) = (hook.original(), &hook.state);
        let read_core = || core.read.map_or(EMPTY, |read| read(cq, out, count));
        // The core reads no entry to learn whether its user may sleep.
        if count == 0 {
            return match own.endpoint.with(|state| state.reads.synthetic.len()) {
                Some(1..) => 0,
                _ => read_core(),
            };
        }
        while own.error.get().is_none() {
            let synthetic = own.endpoint.with(|state| {
                state.reads.retry();
                out.cast::<Entry>()
                    .write(state.reads.synthetic.pop_front()?);
                Some(1)
            });
            let returned = synthetic.flatten().unwrap_or_else(read_core);
            if returned == EMPTY {
                own.just_closed.borrow_mut().clear();
            }
            match returned {
                // After a close, rxm drains the queue one entry at a time.
                1 if own.endpoint.is_hardware && own.cancel_if_closed(&*out.cast()) => {}
                returned @ 1.. => {
                    let entries = slice::from_raw_parts(out.cast::<Entry>(), returned as usize);
                    (own.endpoint)
                        .with(|state| entries.iter().for_each(|one| state.note_entry(one)));
                    return returned;
                }
                HAS_ERROR => {
                    let mut error = sys::fi_cq_err_entry::default();
                    if (core.readerr).is_none_or(|read| read(cq, &raw mut error, 0) < 0) {
                        return HAS_ERROR;
                    }
                    // An injected write has none, nor has a peer's write with immediate data that was cut off.
                    if !error.op_context.is_null() {
                        own.note_error(error);
                    }
                }
                // The next read gives what the closing cancelled.
                EMPTY if !own.deferred_closes.borrow().is_empty() => own.finish_closes(),
                EMPTY if own.may_have_disconnected.get() && own.fail_a_request() => {}
                returned => return returned,
            }
        }
        HAS_ERROR
    }
}

unsafe extern "C" fn read_error(
    cq: *mut sys::fid_cq,
    out: *mut sys::fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the module's rule. rxm's entry is zeroed, and has these fields in every version.
    unsafe {
        let hook = CqHook::of((*cq).ops);
        let Some(error) = hook.state.error.take() else {
            return (hook.original().readerr).map_or(EMPTY, |read| read(cq, out, flags));
        };
        ((*out).op_context, (*out).flags) = (error.op_context, error.flags);
        ((*out).len, (*out).olen, (*out).buf) = (error.len, error.olen, error.buf);
        ((*out).data, (*out).tag) = (error.data, error.tag);
        ((*out).err, (*out).prov_errno) = (error.err, error.prov_errno);
        1
    }
}
