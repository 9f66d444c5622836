//! Errors, as the positive numbers that libfabric and the kernel share.

use fabric_sys as sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Error(pub(crate) i32);

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub(crate) const AGAIN: Self = Self(libc::EAGAIN);
    pub(crate) const BAD_FLAGS: Self = Self(sys::FI_EBADFLAGS as i32);
    pub(crate) const BAD_STATE: Self = Self(sys::FI_EOPBADSTATE as i32);
    pub(crate) const BUSY: Self = Self(libc::EBUSY);
    pub(crate) const CANCELLED: Self = Self(libc::ECANCELED);
    /// The peer wrote what the protocol does not allow, which ends its link.
    pub(crate) const CORRUPT: Self = Self(libc::ECONNABORTED);
    /// The target refused a key, a range or a right, or the peer belongs to another user.
    pub(crate) const DENIED: Self = Self(libc::EACCES);
    pub(crate) const INVALID: Self = Self(libc::EINVAL);
    pub(crate) const NO_MESSAGE: Self = Self(libc::ENOMSG);
    /// Nothing listens at the peer's address.
    pub(crate) const NO_PEER: Self = Self(libc::ENOTCONN);
    pub(crate) const NOT_IMPLEMENTED: Self = Self(libc::ENOSYS);
    /// The peer closed its endpoint or died.
    pub(crate) const RESET: Self = Self(libc::ECONNRESET);
    pub(crate) const TOO_LARGE: Self = Self(libc::EMSGSIZE);
    pub(crate) const TOO_SMALL: Self = Self(sys::FI_ETOOSMALL as i32);
    pub(crate) const TRUNCATED: Self = Self(sys::FI_ETRUNC as i32);
    pub(crate) const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);

    /// Whether the process lacks descriptors or memory, so that a later attempt may work.
    pub(crate) fn is_exhaustion(self) -> bool {
        [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS].contains(&self.0)
    }

    /// Fails with `self` unless the condition holds.
    #[inline(always)]
    pub(crate) fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::from_raw_os_error(error.0)
    }
}

impl From<getrandom::Error> for Error {
    fn from(error: getrandom::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}
