//! A received message, what is known about it, and which messages a receive accepts.

use std::fmt;
use std::ops::Deref;

use bytes::Bytes;

use crate::mem::Buffer;

/// Messages up to this size live inside the [`Message`], so receiving one allocates nothing. That is
/// a cache line, and a protocol's header.
pub(crate) const INLINE_CAPACITY: usize = 96;

/// A message that was received through an endpoint's own pool of receive buffers.
///
/// The `recv` method of a connection or an endpoint returns it. It dereferences to `[u8]`, compares equal to
/// anything with the same bytes, and converts into `Vec<u8>` or [`Bytes`]. It is also a
/// [`Source`](crate::Source), so you can forward it as it is. Keeping a message does not stop the endpoint
/// from receiving more.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// peer.send("hello, world").await?;
///
/// let message = receiver.recv().await?.unwrap();
/// assert_eq!(message, "hello, world");
/// assert!(message.starts_with(b"hello"));
///
/// let bytes: Vec<u8> = message.into();
/// assert_eq!(bytes.len(), 12);
/// # Ok(()) }
/// ```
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

/// The metadata of a received message: its size, source, tag and immediate data.
///
/// [`Message::envelope`] and [`Received::envelope`](crate::Received::envelope) return it, and so does `peek`
/// on a connection or an endpoint.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// peer.send("hello").immediate(42).await?;
///
/// let envelope = receiver.recv().await?.unwrap().envelope();
/// assert_eq!(envelope.size(), 5);
/// assert_eq!(envelope.immediate(), Some(42));
/// assert_eq!(envelope.tag(), None);
/// # Ok(()) }
/// ```
#[doc(alias = "fi_cq_tagged_entry")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) size: usize,
    pub(crate) source: Option<PeerId>,
    pub(crate) tag: Option<u64>,
    pub(crate) immediate: Option<u64>,
}

/// Identifies one peer of a connectionless endpoint.
///
/// [`Peer::id`](crate::Peer::id) and [`Message::source`] return it, and `Endpoint::peer` turns it into a
/// [`Peer`](crate::Peer). An id is valid only on its own endpoint. It is never reused, even after the peer
/// has been removed.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// receiver.insert(sender.address())?;
/// peer.send("ping").await?;
///
/// // Reply to whoever sent the message.
/// let id = receiver.recv().await?.unwrap().source().unwrap();
/// receiver.peer(id)?.send("pong").await?;
/// assert_eq!(sender.recv().await?.unwrap(), "pong");
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId {
    pub(crate) index: usize,
    pub(crate) serial: std::num::NonZeroU64,
}

/// Selects the messages that a receive accepts, by their tag and optionally by their sender.
///
/// Pass it to `recv_matching` or `peek` on a connection or an endpoint. A filter accepts either tagged or
/// untagged messages, never both. A message goes to the oldest posted receive that accepts it.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, receiver) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(receiver.address())?;
/// use fabric_async::Filter;
///
/// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(7));
/// peer.send("untagged").await?;
/// peer.send("tagged").tag(7).await?;
///
/// assert_eq!(receive.await?.unwrap().buffer(), b"tagged");
/// assert_eq!(receiver.recv().await?.unwrap(), "untagged");
/// # Ok(()) }
/// ```
#[doc(alias = "fi_trecv")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
    pub(crate) source: Option<PeerId>,
}

impl Message {
    /// Returns the message's size, source and immediate data. A `Message` never has a tag.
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

    /// Returns the peer that sent the message.
    ///
    /// The sender is known only on a connectionless endpoint whose provider has the
    /// [`SOURCE`](crate::Capabilities::SOURCE) capability, and only if that peer has been inserted.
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

/// A clone is a copy on the heap, so it holds no buffer of the domain's pool.
impl Clone for Message {
    fn clone(&self) -> Self {
        Self::copied_from(self, self.envelope())
    }
}

impl Envelope {
    /// Returns the length of the message in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the peer that sent the message.
    ///
    /// The sender is known only on a connectionless endpoint whose provider has the
    /// [`SOURCE`](crate::Capabilities::SOURCE) capability, and only if that peer has been inserted. If the
    /// sender has not been inserted, the result is `None`, except that shm before libfabric 2 may report a
    /// different peer.
    pub fn source(&self) -> Option<PeerId> {
        self.source
    }

    /// Returns the message's tag, or `None` if it was sent without one.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// Returns the [immediate data](crate::Transfer::immediate), or `None` if the sender attached none.
    pub fn immediate(&self) -> Option<u64> {
        self.immediate
    }
}

impl Filter {
    /// Returns a filter that accepts only messages without a tag. This is the default filter.
    ///
    /// An untagged receive works only on an endpoint that was opened with
    /// [`ReceiveBuffers::caller_posted`](crate::ReceiveBuffers::caller_posted).
    pub fn untagged() -> Self {
        Self::default()
    }

    /// Returns a filter that accepts only messages with exactly this tag. The provider needs the
    /// [`TAGGED`](crate::Capabilities::TAGGED) capability.
    pub fn tag(tag: u64) -> Self {
        Self::masked(tag, 0)
    }

    /// Returns a filter that compares a message's tag with `tag`, but ignores the bits that are set in
    /// `ignore`.
    ///
    /// On shm before libfabric 1.19, a receive with a mask fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::Filter;
    ///
    /// // This accepts any tag from 0x100 to 0x1ff.
    /// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::masked(0x100, 0xff));
    /// peer.send("hello").tag(0x142).await?;
    /// assert_eq!(receive.await?.unwrap().envelope().tag(), Some(0x142));
    /// # Ok(()) }
    /// ```
    pub fn masked(tag: u64, ignore: u64) -> Self {
        Self {
            tag: Some(tag),
            ignore,
            source: None,
        }
    }

    /// Restricts the filter to messages from one peer.
    ///
    /// The receive fails with [`Unsupported`](crate::ErrorKind::Unsupported) if the provider lacks the
    /// [`DIRECTED_RECV`](crate::Capabilities::DIRECTED_RECV) capability. On `tcp`, the filter must also have
    /// a tag.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::Filter;
    ///
    /// let id = receiver.insert(sender.address())?.id();
    /// let receive = receiver.recv_matching(Vec::with_capacity(64), Filter::tag(7).from_peer(id));
    /// peer.send("hello").tag(7).await?;
    /// assert_eq!(receive.await?.unwrap().envelope().source(), Some(id));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "FI_DIRECTED_RECV")]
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
