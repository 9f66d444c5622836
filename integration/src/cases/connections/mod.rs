//! Listeners, connections, the executor, and mixing with Tokio.

use crate::harness::{Case, Role};

pub(super) const CASES: &[&[Case]] = &[];
pub(super) const ROLES: &[&[Role]] = &[];
