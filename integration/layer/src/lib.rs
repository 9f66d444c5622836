//! A strict libfabric for tests: it demands what hardware providers do and software ones do not.
//!
//! Name the built shared library in `FABRIC_ASYNC_LIBFABRIC`. It offers the made-up providers `efa`
//! and `cxi` (see `profile.rs`), which carry their traffic over `tcp;ofi_rxm` and `udp`, and the
//! real `tcp` untouched. A breach of a demand is printed and aborts the process.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `FABRIC_LAYER_REAL` | The real library's file | `libfabric.so.1` |
//! | `FABRIC_LAYER_SEED` | Chooses which writes and completions are late | 0 |
//! | `FABRIC_LAYER_FAULT` | `corrupt`, `lose-reads`, `keep-keys` or `crash`, for the tests of `fabric-bench check` | |
//! | `FABRIC_LAYER_NEEDS_CUDA` | If set, `FI_OPT_CUDA_API_PERMITTED` is refused, as without GDRCopy | |
//!
//! Their reliable endpoints grant `FI_HMEM` if asked. They reach CUDA and Level Zero memory, refuse
//! ROCm's, and take a device's address to be a host's with bit 55 set, so that nothing else can follow it.
//!
//! The made-up providers have the calls that `fabric-sys` binds; other table entries are null.
//!
//! # Safety
//!
//! The `unsafe` blocks rest on three rules.
//!
//! 1. The application calls as libfabric's manual pages require: its pointers are valid, and its
//!    buffers and contexts stay so until their completion is read or their endpoint is closed.
//! 2. Each of our tables is installed only in an `Object` of the matching type, so the first
//!    argument of an entry is such an object, and open.
//! 3. A real object stays open as long as our object or record that holds it.

/// Reports a breach and aborts unless the condition holds.
macro_rules! demand {
    ($condition:expr, $($breach:tt)+) => {
        if !$condition {
            $crate::breach(format_args!($($breach)+))
        }
    };
}

/// Builds a static ops table whose other entries are null.
macro_rules! table {
    ($Table:ident { $($entry:ident $(: $function:expr)?),* $(,)? }) => {{
        static TABLE: $Table = {
            // SAFETY: a table is a size and optional functions, for which zeros are valid.
            let mut table: $Table = unsafe { std::mem::zeroed() };
            table.size = size_of::<$Table>();
            $(table.$entry = Some(table!(@function $entry $($function)?));)*
            table
        };
        (&raw const TABLE).cast_mut()
    }};
    (@function $entry:ident) => { $entry };
    (@function $entry:ident $function:expr) => { $function };
}

mod address;
mod context;
mod counter;
mod domain;
mod endpoint;
mod fabric;
mod flight;
mod info;
mod object;
mod profile;
mod queue;
mod real;
mod region;
mod request;
mod schedule;
mod transfer;

use std::ffi::{c_char, c_int, c_void};
use std::fmt;

use fabric_sys::{fi_fabric_attr, fi_info, fid_fabric};

use crate::real::real;

#[unsafe(no_mangle)]
extern "C" fn fi_version() -> u32 {
    // SAFETY: the function takes nothing.
    unsafe { (real().version)() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: rule 1.
    unsafe {
        info::offer(hints, list, |hints, found| {
            (real().getinfo)(version, node, service, flags, hints, found)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_freeinfo(info: *mut fi_info) {
    // SAFETY: rule 1, and every `fi_info` that we hand out is the real library's.
    unsafe { (real().freeinfo)(info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_dupinfo(info: *const fi_info) -> *mut fi_info {
    // SAFETY: rule 1.
    unsafe { (real().dupinfo)(info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attr: *mut fi_fabric_attr,
    fabric: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rule 1.
    unsafe { fabric::open(attr, fabric, context) }
}

#[unsafe(no_mangle)]
extern "C" fn fi_strerror(code: c_int) -> *const c_char {
    // SAFETY: the function accepts any code.
    unsafe { (real().strerror)(code) }
}

/// An error code could be swallowed by the code under test; an abort cannot.
fn breach(what: fmt::Arguments<'_>) -> ! {
    eprintln!("fabric-test-layer: breach: {what}");
    std::process::abort()
}

/// An error number as calls return it.
const fn error(code: u32) -> c_int {
    -(code as c_int)
}
