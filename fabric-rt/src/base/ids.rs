//! The keys by which the parts of a domain name an endpoint or one of its peers.

use std::ops::{Index, IndexMut};

/// Valid until the endpoint's handle is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointId(pub(crate) usize);

/// Valid while the peer is inserted, or an operation names it. A connection's peer has index 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerKey {
    pub(crate) endpoint: EndpointId,
    pub(crate) index: usize,
}

/// What one part keeps for each endpoint.
pub(crate) struct PerEndpoint<T>(Vec<Option<T>>);

impl EndpointId {
    #[inline]
    pub(crate) fn peer(self, index: usize) -> PeerKey {
        let endpoint = self;
        PeerKey { endpoint, index }
    }
}

impl<T> PerEndpoint<T> {
    pub(crate) fn insert(&mut self, id: EndpointId, value: T) {
        put(&mut self.0, id.0, Some(value));
    }

    pub(crate) fn remove(&mut self, id: EndpointId) -> Option<T> {
        self.0.get_mut(id.0)?.take()
    }

    #[inline]
    pub(crate) fn get(&self, id: EndpointId) -> Option<&T> {
        self.0.get(id.0)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: EndpointId) -> Option<&mut T> {
        self.0.get_mut(id.0)?.as_mut()
    }
}

impl<T> Default for PerEndpoint<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Index<EndpointId> for PerEndpoint<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: EndpointId) -> &T {
        self.get(id).expect("the endpoint exists")
    }
}

impl<T> IndexMut<EndpointId> for PerEndpoint<T> {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut T {
        self.get_mut(id).expect("the endpoint exists")
    }
}

/// Stores `value` at `index` of a table that runs parallel to a slab, which grows as needed.
#[inline]
pub(crate) fn put<T: Default>(table: &mut Vec<T>, index: usize, value: T) {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    table[index] = value;
}
