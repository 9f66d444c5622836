//! What a stream or a group keeps from the user with whom it shares an endpoint.

use crate::base::error::{Error, Result};
use crate::mem::Filter;

/// Which messages a [restricted](super::EndpointHandle::restricted) handle may send and receive.
#[derive(Clone, Copy, Debug)]
pub enum Restriction {
    /// None may be sent, because the peer would take it for a frame of the stream.
    Stream,
    /// Untagged ones, and those with a tag below this power of two.
    Group(u64),
}

impl Restriction {
    #[inline]
    pub(crate) fn check_send(self, tag: Option<u64>) -> Result<()> {
        match (self, tag) {
            (Self::Stream, _) => Err(Error::invalid(
                "a link carries reads, writes and atomics; write messages to its stream",
            )),
            (Self::Group(limit), Some(tag)) if tag >= limit => Err(reserved(tag)),
            (Self::Group(_), _) => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn check_filter(self, filter: &Filter) -> Result<()> {
        match self {
            Self::Group(limit) if filter.ignore >= limit => Err(Error::invalid(
                "the mask would accept reserved tags; it must be below this handle's limit, which for a group is Group::TAG_LIMIT",
            )),
            _ => self.check_send(filter.tag.map(|tag| tag & !filter.ignore)),
        }
    }
}

#[cold]
fn reserved(tag: u64) -> Error {
    Error::invalid(format!(
        "the tag {tag:#x} is reserved; tags must be below this handle's limit, which for a group is Group::TAG_LIMIT"
    ))
}
