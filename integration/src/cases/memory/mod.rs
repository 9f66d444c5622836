//! Regions, reads, writes, immediate data and atomics.

use crate::harness::{Case, Role};

pub(super) const CASES: &[&[Case]] = &[];
pub(super) const ROLES: &[&[Role]] = &[];
