//! What a reduction does with its elements.

use std::fmt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use half::{bf16, f16};

pub(super) use self::sealed::{Combine, Conversion, Operator};

/// The built-in ways in which a collective such as [`Group::all_reduce`](crate::job::Group::all_reduce) can
/// combine the ranks' elements.
///
/// If a reduction does not suit the element type, the collective returns
/// [`InvalidInput`](crate::ErrorKind::InvalidInput). For example, integers have no average, and
/// floating-point numbers have no bitwise operations. To combine elements in another way, pass
/// [a function of your own](Reduce).
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::Reduction;
///
/// let mut highest = [group.rank()];
/// group.all_reduce(&mut highest, Reduction::Max).await?;
/// assert_eq!(highest, [group.size() - 1]);
///
/// let mut has_converged = [u8::from(true)];
/// group.all_reduce(&mut has_converged, Reduction::All).await?;
/// assert_eq!(has_converged, [1]);
/// # group.leave().await }
/// ```
#[doc(alias = "MPI_Op")]
#[doc(alias = "ReduceOp")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum of the elements. Integers wrap around on overflow.
    #[doc(alias = "MPI_SUM")]
    Sum,
    /// The product of the elements. Integers wrap around on overflow.
    #[doc(alias = "MPI_PROD")]
    Product,
    /// The smallest element, or NaN if any element is NaN. It also accepts [`Located`] elements.
    #[doc(alias = "MPI_MIN")]
    Min,
    /// The largest element, or NaN if any element is NaN. It also accepts [`Located`] elements.
    #[doc(alias = "MPI_MAX")]
    Max,
    /// The sum of the elements divided by their number. It accepts only floating-point numbers.
    #[doc(alias = "mean")]
    Average,
    /// The bitwise AND of integers.
    #[doc(alias = "MPI_BAND")]
    BitAnd,
    /// The bitwise OR of integers.
    #[doc(alias = "MPI_BOR")]
    BitOr,
    /// The bitwise exclusive OR of integers.
    #[doc(alias = "MPI_BXOR")]
    BitXor,
    /// The logical AND of integers: 1 if none of them is zero, and otherwise 0.
    #[doc(alias = "MPI_LAND")]
    All,
    /// The logical OR of integers: 1 if at least one of them is not zero, and otherwise 0.
    #[doc(alias = "MPI_LOR")]
    Any,
    /// The logical exclusive OR of integers: 1 if an odd number of them are not zero, and otherwise 0.
    #[doc(alias = "MPI_LXOR")]
    Parity,
}

/// An integer or floating-point type that a [`Reduction`] can combine. This trait is sealed, so you cannot
/// implement it.
///
/// The `f16` and `bf16` types of the `half` crate are sent and combined as `f32`, and the result is rounded
/// once at the end.
pub trait Number: Pod + Send + Sync + PartialOrd + sealed::Arithmetic {}

/// A way to combine two elements of type `T`: either a [`Reduction`], or a function of your own. This trait
/// is sealed, so you cannot implement it.
///
/// Your function must be the same on every rank, and must be associative and commutative. It may run on one
/// of the library's threads. If it panics, the group fails.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// let mut level = [200_u8];
/// group.all_reduce(&mut level, |a: u8, b: u8| a.saturating_add(b)).await?;
/// assert_eq!(level[0], if group.size() == 1 { 200 } else { 255 });
/// # group.leave().await }
/// ```
#[doc(alias = "MPI_Op_create")]
pub trait Reduce<T>: sealed::IntoOperator<T> {}

/// A number together with an index that says where it came from.
///
/// Reduce these with [`Reduction::Min`] or [`Reduction::Max`] to learn both the smallest or largest number
/// and its index. If several numbers are equal, the result has the lowest of their indices.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::{Located, Reduction};
///
/// let residual = 1.0 + group.rank() as f64;
/// let mut worst = [Located::new(residual, group.rank() as u64)];
/// group.all_reduce(&mut worst, Reduction::Max).await?;
/// assert_eq!(worst[0].value(), group.size() as f64);
/// assert_eq!(worst[0].index(), group.size() as u64 - 1);
/// # group.leave().await }
/// ```
#[doc(alias = "MPI_MINLOC")]
#[doc(alias = "MPI_MAXLOC")]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    index: u64,
}

#[expect(missing_debug_implementations, unreachable_pub)]
mod sealed {
    use super::*;

    /// Combines the elements of the second slice into those of the first. Neither need be aligned.
    #[derive(Clone)]
    pub enum Combine {
        BuiltIn(fn(&mut [u8], &[u8])),
        Own(Arc<Function>),
    }

    pub type Function = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

    /// Fills the first slice from the second.
    pub type Conversion = fn(&mut [u8], &[u8]);

    pub struct Operator {
        pub code: u8,
        /// The size of an element while it is combined.
        pub width: usize,
        pub combine: Combine,
        /// Makes the result of so many terms final.
        pub finish: Option<fn(&mut [u8], usize)>,
        /// To the type in which elements are combined, and back.
        pub conversions: Option<[Conversion; 2]>,
    }

    pub trait Arithmetic {
        fn operator(reduction: Reduction) -> Option<Operator>;
    }

    pub trait IntoOperator<T> {
        fn into_operator(self) -> std::result::Result<Operator, Reduction>;
    }
}

impl Reduction {
    /// In the order of their codes on the wire.
    pub(super) const ALL: [Self; 11] = [
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
        Self::All,
        Self::Any,
        Self::Parity,
    ];

    fn with<T>(self, combine: fn(&mut [u8], &[u8])) -> Operator {
        Operator {
            code: self as u8,
            width: size_of::<T>(),
            combine: Combine::BuiltIn(combine),
            finish: None,
            conversions: None,
        }
    }
}

impl<T: Number> Located<T> {
    /// Pairs `value` with an `index` of your choice, such as a rank or a position in a distributed array.
    pub fn new(value: T, index: u64) -> Self {
        Self { value, index }
    }

    /// Returns the number.
    pub fn value(self) -> T {
        self.value
    }

    /// Returns the index that says where the number came from.
    pub fn index(self) -> u64 {
        self.index
    }

    fn better(self, other: Self, beats: fn(T, T) -> bool) -> Self {
        let (ours, theirs) = (self.value, other.value);
        let wins = beats(theirs, ours) || !beats(ours, theirs) && other.index < self.index;
        if wins { other } else { self }
    }
}

impl<T: Number + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.value(), self.index())
    }
}

/// Makes a function on bytes of one on elements.
macro_rules! on_bytes {
    ($Type:ty, $combine:expr) => {
        |into, from| each::<$Type>(into, from, $combine)
    };
}

macro_rules! integers {
    ($($Type:ty),*) => {$(
        impl Number for $Type {}

        impl sealed::Arithmetic for $Type {
            fn operator(reduction: Reduction) -> Option<Operator> {
                let mut operator = reduction.with::<Self>(match reduction {
                    Reduction::Sum => on_bytes!(Self, Self::wrapping_add),
                    Reduction::Product => on_bytes!(Self, Self::wrapping_mul),
                    Reduction::Min => on_bytes!(Self, Self::min),
                    Reduction::Max => on_bytes!(Self, Self::max),
                    Reduction::BitAnd => on_bytes!(Self, |a, b| a & b),
                    Reduction::BitOr | Reduction::Any => on_bytes!(Self, |a, b| a | b),
                    Reduction::BitXor => on_bytes!(Self, |a, b| a ^ b),
                    Reduction::All => on_bytes!(Self, |a, b| (a != 0 && b != 0).into()),
                    Reduction::Parity => on_bytes!(Self, |a, b| ((a != 0) != (b != 0)).into()),
                    Reduction::Average => return None,
                });
                if matches!(reduction, Reduction::All | Reduction::Any | Reduction::Parity) {
                    operator.finish = Some(|data, _| map::<Self>(data, |value| (value != 0).into()));
                }
                Some(operator)
            }
        }
    )*};
}

macro_rules! floats {
    ($($Type:ty),*) => {$(
        impl Number for $Type {}

        impl sealed::Arithmetic for $Type {
            fn operator(reduction: Reduction) -> Option<Operator> {
                let mut operator = reduction.with::<Self>(match reduction {
                    Reduction::Sum | Reduction::Average => on_bytes!(Self, |a, b| a + b),
                    Reduction::Product => on_bytes!(Self, |a, b| a * b),
                    Reduction::Min => on_bytes!(Self, |a, b| if b < a || b.is_nan() { b } else { a }),
                    Reduction::Max => on_bytes!(Self, |a, b| if b > a || b.is_nan() { b } else { a }),
                    _ => return None,
                });
                if reduction == Reduction::Average {
                    operator.finish = Some(|data, terms| map::<Self>(data, |sum| sum / terms as Self));
                }
                Some(operator)
            }
        }
    )*};
}

macro_rules! halves {
    ($($Type:ty),*) => {$(
        impl Number for $Type {}

        impl sealed::Arithmetic for $Type {
            fn operator(reduction: Reduction) -> Option<Operator> {
                let widen: Conversion = |into, from| convert(into, from, Self::to_f32);
                let narrow: Conversion = |into, from| convert(into, from, Self::from_f32);
                Some(Operator { conversions: Some([widen, narrow]), ..f32::operator(reduction)? })
            }
        }
    )*};
}

integers!(
    i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize
);
floats!(f32, f64);
halves!(f16, bf16);

impl<T: Number> Reduce<T> for Reduction {}

impl<T: Number> sealed::IntoOperator<T> for Reduction {
    fn into_operator(self) -> Result<Operator, Reduction> {
        T::operator(self).ok_or(self)
    }
}

impl<T: Number> Reduce<Located<T>> for Reduction {}

impl<T: Number> sealed::IntoOperator<Located<T>> for Reduction {
    fn into_operator(self) -> Result<Operator, Reduction> {
        Ok(self.with::<Located<T>>(match self {
            Self::Min => on_bytes!(Located<T>, |a, b| a
                .better(b, |a, b| a < b || is_nan(a) && !is_nan(b))),
            Self::Max => on_bytes!(Located<T>, |a, b| a
                .better(b, |a, b| a > b || is_nan(a) && !is_nan(b))),
            _ => return Err(self),
        }))
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Send + Sync + 'static> Reduce<T> for F {}

impl<T: Pod, F: Fn(T, T) -> T + Send + Sync + 'static> sealed::IntoOperator<T> for F {
    fn into_operator(self) -> Result<Operator, Reduction> {
        let combine = Combine::Own(Arc::new(move |into, from| each(into, from, &self)));
        Ok(Operator {
            code: u8::MAX,
            width: size_of::<T>(),
            combine,
            finish: None,
            conversions: None,
        })
    }
}

impl Combine {
    /// For the collectives that combine nothing.
    pub(super) const NONE: Self = Self::BuiltIn(|_, _| {});

    /// `false` means that the user's function has panicked.
    #[inline]
    #[must_use]
    pub(super) fn apply(&self, into: &mut [u8], from: &[u8]) -> bool {
        match self {
            Self::BuiltIn(combine) => {
                combine(into, from);
                true
            }
            Self::Own(combine) => {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| combine(into, from)))
                    .is_ok()
            }
        }
    }
}

#[inline]
fn is_nan<T: Number>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

#[inline]
fn each<T: Pod>(into: &mut [u8], from: &[u8], combine: impl Fn(T, T) -> T) {
    let size = size_of::<T>();
    for (into, from) in into.chunks_exact_mut(size).zip(from.chunks_exact(size)) {
        let result = combine(pod_read_unaligned(into), pod_read_unaligned(from));
        into.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

fn map<T: Pod>(data: &mut [u8], change: impl Fn(T) -> T) {
    for element in data.chunks_exact_mut(size_of::<T>()) {
        element.copy_from_slice(bytemuck::bytes_of(&change(pod_read_unaligned(element))));
    }
}

fn convert<A: Pod, B: Pod>(into: &mut [u8], from: &[u8], change: impl Fn(A) -> B) {
    for (into, from) in into
        .chunks_exact_mut(size_of::<B>())
        .zip(from.chunks_exact(size_of::<A>()))
    {
        into.copy_from_slice(bytemuck::bytes_of(&change(pod_read_unaligned(from))));
    }
}
