//! The hooks on the core's domain and links.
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
use super::ending::Ending;
use super::graves::{Landing, Record};
use super::hook::Hook;
use super::offers::Offer;

/// Every buffer that was ever posted to a link, or to the receive context that links share.
pub(super) type Landings = Rc<RefCell<HashSet<Landing, FnvBuildHasher>>>;

type DomainHook = Hook<sys::fi_ops_domain, Rc<Watch>>;
type TrafficHook = Hook<sys::fi_ops_msg, Traffic>;
type LinkHook = Hook<sys::fi_ops, Link>;
/// On a domain or a shared receive context, only to take the other hook off.
type CloseHook = Hook<sys::fi_ops, ()>;

struct Link {
    watch: Rc<Watch>,
    queue: Cell<Option<*mut sys::fid_cq>>,
    /// Its own, and those of the shared context.
    landings: RefCell<Vec<Landings>>,
}

struct Traffic {
    watch: Rc<Watch>,
    landings: Landings,
}

const NOT_THERE: c_int = -(sys::FI_ENOSYS as c_int);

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
        let hook = DomainHook::of((*domain).ops);
        let open = hook.original().srx_ctx;
        let returned = open.map_or(NOT_THERE, |open| open(domain, attributes, out, context));
        if returned == 0 {
            note_traffic(*out, &hook.state);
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
        TrafficHook::remove(&raw mut (*fid.cast::<sys::fid_ep>()).msg);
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
            let own = note_traffic(*out, &hook.state);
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
            let shared = TrafficHook::of((*other.cast::<sys::fid_ep>()).msg);
            (hook.state.landings.borrow_mut()).push(Rc::clone(&shared.state.landings));
        }
        (hook.original().bind).map_or(NOT_THERE, |bind| bind(fid, other, flags))
    }
}

/// Gives the set in which the receives are noted.
///
/// # Safety
///
/// `endpoint` is open, and the hook is removed before it closes.
unsafe fn note_traffic(endpoint: *mut sys::fid_ep, watch: &Rc<Watch>) -> Landings {
    let landings = Landings::default();
    let traffic = Traffic {
        watch: Rc::clone(watch),
        landings: Rc::clone(&landings),
    };
    // SAFETY: the caller's promise.
    unsafe {
        TrafficHook::install(&raw mut (*endpoint).msg, traffic, |table| {
            table.recv = Some(receive);
            table.send = Some(send);
            table.inject = Some(inject);
        });
    }
    landings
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
        let hook = TrafficHook::of((*receiver).msg);
        let landing = Landing {
            words: context.cast(),
            packet: packet.cast(),
        };
        landing.clear();
        hook.state.landings.borrow_mut().insert(landing);
        (hook.original().recv).map_or(NOT_THERE as isize, |receive| {
            receive(receiver, packet, len, descriptor, source, context)
        })
    }
}

unsafe extern "C" fn send(
    link: *mut sys::fid_ep,
    packet: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    peer: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        note_offer(link, packet, |table| {
            Some(table.send?(link, packet, len, descriptor, peer, context))
        })
    }
}

unsafe extern "C" fn inject(
    link: *mut sys::fid_ep,
    packet: *const c_void,
    len: usize,
    peer: sys::fi_addr_t,
) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        note_offer(link, packet, |table| {
            Some(table.inject?(link, packet, len, peer))
        })
    }
}

/// # Safety
///
/// rxm is sending `packet` on `link`, and `post` passes it on to the core.
#[inline(always)]
unsafe fn note_offer(
    link: *mut sys::fid_ep,
    packet: *const c_void,
    post: impl FnOnce(&sys::fi_ops_msg) -> Option<isize>,
) -> isize {
    // SAFETY: the caller's promise; rxm sends only on a link whose record it has.
    unsafe {
        let hook = TrafficHook::of((*link).msg);
        let offer = Offer::around(packet);
        let returned = post(hook.original()).unwrap_or(NOT_THERE as isize);
        if let Some(offer) = offer {
            let endpoint = (*Record::of(link.cast())).endpoint.addr();
            if let Some(ledger) = hook.state.watch.ledgers.borrow_mut().get_mut(&endpoint) {
                (ledger.offers).note(offer, (returned == 0).then_some(link.cast()));
            }
        }
        returned
    }
}

unsafe extern "C" fn close_link(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule. rxm reads the queue after it closes a link that has started.
    unsafe {
        let record = Record::of(fid);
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
        let landings = link.landings.into_inner();
        Ending { fid, landings }.begin(queue, &link.watch);
        0
    }
}

/// # Safety
///
/// `link` has only its hook on traffic left.
pub(super) unsafe fn close_now(link: *mut sys::fid) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        TrafficHook::remove(&raw mut (*link.cast::<sys::fid_ep>()).msg);
        sys::fi_close(link)
    }
}
