//! Typed atomic operations on a peer's memory.

use std::fmt;
use std::marker::PhantomData;

use fabric_sys as sys;

use super::Peer;
use super::memory::{Access, RemoteRegion};
use super::transfer::{Action, Transfer};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::{Buffer, Pool};
use crate::reactor::check_atomic;
use crate::reactor::{AtomicForm, AtomicKind};

/// An atomic of more bytes than this is checked against the provider's limit before it takes any memory.
const EARLY_CHECK: usize = 4096;

/// A type that remote atomics can operate on: an integer of 8 to 128 bits, `f32` or `f64`.
///
/// Not every provider supports every type, and [`Peer::atomic_limit`] tells you which ones it does. The trait
/// is sealed, so other crates cannot implement it.
#[doc(alias = "fi_datatype")]
pub trait Element: sealed::Element + Copy + PartialEq + Send + Sync + 'static {}

mod sealed {
    pub trait Element: bytemuck::Pod {
        const DATATYPE: u32;
        /// The integer that has the same bits.
        type Bits: super::Element;
    }
}

macro_rules! elements {
    ($($Type:ty => $datatype:ident as $Bits:ty),*) => {$(
        impl Element for $Type {}

        impl sealed::Element for $Type {
            const DATATYPE: u32 = sys::$datatype;
            type Bits = $Bits;
        }
    )*};
}

elements! {
    i8 => FI_INT8 as i8, i16 => FI_INT16 as i16, i32 => FI_INT32 as i32, i64 => FI_INT64 as i64,
    u8 => FI_UINT8 as u8, u16 => FI_UINT16 as u16, u32 => FI_UINT32 as u32, u64 => FI_UINT64 as u64,
    i128 => FI_INT128 as i128, u128 => FI_UINT128 as u128, f32 => FI_FLOAT as u32, f64 => FI_DOUBLE as u64
}

/// How [`RemoteAtomic::apply`] and [`RemoteAtomic::fetch`] compute the new value of the target, which is the
/// element in the peer's memory, from its old value and the value that you pass.
#[doc(alias = "fi_op")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Stores the smaller of the two.
    Min,
    /// Stores the larger of the two.
    Max,
    /// Stores their sum.
    Sum,
    /// Stores their product.
    Product,
    /// Stores 1 if either is non-zero, and 0 otherwise.
    LogicalOr,
    /// Stores 1 if both are non-zero, and 0 otherwise.
    LogicalAnd,
    /// Stores 1 if exactly one is non-zero, and 0 otherwise.
    LogicalXor,
    /// Stores `target | value`. It works only on integers.
    BitOr,
    /// Stores `target & value`. It works only on integers.
    BitAnd,
    /// Stores `target ^ value`. It works only on integers.
    BitXor,
    /// Stores the value that you pass, whatever the target held.
    Write,
}

/// The condition under which [`RemoteAtomic::compare`] replaces the target, which is the element in the
/// peer's memory. The operand is on the left of each comparison, as it is in libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompareOp {
    /// Replaces the target if `operand == target`.
    Equal,
    /// Replaces the target if `operand != target`.
    NotEqual,
    /// Replaces the target if `operand <= target`.
    LessOrEqual,
    /// Replaces the target if `operand < target`.
    Less,
    /// Replaces the target if `operand >= target`.
    GreaterOrEqual,
    /// Replaces the target if `operand > target`.
    Greater,
    /// Always replaces those bits of the target that are set in the operand. It works only on integers.
    Mask,
}

/// Names an operation of [`RemoteAtomic`], so that you can ask [`Peer::atomic_limit`] whether the provider
/// supports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicCall {
    /// [`RemoteAtomic::load`].
    Load,
    /// [`RemoteAtomic::apply`].
    Apply(AtomicOp),
    /// [`RemoteAtomic::fetch`].
    Fetch(AtomicOp),
    /// [`RemoteAtomic::compare`].
    Compare(CompareOp),
}

/// A value of type `T` in a peer's memory, or an array of them, that you can update atomically.
///
/// You get one from [`Peer::atomic`]. The provider needs the [`ATOMIC`](crate::Capabilities::ATOMIC)
/// capability, which `local` and `tcp;ofi_rxm` have and plain `tcp` lacks. The element in the peer's memory
/// is called the *target*.
///
/// Each call completes once it has taken effect. The methods for slices update each element atomically, but
/// not all the elements together. Operations that arrive through the same domain of the peer are atomic with
/// respect to each other. libfabric promises nothing about those that arrive through different domains, or
/// about the peer's own processor.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Access, Endpoint};
///
/// let local = Endpoint::builder().provider("local");
/// let (client, server) = (local.open().await?, local.open().await?);
/// let region = server.register(8, Access::READ_WRITE).await?;
///
/// let total = client.insert(server.address())?.atomic::<u64>(region.remote());
/// assert_eq!(total.fetch_add(5).await?, 0);
/// assert_eq!(total.compare_exchange(5, 9).await?, Ok(5));
/// assert_eq!(total.load().await?, 9);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Each call is checked before anything is posted. It returns [`Unsupported`](ErrorKind::Unsupported) if the
/// provider lacks the operation for `T`, and [`MessageTooLarge`](ErrorKind::MessageTooLarge) if there are
/// more elements than the provider takes. It returns [`InvalidInput`](ErrorKind::InvalidInput) if the range
/// is too short or is not aligned to the size of `T`, and [`PermissionDenied`](ErrorKind::PermissionDenied)
/// if the range lacks a right that the call needs. Once started, it can fail with
/// [`ConnectionLost`](ErrorKind::ConnectionLost), [`TimedOut`](ErrorKind::TimedOut) or
/// [`Closed`](ErrorKind::Closed).
///
/// # Cancel safety
///
/// A call that is dropped while it is still queued has no effect. A call that has been posted still takes
/// effect, and the value that it fetches is lost.
#[derive(Clone)]
pub struct RemoteAtomic<T> {
    peer: Peer,
    at: RemoteRegion,
    element: PhantomData<T>,
}

impl<T: Element> RemoteAtomic<T> {
    /// Reads the target atomically.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// region.copy_from(0, &42u32.to_ne_bytes())?;
    /// assert_eq!(peer.atomic::<u32>(remote).load().await?, 42);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows reading. Once started, it
    /// can fail with [`ConnectionLost`](ErrorKind::ConnectionLost), [`TimedOut`](ErrorKind::TimedOut) or
    /// [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it changes nothing.
    pub async fn load(&self) -> Result<T> {
        Ok(first_result(
            &self.run(AtomicCall::Load, 1, &[], &[]).await?,
        ))
    }

    /// Reads the first `len` elements. Each is read atomically, but together they are not a snapshot.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`,
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above its [limit on elements](Peer::atomic_limit), and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows reading. Once started, it
    /// can fail with [`ConnectionLost`](ErrorKind::ConnectionLost), [`TimedOut`](ErrorKind::TimedOut) or
    /// [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it changes nothing.
    pub async fn load_slice(&self, len: usize) -> Result<Vec<T>> {
        Ok(results(&self.run(AtomicCall::Load, len, &[], &[]).await?))
    }

    /// Combines the target with `value` as `op` says, without fetching the previous value.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use fabric_async::AtomicOp;
    ///
    /// let highest = peer.atomic::<u64>(remote);
    /// highest.apply(AtomicOp::Max, 12).await?;
    /// highest.apply(AtomicOp::Max, 7).await?;
    /// assert_eq!(highest.load().await?, 12);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows writing. Once started, it
    /// can fail with [`ConnectionLost`](ErrorKind::ConnectionLost), [`TimedOut`](ErrorKind::TimedOut) or
    /// [`Closed`](ErrorKind::Closed).
    ///
    /// On shm before libfabric 2.6, the range must also allow reading, or the call returns `Unsupported`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect.
    #[doc(alias = "fi_atomic")]
    #[doc(alias = "fi_atomicmsg")]
    pub async fn apply(&self, op: AtomicOp, value: T) -> Result<()> {
        self.apply_slice(op, &[value]).await
    }

    /// Combines each of the first `values.len()` elements with the value at the same index, as `op` says.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use fabric_async::AtomicOp;
    ///
    /// let histogram = peer.atomic::<u32>(remote);
    /// histogram.apply_slice(AtomicOp::Sum, &[1, 2, 3]).await?;
    /// histogram.apply_slice(AtomicOp::Sum, &[10, 10]).await?;
    /// assert_eq!(histogram.load_slice(3).await?, [11, 12, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`,
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above its [limit on elements](Peer::atomic_limit), and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows writing. Once started, it
    /// can fail with [`ConnectionLost`](ErrorKind::ConnectionLost), [`TimedOut`](ErrorKind::TimedOut) or
    /// [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect.
    pub async fn apply_slice(&self, op: AtomicOp, values: &[T]) -> Result<()> {
        self.run(AtomicCall::Apply(op), values.len(), values, &[])
            .await
            .map(drop)
    }

    /// Combines the target with `value` as `op` says, and returns the target's previous value.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use fabric_async::AtomicOp;
    ///
    /// let flags = peer.atomic::<u8>(remote);
    /// assert_eq!(flags.fetch(AtomicOp::BitOr, 0b101).await?, 0);
    /// // `Write` makes it a swap.
    /// assert_eq!(flags.fetch(AtomicOp::Write, 0).await?, 0b101);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    #[doc(alias = "fi_fetch_atomic")]
    #[doc(alias = "fi_fetch_atomicmsg")]
    pub async fn fetch(&self, op: AtomicOp, value: T) -> Result<T> {
        Ok(first_result(
            &self.run(AtomicCall::Fetch(op), 1, &[value], &[]).await?,
        ))
    }

    /// Combines each of the first `values.len()` elements with the value at the same index, and returns the
    /// previous values of those elements.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`,
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above its [limit on elements](Peer::atomic_limit), and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    pub async fn fetch_slice(&self, op: AtomicOp, values: &[T]) -> Result<Vec<T>> {
        Ok(results(
            &self
                .run(AtomicCall::Fetch(op), values.len(), values, &[])
                .await?,
        ))
    }

    /// Replaces the target with `new` if the comparison `op` between `operand` and the target is true. It
    /// returns the target's previous value in either case.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// use fabric_async::CompareOp;
    ///
    /// let version = peer.atomic::<u64>(remote);
    /// // 5 > 0, so the target becomes 5.
    /// assert_eq!(version.compare(CompareOp::Greater, 5, 5).await?, 0);
    /// // 3 > 5 is false, so it stays 5.
    /// assert_eq!(version.compare(CompareOp::Greater, 3, 3).await?, 5);
    /// assert_eq!(version.load().await?, 5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    #[doc(alias = "fi_compare_atomic")]
    #[doc(alias = "fi_compare_atomicmsg")]
    pub async fn compare(&self, op: CompareOp, operand: T, new: T) -> Result<T> {
        Ok(first_result(
            &self
                .run(AtomicCall::Compare(op), 1, &[new], &[operand])
                .await?,
        ))
    }

    /// Compares each element with the operand at the same index, and replaces it with the value in `new` if
    /// `op` is true for that pair. It returns the previous values of all those elements.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`,
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above its [limit on elements](Peer::atomic_limit), and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It also returns
    /// `InvalidInput` if the two slices differ in length. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    pub async fn compare_slice(&self, op: CompareOp, operands: &[T], new: &[T]) -> Result<Vec<T>> {
        if operands.len() != new.len() {
            let cause = format!(
                "atomic: {} operands for {} new values",
                operands.len(),
                new.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(results(
            &self
                .run(AtomicCall::Compare(op), new.len(), new, operands)
                .await?,
        ))
    }

    /// Adds `value` to the target, and returns the target's previous value.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let next_ticket = peer.atomic::<u64>(remote);
    /// assert_eq!(next_ticket.fetch_add(1).await?, 0);
    /// assert_eq!(next_ticket.fetch_add(1).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    pub async fn fetch_add(&self, value: T) -> Result<T> {
        self.fetch(AtomicOp::Sum, value).await
    }

    /// Replaces the target with `new` if it equals `current`.
    ///
    /// The inner result contains the target's previous value, like that of the standard library's atomics. It
    /// is `Ok` if the target was replaced, and `Err` if it was not. Floats are compared by their bits, so a NaN
    /// can equal itself, and `0.0` does not equal `-0.0`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// let owner = peer.atomic::<u64>(remote);
    /// assert_eq!(owner.compare_exchange(0, 7).await?, Ok(0));
    /// assert_eq!(owner.compare_exchange(0, 8).await?, Err(7));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider lacks this operation for `T`, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or misaligned. It returns
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) unless the range allows both reading and writing.
    /// Once started, it can fail with [`ConnectionLost`](ErrorKind::ConnectionLost),
    /// [`TimedOut`](ErrorKind::TimedOut) or [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the update may still take effect, and the previous
    /// value is lost.
    #[doc(alias = "FI_CSWAP")]
    pub async fn compare_exchange(&self, current: T, new: T) -> Result<std::result::Result<T, T>> {
        // Some providers compare floats as numbers and others as bits, so their result would not tell the outcome.
        let [current, new] = [current, new].map(bytemuck::cast::<T, T::Bits>);
        let bits = self.peer.atomic::<T::Bits>(self.at);
        let before = bits.compare(CompareOp::Equal, current, new).await?;
        Ok(match before == current {
            true => Ok(bytemuck::cast(before)),
            false => Err(bytemuck::cast(before)),
        })
    }

    /// The buffer that comes back has the results in its last third.
    async fn run(
        &self,
        call: AtomicCall,
        count: usize,
        values: &[T],
        operands: &[T],
    ) -> Result<Buffer> {
        let len = count.saturating_mul(size_of::<T>());
        let (kind, endpoint) = (call.kind::<T>(), self.peer.endpoint().id());
        // Posting checks this too, but only after the buffer has been filled.
        let check_count = || match len > EARLY_CHECK {
            true => check_atomic(&self.peer.shared().lock().core, endpoint, kind, count),
            false => Ok(()),
        };
        let scratch = (self.at.admit(len, Access::empty()))
            .and_then(|()| check_count())
            .and_then(|()| Pool::take_unlimited(self.peer.shared(), len.saturating_mul(3)));
        let mut scratch = scratch.map_err(|error| self.peer.endpoint().explain(error, "atomic"))?;
        scratch.fill(0);
        scratch[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        scratch[len..][..size_of_val(operands)].copy_from_slice(bytemuck::cast_slice(operands));
        let action = Action::Atomic(kind, self.at);
        Ok(Transfer::of_one(&self.peer, scratch, action).await?)
    }
}

impl Peer {
    /// Returns a handle that treats the start of `at` as an atomic `T`, or as an array of them.
    ///
    /// The range must be aligned to the size of `T`. This call sends and checks nothing; each operation of
    /// the [`RemoteAtomic`] checks the range when it starts.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, target) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(target.address())?;
    /// # let region = target.register(64, fabric_async::Access::READ_WRITE).await?;
    /// # let remote = region.remote();
    /// // The second of the region's 64-bit words.
    /// peer.atomic::<u64>(remote.slice(8..)?).fetch_add(3).await?;
    /// assert_eq!(region.slice(8..16)?.to_vec(), 3u64.to_ne_bytes());
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn atomic<T: Element>(&self, at: RemoteRegion) -> RemoteAtomic<T> {
        RemoteAtomic {
            peer: self.clone(),
            at,
            element: PhantomData,
        }
    }

    /// Returns the largest number of elements of type `T` that `call` can handle at once, or `None` if the
    /// provider does not support that call for `T`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let local = fabric_async::Endpoint::builder().provider("local");
    /// # let (sender, receiver) = (local.open().await?, local.open().await?);
    /// # let peer = sender.insert(receiver.address())?;
    /// use fabric_async::{AtomicCall, AtomicOp};
    ///
    /// assert!(peer.atomic_limit::<u64>(AtomicCall::Fetch(AtomicOp::Sum)).is_some());
    /// assert_eq!(peer.atomic_limit::<f64>(AtomicCall::Apply(AtomicOp::BitOr)), None);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "fi_atomicvalid")]
    #[doc(alias = "fi_fetch_atomicvalid")]
    #[doc(alias = "fi_compare_atomicvalid")]
    pub fn atomic_limit<T: Element>(&self, call: AtomicCall) -> Option<usize> {
        let reactor = self.shared().lock();
        (crate::reactor::atomic_limit(&reactor.core, self.endpoint().id(), call.kind::<T>())).ok()
    }
}

fn result_bytes(scratch: &[u8]) -> &[u8] {
    &scratch[scratch.len() / 3 * 2..]
}

fn first_result<T: Element>(scratch: &[u8]) -> T {
    bytemuck::pod_read_unaligned(result_bytes(scratch))
}

fn results<T: Element>(scratch: &[u8]) -> Vec<T> {
    let elements = result_bytes(scratch).chunks_exact(size_of::<T>());
    elements.map(bytemuck::pod_read_unaligned).collect()
}

impl AtomicCall {
    pub(crate) fn kind<T: Element>(self) -> AtomicKind {
        let (form, op) = match self {
            Self::Load => (AtomicForm::Fetching, sys::FI_ATOMIC_READ),
            Self::Apply(op) => (AtomicForm::Plain, op.to_raw()),
            Self::Fetch(op) => (AtomicForm::Fetching, op.to_raw()),
            Self::Compare(op) => (AtomicForm::Comparing, op.to_raw()),
        };
        AtomicKind {
            form,
            datatype: T::DATATYPE,
            op,
        }
    }
}

impl AtomicOp {
    fn to_raw(self) -> sys::fi_op {
        match self {
            Self::Min => sys::FI_MIN,
            Self::Max => sys::FI_MAX,
            Self::Sum => sys::FI_SUM,
            Self::Product => sys::FI_PROD,
            Self::LogicalOr => sys::FI_LOR,
            Self::LogicalAnd => sys::FI_LAND,
            Self::LogicalXor => sys::FI_LXOR,
            Self::BitOr => sys::FI_BOR,
            Self::BitAnd => sys::FI_BAND,
            Self::BitXor => sys::FI_BXOR,
            Self::Write => sys::FI_ATOMIC_WRITE,
        }
    }
}

impl CompareOp {
    fn to_raw(self) -> sys::fi_op {
        match self {
            Self::Equal => sys::FI_CSWAP,
            Self::NotEqual => sys::FI_CSWAP_NE,
            Self::LessOrEqual => sys::FI_CSWAP_LE,
            Self::Less => sys::FI_CSWAP_LT,
            Self::GreaterOrEqual => sys::FI_CSWAP_GE,
            Self::Greater => sys::FI_CSWAP_GT,
            Self::Mask => sys::FI_MSWAP,
        }
    }
}

impl<T> fmt::Debug for RemoteAtomic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteAtomic")
            .field("at", &self.at)
            .finish_non_exhaustive()
    }
}
