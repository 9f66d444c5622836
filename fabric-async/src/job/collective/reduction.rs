//! What an all-reduce does with its elements.

use bytemuck::Pod;

/// How [`Group::all_reduce`](crate::job::Group::all_reduce) combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least, or NaN if there is one.
    Min,
    /// The greatest, or NaN if there is one.
    Max,
}

/// An integer or a float, which an all-reduce can combine. The trait is sealed.
pub trait Number: Pod + Send + Sync + sealed::Arithmetic {}

mod sealed {
    pub trait Arithmetic: Copy + PartialOrd {
        /// `i`, `u` or `f`.
        const CLASS: u8;
        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
    }
}

/// Combines the elements of the second slice into those of the first. Neither need be aligned.
pub(super) type Combine = fn(&mut [u8], &[u8]);

macro_rules! numbers {
    ($($class:literal, $plus:path, $times:path: $($Type:ty),+;)*) => {$($(
        impl Number for $Type {}

        impl sealed::Arithmetic for $Type {
            const CLASS: u8 = $class;

            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )+)*};
}

numbers! {
    b'i', Self::wrapping_add, Self::wrapping_mul: i8, i16, i32, i64, i128, isize;
    b'u', Self::wrapping_add, Self::wrapping_mul: u8, u16, u32, u64, u128, usize;
    b'f', std::ops::Add::add, std::ops::Mul::mul: f32, f64;
}

impl Reduction {
    /// In the order of their codes on the wire.
    pub(super) const ALL: [Self; 4] = [Self::Sum, Self::Product, Self::Min, Self::Max];

    pub(super) fn combine<T: Number>(self) -> Combine {
        match self {
            Self::Sum => |into, from| each(into, from, T::plus),
            Self::Product => |into, from| each(into, from, T::times),
            Self::Min => {
                |into, from| each(into, from, |a: T, b| if b < a || is_nan(b) { b } else { a })
            }
            Self::Max => {
                |into, from| each(into, from, |a: T, b| if b > a || is_nan(b) { b } else { a })
            }
        }
    }
}

#[inline]
fn is_nan<T: Number>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

#[inline]
fn each<T: Number>(into: &mut [u8], from: &[u8], combine: impl Fn(T, T) -> T) {
    let (read, size) = (bytemuck::pod_read_unaligned, size_of::<T>());
    for (into, from) in into.chunks_exact_mut(size).zip(from.chunks_exact(size)) {
        let result = combine(read(into), read(from));
        into.copy_from_slice(bytemuck::bytes_of(&result));
    }
}
