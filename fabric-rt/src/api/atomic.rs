//! Typed atomic operations on a peer's memory.

use std::fmt;
use std::marker::PhantomData;

use fabric_sys as sys;

use super::Peer;
use super::memory::{Access, RemoteRegion};
use super::transfer::{Action, Transfer};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::{Buffer, Pool};
use crate::reactor::{AtomicForm, AtomicKind};

/// A type that atomics work on: any integer of fixed width, `f32` or `f64`. The trait is sealed.
pub trait Element: sealed::Element + Copy + PartialEq + Send + Sync + 'static {}

mod sealed {
    pub trait Element: bytemuck::Pod {
        const DATATYPE: u32;
    }
}

macro_rules! elements {
    ($($Type:ty => $datatype:ident),*) => {$(
        impl Element for $Type {}

        impl sealed::Element for $Type {
            const DATATYPE: u32 = sys::$datatype;
        }
    )*};
}

elements! {
    i8 => FI_INT8, i16 => FI_INT16, i32 => FI_INT32, i64 => FI_INT64, i128 => FI_INT128,
    u8 => FI_UINT8, u16 => FI_UINT16, u32 => FI_UINT32, u64 => FI_UINT64, u128 => FI_UINT128,
    f32 => FI_FLOAT, f64 => FI_DOUBLE
}

/// How the target is combined with a value to give the new target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// The smaller.
    Min,
    /// The larger.
    Max,
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// 1 if either is not zero, else 0.
    LogicalOr,
    /// 1 if neither is zero, else 0.
    LogicalAnd,
    /// 1 if just one is zero, else 0.
    LogicalXor,
    /// `|`, on integers.
    BitOr,
    /// `&`, on integers.
    BitAnd,
    /// `^`, on integers.
    BitXor,
    /// The value itself.
    Write,
}

/// When a comparing atomic replaces the target. The operand is on the left, as in libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompareOp {
    /// If `operand == target`.
    Equal,
    /// If `operand != target`.
    NotEqual,
    /// If `operand <= target`.
    LessOrEqual,
    /// If `operand < target`.
    Less,
    /// If `operand >= target`.
    GreaterOrEqual,
    /// If `operand > target`.
    Greater,
    /// Always, but only in the bits that are set in the operand. On integers.
    Mask,
}

/// A call of [`RemoteAtomic`], for asking [whether it is supported](crate::Peer::atomic_limit).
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

/// A `T` in a peer's memory, or the first of several; from [`Peer::atomic`](crate::Peer::atomic).
///
/// Each call completes once it has taken effect. On a slice, each element is updated atomically, but
/// not all of them together. Atomics that come through one domain of the target exclude each other;
/// libfabric promises no more than that.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Access, Endpoint};
///
/// let rxm = Endpoint::builder().provider("tcp;ofi_rxm");
/// let (a, b) = (rxm.bind("127.0.0.1:0").await?, rxm.bind("127.0.0.1:0").await?);
/// let region = b.register(8, Access::READ_WRITE).await?;
///
/// let total = a.insert(b.address())?.atomic::<u64>(region.remote());
/// assert_eq!(total.fetch_add(5).await?, 0);
/// assert_eq!(total.compare_exchange(5, 9).await?, Ok(5));
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Before anything is posted, each call fails with [`Unsupported`](ErrorKind::Unsupported) if the
/// provider lacks it for `T`, [`MessageTooLarge`](ErrorKind::MessageTooLarge) above the provider's
/// number of elements, [`InvalidInput`](ErrorKind::InvalidInput) if the range is too short or not aligned
/// to the size of `T`, and [`PermissionDenied`](ErrorKind::PermissionDenied) if a right is missing.
/// Later it can fail as a write does.
///
/// # Cancel safety
///
/// As for a [`Transfer`](crate::Transfer): a call that is dropped may still take effect, and the value
/// that it fetched is then lost.
#[derive(Clone)]
pub struct RemoteAtomic<T> {
    peer: Peer,
    at: RemoteRegion,
    element: PhantomData<T>,
}

impl<T: Element> RemoteAtomic<T> {
    /// Reads the target.
    pub async fn load(&self) -> Result<T> {
        Ok(first_result(
            &self.run(AtomicCall::Load, 1, &[], &[]).await?,
        ))
    }

    /// Reads `len` elements.
    pub async fn load_slice(&self, len: usize) -> Result<Vec<T>> {
        Ok(results(&self.run(AtomicCall::Load, len, &[], &[]).await?))
    }

    /// Combines the target with `value`.
    pub async fn apply(&self, op: AtomicOp, value: T) -> Result<()> {
        self.apply_slice(op, &[value]).await
    }

    /// Combines as many elements as there are `values`, each with its own.
    pub async fn apply_slice(&self, op: AtomicOp, values: &[T]) -> Result<()> {
        self.run(AtomicCall::Apply(op), values.len(), values, &[])
            .await
            .map(drop)
    }

    /// Combines the target with `value`, and gives what it was before.
    pub async fn fetch(&self, op: AtomicOp, value: T) -> Result<T> {
        Ok(first_result(
            &self.run(AtomicCall::Fetch(op), 1, &[value], &[]).await?,
        ))
    }

    /// Like [`apply_slice`](Self::apply_slice), and gives what the elements were before.
    pub async fn fetch_slice(&self, op: AtomicOp, values: &[T]) -> Result<Vec<T>> {
        Ok(results(
            &self
                .run(AtomicCall::Fetch(op), values.len(), values, &[])
                .await?,
        ))
    }

    /// Replaces the target with `new` if `op` holds for `operand`, and gives what it was before.
    pub async fn compare(&self, op: CompareOp, operand: T, new: T) -> Result<T> {
        Ok(first_result(
            &self
                .run(AtomicCall::Compare(op), 1, &[new], &[operand])
                .await?,
        ))
    }

    /// Like [`compare`](Self::compare) on each element. The two slices must be equally long.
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

    /// Adds `value` to the target, and gives what it was before.
    pub async fn fetch_add(&self, value: T) -> Result<T> {
        self.fetch(AtomicOp::Sum, value).await
    }

    /// Replaces the target with `new` if it is `current`. Like the standard library's, it gives what
    /// the target was before, as `Ok` if it was replaced.
    pub async fn compare_exchange(&self, current: T, new: T) -> Result<std::result::Result<T, T>> {
        let before = self.compare(CompareOp::Equal, current, new).await?;
        Ok(if before == current {
            Ok(before)
        } else {
            Err(before)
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
        let scratch = (self.at.admit(len, Access::empty()))
            .and_then(|()| Pool::take_unlimited(self.peer.shared(), len.saturating_mul(3)));
        let mut scratch = scratch.map_err(|error| self.peer.endpoint().explain(error, "atomic"))?;
        scratch.fill(0);
        scratch[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        scratch[len..][..size_of_val(operands)].copy_from_slice(bytemuck::cast_slice(operands));
        let action = Action::Atomic(call.kind::<T>(), self.at);
        Ok(Transfer::of_one(&self.peer, scratch, action).await?)
    }
}

impl Peer {
    /// Treats the start of `at` as an atomic `T`, or as several in a row.
    #[inline]
    pub fn atomic<T: Element>(&self, at: RemoteRegion) -> RemoteAtomic<T> {
        RemoteAtomic {
            peer: self.clone(),
            at,
            element: PhantomData,
        }
    }

    /// The most elements of type `T` that one such call can take, or `None` if the provider lacks it.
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
