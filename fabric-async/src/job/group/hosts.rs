//! Which ranks share a host, in a job that spans several.

use std::sync::Arc;

use crate::Endpoint;

/// With this, collectives use the `local` provider within a host, and the network only between hosts.
pub(in crate::job) struct Hosts {
    /// The ranks on this host, in order.
    pub(in crate::job) own: Arc<[usize]>,
    /// The first rank of each host, in order.
    pub(in crate::job) leaders: Arc<[usize]>,
    pub(in crate::job) endpoint: Endpoint,
}
