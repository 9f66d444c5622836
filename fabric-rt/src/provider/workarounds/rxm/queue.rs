//! The hook on the core's completion queue, which sees every entry before rxm does.
//!
//! rxm ends a link by closing it and then reading this queue dry. Here the closing is only noted. Once the
//! queue is dry, the link is really closed and its messages are buried. Once it is dry again, each request
//! that still waits for an answer on the link is given as an error entry.
//!
//! # Safety
//!
//! The rule of [`link`] holds here too.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::slice;

use fabric_sys as sys;

use super::graves::Record;
use super::hook::Hook;
use super::ledger::Ledger;
use super::link::{self, CloseHook, Landings};
use super::{SharedLedger, Watch};

type QueueHook = Hook<sys::fi_ops_cq, Queue>;
/// rxm opens the queue with this format.
pub(super) type Entry = sys::fi_cq_data_entry;

/// A link that rxm takes to be closed.
pub(super) struct Ending {
    pub(super) fid: *mut sys::fid,
    pub(super) landings: Vec<Landings>,
}

struct Queue {
    watch: Rc<Watch>,
    ledger: SharedLedger,
    endings: RefCell<Vec<Ending>>,
    /// A link has been closed since the last search for requests that wait in vain.
    may_have_orphans: Cell<bool>,
    /// What the next read of an error gives.
    error: Cell<Option<sys::fi_cq_err_entry>>,
}

const DRY: isize = -(sys::FI_EAGAIN as isize);
const HAS_ERROR: isize = -(sys::FI_EAVAIL as isize);

/// Does nothing if the queue has its hook.
///
/// # Safety
///
/// `queue` is open, and belongs to the endpoint of `ledger`.
pub(super) unsafe fn hook(queue: *mut sys::fid_cq, watch: &Rc<Watch>, ledger: &SharedLedger) {
    if !watch.hooked_queues.borrow_mut().insert(queue) {
        return;
    }
    let state = Queue {
        watch: Rc::clone(watch),
        ledger: Rc::clone(ledger),
        endings: RefCell::default(),
        may_have_orphans: Cell::new(false),
        error: Cell::new(None),
    };
    // SAFETY: the caller's promise; `close` removes both hooks.
    unsafe {
        QueueHook::install(&raw mut (*queue).ops, state, |table| {
            table.read = Some(read);
            table.readerr = Some(read_error);
        });
        CloseHook::install(&raw mut (*queue).fid.ops, (), |table| {
            table.close = Some(close);
        });
    }
}

impl Ending {
    /// # Safety
    ///
    /// The link is open and bound to `queue`, which has its hook and which rxm is about to read dry.
    pub(super) unsafe fn begin(self, queue: *mut sys::fid_cq) {
        // SAFETY: the caller's promise.
        let hook = unsafe { QueueHook::of((*queue).ops) };
        hook.state.endings.borrow_mut().push(self);
    }
}

impl Queue {
    /// Really closes the links that rxm has closed.
    ///
    /// # Safety
    ///
    /// The lock.
    unsafe fn finish_endings(&self) {
        for Ending { fid, landings } in self.endings.take() {
            // SAFETY: the link is open, and nothing else will close it. Records come from a pool that
            // outlives the links. If an error cut rxm's loop short, this one has been freed, and no longer
            // names the link.
            unsafe {
                let record = Record::of(fid);
                let may_have_messages = (*record).link == fid.cast() && !(*record).is_connecting();
                link::close_now(fid);
                if let Some(ledger) = &mut *self.ledger.borrow_mut() {
                    ledger.offers.orphan(fid);
                    for landings in landings.iter().filter(|_| may_have_messages) {
                        (ledger.graves).bury(record, landings.borrow().iter().copied());
                    }
                }
            }
            self.may_have_orphans.set(true);
        }
    }

    /// Readies the error of one request that waits in vain, and says whether there was one.
    ///
    /// # Safety
    ///
    /// Every ending is finished, and the queue has been dry since.
    unsafe fn fail_an_orphan(&self) -> bool {
        let mut ledger = self.ledger.borrow_mut();
        // SAFETY: the caller's promise; only an open endpoint has a ledger.
        let orphan = (ledger.as_mut()).and_then(|ledger| unsafe { ledger.offers.withdraw() });
        self.error.set(orphan.map(|offer| sys::fi_cq_err_entry {
            op_context: offer.cast(),
            err: libc::ECONNRESET,
            ..Default::default()
        }));
        self.may_have_orphans.set(orphan.is_some());
        orphan.is_some()
    }
}

unsafe extern "C" fn read(queue: *mut sys::fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the module's rule; `out` has room for `count` entries.
    unsafe {
        let hook = QueueHook::of((*queue).ops);
        let (core, state) = (hook.original(), &hook.state);
        // The core reads no entry to learn whether its user may sleep.
        if count == 0 {
            let has_substitute = |ledger: &Ledger| ledger.fetches.has_substitute();
            return match state.ledger.borrow().as_ref().is_some_and(has_substitute) {
                true => 0,
                false => core.read.map_or(DRY, |read| read(queue, out, count)),
            };
        }
        while state.error.get().is_none() {
            let mut ledger = state.ledger.borrow_mut();
            let substitute = (ledger.as_mut()).and_then(|ledger| {
                ledger.fetches.retry(|link| link::is_closed(link));
                ledger.fetches.next_substitute()
            });
            drop(ledger);
            let returned = match substitute {
                Some(entry) => {
                    out.cast::<Entry>().write(entry);
                    1
                }
                None => core.read.map_or(DRY, |read| read(queue, out, count)),
            };
            match returned {
                1.. => {
                    let entries = slice::from_raw_parts(out.cast::<Entry>(), returned as usize);
                    if let Some(ledger) = &mut *state.ledger.borrow_mut() {
                        ledger.note_entries(entries, state.watch.packet_offset.get());
                    }
                    return returned;
                }
                HAS_ERROR => {
                    let mut error = sys::fi_cq_err_entry::default();
                    if (core.readerr).is_none_or(|read| read(queue, &raw mut error, 0) < 0) {
                        return returned;
                    }
                    // It is of an injected write, or of a peer's write with immediate data that was cut off.
                    if error.op_context.is_null() {
                        continue;
                    }
                    let mut ledger = state.ledger.borrow_mut();
                    let is_mended = (ledger.as_mut()).is_some_and(|ledger| {
                        let (context, offset) = (error.op_context, state.watch.packet_offset.get());
                        if state.watch.is_hardware {
                            ledger.end_link_of(context, offset);
                        }
                        ledger.offers.note_failure(context.cast());
                        ledger.fetches.mend(context)
                    });
                    state.error.set((!is_mended).then_some(error));
                }
                // The next read gives what the closing cancelled.
                DRY if !state.endings.borrow().is_empty() => state.finish_endings(),
                DRY if state.may_have_orphans.get() && state.fail_an_orphan() => {}
                _ => return returned,
            }
        }
        HAS_ERROR
    }
}

unsafe extern "C" fn read_error(
    queue: *mut sys::fid_cq,
    out: *mut sys::fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the module's rule. rxm's entry is zeroed, and has these fields in every version.
    unsafe {
        let hook = QueueHook::of((*queue).ops);
        let Some(error) = hook.state.error.take() else {
            return (hook.original().readerr).map_or(DRY, |read| read(queue, out, flags));
        };
        ((*out).op_context, (*out).flags) = (error.op_context, error.flags);
        ((*out).len, (*out).olen, (*out).buf) = (error.len, error.olen, error.buf);
        ((*out).data, (*out).tag) = (error.data, error.tag);
        ((*out).err, (*out).prov_errno) = (error.err, error.prov_errno);
        1
    }
}

unsafe extern "C" fn close(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule.
    unsafe {
        CloseHook::remove(&raw mut (*fid).ops);
        let state = QueueHook::remove(&raw mut (*fid.cast::<sys::fid_cq>()).ops);
        // There are some only if an error cut rxm's last loop short.
        state.finish_endings();
        state.watch.hooked_queues.borrow_mut().remove(&fid.cast());
        sys::fi_close(fid)
    }
}
