//! The hooks on the core's domain, and on the MSG endpoint that rxm opens there for each connection.
//!
//! # Safety
//!
//! Each function is installed only in a hook of the type that it assumes, and rxm calls it as
//! libfabric's manual requires.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::{ptr, slice};

use fabric_sys as sys;
use fnv::FnvHashSet;
use smallvec::SmallVec;

use super::Endpoints;
use super::endpoint::{Endpoint, State};
use super::hook::{Hook, before_close};
use super::msg_cq::{self, MsgCq};
use super::structures::{self, RxmConn, RxmPkt, RxmRxBuf, RxmTxBuf};
use crate::provider::workarounds::tcp::Sockets;

type DomainHook = Hook<sys::fi_ops_domain, Endpoints>;
type MsgHook = Hook<sys::fi_ops_msg, Rc<MsgEp>>;
type FidHook = Hook<sys::fi_ops, ()>;
type RmaHook = Hook<sys::fi_ops_rma, ()>;

/// A MSG endpoint, or the receive context that an endpoint's connections share, which has only `rx_bufs`.
#[derive(Default)]
pub(super) struct MsgEp {
    pub(super) fid: *mut sys::fid_ep,
    conn: *mut RxmConn,
    pub(super) conn_id: usize,
    endpoint: Rc<Endpoint>,
    cq: Cell<Option<*const MsgCq>>,
    srx: RefCell<Option<Rc<Self>>>,
    /// Every buffer that was ever posted to it.
    rx_bufs: RefCell<FnvHashSet<RxmRxBuf>>,
    /// Set once rxm has closed it, and may have freed `conn`.
    last_source: Cell<Option<sys::fi_addr_t>>,
    pause: RefCell<Option<Pause>>,
    is_shut_down: Cell<bool>,
}

/// How a sender is paused.
enum Pause {
    /// On tcp, connections share their receives, so this one is not read.
    Socket(RawFd),
    /// Elsewhere its own receives are not posted, and run out. Each has its length and descriptor.
    ReceiveBuffers(Vec<(RxmRxBuf, usize, *mut c_void)>),
}

const NOT_THERE: c_int = -(sys::FI_ENOSYS as c_int);

impl MsgEp {
    /// # Safety
    ///
    /// `fid` stays open and hooked, and `conn` stays valid, until it is marked as closed.
    pub(super) unsafe fn new(
        fid: *mut sys::fid_ep,
        conn: *mut RxmConn,
        endpoint: Rc<Endpoint>,
    ) -> Rc<Self> {
        Rc::new(Self {
            fid,
            conn,
            // SAFETY: the caller's promise; a connection keeps its peer alive.
            conn_id: unsafe { (*(*conn).peer).index } as usize,
            endpoint,
            ..Default::default()
        })
    }

    /// The position of its peer in the address vector.
    #[inline]
    pub(super) fn source(&self) -> sys::fi_addr_t {
        // SAFETY: it is not marked as closed.
        (self.last_source.get()).unwrap_or_else(|| unsafe { (*(*self.conn).peer).fi_addr })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.last_source.get().is_some()
    }

    pub(super) fn mark_as_closed(&self) {
        // Receives that were withheld go back to rxm as the core cancels them.
        self.resume();
        self.last_source.set(Some(self.source()));
    }

    /// After a refused transfer, 1.17's verbs flushes a connection's receives but leaves it connected, and
    /// rxm would never make another. So this shuts it down if `failed` is one of its own.
    pub(super) fn shut_down_if_owner(&self, failed: RxmRxBuf) {
        // SAFETY: it is not marked as closed. Buffers change hands, so the pointer says whose this one is now.
        unsafe {
            if !self.is_closed()
                && self.rx_bufs.borrow().contains(&failed)
                && failed.pointer_to(self.conn).is_some()
                && !self.is_shut_down.replace(true)
            {
                sys::fi_shutdown(self.fid, 0);
            }
        }
    }

    /// # Safety
    ///
    /// If `buf` is one of rxm's buffers, rxm still has it.
    pub(super) unsafe fn was_last_to_post(&self, buf: RxmRxBuf) -> bool {
        // SAFETY: the caller's promise. Buffers change hands, and each points to the endpoint that has it now.
        self.rx_bufs.borrow().contains(&buf) && unsafe { buf.pointer_to(self.fid) }.is_some()
    }

    /// Pauses the sender, and says whether that is new.
    pub(super) fn pause(&self) -> bool {
        let mut pause = self.pause.borrow_mut();
        if pause.is_some() || self.is_closed() {
            return false;
        }
        let socket = Sockets::with_current(|sockets| {
            // SAFETY: the lock, and it is not marked as closed.
            unsafe { sockets.of_connection(self.fid) }.inspect(|&fd| sockets.set_paused(fd, true))
        });
        *pause = Some((socket.flatten()).map_or(Pause::ReceiveBuffers(Vec::new()), Pause::Socket));
        true
    }

    pub(super) fn resume(&self) {
        match self.pause.take() {
            Some(Pause::Socket(fd)) => _ = Sockets::with_current(|all| all.set_paused(fd, false)),
            Some(Pause::ReceiveBuffers(withheld)) => {
                for (buf, len, desc) in withheld {
                    // SAFETY: only an open one is paused. rxm takes each of these to be posted already.
                    unsafe {
                        recv(
                            self.fid,
                            buf.pkt().cast(),
                            len,
                            desc,
                            sys::FI_ADDR_UNSPEC,
                            buf.0,
                        )
                    };
                }
            }
            None => {}
        }
    }

    /// # Safety
    ///
    /// It is marked as closed, and this has not been called before.
    pub(super) unsafe fn close_now(self: Rc<Self>) -> c_int {
        // SAFETY: the caller's promise. Connections come from a pool that outlives their MSG endpoints. If an
        // error cut rxm's loop short, this one has been freed, and no longer names its MSG endpoint.
        unsafe {
            let may_have_messages = self.is_current() && (*self.conn).state != RxmConn::CONNECTING;
            MsgHook::remove(&raw mut (*self.fid).msg);
            RmaHook::remove(&raw mut (*self.fid).rma);
            let returned = sys::fi_close(self.fid.cast());
            self.endpoint.with(|state| {
                state.note_closed(&self);
                if may_have_messages {
                    let srx = self.srx.borrow();
                    let bufs = srx.as_ref().unwrap_or(&self).rx_bufs.borrow();
                    state.tombstones.replace(self.conn, bufs.iter().copied());
                }
            });
            returned
        }
    }

    /// Whether its connection has begun a handshake on it, and has not been freed.
    ///
    /// # Safety
    ///
    /// It is open.
    unsafe fn is_current(&self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (*self.conn).msg_ep == self.fid && (*self.conn).state != RxmConn::IDLE }
    }
}

/// Hooks whatever rxm opens on the core's domain.
///
/// # Safety
///
/// `domain` is open and has no hook.
pub(super) unsafe fn hook_domain(domain: *mut sys::fid_domain, endpoints: Endpoints) {
    // SAFETY: the caller's promise, and the hook is removed before the domain closes.
    unsafe {
        DomainHook::install(&raw mut (*domain).ops, endpoints, |table| {
            table.endpoint = Some(open);
            table.srx_ctx = Some(open_srx);
        });
        before_close(domain, |own| _ = DomainHook::remove(&raw mut (*own).ops));
    }
}

unsafe extern "C" fn open_srx(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_rx_attr,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the module's rule, and the hook is removed before the context closes.
    unsafe {
        let open = DomainHook::of((*domain).ops).original().srx_ctx;
        let returned = open.map_or(NOT_THERE, |open| open(domain, attributes, out, context));
        if returned == 0 {
            let edit = |table: &mut sys::fi_ops_msg| table.recv = Some(recv);
            MsgHook::install(&raw mut (**out).msg, Rc::default(), edit);
            before_close(*out, |srx| _ = MsgHook::remove(&raw mut (*srx).msg));
        }
        returned
    }
}

unsafe extern "C" fn open(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the module's rule. `conn` is followed only once it is verified, and `close` removes the hooks.
    unsafe {
        let (hook, conn) = (DomainHook::of((*domain).ops), context.cast::<RxmConn>());
        let is_known = RxmConn::verify(conn, (*info).dest_addr) && structures::are_usable();
        let open = hook.original().endpoint;
        let returned = open.map_or(NOT_THERE, |open| open(domain, info, out, context));
        if returned != 0 || !is_known {
            return returned;
        }
        // One that was made through the raw handles is not listed.
        let Some(endpoint) = hook.state.borrow().get(&(*conn).ep).cloned() else {
            return 0;
        };
        let (fid, msg_ep) = (*out, MsgEp::new(*out, conn, endpoint));
        msg_ep.endpoint.with(|state| state.note_opened(&msg_ep));
        MsgHook::install(&raw mut (*fid).msg, msg_ep, |table| {
            table.recv = Some(recv);
            table.send = Some(send);
            table.inject = Some(inject);
        });
        RmaHook::install(&raw mut (*fid).rma, (), |table| table.readv = Some(readv));
        FidHook::install(&raw mut (*fid).fid.ops, (), |table| {
            table.bind = Some(bind);
            table.close = Some(close);
        });
        0
    }
}

unsafe extern "C" fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
    // SAFETY: the module's rule. rxm opens its shared context on the hooked domain.
    unsafe {
        let state_of = |fid: *mut sys::fid| &MsgHook::of((*fid.cast::<sys::fid_ep>()).msg).state;
        let own = state_of(fid);
        match (*other).fclass as u32 {
            sys::FI_CLASS_CQ => own.cq.set(Some(msg_cq::hook(other.cast(), &own.endpoint))),
            sys::FI_CLASS_SRX_CTX => *own.srx.borrow_mut() = Some(Rc::clone(state_of(other))),
            _ => {}
        }
        let bind = FidHook::of((*fid).ops).original().bind;
        bind.map_or(NOT_THERE, |bind| bind(fid, other, flags))
    }
}

unsafe extern "C" fn recv(
    ep: *mut sys::fid_ep,
    pkt: *mut c_void,
    len: usize,
    desc: *mut c_void,
    source: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule. The packet is the core's to write from now on, and has room for a header.
    unsafe {
        let (hook, buf) = (MsgHook::of((*ep).msg), RxmRxBuf(context));
        if buf.verify(pkt, len) && structures::are_usable() {
            // Or what it last held could be taken for an unexpected message.
            (*buf.pkt()).conn_id = u64::MAX;
            hook.state.rx_bufs.borrow_mut().insert(buf);
            if let Some(Pause::ReceiveBuffers(withheld)) = &mut *hook.state.pause.borrow_mut() {
                withheld.push((buf, len, desc));
                return 0;
            }
        }
        (hook.original().recv).map_or(NOT_THERE as isize, |recv| {
            recv(ep, pkt, len, desc, source, context)
        })
    }
}

unsafe extern "C" fn send(
    ep: *mut sys::fid_ep,
    pkt: *const c_void,
    len: usize,
    desc: *mut c_void,
    peer: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        note_send(ep, pkt.cast(), context, move |table| {
            Some(table.send?(ep, pkt, len, desc, peer, context))
        })
    }
}

unsafe extern "C" fn inject(
    ep: *mut sys::fid_ep,
    pkt: *const c_void,
    len: usize,
    peer: sys::fi_addr_t,
) -> isize {
    // SAFETY: the module's rule.
    unsafe {
        note_send(ep, pkt.cast(), ptr::null_mut(), move |table| {
            Some(table.inject?(ep, pkt, len, peer))
        })
    }
}

/// # Safety
///
/// rxm is sending `pkt` on `ep`, and `post` passes it on to the core.
#[inline(always)]
unsafe fn note_send(
    ep: *mut sys::fid_ep,
    pkt: *const RxmPkt,
    context: *mut c_void,
    post: impl Fn(&sys::fi_ops_msg) -> Option<isize> + Copy + 'static,
) -> isize {
    // SAFETY: the caller's promise. The core calls no hook from within a send.
    unsafe {
        let hook = MsgHook::of((*ep).msg);
        let post = move || post(hook.original()).unwrap_or(NOT_THERE as isize);
        RxmPkt::verify(pkt);
        let returned = hook.state.endpoint.with(|state| {
            let request = RxmTxBuf::around(pkt, context, state.requests.have_mrs);
            let returned = state.reads.send(context, post);
            if let Some(buf) = request {
                state.requests.note(buf, (returned == 0).then_some(ep));
            }
            returned
        });
        returned.unwrap_or_else(post)
    }
}

/// rxm makes this call only to read a large message.
unsafe extern "C" fn readv(
    ep: *mut sys::fid_ep,
    iov: *const sys::iovec,
    desc: *mut *mut c_void,
    count: usize,
    peer: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the module's rule. The context is used only if it is a receive buffer, which holds the request.
    unsafe {
        let readv = RmaHook::of((*ep).rma).original().readv;
        // Copied, because the read may have to be made later.
        let iov = SmallVec::<[_; 4]>::from_slice(slice::from_raw_parts(iov, count));
        let desc = SmallVec::<[_; 4]>::from_slice(slice::from_raw_parts(desc, count));
        let post = move || {
            let (iov, desc) = (iov.as_ptr(), desc.as_ptr().cast_mut());
            readv.map_or(NOT_THERE as isize, |readv| {
                readv(ep, iov, desc, count, peer, address, key, context)
            })
        };
        let (own, buf) = (&MsgHook::of((*ep).msg).state, RxmRxBuf(context));
        let is_rx_buf = (own.srx.borrow().as_ref().unwrap_or(own).rx_bufs.borrow()).contains(&buf);
        let read = |state: &mut State| state.reads.read(own, buf, Box::new(post.clone()));
        match is_rx_buf && own.endpoint.with(read).is_some() {
            true => 0,
            false => post(),
        }
    }
}

unsafe extern "C" fn close(fid: *mut sys::fid) -> c_int {
    // SAFETY: the module's rule. The queue outlives the MSG endpoints that are bound to it.
    unsafe {
        let own = Rc::clone(&MsgHook::of((*fid.cast::<sys::fid_ep>()).msg).state);
        own.mark_as_closed();
        FidHook::remove(&raw mut (*fid).ops);
        // One that failed to start has nothing in the queue, and rxm will not drain it.
        let Some(cq) = own.cq.get().filter(|_| own.is_current()) else {
            return own.close_now();
        };
        // Or it could complete more between the last read and the closing.
        if own.endpoint.is_hardware {
            sys::fi_shutdown(own.fid, 0);
        }
        (*cq).deferred_closes.borrow_mut().push(own);
        0
    }
}
