//! Adds the call and the provider to an error.

use std::fmt;

use super::Provider;
use crate::base::error::{Error, Result};

/// Says where an error arose, once it reaches code that knows.
pub trait Annotate {
    /// Names the call, replacing the name of any inner one.
    #[must_use]
    fn during(self, call: impl fmt::Display) -> Self;

    /// Names the provider.
    #[must_use]
    fn on(self, provider: &Provider) -> Self;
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
