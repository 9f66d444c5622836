//! libfabric's provider interface: the objects, and their tables of operations.

/// Builds a static table of operations. libfabric's inline calls do not look for null entries, so those
/// after the semicolon get a function that fails with `FI_ENOSYS`.
macro_rules! table {
    ($Table:ident { $($entry:ident $(: $function:expr)?),* $(; $($missing:ident),*)? }) => {{
        static TABLE: fabric_sys::$Table = fabric_sys::$Table {
            size: size_of::<fabric_sys::$Table>(),
            $($entry: Some(table!(@function $entry $($function)?)),)*
            $($($missing: Some($crate::ffi::Missing::FUNCTION),)*)?
        };
        (&raw const TABLE).cast_mut()
    }};
    (@function $entry:ident) => { $entry };
    (@function $entry:ident $function:expr) => { $function };
}

/// Defines the entries for transfers. Each only puts its arguments into the form that its kind shares.
macro_rules! entries {
    ($($name:ident($($argument:ident: $Type:ty),*) => $body:expr;)*) => {$(
        unsafe extern "C" fn $name($($argument: $Type),*) -> isize {
            // SAFETY: rules 1 and 4.
            let call = || unsafe { $body };
            size(call())
        }
    )*};
}

mod addresses;
mod atomics;
mod counter;
mod direct;
mod endpoint;
mod entry;
mod events;
mod fabric;
mod info;
mod messages;
mod object;
mod queue;
mod region;
mod request;
mod rma;
mod wait;

use std::ffi::c_int;

pub use self::direct::{Direct, note_awake, parts_served};
pub use self::entry::{library, provider};
use crate::error::{Error, Result};

/// A type of table entry, with a function of that type which fails.
trait Missing {
    const FUNCTION: Self;
}

macro_rules! missing {
    ($first:ident $($rest:ident)*) => {
        impl<R: From<i16>, $first, $($rest),*> Missing for unsafe extern "C" fn($first, $($rest),*) -> R {
            const FUNCTION: Self = {
                extern "C" fn fail<R: From<i16>, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    R::from(-Error::NOT_IMPLEMENTED.0 as i16)
                }
                fail
            };
        }
        missing!($($rest)*);
    };
    () => {};
}

missing!(A B C D E F G H);

/// A result as calls return it.
#[inline(always)]
fn code(result: Result) -> c_int {
    result.map_or_else(|error| -error.0, |()| 0)
}

#[inline(always)]
fn size(result: Result) -> isize {
    code(result) as isize
}

/// An array that the application passes, whose pointer may be null if it is empty.
///
/// # Safety
///
/// Otherwise as for [`std::slice::from_raw_parts`].
#[inline(always)]
unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    match count {
        0 => &[],
        // SAFETY: passed on from the caller.
        _ => unsafe { std::slice::from_raw_parts(start, count) },
    }
}

/// Copies as much of `bytes` as fits into a buffer of `*len` bytes, and sets `*len` to their whole length.
///
/// # Safety
///
/// Both pointers must be valid.
unsafe fn copy_out(bytes: &[u8], buffer: *mut std::ffi::c_void, len: *mut usize) -> Result {
    // SAFETY: passed on from the caller.
    unsafe {
        let room = len.replace(bytes.len());
        if room > 0 {
            (buffer.cast::<u8>()).copy_from_nonoverlapping(bytes.as_ptr(), room.min(bytes.len()));
        }
        Error::TOO_SMALL.unless(room >= bytes.len())
    }
}
