//! The calls that begin a connection, and that tell an endpoint's address.

use std::ffi::c_int;
use std::time::Duration;

use fabric_sys as sys;

use crate::base::address::{Address, MAX_ADDRESS_LEN};
use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::fid::Fid;

pub(crate) enum Opening<'a> {
    Connectionless,
    Connect {
        peer: &'a Address,
        data: &'a [u8],
        limit: Duration,
    },
    Accept {
        data: &'a [u8],
        limit: Duration,
    },
}

impl Opening<'_> {
    /// verbs finds a request invalid once its client has withdrawn it.
    pub(super) fn explain(&self, error: Error) -> Error {
        match (self, error.code()) {
            (Self::Accept { .. }, Some(libc::EINVAL)) => error
                .with_kind(ErrorKind::ConnectionLost)
                .with_hint("the client has probably left"),
            _ => error,
        }
    }
}

pub(super) fn begin_handshake(fid: &Fid<sys::fid_ep>, opening: &Opening<'_>) -> Result<()> {
    match *opening {
        Opening::Connect { peer, data, .. } => {
            check_handshake_data(fid, data)?;
            let (_, peer) = peer.to_native();
            let (peer, start) = (peer.as_ptr().cast(), data.as_ptr().cast());
            // SAFETY: the lock; the provider copies the address and the data, whose size it allows.
            check("fi_connect", unsafe {
                sys::fi_connect(fid.as_ptr(), peer, start, data.len())
            })
        }
        Opening::Accept { data, .. } => {
            check_handshake_data(fid, data)?;
            // SAFETY: as above.
            check("fi_accept", unsafe {
                sys::fi_accept(fid.as_ptr(), data.as_ptr().cast(), data.len())
            })
            .map_err(|error| opening.explain(error))
        }
        Opening::Connectionless => Ok(()),
    }
}

/// Providers copy this data into fixed buffers, and not all of them check its size.
pub(super) fn check_handshake_data<T>(endpoint: &Fid<T>, data: &[u8]) -> Result<()> {
    let (mut limit, mut len) = (0_usize, size_of::<usize>());
    let (level, name) = (
        sys::FI_OPT_ENDPOINT as c_int,
        sys::FI_OPT_CM_DATA_SIZE as c_int,
    );
    if !data.is_empty() {
        // SAFETY: the lock; this is an active or passive endpoint, and the option is a `size_t`.
        unsafe {
            sys::fi_getopt(
                endpoint.as_ptr().cast(),
                level,
                name,
                (&raw mut limit).cast(),
                &raw mut len,
            )
        };
    }
    if data.len() > limit {
        let cause = format!(
            "{} bytes of data exceed the provider's limit of {limit}",
            data.len()
        );
        return Err(Error::new(ErrorKind::MessageTooLarge, cause));
    }
    Ok(())
}

/// The address of an active or passive endpoint.
pub(super) fn local_address<T>(endpoint: &Fid<T>, format: u32) -> Result<Address> {
    let mut bytes = [0_u64; MAX_ADDRESS_LEN / 8];
    let mut len = size_of_val(&bytes);
    // SAFETY: the lock; this is an active or passive endpoint, and `len` is the buffer's size.
    let returned = unsafe {
        sys::fi_getname(
            endpoint.as_ptr().cast(),
            bytes.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    check("fi_getname", returned)?;
    let bytes = bytes.map(u64::to_ne_bytes);
    let bytes = bytes.as_flattened();
    Address::from_native(format, &bytes[..len.min(bytes.len())])
}
