//! Atomic operations, which the target carries out on its own memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use fabric_sys::*;

use crate::span::Span;

/// The most bytes that one operation changes.
pub(crate) const MAX_LEN: usize = 4096;

/// The call by which an operation is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Plain = 0,
    Fetching = 1,
    Comparing = 2,
}

/// An operation that is defined for its type of element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Atomic {
    form: Form,
    datatype: fi_datatype,
    op: fi_op,
}

impl Atomic {
    pub(crate) fn new(form: Form, datatype: fi_datatype, op: fi_op) -> Option<Self> {
        let suits_form = match form {
            Form::Plain => op <= FI_ATOMIC_WRITE && op != FI_ATOMIC_READ,
            Form::Fetching => op <= FI_ATOMIC_WRITE,
            Form::Comparing => (FI_CSWAP..=FI_MSWAP).contains(&op),
        };
        let is_bitwise = matches!(op, FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP);
        let suits_type = datatype <= FI_UINT64 || datatype <= FI_DOUBLE && !is_bitwise;
        (suits_form && suits_type).then_some(Self { form, datatype, op })
    }

    pub(crate) fn encode(self) -> u64 {
        self.form as u64 | u64::from(self.datatype) << 8 | u64::from(self.op) << 16
    }

    pub(crate) fn decode(word: u64) -> Option<Self> {
        let [form, datatype, op, ..] = word.to_le_bytes();
        let form = *[Form::Plain, Form::Fetching, Form::Comparing].get(usize::from(form))?;
        Self::new(form, datatype.into(), op.into())
    }

    pub(crate) fn element_size(self) -> usize {
        match self.datatype {
            FI_INT8 | FI_UINT8 => 1,
            FI_INT16 | FI_UINT16 => 2,
            FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
            _ => 8,
        }
    }

    pub(crate) fn fetches(self) -> bool {
        self.form != Form::Plain
    }

    pub(crate) fn only_reads(self) -> bool {
        self.op == FI_ATOMIC_READ
    }

    /// The bytes that the initiator sends for `len` bytes of target: operands, then values to compare with.
    pub(crate) fn input_len(self, len: usize) -> usize {
        match self.form {
            Form::Comparing => 2 * len,
            _ if self.only_reads() => 0,
            _ => len,
        }
    }

    /// The rights that the region must give.
    pub(crate) fn access(self) -> u64 {
        match self.form {
            Form::Plain => FI_REMOTE_WRITE,
            _ if self.only_reads() => FI_REMOTE_READ,
            _ => FI_REMOTE_READ | FI_REMOTE_WRITE,
        }
    }

    /// Changes each whole element of `target`, and puts what it held into `results`, as far as that goes.
    pub(crate) fn apply(self, target: Span<'_>, input: Span<'_>, results: Span<'_>) {
        macro_rules! each {
            ($Element:ty, $Bits:ty, $Atomic:ty) => {{
                const SIZE: usize = size_of::<$Element>();
                let read = |span: Span<'_>| {
                    let mut bytes = [0; SIZE];
                    Span::of(&mut bytes).copy_from(span);
                    bytes
                };
                for offset in (0..target.len() / SIZE).map(|index| index * SIZE) {
                    let operand = <$Element>::from_ne_bytes(read(input.skip(offset)));
                    let compare = <$Element>::from_ne_bytes(read(input.skip(target.len() + offset)));
                    let update = |old: $Bits| {
                        let old = <$Element>::from_ne_bytes(old.to_ne_bytes());
                        let new = updated(self.op, old, operand, compare)?;
                        Some(<$Bits>::from_ne_bytes(new.to_ne_bytes()))
                    };
                    let place = target.skip(offset);
                    let old = if place.start().addr().is_multiple_of(SIZE) {
                        // SAFETY: the element is aligned, and within a region with the rights (rule 1).
                        let place = unsafe { <$Atomic>::from_ptr(place.start().cast()) };
                        // Other domains and the application's own threads may use the element too.
                        (place.fetch_update(SeqCst, SeqCst, update)).unwrap_or_else(|old| old)
                    } else {
                        let old = <$Bits>::from_ne_bytes(read(place));
                        if let Some(new) = update(old) {
                            place.copy_from(Span::of(&mut new.to_ne_bytes()));
                        }
                        old
                    };
                    results.skip(offset).copy_from(Span::of(&mut old.to_ne_bytes()));
                }
            }};
        }
        match self.datatype {
            FI_INT8 => each!(i8, u8, AtomicU8),
            FI_UINT8 => each!(u8, u8, AtomicU8),
            FI_INT16 => each!(i16, u16, AtomicU16),
            FI_UINT16 => each!(u16, u16, AtomicU16),
            FI_INT32 => each!(i32, u32, AtomicU32),
            FI_UINT32 => each!(u32, u32, AtomicU32),
            FI_INT64 => each!(i64, u64, AtomicU64),
            FI_UINT64 => each!(u64, u64, AtomicU64),
            FI_FLOAT => each!(f32, u32, AtomicU32),
            _ => each!(f64, u64, AtomicU64),
        }
    }
}

trait Element: Copy + PartialOrd + Default {
    const ONE: Self;
    /// The operations that differ between integers and floats.
    fn compute(self, op: fi_op, operand: Self, mask: Self) -> Option<Self>;
}

macro_rules! elements {
    (integers: $($Integer:ty),*; floats: $($Float:ty),*) => {
        $(impl Element for $Integer {
            const ONE: Self = 1;
            fn compute(self, op: fi_op, operand: Self, mask: Self) -> Option<Self> {
                Some(match op {
                    FI_SUM => self.wrapping_add(operand),
                    FI_PROD => self.wrapping_mul(operand),
                    FI_BOR => self | operand,
                    FI_BAND => self & operand,
                    FI_BXOR => self ^ operand,
                    FI_MSWAP => operand & mask | self & !mask,
                    _ => return None,
                })
            }
        })*
        $(impl Element for $Float {
            const ONE: Self = 1.0;
            fn compute(self, op: fi_op, operand: Self, _: Self) -> Option<Self> {
                match op {
                    FI_SUM => Some(self + operand),
                    FI_PROD => Some(self * operand),
                    _ => None,
                }
            }
        })*
    };
}

elements!(integers: i8, u8, i16, u16, i32, u32, i64, u64; floats: f32, f64);

/// The new value as `fi_atomic(3)` defines it, or `None` to leave the old one.
fn updated<T: Element>(op: fi_op, old: T, operand: T, compare: T) -> Option<T> {
    let is_set = |value: T| value != T::default();
    let truth = |is_true: bool| Some(if is_true { T::ONE } else { T::default() });
    let replaces = match op {
        FI_MIN => operand < old,
        FI_MAX => operand > old,
        FI_ATOMIC_WRITE => true,
        FI_CSWAP => compare == old,
        FI_CSWAP_NE => compare != old,
        FI_CSWAP_LE => compare <= old,
        FI_CSWAP_LT => compare < old,
        FI_CSWAP_GE => compare >= old,
        FI_CSWAP_GT => compare > old,
        FI_LOR => return truth(is_set(old) || is_set(operand)),
        FI_LAND => return truth(is_set(old) && is_set(operand)),
        FI_LXOR => return truth(is_set(old) != is_set(operand)),
        _ => return old.compute(op, operand, compare),
    };
    replaces.then_some(operand)
}
