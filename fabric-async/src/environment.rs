//! Settings that come from variables.

use std::time::Duration;

use fabric_rt::internal::{parse_duration, variable};

use crate::Result;

/// A time such as `90s` or `10min`. A bad one gives an error that names the variable.
pub(crate) fn duration(name: &str) -> Result<Option<Duration>> {
    variable(name, parse_duration)
}
