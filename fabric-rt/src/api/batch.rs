//! Reads and writes of scattered ranges, as one transfer.

use super::Peer;
use super::memory::{RemoteRegion, Source, Target};
use super::transfer::{Action, Transfer};
use crate::mem::Direction;

/// A list of reads and writes of separate ranges in one peer's memory, which run as a single [`Transfer`].
///
/// Start a batch with [`Peer::batch`], add operations, and await it. To set options such as immediate data,
/// call [`build`](Self::build) first. Awaiting it returns the buffers in the order in which they were added.
/// The operations are posted in that order too, and the provider's [ordering](crate::Provider::ordering) says
/// whether they take effect in that order.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let local = fabric_async::Endpoint::builder().provider("local");
/// # let (sender, target) = (local.open().await?, local.open().await?);
/// # let peer = sender.insert(target.address())?;
/// use fabric_async::Access;
///
/// let region = target.register(b"........".to_vec(), Access::WRITE).await?;
/// let remote = region.remote();
/// peer.batch().write("ab", remote).write("cd", remote.slice(5..)?).await?;
/// assert_eq!(region.to_vec(), b"ab...cd.");
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Every range is checked before anything is posted. The batch returns
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a range or a buffer is too short,
/// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if a range lacks the necessary right, and
/// [`Unsupported`](crate::ErrorKind::Unsupported) if the provider has no RMA. It returns
/// [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the link to the peer breaks,
/// [`TimedOut`](crate::ErrorKind::TimedOut) at the time limit, and [`Closed`](crate::ErrorKind::Closed) after
/// a shutdown on this side. If the batch fails after it has been posted, some of its operations may have
/// taken effect.
///
/// # Cancel safety
///
/// If the future is dropped while the whole batch is still queued, nothing happens. Once any operation has
/// been posted, all of them go ahead.
#[derive(Debug)]
#[must_use = "a batch does nothing until it is awaited"]
pub struct Batch<B> {
    peer: Peer,
    buffers: Vec<B>,
    ranges: Vec<(Direction, RemoteRegion)>,
}

impl Peer {
    /// Returns an empty [`Batch`], which combines reads and writes of separate ranges into one future. All
    /// the buffers in a batch have the same type.
    pub fn batch<B: Source>(&self) -> Batch<B> {
        Batch {
            peer: self.clone(),
            buffers: Vec::new(),
            ranges: Vec::new(),
        }
    }
}

impl<B: Source> Batch<B> {
    /// Adds a write of `buffer` to the start of `to`. The range must be long enough, and must allow writing.
    pub fn write(self, buffer: B, to: RemoteRegion) -> Self {
        self.add(buffer, Direction::Outgoing, to)
    }

    /// Adds a read of the whole range `from` into `buffer`. The range must allow reading, and must fit within
    /// the buffer's capacity.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// use fabric_async::Access;
    ///
    /// let region = target.register(b"one two three".to_vec(), Access::READ).await?;
    /// let remote = region.remote();
    /// let words = peer
    ///     .batch::<Vec<u8>>()
    ///     .read(Vec::with_capacity(8), remote.slice(8..)?)
    ///     .read(Vec::with_capacity(8), remote.slice(..3)?)
    ///     .await?;
    /// assert_eq!(words[0], b"three");
    /// assert_eq!(words[1], b"one");
    /// # Ok(()) }
    /// ```
    pub fn read(self, buffer: B, from: RemoteRegion) -> Self
    where
        B: Target,
    {
        self.add(buffer, Direction::Incoming, from)
    }

    /// Turns the batch into a [`Transfer`], on which you can set options before you await it.
    ///
    /// A batch can carry [immediate data](Transfer::immediate) if its last operation is a write. The peer
    /// then sees one arrival, after all the writes have taken effect.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let batch = peer.batch().write("ab", remote).write("cd", remote.slice(2..)?);
    /// batch.build().immediate(1).await?;
    ///
    /// assert_eq!(target.domain().arrivals().recv().await?, 1);
    /// assert_eq!(region.slice(..4)?.to_vec(), b"abcd");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The transfer returns [`InvalidInput`](crate::ErrorKind::InvalidInput) or
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if any range is too short or lacks the
    /// necessary right, and then posts none of the operations. Once started, it can fail with
    /// [`ConnectionLost`](crate::ErrorKind::ConnectionLost), [`TimedOut`](crate::ErrorKind::TimedOut) or
    /// [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the transfer is dropped while it is still queued, nothing happens. Once any operation has been
    /// posted, all of them go ahead.
    pub fn build(self) -> Transfer<Vec<B>> {
        Transfer::of_many(&self.peer, self.buffers, Action::Batch(self.ranges))
    }

    fn add(mut self, buffer: B, direction: Direction, range: RemoteRegion) -> Self {
        self.buffers.push(buffer);
        self.ranges.push((direction, range));
        self
    }
}

impl<B: Source> IntoFuture for Batch<B> {
    type Output = <Self::IntoFuture as Future>::Output;
    type IntoFuture = Transfer<Vec<B>>;

    fn into_future(self) -> Self::IntoFuture {
        self.build()
    }
}
