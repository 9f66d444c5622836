//! Adds the call and the provider to an error.

use std::fmt;

use super::Provider;
use crate::base::error::{Error, Result};

/// Adds the call and the provider to an [`Error`], or to the error in a [`Result`], as the library does
/// for its own. It is for protocols built on this library. The trait is sealed.
///
/// ```
/// use fabric_async::{Annotate, Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::InvalidData, "the checksum is wrong").during("fetch page 7");
/// assert_eq!(error.to_string(), "fetch page 7: the checksum is wrong");
/// ```
pub trait Annotate: sealed::Sealed {
    /// Names the call, replacing the name of any inner one. `call` is formatted only for an error.
    #[must_use]
    fn during(self, call: impl fmt::Display) -> Self;

    /// Names the provider, replacing any other.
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
