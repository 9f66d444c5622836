//! A received message, what is known about it, and which messages a receive accepts.

use std::fmt;
use std::ops::Deref;

use bytes::Bytes;

use crate::mem::Buffer;

/// Messages up to this size live inside the [`Message`], so receiving one allocates nothing. That is
/// a cache line, and a protocol's header.
pub(crate) const INLINE_CAPACITY: usize = 96;

/// A message from an endpoint's own pool of receives. It dereferences to its bytes, and can be sent
/// on as it is.
pub struct Message(pub(crate) Body);

pub(crate) enum Body {
    /// It has only what a pooled message needs of an envelope. Above 128 bytes, each move is a call.
    Inline {
        bytes: [u8; INLINE_CAPACITY],
        size: u32,
        source: Option<PeerId>,
    },
    Registered(Buffer, Envelope),
    Heap(Vec<u8>, Envelope),
}

/// What is known about a message beside its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) size: usize,
    pub(crate) source: Option<PeerId>,
    pub(crate) tag: Option<u64>,
    pub(crate) immediate: Option<u64>,
}

/// Names a peer of a connectionless endpoint. Once the peer is removed, no other takes its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId {
    pub(crate) index: usize,
    pub(crate) serial: std::num::NonZeroU64,
}

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
    pub(crate) source: Option<PeerId>,
}

impl Message {
    /// The size, source and immediate data.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        match self.0 {
            Body::Inline { size, source, .. } => Envelope {
                size: size as usize,
                source,
                ..Envelope::default()
            },
            Body::Registered(_, envelope) | Body::Heap(_, envelope) => envelope,
        }
    }

    /// Who sent it; see [`Envelope::source`].
    pub fn source(&self) -> Option<PeerId> {
        self.envelope().source
    }

    #[inline]
    pub(crate) fn copied_from(bytes: &[u8], envelope: Envelope) -> Self {
        if bytes.len() > INLINE_CAPACITY || envelope.immediate.is_some() {
            return Self(Body::Heap(bytes.to_vec(), envelope));
        }
        let mut inline = [0; INLINE_CAPACITY];
        inline[..bytes.len()].copy_from_slice(bytes);
        Self(Body::Inline {
            bytes: inline,
            size: bytes.len() as u32,
            source: envelope.source,
        })
    }
}

impl Envelope {
    /// The number of bytes in the message.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Who sent it, on a connectionless endpoint whose provider has
    /// [`SOURCE`](crate::Capabilities::SOURCE), if that peer had been inserted. If it had not, shm
    /// before libfabric 2 may name another.
    pub fn source(&self) -> Option<PeerId> {
        self.source
    }

    /// The tag, if the message has one.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// The immediate data, if the sender attached any.
    pub fn immediate(&self) -> Option<u64> {
        self.immediate
    }
}

impl Filter {
    /// Accepts messages without a tag. This is the default.
    pub fn untagged() -> Self {
        Self::default()
    }

    /// Accepts messages with this tag.
    pub fn tag(tag: u64) -> Self {
        Self::masked(tag, 0)
    }

    /// Accepts messages whose tag equals `tag` in every bit that `ignore` leaves clear. shm
    /// refuses a mask before libfabric 1.19.
    pub fn masked(tag: u64, ignore: u64) -> Self {
        Self {
            tag: Some(tag),
            ignore,
            source: None,
        }
    }

    /// Accepts them from this peer only. It needs
    /// [`DIRECTED_RECV`](crate::Capabilities::DIRECTED_RECV), and on `tcp` a tag.
    #[must_use]
    pub fn from_peer(mut self, peer: PeerId) -> Self {
        self.source = Some(peer);
        self
    }

    pub(crate) fn accepts(&self, envelope: &Envelope) -> bool {
        self.tags_agree(envelope.tag, 0)
            && (self.source.is_none() || self.source == envelope.source)
    }

    /// Whether some message would pass both filters.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let sources = self.source.zip(other.source);
        self.tags_agree(other.tag, other.ignore) && sources.is_none_or(|(a, b)| a == b)
    }

    fn tags_agree(&self, tag: Option<u64>, ignore: u64) -> bool {
        match (self.tag, tag) {
            (Some(ours), Some(theirs)) => (ours ^ theirs) & !(self.ignore | ignore) == 0,
            (ours, theirs) => ours == theirs,
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Body::Inline { bytes, size, .. } => &bytes[..*size as usize],
            Body::Registered(buffer, _) => buffer,
            Body::Heap(bytes, _) => bytes,
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Compares the bytes alone.
impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Message {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        Self::from_owner(message)
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        match message.0 {
            Body::Heap(bytes, _) => bytes,
            _ => message.to_vec(),
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;
        let (start, rest) = self.split_at(self.len().min(SHOWN));
        let more = if rest.is_empty() { "" } else { "…" };
        f.debug_tuple("Message")
            .field(&format_args!("b\"{}\"{more}", start.escape_ascii()))
            .field(&self.envelope())
            .finish()
    }
}
