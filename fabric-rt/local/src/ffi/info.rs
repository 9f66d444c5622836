//! What the provider offers, and whether that meets an application's hints.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use fabric_sys::*;

use super::request::MAX_PARTS;
use super::{array, code};
use crate::domain::MAX_RECEIVES;
use crate::error::{Error, Result};
use crate::link::{MAX_INJECT, MAX_OPERATIONS};
use crate::name::Name;

pub(super) const NAME: &CStr = c"local";
pub(super) const PROVIDER_VERSION: u32 = version(1, 0);

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const RMA_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const TRANSMIT_CAPS: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
const RECEIVE_CAPS: u64 = KINDS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_MULTI_RECV
    | FI_SOURCE
    | FI_DIRECTED_RECV
    | FI_RMA_EVENT;
const CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | FI_LOCAL_COMM;
/// A read is served bit by bit, and a large message only once it has a receive, so later writes can pass both.
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_SAW
    | FI_ORDER_WAW
    | FI_ORDER_RAW
    | FI_ORDER_RMA_WAW
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_ATOMIC_WAW
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_WAR;
const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
const NO_DATA: Error = Error(libc::ENODATA);

/// `fi_getinfo` without libfabric, which would otherwise check and fill in the provider's name.
pub(super) unsafe extern "C" fn get_named(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: rule 1, and what `get` writes is whole.
    unsafe {
        let wanted = hints.as_ref().and_then(|hints| hints.fabric_attr.as_ref());
        if wanted.is_some_and(|fabric| !is_our_name(fabric.prov_name)) {
            return code(Err(NO_DATA));
        }
        let returned = get(api_version, node, service, flags, hints, out);
        if returned == 0 {
            let fabric = &mut *(**out).fabric_attr;
            (fabric.prov_name, fabric.api_version) = (copy_text(NAME.as_ptr()), api_version);
        }
        returned
    }
}

pub(super) unsafe extern "C" fn get(
    _: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: rule 1. The offer's pointers are to locals that outlive its copying.
    let offer = || unsafe {
        let hints = hints.as_ref().copied().unwrap_or_default();
        let caps = grant(hints.caps)?;
        NO_DATA.unless([FI_FORMAT_UNSPEC, FI_ADDR_STR].contains(&hints.addr_format))?;
        let mut source = name_at(hints.src_addr, hints.src_addrlen).or(Err(NO_DATA))?;
        let mut destination = name_at(hints.dest_addr, hints.dest_addrlen).or(Err(NO_DATA))?;
        if let Some(name) = resolve(node, service)? {
            *if flags & FI_SOURCE != 0 {
                &mut source
            } else {
                &mut destination
            } = Some(name);
        }
        let [mut source, mut destination] = [source.or(Some(Name::any())), destination]
            .map(|name| name.map(|name| name.to_address()).unwrap_or_default());
        NO_DATA
            .unless((hints.fabric_attr.as_ref()).is_none_or(|fabric| is_our_name(fabric.name)))?;
        let start = |address: &mut Vec<u8>| match address.is_empty() {
            true => ptr::null_mut(),
            false => address.as_mut_ptr().cast(),
        };
        out.write(duplicate(&fi_info {
            caps,
            addr_format: FI_ADDR_STR,
            src_addrlen: source.len(),
            src_addr: start(&mut source),
            dest_addrlen: destination.len(),
            dest_addr: start(&mut destination),
            tx_attr: &mut transmit(caps, hints.tx_attr.as_ref().copied().unwrap_or_default())?,
            rx_attr: &mut receive(caps, hints.rx_attr.as_ref().copied().unwrap_or_default())?,
            ep_attr: &mut endpoint(hints.ep_attr.as_ref().copied().unwrap_or_default())?,
            domain_attr: &mut domain(read_domain(hints.domain_attr))?,
            fabric_attr: &mut fi_fabric_attr {
                name: NAME.as_ptr().cast_mut(),
                prov_version: PROVIDER_VERSION,
                ..Default::default()
            },
            ..Default::default()
        }));
        Ok(())
    };
    code(offer())
}

fn grant(wanted: u64) -> Result<u64> {
    NO_DATA.unless(wanted & !CAPS == 0)?;
    let mut caps = if wanted == 0 {
        CAPS
    } else {
        wanted | FI_LOCAL_COMM
    };
    if caps & KINDS == 0 {
        caps |= KINDS;
    }
    for (kinds, roles) in [
        (FI_MSG | FI_TAGGED, MESSAGE_ROLES),
        (FI_RMA | FI_ATOMIC, RMA_ROLES),
    ] {
        if caps & kinds != 0 && caps & roles == 0 {
            caps |= roles;
        }
    }
    Ok(caps)
}

fn transmit(caps: u64, wanted: fi_tx_attr) -> Result<fi_tx_attr> {
    let is_met = wanted.caps & !CAPS == 0
        && wanted.op_flags & !TRANSMIT_FLAGS == 0
        && wanted.msg_order & !ORDER == 0
        && wanted.comp_order == 0
        && wanted.inject_size <= MAX_INJECT
        && wanted.size <= MAX_OPERATIONS
        && wanted.iov_limit <= MAX_PARTS
        && wanted.rma_iov_limit <= 1;
    NO_DATA.unless(is_met)?;
    Ok(fi_tx_attr {
        caps: if wanted.caps == 0 {
            caps
        } else {
            grant(wanted.caps)? & caps
        } & TRANSMIT_CAPS,
        mode: 0,
        msg_order: ORDER,
        inject_size: MAX_INJECT,
        size: wanted.size.max(1024),
        iov_limit: MAX_PARTS,
        rma_iov_limit: 1,
        ..wanted
    })
}

fn receive(caps: u64, wanted: fi_rx_attr) -> Result<fi_rx_attr> {
    let is_met = wanted.caps & !CAPS == 0
        && wanted.op_flags & !(FI_COMPLETION | FI_MULTI_RECV) == 0
        && wanted.msg_order & !ORDER == 0
        && wanted.comp_order == 0
        && wanted.size <= MAX_RECEIVES
        && wanted.iov_limit <= MAX_PARTS;
    NO_DATA.unless(is_met)?;
    Ok(fi_rx_attr {
        caps: if wanted.caps == 0 {
            caps
        } else {
            grant(wanted.caps)? & caps
        } & RECEIVE_CAPS,
        mode: 0,
        msg_order: ORDER,
        size: wanted.size.max(4096),
        iov_limit: MAX_PARTS,
        ..wanted
    })
}

fn endpoint(wanted: fi_ep_attr) -> Result<fi_ep_attr> {
    const ANY_SIZE: usize = isize::MAX as usize;
    let is_met = [FI_EP_UNSPEC, FI_EP_RDM].contains(&wanted.type_)
        && wanted.protocol == FI_PROTO_UNSPEC
        && wanted.max_msg_size <= ANY_SIZE
        && wanted.max_order_war_size == 0
        && wanted.tx_ctx_cnt <= 1
        && wanted.rx_ctx_cnt <= 1
        && wanted.auth_key_size == 0;
    NO_DATA.unless(is_met)?;
    Ok(fi_ep_attr {
        type_: FI_EP_RDM,
        protocol_version: crate::socket::VERSION.into(),
        max_msg_size: ANY_SIZE,
        max_order_raw_size: ANY_SIZE,
        max_order_waw_size: ANY_SIZE,
        mem_tag_format: match wanted.mem_tag_format {
            0 => 0xaaaa_aaaa_aaaa_aaaa,
            format => format,
        },
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    })
}

/// # Safety
///
/// The name must be null or a C string.
unsafe fn domain(wanted: fi_domain_attr) -> Result<fi_domain_attr> {
    const MANY: usize = 1 << 16;
    // SAFETY: passed on from the caller.
    let is_met = unsafe { is_our_name(wanted.name) }
        && [FI_THREAD_UNSPEC, FI_THREAD_DOMAIN].contains(&wanted.threading)
        && wanted.data_progress != FI_PROGRESS_AUTO
        && wanted.mr_mode != FI_MR_BASIC as c_int
        && wanted.cq_data_size <= 8
        && wanted.mr_iov_limit <= 1
        && wanted.caps & !FI_LOCAL_COMM == 0
        && wanted.auth_key_size == 0;
    NO_DATA.unless(is_met)?;
    Ok(fi_domain_attr {
        name: NAME.as_ptr().cast_mut(),
        threading: FI_THREAD_DOMAIN,
        control_progress: wanted.control_progress.max(FI_PROGRESS_AUTO),
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        av_type: if wanted.av_type == FI_AV_UNSPEC {
            FI_AV_TABLE
        } else {
            wanted.av_type
        },
        mr_key_size: 8,
        cq_data_size: 8,
        cq_cnt: MANY,
        ep_cnt: MANY,
        tx_ctx_cnt: MANY,
        rx_ctx_cnt: MANY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: MANY,
        mr_iov_limit: 1,
        mr_cnt: MANY,
        caps: FI_LOCAL_COMM,
        ..Default::default()
    })
}

/// Copies the fields that every version of libfabric has.
unsafe fn read_domain(attributes: *const fi_domain_attr) -> fi_domain_attr {
    let mut copy = fi_domain_attr::default();
    if !attributes.is_null() {
        let len = std::mem::offset_of!(fi_domain_attr, max_ep_auth_key);
        // SAFETY: the caller passes a structure of some version.
        unsafe {
            (&raw mut copy)
                .cast::<u8>()
                .copy_from_nonoverlapping(attributes.cast(), len)
        };
    }
    copy
}

/// The name in an address of `len` bytes, unless that is null.
pub(super) unsafe fn name_at(address: *const c_void, len: usize) -> Result<Option<Name>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller passes that many bytes.
    let name = Name::from_address(unsafe { array(address.cast(), len) });
    name.map(Some).ok_or(Error::INVALID)
}

/// A node is an address or this host. On this host, a service is an endpoint's name.
pub(super) unsafe fn resolve(node: *const c_char, service: *const c_char) -> Result<Option<Name>> {
    // SAFETY: the caller passes null or C strings.
    let [node, service] =
        [node, service].map(|text| (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }));
    if let Some(name) = node.and_then(|node| Name::from_address(node.to_bytes())) {
        return Ok(Some(name));
    }
    let is_this_host = |node: &str| {
        node == "localhost"
            || node
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    };
    NO_DATA.unless(node.is_none_or(|node| node.to_str().is_ok_and(is_this_host)))?;
    (service.map(|service| Name::new(service.to_bytes()).ok_or(NO_DATA))).transpose()
}

/// Whether the text is null or our name.
pub(super) unsafe fn is_our_name(text: *const c_char) -> bool {
    // SAFETY: the caller passes null or a C string.
    text.is_null()
        || unsafe { CStr::from_ptr(text) }
            .to_bytes()
            .eq_ignore_ascii_case(NAME.to_bytes())
}

/// `fi_dupinfo`. libfabric's own `fi_freeinfo` and `fi_dupinfo` can take the copy too.
pub(super) unsafe extern "C" fn duplicate(info: *const fi_info) -> *mut fi_info {
    // SAFETY: the source is null or has the bindings' layout, with pointers that are null or valid.
    unsafe {
        let copy = copy_structure(info);
        let own = &mut *copy;
        (own.next, own.nic) = (ptr::null_mut(), ptr::null_mut());
        own.src_addr = copy_bytes(own.src_addr, own.src_addrlen);
        own.dest_addr = copy_bytes(own.dest_addr, own.dest_addrlen);
        own.tx_attr = copy_structure(own.tx_attr);
        own.rx_attr = copy_structure(own.rx_attr);
        own.ep_attr = copy_structure(own.ep_attr);
        own.domain_attr = copy_structure(own.domain_attr);
        own.fabric_attr = copy_structure(own.fabric_attr);
        let (endpoint, domain, fabric) = (
            &mut *own.ep_attr,
            &mut *own.domain_attr,
            &mut *own.fabric_attr,
        );
        endpoint.auth_key = copy_bytes(endpoint.auth_key, endpoint.auth_key_size);
        domain.auth_key = copy_bytes(domain.auth_key, domain.auth_key_size);
        domain.name = copy_text(domain.name);
        fabric.name = copy_text(fabric.name);
        fabric.prov_name = copy_text(fabric.prov_name);
        copy
    }
}

/// `fi_freeinfo`, for what [`duplicate`] made.
pub(super) unsafe extern "C" fn free(mut info: *mut fi_info) {
    // SAFETY: each part is null or from `malloc`, and the five structures are there.
    unsafe {
        while let Some(own) = info.as_ref().copied() {
            let (endpoint, domain, fabric) = (*own.ep_attr, *own.domain_attr, *own.fabric_attr);
            let parts: [*mut c_void; 13] = [
                endpoint.auth_key.cast(),
                domain.auth_key.cast(),
                domain.name.cast(),
                fabric.name.cast(),
                fabric.prov_name.cast(),
                own.src_addr,
                own.dest_addr,
                own.tx_attr.cast(),
                own.rx_attr.cast(),
                own.ep_attr.cast(),
                own.domain_attr.cast(),
                own.fabric_attr.cast(),
                info.cast(),
            ];
            parts.into_iter().for_each(|part| libc::free(part));
            info = own.next;
        }
    }
}

/// Zeros if the source is null. Zeros also follow it, for the fields that later versions of libfabric add.
unsafe fn copy_structure<T>(source: *const T) -> *mut T {
    let copy = allocate(size_of::<T>() + 256).cast::<T>();
    if !source.is_null() {
        // SAFETY: the caller passes a whole structure, and `calloc` aligns for any.
        unsafe { copy.copy_from_nonoverlapping(source, 1) };
    }
    copy
}

unsafe fn copy_bytes<T>(source: *const T, len: usize) -> *mut T {
    if source.is_null() {
        return ptr::null_mut();
    }
    let copy = allocate(len + 1);
    // SAFETY: the caller passes that many bytes.
    unsafe { copy.copy_from_nonoverlapping(source.cast(), len) };
    copy.cast()
}

unsafe fn copy_text(text: *const c_char) -> *mut c_char {
    // SAFETY: the caller passes null or a C string, and a copy ends with a zero.
    unsafe {
        copy_bytes(
            text,
            if text.is_null() {
                0
            } else {
                libc::strlen(text)
            },
        )
    }
}

/// Like Rust's own allocations, it aborts if there is no memory.
fn allocate(len: usize) -> *mut u8 {
    // SAFETY: the function takes any size.
    let start = unsafe { libc::calloc(1, len) };
    if start.is_null() {
        std::alloc::handle_alloc_error(std::alloc::Layout::new::<fi_info>());
    }
    start.cast()
}
