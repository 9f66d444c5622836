//! Settings that operators give in `FABRIC_ASYNC_*` variables.

use std::fmt::Display;
use std::time::Duration;

use crate::base::error::{Error, Result};

/// The value of the variable `name`, unless it is missing or empty.
///
/// `parse` gets the text without the spaces and quotes that manifests and `.env` files leave around it.
///
/// # Errors
///
/// A value that `parse` refuses gives an error that names the variable.
pub fn variable<T, E: Display>(
    name: &str,
    parse: impl FnOnce(&str) -> std::result::Result<T, E>,
) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    match value.trim_matches(|c: char| c.is_whitespace() || "\"'\u{feff}".contains(c)) {
        "" => Ok(None),
        text => (parse(text).map(Some))
            .map_err(|cause| Error::invalid(format!("{name} cannot be {text:?}: {cause}"))),
    }
}

/// Reads a time such as `5s`, `500 ms` or `1.5MIN`.
///
/// # Errors
///
/// Says what is wrong with the text.
pub fn parse_duration(text: &str) -> std::result::Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&text.to_lowercase())
}
