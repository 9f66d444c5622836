//! Errors that name the call, the provider and the cause.

use std::ffi::CStr;
use std::sync::Arc;
use std::{fmt, io};

use fabric_sys as sys;

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a call that takes a buffer and hands it back either way.
pub type TransferResult<B> = std::result::Result<B, TransferError<B>>;

/// A failure. It prints as `call on provider: cause`, and converts to [`io::Error`].
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Domain, ErrorKind};
///
/// let error = Domain::builder().provider("nonesuch").build().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NoProvider);
/// // It says what there is instead.
/// assert!(error.to_string().contains("tcp"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: String,
    call: Option<String>,
    provider: Option<String>,
    code: Option<i32>,
    rejection_data: Option<Vec<u8>>,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// libfabric is not installed, or is too old.
    NoLibrary,
    /// No provider matches what was asked for.
    NoProvider,
    /// There is no such GPU, or no driver for it.
    NoDevice,
    /// The provider cannot do this, or is known to do it wrongly.
    Unsupported,
    /// An argument is malformed or out of range. Nothing was posted.
    InvalidInput,
    /// The peer broke a protocol, or speaks another one or another version of it.
    InvalidData,
    /// The address is already bound.
    AddrInUse,
    /// The address is not one of this host's, or the host name is unknown.
    AddrNotAvailable,
    /// Nobody listens there, or the listener rejected the request.
    ConnectionRefused,
    /// The peer closed the link, died, or became unreachable.
    ConnectionLost,
    /// This side has shut the connection, endpoint or domain down.
    Closed,
    /// A time limit ran out.
    TimedOut,
    /// A message is larger than the provider's limit or than the buffer that it met.
    MessageTooLarge,
    /// A right is missing, or a key is wrong or revoked.
    PermissionDenied,
    /// Memory, descriptors or a bounded queue ran out.
    Exhausted,
    /// The call would have had to wait.
    WouldBlock,
    /// Anything else; [`Error::code`] may say more.
    Other,
}

/// An [`Error`] together with the buffer that the failed call had taken.
pub struct TransferError<B> {
    error: Error,
    buffer: Option<B>,
}

impl Error {
    /// Makes an error of one's own, for protocols built on this library.
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            cause: cause.into(),
            call: None,
            provider: None,
            code: None,
            rejection_data: None,
        }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The positive `FI_E*` or `errno` code, if libfabric or the system gave one.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// What the listener sent when it rejected the connection, if anything.
    pub fn rejection_data(&self) -> Option<&[u8]> {
        self.0.rejection_data.as_deref()
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, cause)
    }

    /// `code` may have either sign: calls return it negated, and some error entries do too.
    pub(crate) fn of_entry(code: i32) -> Self {
        let code = code.saturating_abs();
        Self::new(kind_of_code(code), describe_code(code)).edit(|details| details.code = Some(code))
    }

    pub(crate) fn from_code(origin: &str, code: i32) -> Self {
        Self::of_entry(code).edit(|details| details.cause += &format!(" ({origin})"))
    }

    pub(crate) fn from_io(origin: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        match error.raw_os_error() {
            Some(code) => Self::from_code(origin, code),
            None => Self::new(ErrorKind::Other, format!("{error} ({origin})")),
        }
    }

    /// Adds to the cause, after a semicolon.
    #[must_use]
    pub fn with_hint(self, hint: &str) -> Self {
        self.edit(|details| details.cause = format!("{}; {hint}", details.cause))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    pub(crate) fn with_rejection_data(self, data: Vec<u8>) -> Self {
        self.edit(|details| details.rejection_data = Some(data))
    }

    pub(crate) fn with_call(self, call: String) -> Self {
        self.edit(|details| details.call = Some(call))
    }

    pub(crate) fn with_provider(self, name: &str) -> Self {
        self.edit(|details| details.provider = Some(name.to_owned()))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

/// Turns the return value of libfabric's `call` into a result.
pub(crate) fn check(call: &str, returned: i32) -> Result<()> {
    match returned {
        0.. => Ok(()),
        code => Err(Error::from_code(call, code)),
    }
}

fn kind_of_code(code: i32) -> ErrorKind {
    use libc::*;
    match code {
        EINVAL | EAFNOSUPPORT => ErrorKind::InvalidInput,
        ENOSYS | EOPNOTSUPP => ErrorKind::Unsupported,
        EADDRINUSE => ErrorKind::AddrInUse,
        EADDRNOTAVAIL => ErrorKind::AddrNotAvailable,
        ECONNREFUSED => ErrorKind::ConnectionRefused,
        ECANCELED | ECONNABORTED | ECONNRESET | ENOTCONN | EPIPE | ESHUTDOWN | EHOSTDOWN
        | EHOSTUNREACH | ENETDOWN | ENETUNREACH => ErrorKind::ConnectionLost,
        ETIMEDOUT => ErrorKind::TimedOut,
        EMSGSIZE => ErrorKind::MessageTooLarge,
        EACCES | EPERM | EKEYREJECTED => ErrorKind::PermissionDenied,
        ENOMEM | EMFILE | ENFILE | ENOSPC | ENOBUFS => ErrorKind::Exhausted,
        EAGAIN => ErrorKind::WouldBlock,
        _ if code == sys::FI_ETRUNC as i32 => ErrorKind::MessageTooLarge,
        _ if code == sys::FI_ENOKEY as i32 => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    }
}

fn describe_code(code: i32) -> String {
    let library = sys::loaded().unwrap_or_else(fabric_local::library);
    // SAFETY: `fi_strerror` takes any code and returns a C string that outlives this copy.
    let text = unsafe { CStr::from_ptr((library.fi_strerror)(code)) };
    text.to_string_lossy().to_lowercase()
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.0.call, &self.0.provider) {
            (Some(call), Some(provider)) => write!(f, "{call} on {provider}: ")?,
            (Some(place), None) | (None, Some(place)) => write!(f, "{place}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.0.cause)
    }
}

// `main` and `unwrap` print this form, so it must read as well as the other.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}]", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<ErrorKind> for io::ErrorKind {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::NoLibrary | ErrorKind::NoProvider | ErrorKind::NoDevice => Self::NotFound,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::InvalidInput | ErrorKind::MessageTooLarge => Self::InvalidInput,
            ErrorKind::InvalidData => Self::InvalidData,
            ErrorKind::AddrInUse => Self::AddrInUse,
            ErrorKind::AddrNotAvailable => Self::AddrNotAvailable,
            ErrorKind::ConnectionRefused => Self::ConnectionRefused,
            ErrorKind::ConnectionLost => Self::ConnectionReset,
            ErrorKind::Closed => Self::NotConnected,
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::PermissionDenied => Self::PermissionDenied,
            ErrorKind::Exhausted => Self::OutOfMemory,
            ErrorKind::WouldBlock => Self::WouldBlock,
            ErrorKind::Other => Self::Other,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}

/// Lets `?` mix Tokio's calls with ours. An [`Error`] that was converted comes back whole.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let error = match error.downcast::<Self>() {
            Ok(ours) => return ours,
            Err(error) => error,
        };
        let code = error.raw_os_error();
        let kind = match (code, error.kind()) {
            (Some(code), _) => kind_of_code(code),
            (None, io::ErrorKind::InvalidInput) => ErrorKind::InvalidInput,
            (None, io::ErrorKind::InvalidData) => ErrorKind::InvalidData,
            (None, io::ErrorKind::TimedOut) => ErrorKind::TimedOut,
            (None, io::ErrorKind::UnexpectedEof) => ErrorKind::ConnectionLost,
            (None, _) => ErrorKind::Other,
        };
        Self::new(kind, error.to_string()).edit(|details| details.code = code)
    }
}

impl<B> TransferError<B> {
    pub(crate) fn new(error: Error, buffer: Option<B>) -> Self {
        Self { error, buffer }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error itself.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer, unless the provider may still be using it, as after a time-out. The library then
    /// keeps it for as long as needed.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }
}

impl<B> fmt::Display for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for TransferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for TransferError<B> {}

impl<B> From<TransferError<B>> for Error {
    fn from(error: TransferError<B>) -> Self {
        error.error
    }
}

impl<B> From<TransferError<B>> for io::Error {
    fn from(error: TransferError<B>) -> Self {
        error.error.into()
    }
}

#[cold]
pub(crate) fn domain_stopped() -> Error {
    Error::new(ErrorKind::Closed, "the domain was shut down")
}
