//! Address vectors. Addresses are the real provider's socket addresses.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use crate::object::{Object, forward, header};
use crate::transfer::items;

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        let parent = Object::<fid_domain>::of(domain);
        let mut real = ptr::null_mut();
        let status = fi_av_open(parent.lock().real, attr, &mut real, context);
        if status == 0 {
            let face = fid_av {
                fid: header(FI_CLASS_AV, context, table!(fi_ops { close })),
                ops: table!(fi_ops_av { insert, remove }),
            };
            *out = Object::open(face, real, &parent.domain).0;
        }
        status
    }
}

/// The port of the socket address that `get` writes, which tells a host's endpoints apart.
pub(crate) fn port(get: impl FnOnce(*mut c_void, *mut usize) -> c_int) -> u16 {
    let mut address = [0_u16; size_of::<libc::sockaddr_storage>() / 2];
    let mut len = size_of_val(&address);
    let status = get(address.as_mut_ptr().cast(), &mut len);
    demand!(
        status == 0,
        "an endpoint or a peer has no address ({status})"
    );
    // It follows the family in IPv4 and IPv6 alike.
    u16::from_be(address[1])
}

/// # Safety
///
/// `real` must be an open real address vector that holds `peer`.
pub(crate) unsafe fn port_of_peer(real: *mut fid_av, peer: fi_addr_t) -> u16 {
    // SAFETY: the caller's contract, and `port` gives a buffer with its length.
    port(|address, len| unsafe {
        (*(*real).ops).lookup.expect("every provider has it")(real, peer, address, len)
    })
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe { Object::<fid_av>::close(this, |this, _| fi_close(this.real.cast())) }
}

unsafe extern "C" fn remove(
    this: *mut fid_av,
    peers: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        let this = Object::<fid_av>::of(this);
        let mut domain = this.lock();
        let removed: HashSet<_> = items(peers, count).iter().copied().collect();
        let mut users = Vec::new();
        for (&id, endpoint) in &mut domain.endpoints {
            if endpoint.addresses == this.real {
                users.push(id);
                for peer in &removed {
                    endpoint.reached.remove(peer);
                }
            }
        }
        domain.settle(|endpoint, peer| users.contains(&endpoint) && removed.contains(&peer));
        fi_av_remove(this.real, peers, count, flags)
    }
}

forward! { fid_av:
    insert(
        fid_av, addresses: *const c_void, count: usize, peers: *mut fi_addr_t, flags: u64,
        context: *mut c_void
    ) -> c_int = fi_av_insert;
}
