//! How ranks find each other, choose their interfaces, and form a group.

pub(super) mod builder;
pub(super) mod joining;
pub(super) mod launch;
mod placement;
pub(super) mod rank_info;
