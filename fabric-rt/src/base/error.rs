//! Errors that name the call, the provider and the cause.

use std::ffi::CStr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use fabric_sys as sys;

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a call that takes ownership of a buffer. On success it holds the buffer, and on failure the
/// [`TransferError`] usually does.
pub type TransferResult<B> = std::result::Result<B, TransferError<B>>;

/// The error type of this library. It prints as `call on provider: cause`.
///
/// Match on its [`kind`](Self::kind) to decide what to do:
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
///
/// An `Error` converts to and from [`io::Error`], so `?` works in functions that return either. An error that
/// is converted and then converted back keeps its kind and its text:
///
/// ```
/// use std::io;
///
/// use fabric_async::{Error, ErrorKind};
///
/// let error = io::Error::from(Error::new(ErrorKind::ConnectionLost, "the peer has died"));
/// assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
/// assert_eq!(Error::from(error).kind(), ErrorKind::ConnectionLost);
/// ```
#[doc(alias("fi_strerror", "fi_cq_readerr"))]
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
    /// The kind of the `io::Error` that this was converted from.
    io_kind: Option<io::ErrorKind>,
    /// That error itself, unless it only held one of ours. It is never changed.
    original: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

/// The category of an [`Error`]. Later versions may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// libfabric is not installed, or is too old.
    NoLibrary,
    /// No provider matches the settings. The error's text lists the providers that are available.
    NoProvider,
    /// There is no such GPU, or no driver for it.
    NoDevice,
    /// The provider does not support the operation, or is known to implement it incorrectly.
    Unsupported,
    /// An argument is malformed or out of range. Nothing was posted.
    InvalidInput,
    /// The peer violated a protocol, or speaks a different protocol or a different version of it.
    InvalidData,
    /// The address is already bound, or the immediate value is already reserved.
    AddrInUse,
    /// The address is not one of this host's, or the host name is unknown.
    AddrNotAvailable,
    /// Nothing listens at the address, or the listener rejected the request.
    ConnectionRefused,
    /// The peer closed the connection, died, or became unreachable.
    ConnectionLost,
    /// This side has shut the connection, endpoint or domain down.
    Closed,
    /// A time limit ran out.
    TimedOut,
    /// A message exceeds the provider's limit, or does not fit the buffer that was to receive it.
    MessageTooLarge,
    /// A region does not allow the access, or its key is wrong or has been revoked.
    PermissionDenied,
    /// Memory, file descriptors or the room in a bounded queue ran out.
    Exhausted,
    /// A call that never waits, such as `try_send`, could not proceed without waiting. Try again later.
    #[doc(alias = "FI_EAGAIN")]
    WouldBlock,
    /// One side cancelled a paged transfer, or its lease has ended.
    Cancelled,
    /// Any other failure. [`Error::code`] may tell you more.
    Other,
}

/// An [`Error`] together with the buffer that the failed call had taken, so that you can reuse the buffer.
///
/// The `?` operator converts it to an [`Error`] or an [`io::Error`], and drops the buffer.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Access, ErrorKind};
///
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// let read_only = bob.register(64, Access::READ).await?;
/// let to_bob = alice.insert(bob.address())?;
///
/// let error = to_bob.write(vec![1_u8, 2, 3], read_only.remote()).await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::PermissionDenied);
/// assert_eq!(error.into_buffer(), Some(vec![1, 2, 3]));
/// # Ok(()) }
/// ```
pub struct TransferError<B> {
    error: Error,
    buffer: Option<B>,
}

impl Error {
    /// Creates an error with this kind and cause, for a protocol that is built on this library.
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            cause: cause.into(),
            call: None,
            provider: None,
            code: None,
            rejection_data: None,
            io_kind: None,
            original: None,
        }))
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the `FI_E*` or `errno` code as a positive number, if the error came from libfabric or the
    /// operating system.
    #[doc(alias = "errno")]
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// Returns the data that the listener sent when it rejected the connection, if it sent any.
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

    /// Appends `hint` to the error's text, after a semicolon.
    ///
    /// ```
    /// use fabric_async::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::TimedOut, "no reply").with_hint("check the firewall");
    /// assert_eq!(error.to_string(), "no reply; check the firewall");
    /// ```
    #[must_use]
    pub fn with_hint(self, hint: &str) -> Self {
        self.edit(|details| details.cause = format!("{}; {hint}", details.cause))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| (details.kind, details.io_kind) = (kind, None))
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.original.as_ref()?.source()
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoLibrary => "no libfabric",
            Self::NoProvider => "no such provider",
            Self::NoDevice => "no such device",
            Self::Unsupported => "unsupported",
            Self::InvalidInput => "invalid input",
            Self::InvalidData => "invalid data",
            Self::AddrInUse => "address in use",
            Self::AddrNotAvailable => "address not available",
            Self::ConnectionRefused => "connection refused",
            Self::ConnectionLost => "connection lost",
            Self::Closed => "closed",
            Self::TimedOut => "timed out",
            Self::MessageTooLarge => "message too large",
            Self::PermissionDenied => "permission denied",
            Self::Exhausted => "resources exhausted",
            Self::WouldBlock => "operation would block",
            Self::Cancelled => "cancelled",
            Self::Other => "other error",
        })
    }
}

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
            ErrorKind::Cancelled | ErrorKind::Other => Self::Other,
        }
    }
}

/// If the error was converted from an [`io::Error`], this returns that original. If the error has been cloned
/// or annotated since then, this returns a new error with the original's kind and the current text.
impl From<Error> for io::Error {
    fn from(mut error: Error) -> Self {
        let text = error.0.original.is_some().then(|| error.to_string());
        let is_whole = |original: &mut Arc<AssertUnwindSafe<Self>>| {
            Arc::strong_count(original) == 1 && Some(original.to_string()) == text
        };
        let original =
            Arc::get_mut(&mut error.0).and_then(|details| details.original.take_if(is_whole));
        match original.and_then(Arc::into_inner) {
            Some(original) => original.0,
            None => Self::new(error.0.io_kind.unwrap_or(error.kind().into()), error),
        }
    }
}

/// Lets `?` convert the errors of Tokio and the standard library. If the [`io::Error`] was converted from an
/// [`Error`], this returns that original.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Io;
        let io_kind = error.kind();
        let error = match error.downcast::<Self>() {
            Ok(ours) => return ours.edit(|details| details.io_kind = Some(io_kind)),
            Err(error) => error,
        };
        let code = error.raw_os_error();
        let kind = code.map(kind_of_code).unwrap_or(match io_kind {
            Io::InvalidInput => ErrorKind::InvalidInput,
            Io::InvalidData => ErrorKind::InvalidData,
            Io::TimedOut => ErrorKind::TimedOut,
            Io::UnexpectedEof | Io::BrokenPipe | Io::ConnectionReset | Io::ConnectionAborted => {
                ErrorKind::ConnectionLost
            }
            Io::ConnectionRefused => ErrorKind::ConnectionRefused,
            Io::NotConnected => ErrorKind::Closed,
            Io::AddrInUse => ErrorKind::AddrInUse,
            Io::AddrNotAvailable => ErrorKind::AddrNotAvailable,
            Io::PermissionDenied => ErrorKind::PermissionDenied,
            Io::Unsupported => ErrorKind::Unsupported,
            Io::OutOfMemory => ErrorKind::Exhausted,
            Io::WouldBlock => ErrorKind::WouldBlock,
            _ => ErrorKind::Other,
        });
        Self::new(kind, error.to_string()).edit(|details| {
            (details.code, details.io_kind) = (code, Some(io_kind));
            details.original = Some(Arc::new(AssertUnwindSafe(error)));
        })
    }
}

impl<B> TransferError<B> {
    pub(crate) fn new(error: Error, buffer: Option<B>) -> Self {
        Self { error, buffer }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Returns the error without the buffer.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Returns the buffer, or `None` if the provider may still be using it, as after a time-out. In that case
    /// the library keeps the buffer for as long as the provider needs it.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_pass_between_the_two_results_without_loss() {
        let there_and_back = |error| io::Error::from(Error::from(error));
        let system = there_and_back(io::Error::from_raw_os_error(libc::ENOENT));
        assert_eq!(system.raw_os_error(), Some(libc::ENOENT));
        let custom = there_and_back(io::Error::new(io::ErrorKind::BrokenPipe, fmt::Error));
        assert!(
            custom.kind() == io::ErrorKind::BrokenPipe && custom.downcast::<fmt::Error>().is_ok()
        );

        let ours = Error::new(ErrorKind::ConnectionLost, "it has closed");
        let wrapped = there_and_back(io::Error::new(io::ErrorKind::BrokenPipe, ours));
        assert_eq!(wrapped.kind(), io::ErrorKind::BrokenPipe);
        let back = Error::from(io::Error::from(Error::new(ErrorKind::Cancelled, "no")));
        assert_eq!(
            (back.kind().to_string(), back.to_string()),
            ("cancelled".into(), "no".into())
        );

        let extended = Error::from(io::Error::from(io::ErrorKind::UnexpectedEof)).with_hint("more");
        let extended = io::Error::from(extended);
        assert!(
            extended.kind() == io::ErrorKind::UnexpectedEof
                && extended.to_string().ends_with("more")
        );
    }
}
