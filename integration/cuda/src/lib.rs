//! An imitation of the CUDA driver: one device of 1 GiB, with streams, events and copies, and no kernels.
//!
//! Load the built library by its path, or name it in `LD_PRELOAD`. Each stream is a thread, so work is
//! as asynchronous as on a GPU. A call from a callback, or work on memory that is gone, aborts the process.
//! It shows that the calls are made in a sound order, and nothing about a real driver.
//!
//! Every `unsafe` rests on the caller passing pointers and handles as the driver's manual requires.

/// Defines driver calls that need a current context. Each body gives a `Result<(), Status>`.
macro_rules! calls {
    ($(fn $name:ident($($argument:tt: $Type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $Type),*) -> crate::Status {
            // SAFETY: see the crate's documentation.
            let result: Result<(), crate::Status> = crate::check_thread().and_then(|()| unsafe { $body });
            result.err().unwrap_or(0)
        }
    )*};
}

mod memory;
mod streams;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};

type Status = c_int;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_CONTEXT: Status = 201;
const NOT_READY: Status = 600;
const NOT_SUPPORTED: Status = 801;
const MEMORY_POOLS_SUPPORTED: c_int = 115;
/// The host can flush, and must, since the attribute for ordering is 0.
const FLUSH_WRITES_OPTIONS: c_int = 117;
const CONTEXT: usize = 0xc0de;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static IS_STREAM: Cell<bool> = const { Cell::new(false) };
}

fn check_thread() -> Result<(), Status> {
    if IS_STREAM.get() {
        breach("a callback called the driver");
    }
    (CURRENT.get() == CONTEXT)
        .then_some(())
        .ok_or(INVALID_CONTEXT)
}

fn breach(what: &str) -> ! {
    eprintln!("imitated CUDA: {what}");
    std::process::abort()
}

/// Defines calls that only give a value, through their first argument or the one that is named.
macro_rules! queries {
    ($($name:ident($($argument:tt: $Type:ty),*) { $out:ident = $value:expr })*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $Type),*) -> Status {
            let value = $value;
            // SAFETY: see the crate's documentation.
            unsafe { $out.write(value) };
            0
        }
    )*};
}

queries! {
    cuDriverGetVersion(out: *mut c_int) { out = 12_000 }
    cuDeviceGetCount(out: *mut c_int) { out = 1 }
    cuDeviceGet(out: *mut c_int, ordinal: c_int) { out = ordinal }
    cuDeviceGetAttribute(out: *mut c_int, attribute: c_int, _: c_int) {
        out = c_int::from([MEMORY_POOLS_SUPPORTED, FLUSH_WRITES_OPTIONS].contains(&attribute))
    }
    cuDevicePrimaryCtxRetain(out: *mut usize, _: c_int) { out = CONTEXT }
    cuCtxGetCurrent(out: *mut usize) { out = CURRENT.get() }
    cuGetErrorString(_: Status, out: *mut *const c_char) { out = c"an imitated error".as_ptr() }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_: c_uint) -> Status {
    let is_hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list == "none");
    if is_hidden { NO_DEVICE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(_: c_int) -> Status {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CURRENT.set(context);
    0
}
