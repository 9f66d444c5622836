//! Adds the call and the provider to an error.

use std::fmt;

use super::Provider;
use crate::base::error::{Error, Result};

/// Adds the name of the failed call and of the provider to an [`Error`], or to the error in a [`Result`].
///
/// A protocol that is built on this library can use it to make its errors read like the library's own. This
/// trait is sealed, so you cannot implement it.
///
/// ```
/// use fabric_async::{Annotate, Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::InvalidData, "the checksum is wrong").during("fetch page 7");
/// assert_eq!(error.to_string(), "fetch page 7: the checksum is wrong");
/// ```
pub trait Annotate: sealed::Sealed {
    /// Sets the name of the call that failed, replacing any earlier name. `call` is formatted only if there
    /// is an error.
    #[must_use]
    fn during(self, call: impl fmt::Display) -> Self;

    /// Sets the provider on which the call failed, replacing any earlier one.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Annotate, Error, ErrorKind};
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let error = Error::new(ErrorKind::TimedOut, "no reply").during("ping").on(domain.provider());
    /// assert_eq!(error.to_string(), "ping on local: no reply");
    /// # Ok(()) }
    /// ```
    #[must_use]
    fn on(self, provider: &Provider) -> Self;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Error {}
    impl<T> Sealed for super::Result<T> {}
}

impl Annotate for Error {
    #[cold]
    fn during(self, call: impl fmt::Display) -> Self {
        self.with_call(call.to_string())
    }

    #[cold]
    fn on(self, provider: &Provider) -> Self {
        self.with_provider(provider.name())
    }
}

impl<T> Annotate for Result<T> {
    #[inline]
    fn during(self, call: impl fmt::Display) -> Self {
        self.map_err(|error| error.during(call))
    }

    #[inline]
    fn on(self, provider: &Provider) -> Self {
        self.map_err(|error| error.on(provider))
    }
}
