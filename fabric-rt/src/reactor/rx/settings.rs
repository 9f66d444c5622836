//! The setting that says where an endpoint's untagged messages go.

use fabric_sys as sys;

use crate::base::error::{Error, Result};
use crate::base::fid::Fid;
use crate::provider::{Capabilities, Provider};

/// Chooses the buffers into which an endpoint receives its untagged messages.
///
/// Pass it to the `receive_buffers` method of a connection's, listener's or endpoint's builder. It sets the
/// largest message that can be received, and the memory that receiving costs. The default is
/// `pooled(64 * 1024, 16)`. Tagged messages are not affected, because they always go into buffers that you
/// post.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Endpoint, ReceiveBuffers};
///
/// // Both sides accept messages of up to 256 KiB.
/// let large = ReceiveBuffers::pooled(256 * 1024, 4);
/// let builder = Endpoint::builder().provider("local").receive_buffers(large);
/// let (sender, receiver) = (builder.open().await?, builder.open().await?);
///
/// sender.insert(receiver.address())?.send(vec![7u8; 200_000]).await?;
/// assert_eq!(receiver.recv().await?.unwrap().len(), 200_000);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveBuffers {
    message_size: usize,
    /// The size of a buffer that takes many messages.
    pub(super) shared_size: Option<usize>,
    /// The number of buffers, or `None` if they are the caller's.
    pub(crate) depth: Option<usize>,
    pub(super) keeps_order: bool,
}

impl ReceiveBuffers {
    /// Makes the endpoint keep `depth` buffers posted, each for one message of up to `message_size` bytes.
    /// Its `recv` method returns the messages in order.
    ///
    /// The pool takes `depth` times `message_size` bytes, with `message_size` rounded up to a power of two.
    /// RDMA hardware pins all of that memory. On other providers, only the pages that messages have touched
    /// use physical memory.
    ///
    /// Opening the endpoint fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `depth` is
    /// from 1 to the provider's [`receive_depth`](Provider::receive_depth).
    pub fn pooled(message_size: usize, depth: usize) -> Self {
        Self {
            message_size,
            shared_size: None,
            depth: Some(depth),
            keeps_order: true,
        }
    }

    /// Makes the endpoint keep `depth` buffers of `buffer_size` bytes posted, each of which receives many
    /// messages.
    ///
    /// A buffer takes messages until fewer than `message_size` bytes are left in it. The library copies every
    /// message out of the buffer, so this mode suits large numbers of small messages.
    ///
    /// Opening the endpoint fails with [`Unsupported`](crate::ErrorKind::Unsupported) if the provider lacks
    /// the [`MULTI_RECV`](Capabilities::MULTI_RECV) capability. It fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `message_size` is from 1 to `buffer_size`, and
    /// `depth` is from 1 to the provider's [`receive_depth`](Provider::receive_depth).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Endpoint, ReceiveBuffers};
    ///
    /// let shared = ReceiveBuffers::multi(64, 4096, 2);
    /// let builder = Endpoint::builder().provider("local").receive_buffers(shared);
    /// let (sender, receiver) = (builder.open().await?, builder.open().await?);
    ///
    /// let peer = sender.insert(receiver.address())?;
    /// for number in 0..10u8 {
    ///     peer.send([number]).await?;
    ///     assert_eq!(receiver.recv().await?.unwrap(), [number]);
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "FI_MULTI_RECV")]
    pub fn multi(message_size: usize, buffer_size: usize, depth: usize) -> Self {
        Self {
            shared_size: Some(buffer_size),
            ..Self::pooled(message_size, depth)
        }
    }

    /// Makes the endpoint post no buffers of its own, so that messages go into the buffers that you pass to
    /// `recv_into`.
    ///
    /// On such an endpoint, `recv` returns [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// use fabric_async::{Endpoint, ReceiveBuffers};
    ///
    /// let builder = Endpoint::builder().provider("local").receive_buffers(ReceiveBuffers::caller_posted());
    /// let (sender, receiver) = (builder.open().await?, builder.open().await?);
    ///
    /// let receive = receiver.recv_into(Vec::with_capacity(64));
    /// sender.insert(receiver.address())?.send("in place").await?;
    /// assert_eq!(receive.await?.unwrap().buffer(), b"in place");
    /// # Ok(()) }
    /// ```
    pub fn caller_posted() -> Self {
        Self {
            message_size: 0,
            shared_size: None,
            depth: None,
            keeps_order: true,
        }
    }

    /// Makes `recv` return each message as soon as it is complete, even if an earlier one is still arriving.
    /// Use this in a protocol that numbers its own messages.
    ///
    /// By default, a message waits for earlier messages from the same sender. It also waits for earlier
    /// messages from other senders, but only for a limited time.
    #[must_use]
    pub fn unordered(mut self) -> Self {
        self.keeps_order = false;
        self
    }

    /// Returns the size of the largest message that the pool accepts, or `None` for
    /// [`caller_posted`](Self::caller_posted).
    ///
    /// ```
    /// use fabric_async::ReceiveBuffers;
    ///
    /// assert_eq!(ReceiveBuffers::default().message_size(), Some(64 * 1024));
    /// assert_eq!(ReceiveBuffers::caller_posted().message_size(), None);
    /// ```
    #[inline]
    pub fn message_size(&self) -> Option<usize> {
        self.depth.map(|_| self.message_size)
    }

    /// The size of each buffer, if the provider can work this way.
    pub(crate) fn buffer_size(&self, provider: &Provider) -> Result<usize> {
        let most = provider.receive_depth();
        if let Some(depth) = self.depth.filter(|depth| !(1..=most).contains(depth)) {
            return Err(Error::invalid(format!(
                "a receive depth of {depth} is outside 1..={most}"
            )));
        }
        let Some(shared_size) = self.shared_size else {
            return Ok(self
                .message_size
                .min(provider.max_message_size())
                .saturating_add(provider.prefix_size));
        };
        provider.require(Capabilities::MULTI_RECV)?;
        if !(1..=shared_size).contains(&self.message_size) {
            let size = self.message_size;
            return Err(Error::invalid(format!(
                "a message size of {size} is outside 1..={shared_size}"
            )));
        }
        Ok(shared_size)
    }

    pub(in crate::reactor) fn configure(
        &self,
        endpoint: &Fid<sys::fid_ep>,
        provider: &Provider,
    ) -> Result<()> {
        let least_left = match self.shared_size {
            Some(_) => self.message_size,
            // No buffer has this much left, so each takes one message after all.
            None if provider.quirks.poses_as_multi_receive => usize::MAX,
            None => return Ok(()),
        };
        endpoint.set_option(sys::FI_OPT_MIN_MULTI_RECV, least_left)
    }
}

impl Default for ReceiveBuffers {
    fn default() -> Self {
        Self::pooled(64 * 1024, 16)
    }
}
