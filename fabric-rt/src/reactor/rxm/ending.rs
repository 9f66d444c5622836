//! The hook on the core's completion queue, which is there only while links are ending.
//!
//! rxm ends a link by closing it and then reading that queue dry. Here the closing only hooks the queue.
//! Once that is dry, the link is really closed and its messages are buried. Once it is dry again, each
//! offer that was made on the link is given as an error entry.
//!
//! # Safety
//!
//! The rule of [`link`] holds here too.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;

use fabric_sys as sys;

use super::Watch;
use super::graves::Record;
use super::hook::Hook;
use super::link::{self, Landings};
use super::offers::Offer;

type QueueHook = Hook<sys::fi_ops_cq, Endings>;

/// A link that rxm takes to be closed.
pub(super) struct Ending {
    pub(super) fid: *mut sys::fid,
    pub(super) landings: Vec<Landings>,
}

struct Endings {
    watch: Rc<Watch>,
    /// The address of the endpoint whose queue it is.
    endpoint: usize,
    open: RefCell<Vec<Ending>>,
    /// What the next read of an error gives.
    withdrawn: Cell<Option<*mut Offer>>,
}

const DRY: isize = -(sys::FI_EAGAIN as isize);

impl Ending {
    /// # Safety
    ///
    /// The link is open and bound to `queue`, which rxm is about to read dry.
    pub(super) unsafe fn begin(self, queue: *mut sys::fid_cq, watch: &Rc<Watch>) {
        // SAFETY: the caller's promise. rxm closes the queue after its links, and `read_queue` removes the hook.
        unsafe {
            let slot = &raw mut (*queue).ops;
            // The hook is still there if an error cut rxm's last loop short.
            if watch.hooked_queues.borrow_mut().insert(queue) {
                let endings = Endings {
                    watch: Rc::clone(watch),
                    endpoint: (*Record::of(self.fid)).endpoint.addr(),
                    open: RefCell::default(),
                    withdrawn: Cell::new(None),
                };
                QueueHook::install(slot, endings, |table| {
                    table.read = Some(read_queue);
                    table.readerr = Some(read_error);
                });
            }
            QueueHook::of(*slot).state.open.borrow_mut().push(self);
        }
    }
}

impl Endings {
    /// # Safety
    ///
    /// The link is open, and nothing else will close it.
    unsafe fn finish(&self, Ending { fid, landings }: Ending) {
        // SAFETY: the caller's promise. Records come from a pool that outlives the links. If an error cut
        // rxm's loop short, this one has been freed, and no longer names the link.
        unsafe {
            let record = Record::of(fid);
            let may_have_messages = (*record).link == fid.cast() && !(*record).is_connecting();
            link::close_now(fid);
            if let Some(ledger) = self.watch.ledgers.borrow_mut().get_mut(&self.endpoint) {
                ledger.offers.orphan(fid);
                for landings in landings.iter().filter(|_| may_have_messages) {
                    (ledger.graves).bury(record, landings.borrow().iter().copied());
                }
            }
        }
    }

    /// # Safety
    ///
    /// Every link is finished, and the queue has been dry since.
    unsafe fn withdraw(&self) -> Option<*mut Offer> {
        let mut ledgers = self.watch.ledgers.borrow_mut();
        let offers = &mut ledgers.get_mut(&self.endpoint)?.offers;
        // SAFETY: the caller's promise; only an open endpoint has a ledger.
        unsafe { offers.withdraw() }
    }
}

unsafe extern "C" fn read_queue(queue: *mut sys::fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the module's rule; the hook is not used after its removal.
    unsafe {
        let hook = QueueHook::of((*queue).ops);
        let endings = &hook.state;
        // The second read gives what the closing cancelled.
        for _ in 0..2 {
            match (hook.original().read).map_or(DRY, |read| read(queue, out, count)) {
                DRY => {}
                returned => return returned,
            }
            for ending in endings.open.take() {
                endings.finish(ending);
            }
        }
        if let Some(offer) = endings.withdraw() {
            endings.withdrawn.set(Some(offer));
            return -(sys::FI_EAVAIL as isize);
        }
        let endings = QueueHook::remove(&raw mut (*queue).ops);
        endings.watch.hooked_queues.borrow_mut().remove(&queue);
        DRY
    }
}

unsafe extern "C" fn read_error(
    queue: *mut sys::fid_cq,
    entry: *mut sys::fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the module's rule. rxm's entry is zeroed, and has these fields in every version.
    unsafe {
        let hook = QueueHook::of((*queue).ops);
        let Some(offer) = hook.state.withdrawn.take() else {
            return (hook.original().readerr).map_or(DRY, |read| read(queue, entry, flags));
        };
        (*entry).op_context = offer.cast();
        (*entry).err = libc::ECONNRESET;
        1
    }
}
