//! The hooks on the core's domain and links.
//!
//! # Safety
//!
//! Each function is installed only in a hook of the type that it assumes, and rxm calls it as
//! libfabric's manual requires.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::slice;

use fabric_sys as sys;
use fnv::FnvBuildHasher;
use smallvec::SmallVec;

use super::graves::{Landing, Record};
use super::hook::Hook;
use super::offers::Offer;
use super::queue::{self, Ending};
use super::{SharedLedger, Watch};
use crate::provider::workarounds::tcp::Sockets;

/// Every buffer that was ever posted to a link, or to the receive context that links share.
pub(super) type Landings = Rc<RefCell<HashSet<Landing, FnvBuildHasher>>>;

type DomainHook = Hook<sys::fi_ops_domain, Rc<Watch>>;
type TrafficHook = Hook<sys::fi_ops_msg, Traffic>;
type LinkHook = Hook<sys::fi_ops, Link>;
type FetchHook = Hook<sys::fi_ops_rma, ()>;
/// On a domain, a queue or a shared receive context, only to take the other hook off.
pub(super) type CloseHook = Hook<sys::fi_ops, ()>;

struct Link {
    queue: Cell<Option<*mut sys::fid_cq>>,
    /// Its own, and those of the shared context.
    landings: RefCell<Vec<Landings>>,
}

struct Traffic {
    watch: Rc<Watch>,
    landings: Landings,
    /// It is empty on a shared receive context, which has no id either.
    ledger: SharedLedger,
    id: usize,
    /// Set once rxm has closed the link, and may have freed its record.
    last_source: Cell<Option<sys::fi_addr_t>>,
    pause: RefCell<Option<Pause>>,
    is_shut_down: Cell<bool>,
}

/// How a link's sender is being held back.
enum Pause {
    /// On tcp, links share their receives, so this one is not read.
    Socket(RawFd),
    /// Elsewhere the link's own receives are not posted, and run out.
    Receives(Vec<Receive>),
}

/// The arguments of `fi_recv`.
struct Receive(*mut c_void, usize, *mut c_void, sys::fi_addr_t, *mut c_void);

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
            note_traffic(*out, &hook.state, SharedLedger::default(), 0);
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
    // SAFETY: the module's rule; `close_link` and `close_now` remove the hooks.
    unsafe {
        let hook = DomainHook::of((*domain).ops);
        let open = hook.original().endpoint;
        let returned = open.map_or(NOT_THERE, |open| open(domain, info, out, record));
        if returned == 0 {
            let record = &*record.cast::<Record>();
            let (ledger, (id, _)) = (
                hook.state.ledger_of(record.endpoint),
                record.id_and_source(),
            );
            let own = note_traffic(*out, &hook.state, Rc::clone(&ledger), id);
            FetchHook::install(&raw mut (**out).rma, (), |table| table.readv = Some(fetch));
            if let Some(ledger) = &mut *ledger.borrow_mut() {
                ledger.add_link(id, *out);
            }
            let link = Link {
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
            let Traffic { watch, ledger, .. } = traffic_of(fid.cast());
            queue::hook(other.cast(), watch, ledger);
            hook.state.queue.set(Some(other.cast()));
        } else if (*other).fclass == sys::FI_CLASS_SRX_CTX as usize {
            let shared = traffic_of(other.cast());
            (hook.state.landings.borrow_mut()).push(Rc::clone(&shared.landings));
        }
        (hook.original().bind).map_or(NOT_THERE, |bind| bind(fid, other, flags))
    }
}

/// Gives the set in which the receives are noted.
///
/// # Safety
///
/// `endpoint` is open, and the hook is removed before it closes.
unsafe fn note_traffic(
    endpoint: *mut sys::fid_ep,
    watch: &Rc<Watch>,
    ledger: SharedLedger,
    id: usize,
) -> Landings {
    let landings = Landings::default();
    let traffic = Traffic {
        watch: Rc::clone(watch),
        landings: Rc::clone(&landings),
        ledger,
        id,
        last_source: Cell::new(None),
        pause: RefCell::new(None),
        is_shut_down: Cell::new(false),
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

/// # Safety
///
/// `endpoint` has its hook on traffic, for as long as the result is used.
#[inline]
unsafe fn traffic_of<'a>(endpoint: *mut sys::fid_ep) -> &'a Traffic {
    // SAFETY: the caller's promise.
    unsafe { &TrafficHook::of((*endpoint).msg).state }
}

/// The position of the link's peer in the address vector.
///
/// # Safety
///
/// `link` has its hook on traffic.
#[inline]
pub(super) unsafe fn source_of(link: *mut sys::fid_ep) -> sys::fi_addr_t {
    // SAFETY: the caller's promise, and rxm keeps the record until it has closed the link.
    unsafe {
        let last = traffic_of(link).last_source.get();
        last.unwrap_or_else(|| (*Record::of(link.cast())).id_and_source().1)
    }
}

/// Whether rxm takes the link to be closed.
///
/// # Safety
///
/// `link` has its hook on traffic.
pub(super) unsafe fn is_closed(link: *mut sys::fid_ep) -> bool {
    // SAFETY: the caller's promise.
    unsafe { traffic_of(link) }.last_source.get().is_some()
}

/// Shuts the link down if `failed` is one of its own receives, so that rxm hears of its end.
///
/// # Safety
///
/// `link` has its hook on traffic.
pub(super) unsafe fn shut_down_if_its(link: *mut sys::fid_ep, failed: Landing) {
    // SAFETY: the caller's promise. Buffers go from link to link, so the record says whose this one is now.
    unsafe {
        let traffic = traffic_of(link);
        if traffic.last_source.get().is_none()
            && traffic.landings.borrow().contains(&failed)
            && failed.pointer_to(Record::of(link.cast())).is_some()
            && !traffic.is_shut_down.replace(true)
        {
            sys::fi_shutdown(link, 0);
        }
    }
}

/// Holds the link's sender back, and says whether that is new.
///
/// # Safety
///
/// `link` has its hook on traffic.
pub(super) unsafe fn pause(link: *mut sys::fid_ep) -> bool {
    // SAFETY: the caller's promise.
    let traffic = unsafe { traffic_of(link) };
    let mut pause = traffic.pause.borrow_mut();
    if pause.is_some() || traffic.last_source.get().is_some() {
        return false;
    }
    let socket = Sockets::with_current(|sockets| {
        // SAFETY: the lock, and the link is open.
        unsafe { sockets.of_connection(link) }.inspect(|&fd| sockets.set_paused(fd, true))
    });
    *pause = Some((socket.flatten()).map_or(Pause::Receives(Vec::new()), Pause::Socket));
    true
}

/// # Safety
///
/// `link` has its hook on traffic.
pub(super) unsafe fn resume(link: *mut sys::fid_ep) {
    // SAFETY: the caller's promise. rxm takes each of these receives to be posted already.
    unsafe {
        match traffic_of(link).pause.take() {
            Some(Pause::Socket(fd)) => _ = Sockets::with_current(|all| all.set_paused(fd, false)),
            Some(Pause::Receives(withheld)) => {
                for Receive(packet, len, descriptor, source, context) in withheld {
                    receive(link, packet, len, descriptor, source, context);
                }
            }
            None => {}
        }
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
        let hook = TrafficHook::of((*receiver).msg);
        let landing = Landing {
            words: context.cast(),
            packet: packet.cast(),
        };
        landing.clear();
        hook.state.landings.borrow_mut().insert(landing);
        (hook.state.watch.packet_offset).set(packet.addr() - context.addr());
        if let Some(Pause::Receives(withheld)) = &mut *hook.state.pause.borrow_mut() {
            withheld.push(Receive(packet, len, descriptor, source, context));
            return 0;
        }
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
        note_send(link, packet, context, move |table| {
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
        note_send(link, packet, std::ptr::null_mut(), move |table| {
            Some(table.inject?(link, packet, len, peer))
        })
    }
}

/// # Safety
///
/// rxm is sending `packet` on `link`, and `post` passes it on to the core.
#[inline(always)]
unsafe fn note_send(
    link: *mut sys::fid_ep,
    packet: *const c_void,
    context: *mut c_void,
    post: impl Fn(&sys::fi_ops_msg) -> Option<isize> + 'static,
) -> isize {
    // SAFETY: the caller's promise. The core calls no hook from within a send.
    unsafe {
        let hook = TrafficHook::of((*link).msg);
        let post = move || post(hook.original()).unwrap_or(NOT_THERE as isize);
        let Some(ledger) = &mut *hook.state.ledger.borrow_mut() else {
            return post();
        };
        let offer = Offer::around(packet);
        let returned = ledger.fetches.send(context, post);
        if let Some(offer) = offer {
            (ledger.offers).note(offer, (returned == 0).then_some(link.cast()));
        }
        returned
    }
}

/// rxm makes this call only to fetch a large message.
unsafe extern "C" fn fetch(
    link: *mut sys::fid_ep,
    ranges: *const sys::iovec,
    descriptors: *mut *mut c_void,
    count: usize,
    peer: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule. The context is the receive buffer that holds the offer.
    unsafe {
        let read = FetchHook::of((*link).rma).original().readv;
        // Copied, because the read may have to be made later.
        let ranges = SmallVec::<[_; 4]>::from_slice(slice::from_raw_parts(ranges, count));
        let descriptors = SmallVec::<[_; 4]>::from_slice(slice::from_raw_parts(descriptors, count));
        let post = move || {
            let (ranges, descriptors) = (ranges.as_ptr(), descriptors.as_ptr().cast_mut());
            read.map_or(NOT_THERE as isize, |read| {
                read(
                    link,
                    ranges,
                    descriptors,
                    count,
                    peer,
                    address,
                    key,
                    context,
                )
            })
        };
        let Traffic { watch, ledger, .. } = traffic_of(link);
        let Some(ledger) = &mut *ledger.borrow_mut() else {
            return post();
        };
        let buffer = (context, watch.packet_offset.get());
        (ledger.fetches).read((link, source_of(link)), buffer, post);
        0
    }
}

unsafe extern "C" fn close_link(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule. rxm reads the queue after it closes a link that has started.
    unsafe {
        let (record, traffic) = (Record::of(fid), traffic_of(fid.cast()));
        traffic.last_source.set(Some(source_of(fid.cast())));
        // Receives that were withheld go back to rxm as the core cancels them.
        resume(fid.cast());
        let link = LinkHook::remove(&raw mut (*fid).ops);
        // One that failed to start has nothing in the queue, and rxm will not read it.
        let has_started = (*record).has_started() && (*record).link == fid.cast();
        let Some(queue) = link.queue.get().filter(|_| has_started) else {
            return close_now(fid);
        };
        // Or it could complete more between the last read and the closing.
        if traffic.watch.is_hardware {
            sys::fi_shutdown(fid.cast(), 0);
        }
        let landings = link.landings.into_inner();
        Ending { fid, landings }.begin(queue);
        0
    }
}

/// # Safety
///
/// `link` has only its hooks on traffic and on fetches left.
pub(super) unsafe fn close_now(link: *mut sys::fid) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = link.cast::<sys::fid_ep>();
        let traffic = traffic_of(endpoint);
        if let Some(ledger) = &mut *traffic.ledger.borrow_mut() {
            ledger.remove_link(traffic.id, endpoint);
        }
        TrafficHook::remove(&raw mut (*endpoint).msg);
        FetchHook::remove(&raw mut (*endpoint).rma);
        sys::fi_close(link)
    }
}
