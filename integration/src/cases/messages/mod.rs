//! Messages on every kind of endpoint: peers, tags, receives and counters.

use crate::harness::{Case, Role};

pub(super) const CASES: &[&[Case]] = &[];
pub(super) const ROLES: &[&[Role]] = &[];
