//! What each atomic should do, as `fi_atomic(3)` defines it.

use std::fmt::Debug;

use fabric_async::{AtomicCall, AtomicOp, CompareOp, Element};

pub(super) trait Number: Element + bytemuck::Pod + PartialOrd + Debug {
    /// They start with zero and one, and include a value with the top bit and one that fills the width.
    const SAMPLES: [Self; 5];

    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    /// `None` on floats.
    fn bitwise(all: [Self; 3], op: fn([u128; 3]) -> u128) -> Option<Self>;
}

macro_rules! integers {
    ($($Type:ty),*) => {$(
        impl Number for $Type {
            const SAMPLES: [Self; 5] = [0, 1, 6, !2, Self::MAX / 3];

            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            fn bitwise(all: [Self; 3], op: fn([u128; 3]) -> u128) -> Option<Self> {
                Some(op(all.map(|one| one as u128)) as Self)
            }
        }
    )*};
}

macro_rules! floats {
    ($($Type:ty),*) => {$(
        impl Number for $Type {
            const SAMPLES: [Self; 5] = [0.0, 1.0, 6.0, -2.5, 1e10 / 3.0];

            fn sum(self, other: Self) -> Self {
                self + other
            }

            fn product(self, other: Self) -> Self {
                self * other
            }

            fn bitwise(_: [Self; 3], _: fn([u128; 3]) -> u128) -> Option<Self> {
                None
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);
floats!(f32, f64);

pub(super) fn all_calls() -> impl Iterator<Item = AtomicCall> {
    use {AtomicOp::*, CompareOp::*};
    let ops = [
        Min, Max, Sum, Product, LogicalOr, LogicalAnd, LogicalXor, BitOr, BitAnd, BitXor, Write,
    ];
    let comparisons = [
        Equal,
        NotEqual,
        LessOrEqual,
        Less,
        GreaterOrEqual,
        Greater,
        Mask,
    ];
    [AtomicCall::Load]
        .into_iter()
        .chain(ops.map(AtomicCall::Apply))
        .chain(ops.map(AtomicCall::Fetch))
        .chain(comparisons.map(AtomicCall::Compare))
}

/// The new target, or `None` if the call is not defined on `T`. Only comparisons use `new`.
pub(super) fn outcome<T: Number>(call: AtomicCall, target: T, operand: T, new: T) -> Option<T> {
    let [zero, one, ..] = T::SAMPLES;
    let truth = |holds| Some(if holds { one } else { zero });
    let replace = |holds, with| Some(if holds { with } else { target });
    let bitwise = |op| T::bitwise([target, operand, new], op);
    match call {
        AtomicCall::Load => Some(target),
        AtomicCall::Apply(op) | AtomicCall::Fetch(op) => match op {
            AtomicOp::Min => replace(operand < target, operand),
            AtomicOp::Max => replace(operand > target, operand),
            AtomicOp::Sum => Some(target.sum(operand)),
            AtomicOp::Product => Some(target.product(operand)),
            AtomicOp::LogicalOr => truth(target != zero || operand != zero),
            AtomicOp::LogicalAnd => truth(target != zero && operand != zero),
            AtomicOp::LogicalXor => truth((target != zero) != (operand != zero)),
            AtomicOp::BitOr => bitwise(|[a, b, _]| a | b),
            AtomicOp::BitAnd => bitwise(|[a, b, _]| a & b),
            AtomicOp::BitXor => bitwise(|[a, b, _]| a ^ b),
            AtomicOp::Write => Some(operand),
            _ => unreachable!("{op:?} has no model"),
        },
        AtomicCall::Compare(op) => match op {
            CompareOp::Equal => replace(operand == target, new),
            CompareOp::NotEqual => replace(operand != target, new),
            CompareOp::LessOrEqual => replace(operand <= target, new),
            CompareOp::Less => replace(operand < target, new),
            CompareOp::GreaterOrEqual => replace(operand >= target, new),
            CompareOp::Greater => replace(operand > target, new),
            CompareOp::Mask => bitwise(|[target, mask, new]| new & mask | target & !mask),
            _ => unreachable!("{op:?} has no model"),
        },
        _ => unreachable!("{call:?} has no model"),
    }
}
