//! Memory regions: keys, descriptors, and the addressing that the real provider lacks.
//!
//! The real provider takes offsets and serves a key on every endpoint of its domain. The initiator
//! may be in another process, so what it needs to bridge that travels in the key:
//!
//! - For `FI_MR_VIRT_ADDR`, a key's low bits are those of the region's address. The initiator
//!   subtracts them, and any address outside the region gives an offset that the target refuses.
//! - For `FI_MR_ENDPOINT`, the real key is the key XOR the port of the bound endpoint. The
//!   initiator applies its peer's port, so the key is wrong at any other endpoint.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;

use fabric_sys::*;

use crate::domain::Domain;
use crate::object::{Id, Object, header};
use crate::request::{Buffer, Request};
use crate::{address, error};

/// Enough for regions of a terabyte, which leaves 24 bits for a serial number.
const ADDRESS_BITS: u32 = 40;
const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;
/// Set in the addresses of a device.
const DEVICE_BIT: usize = 1 << 55;
const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

pub(crate) struct Region {
    start: *const c_void,
    len: usize,
    access: u64,
    key: u64,
    pub(crate) endpoint: Option<Id>,
    /// Null unless peers can reach the region: the real providers need no local registration.
    real: *mut fid_mr,
}

impl Region {
    fn range(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// # Safety
    ///
    /// `domain` must be an open real domain.
    unsafe fn expose(&mut self, domain: *mut fid_domain, real_key: u64) -> c_int {
        let (access, none) = (self.access & REMOTE, ptr::null_mut());
        if access == 0 {
            return 0;
        }
        // SAFETY: the caller's contract, and the application asked to expose this memory.
        unsafe {
            fi_mr_reg(
                domain,
                on_host(self.start.cast_mut()),
                self.len,
                access,
                0,
                real_key,
                0,
                &mut self.real,
                none,
            )
        }
    }
}

impl Domain {
    /// Demands the descriptor that `FI_MR_LOCAL` requires. One given unasked must be right too.
    pub(crate) fn check_descriptor(&self, buffer: &Buffer, access: u64) {
        let Buffer { start, len, desc } = *buffer;
        if len == 0
            || (desc.is_null() && !self.profile.has_mr_mode(FI_MR_LOCAL) && !is_on_device(start))
        {
            return;
        }
        let Some(region) = self.regions.get(&desc.addr()) else {
            crate::breach(format_args!(
                "FI_MR_LOCAL: descriptor {desc:p} names no open region of this domain"
            ))
        };
        let range = region.range();
        demand!(
            range.contains(&start.addr()) && len <= range.end - start.addr(),
            "FI_MR_LOCAL: {len} bytes at {start:p} are outside their region, {range:#x?}"
        );
        demand!(
            region.access & access == access,
            "FI_MR_LOCAL: buffer {start:p} needs access {access:#x}, and its region has {:#x}",
            region.access
        );
    }

    /// Rewrites a request's remote addresses and keys into the real provider's.
    ///
    /// # Safety
    ///
    /// `addresses` must be an open real address vector that holds the request's peer.
    pub(crate) unsafe fn translate_targets(&self, request: &mut Request, addresses: *mut fid_av) {
        for target in &mut request.targets {
            demand!(
                target.key != FI_KEY_NOTAVAIL,
                "the key is FI_KEY_NOTAVAIL: its region was not enabled"
            );
            if self.profile.has_mr_mode(FI_MR_VIRT_ADDR) {
                target.addr = target.addr.wrapping_sub(target.key) & ADDRESS_MASK;
            }
            if self.profile.has_mr_mode(FI_MR_ENDPOINT) {
                // SAFETY: the caller's contract.
                target.key ^= u64::from(unsafe { address::port_of_peer(addresses, request.peer) });
            }
        }
    }
}

pub(crate) unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: rules 1 and 2. Every version has these fields, and a dma-buf is not read as an iovec.
    unsafe {
        let (iface, parts) = ((*attr).iface, (*attr).iov_count);
        demand!(
            parts == 1,
            "a region has {parts} parts, and mr_iov_limit is 1"
        );
        let (has_hmem, api_version, profile) = {
            let parent = Object::<fid_domain>::of(domain).lock();
            (parent.has_hmem, parent.api_version, parent.profile)
        };
        demand!(
            has_hmem || iface == FI_HMEM_SYSTEM,
            "device memory needs FI_HMEM"
        );
        if ![FI_HMEM_SYSTEM, FI_HMEM_CUDA, FI_HMEM_ZE].contains(&iface) {
            return error(FI_ENOSYS);
        }
        let (start, len) = if flags & FI_MR_DMABUF == 0 {
            let range = *(*attr).__bindgen_anon_1.mr_iov;
            (range.iov_base, range.iov_len)
        } else {
            demand!(
                api_version >= version(1, 20),
                "FI_MR_DMABUF needs API version 1.20"
            );
            demand!(
                profile.takes_dma_buf,
                "{} reads a dma-buf as an address",
                profile.name
            );
            let exported = *(*attr).__bindgen_anon_1.dmabuf;
            demand!(
                libc::fcntl(exported.fd, libc::F_GETFD) >= 0,
                "the dma-buf is not open"
            );
            let offset = exported.offset as usize;
            (exported.base_addr.wrapping_byte_add(offset), exported.len)
        };
        demand!(
            is_on_device(start) == (iface != FI_HMEM_SYSTEM),
            "{start:p} is not memory of interface {iface}"
        );
        let (access, offset, context) = ((*attr).access, (*attr).offset, (*attr).context);
        open(
            domain,
            (start, len),
            access,
            offset,
            flags & !FI_MR_DMABUF,
            out,
            context,
        )
    }
}

pub(crate) unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    _requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    demand!(
        !is_on_device(start.cast_mut()),
        "fi_mr_reg takes no device memory"
    );
    // SAFETY: rules 1 and 2.
    unsafe {
        open(
            domain,
            (start.cast_mut(), len),
            access,
            offset,
            flags,
            out,
            context,
        )
    }
}

unsafe fn open(
    domain: *mut fid,
    (start, len): (*mut c_void, usize),
    access: u64,
    offset: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rule 2.
    let parent = unsafe { Object::<fid_domain>::of(domain) };
    let mut domain = parent.lock();
    if flags & !domain.profile.mr_flags != 0 {
        return error(FI_EBADFLAGS);
    }
    demand!(offset == 0, "a region's offset is reserved and must be 0");
    demand!(
        is_mapped(on_host(start), len),
        "FI_MR_ALLOCATED: {len} bytes at {start:p} are not all mapped"
    );

    // The serial number is never all zeros, like rxm's own keys, or all ones, like no key.
    let serial = 1 + domain.registrations % ((u64::MAX >> ADDRESS_BITS) - 1);
    domain.registrations += 1;
    let key = serial << ADDRESS_BITS | start.addr() as u64 & ADDRESS_MASK;
    let mut region = Region {
        start,
        len,
        access,
        key,
        endpoint: None,
        real: ptr::null_mut(),
    };
    let mut face = fid_mr {
        fid: header(
            FI_CLASS_MR,
            context,
            table!(fi_ops {
                close,
                bind,
                control
            }),
        ),
        mem_desc: ptr::null_mut(),
        key: FI_KEY_NOTAVAIL,
    };
    if !domain.profile.has_mr_mode(FI_MR_ENDPOINT) {
        // SAFETY: rule 3.
        match unsafe { region.expose(domain.real, key) } {
            0 => face.key = key,
            status => return status,
        }
    }
    let (face, id) = Object::open(face, ptr::null_mut(), &parent.domain);
    domain.regions.insert(id, region);
    // SAFETY: nobody else has the face yet, and rule 1.
    unsafe {
        (*face).mem_desc = ptr::without_provenance_mut(id);
        *out = face;
    }
    0
}

pub(crate) fn is_on_device(address: *mut c_void) -> bool {
    address.addr() & DEVICE_BIT != 0
}

pub(crate) fn on_host(address: *mut c_void) -> *mut c_void {
    address.map_addr(|address| address & !DEVICE_BIT)
}

fn is_mapped(start: *const c_void, len: usize) -> bool {
    // SAFETY: neither call touches memory; `msync` only fails if part of the range is not mapped.
    unsafe {
        let lead = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = start.wrapping_byte_sub(lead).cast_mut();
        len == 0 || libc::msync(page, lead + len, libc::MS_ASYNC) == 0
    }
}

unsafe extern "C" fn bind(this: *mut fid, other: *mut fid, _flags: u64) -> c_int {
    // SAFETY: rules 1 and 2; the class shows that `other` is an endpoint.
    let (this, endpoint) = unsafe {
        if (*other).fclass != FI_CLASS_EP as usize {
            return error(FI_ENOSYS);
        }
        (Object::<fid_mr>::of(this), Object::<fid_ep>::of(other).id)
    };
    let mut domain = this.lock();
    if !domain.profile.has_mr_mode(FI_MR_ENDPOINT) {
        return error(FI_ENOSYS);
    }
    demand!(
        domain
            .endpoints
            .get(&endpoint)
            .is_some_and(|endpoint| endpoint.enabled),
        "FI_MR_ENDPOINT: a region binds only to an enabled endpoint of its domain"
    );
    let region = domain.regions.get_mut(&this.id).expect("it is open");
    demand!(
        region.endpoint.replace(endpoint).is_none(),
        "FI_MR_ENDPOINT: a region is bound twice"
    );
    0
}

unsafe extern "C" fn control(face: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    // SAFETY: rules 2 and 3. The face is written only after the last use of `this`.
    unsafe {
        let this = Object::<fid_mr>::of(face);
        let mut guard = this.lock();
        let domain = &mut *guard;
        if command != FI_ENABLE as c_int || !domain.profile.has_mr_mode(FI_MR_ENDPOINT) {
            return error(FI_ENOSYS);
        }
        let region = domain.regions.get_mut(&this.id).expect("it is open");
        let Some(endpoint) = region.endpoint else {
            crate::breach(format_args!(
                "FI_MR_ENDPOINT: a region is enabled before it is bound"
            ))
        };
        if this.face.key != FI_KEY_NOTAVAIL {
            return 0;
        }
        let port =
            address::port(|name, len| fi_getname(domain.endpoints[&endpoint].real, name, len));
        let key = region.key;
        let status = region.expose(domain.real, key ^ u64::from(port));
        drop(guard);
        if status == 0 {
            (*face.cast::<fid_mr>()).key = key;
        }
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        Object::<fid_mr>::close(this, |this, domain| {
            let real = domain.regions[&this.id].real;
            let status = if real.is_null() || crate::schedule::has_fault("keep-keys") {
                0
            } else {
                fi_close(real.cast())
            };
            if status == 0 {
                domain.regions.remove(&this.id);
            }
            status
        })
    }
}
