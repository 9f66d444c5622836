//! The hooks on the core's objects.
//!
//! rxm ends a link by closing it and then reading the core's completion queue dry. Here the closing
//! only hooks that queue. Once that is dry, the link is really closed and its messages are buried.
//!
//! # Safety
//!
//! Each function is installed only in a hook of the type that it assumes, and rxm calls it as
//! libfabric's manual requires.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::rc::Rc;

use fabric_sys as sys;
use fnv::FnvBuildHasher;

use super::Watch;
use super::graves::{Landing, Record};
use super::hook::Hook;

/// Every buffer that was ever posted to a link, or to the receive context that links share.
type Landings = Rc<RefCell<HashSet<Landing, FnvBuildHasher>>>;

type DomainHook = Hook<sys::fi_ops_domain, Rc<Watch>>;
type ReceiveHook = Hook<sys::fi_ops_msg, Landings>;
type LinkHook = Hook<sys::fi_ops, Link>;
type QueueHook = Hook<sys::fi_ops_cq, RefCell<Vec<Ending>>>;
/// On a domain or a shared receive context, only to take the other hook off.
type CloseHook = Hook<sys::fi_ops, ()>;

struct Link {
    watch: Rc<Watch>,
    queue: Cell<Option<*mut sys::fid_cq>>,
    /// Its own, and those of the shared context.
    landings: RefCell<Vec<Landings>>,
}

struct Ending {
    fid: *mut sys::fid,
    link: Link,
}

const NOT_THERE: c_int = -(sys::FI_ENOSYS as c_int);
const DRY: isize = -(sys::FI_EAGAIN as isize);

/// Hooks whatever rxm opens on the core's domain.
///
/// # Safety
///
/// `core` is open and has no hook.
pub(super) unsafe fn hook_domain(core: *mut sys::fid_domain, watch: &Rc<Watch>) {
    // SAFETY: the caller's promise; `close_domain` removes both.
    unsafe {
        DomainHook::install(&raw mut (*core).ops, Rc::clone(watch), |table| {
            table.endpoint = Some(open_link);
            table.srx_ctx = Some(open_shared);
        });
        CloseHook::install(&raw mut (*core).fid.ops, (), |table| {
            table.close = Some(close_domain);
        });
    }
}

unsafe extern "C" fn close_domain(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule.
    unsafe {
        CloseHook::remove(&raw mut (*fid).ops);
        DomainHook::remove(&raw mut (*fid.cast::<sys::fid_domain>()).ops);
        sys::fi_close(fid)
    }
}

unsafe extern "C" fn open_shared(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_rx_attr,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the module's rule; `close_shared` removes both hooks.
    unsafe {
        let open = DomainHook::of((*domain).ops).original().srx_ctx;
        let returned = open.map_or(NOT_THERE, |open| open(domain, attributes, out, context));
        if returned == 0 {
            note_receives(*out, Landings::default());
            CloseHook::install(&raw mut (**out).fid.ops, (), |table| {
                table.close = Some(close_shared);
            });
        }
        returned
    }
}

unsafe extern "C" fn close_shared(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule.
    unsafe {
        CloseHook::remove(&raw mut (*fid).ops);
        ReceiveHook::remove(&raw mut (*fid.cast::<sys::fid_ep>()).msg);
        sys::fi_close(fid)
    }
}

unsafe extern "C" fn open_link(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    record: *mut c_void,
) -> c_int {
    // SAFETY: the module's rule; `close_link` removes both hooks.
    unsafe {
        let hook = DomainHook::of((*domain).ops);
        let open = hook.original().endpoint;
        let returned = open.map_or(NOT_THERE, |open| open(domain, info, out, record));
        if returned == 0 {
            let own = Landings::default();
            note_receives(*out, Rc::clone(&own));
            let link = Link {
                watch: Rc::clone(&hook.state),
                queue: Cell::new(None),
                landings: RefCell::new(vec![own]),
            };
            LinkHook::install(&raw mut (**out).fid.ops, link, |table| {
                table.bind = Some(bind_link);
                table.close = Some(close_link);
            });
        }
        returned
    }
}

unsafe extern "C" fn bind_link(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
    // SAFETY: the module's rule. rxm opens its shared context on the hooked domain.
    unsafe {
        let hook = LinkHook::of((*fid).ops);
        if (*other).fclass == sys::FI_CLASS_CQ as usize {
            hook.state.queue.set(Some(other.cast()));
        } else if (*other).fclass == sys::FI_CLASS_SRX_CTX as usize {
            let shared = ReceiveHook::of((*other.cast::<sys::fid_ep>()).msg);
            (hook.state.landings.borrow_mut()).push(Rc::clone(&shared.state));
        }
        (hook.original().bind).map_or(NOT_THERE, |bind| bind(fid, other, flags))
    }
}

/// # Safety
///
/// `receiver` is open, and the hook is removed before it closes.
unsafe fn note_receives(receiver: *mut sys::fid_ep, landings: Landings) {
    // SAFETY: the caller's promise.
    unsafe {
        ReceiveHook::install(&raw mut (*receiver).msg, landings, |table| {
            table.recv = Some(receive);
        });
    }
}

unsafe extern "C" fn receive(
    receiver: *mut sys::fid_ep,
    packet: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    source: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        let hook = ReceiveHook::of((*receiver).msg);
        let landing = Landing {
            words: context.cast(),
            packet: packet.cast(),
        };
        landing.clear();
        hook.state.borrow_mut().insert(landing);
        (hook.original().recv).map_or(NOT_THERE as isize, |receive| {
            receive(receiver, packet, len, descriptor, source, context)
        })
    }
}

unsafe extern "C" fn close_link(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule. rxm closes the queue after its links, and `read_queue` removes its hook.
    unsafe {
        let record = (*fid).context.cast::<Record>();
        let link = LinkHook::remove(&raw mut (*fid).ops);
        // One that failed to start has nothing in the queue, and rxm will not read it.
        let has_started = (*record).has_started() && (*record).link == fid.cast();
        let Some(queue) = link.queue.get().filter(|_| has_started) else {
            return close_now(fid);
        };
        // Or it could complete more between the last read and the closing.
        if link.watch.is_hardware {
            sys::fi_shutdown(fid.cast(), 0);
        }
        let (slot, ending) = (&raw mut (*queue).ops, Ending { fid, link });
        // The hook is still there if an error cut rxm's last loop short.
        if !(ending.link.watch.hooked_queues.borrow_mut()).insert(queue) {
            QueueHook::of(*slot).state.borrow_mut().push(ending);
        } else {
            let endings = RefCell::new(vec![ending]);
            QueueHook::install(slot, endings, |table| table.read = Some(read_queue));
        }
        0
    }
}

/// # Safety
///
/// `link` has only its hook on receives left.
unsafe fn close_now(link: *mut sys::fid) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        ReceiveHook::remove(&raw mut (*link.cast::<sys::fid_ep>()).msg);
        sys::fi_close(link)
    }
}

unsafe extern "C" fn read_queue(queue: *mut sys::fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the module's rule; the hook is not used after its removal.
    unsafe {
        let read = QueueHook::of((*queue).ops).original().read;
        let read = move || read.map_or(DRY, |read| read(queue, out, count));
        match read() {
            DRY => {}
            returned => return returned,
        }
        for ending in QueueHook::remove(&raw mut (*queue).ops).into_inner() {
            ending.link.watch.hooked_queues.borrow_mut().remove(&queue);
            ending.finish();
        }
        // What the closing cancelled.
        read()
    }
}

impl Ending {
    /// # Safety
    ///
    /// The link is open, and nothing else will close it.
    unsafe fn finish(self) {
        // SAFETY: the caller's promise. Records come from a pool that outlives the links. If an error cut
        // rxm's loop short, this one has been freed, and no longer names the link.
        unsafe {
            let record = (*self.fid).context.cast::<Record>();
            let may_have_messages = (*record).link == self.fid.cast() && !(*record).is_connecting();
            close_now(self.fid);
            let mut all = self.link.watch.graves.borrow_mut();
            if may_have_messages && let Some(graves) = all.get_mut(&(*record).endpoint.addr()) {
                for landings in self.link.landings.borrow().iter() {
                    graves.bury(record, landings.borrow().iter().copied());
                }
            }
        }
    }
}
