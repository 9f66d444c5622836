//! Turns libfabric's own log into `tracing` events, with the target `libfabric`.
//!
//! It warns of much that is normal, such as a peer that closes. So its warnings are `DEBUG` events, and
//! the rest is `TRACE`.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_sys::{self as sys, Library};
use tracing::Level;

use crate::base::foreign::contain;

const TARGET: &str = "libfabric";
/// `FI_LOG_WARN`.
const WARNING: c_uint = 0;
/// `FI_LOG_PROV_FILTERED`: the variable `FI_LOG_PROV` leaves this provider out.
const FILTERED: u64 = 1;
/// `enum fi_log_subsys`.
const SUBSYSTEMS: [&str; 10] = [
    "core", "fabric", "domain", "ep_ctrl", "ep_data", "av", "cq", "eq", "mr", "cntr",
];

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// `fid_logging` of `fi_ext.h`.
#[repr(C)]
struct Logger {
    fid: sys::fid,
    ops: &'static LoggerOps,
}

/// `fi_ops_log`.
#[repr(C)]
struct LoggerOps {
    size: usize,
    enabled: extern "C" fn(*const Origin, c_uint, c_uint, u64) -> c_int,
    /// Null keeps the library's own limit on repeated lines.
    ready: usize,
    log: unsafe extern "C" fn(*const Origin, c_uint, c_uint, *const c_char, c_int, *const c_char),
}

/// The start of `fi_provider`.
#[repr(C)]
struct Origin {
    versions: [u32; 2],
    context: sys::fi_context,
    name: *const c_char,
}

/// It does nothing where the user has asked for libfabric's own output, or other code takes the log.
pub(super) fn route_to_tracing(library: &Library) {
    static OPS: LoggerOps = LoggerOps {
        size: size_of::<LoggerOps>(),
        enabled: is_enabled,
        ready: 0,
        log: write_line,
    };
    if std::env::var_os("FI_LOG_LEVEL").is_some() {
        return;
    }
    let logger = Logger {
        fid: sys::fid {
            fclass: sys::FI_CLASS_LOG as usize,
            ..Default::default()
        },
        ops: &OPS,
    };
    // SAFETY: the service takes a `fid_logging`. The handler is a plain function that does not unwind.
    unsafe {
        if super::import(library, c"logging", logger) {
            libc::atexit(mute_log);
        }
    }
}

/// For the end of the process, when libfabric goes on logging after a subscriber's thread-locals are gone.
pub(crate) extern "C" fn mute_log() {
    IS_MUTED.store(true, Ordering::Relaxed);
}

extern "C" fn is_enabled(_: *const Origin, level: c_uint, _: c_uint, flags: u64) -> c_int {
    // Providers log an error before they return `errno`, and libfabric saves that only after asking.
    // SAFETY: the call has no conditions.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: it is this thread's own.
    let saved = unsafe { errno.read() };
    let mut is_wanted = false;
    if flags & FILTERED == 0 && !IS_MUTED.load(Ordering::Relaxed) {
        contain(|| {
            is_wanted = match level {
                WARNING => tracing::event_enabled!(target: TARGET, Level::DEBUG),
                _ => tracing::event_enabled!(target: TARGET, Level::TRACE),
            }
        });
    }
    // SAFETY: as above.
    unsafe { errno.write(saved) };
    is_wanted.into()
}

/// # Safety
///
/// The pointers must be null, or a provider and C strings.
unsafe extern "C" fn write_line(
    origin: *const Origin,
    level: c_uint,
    subsystem: c_uint,
    function: *const c_char,
    line: c_int,
    message: *const c_char,
) {
    if IS_MUTED.load(Ordering::Relaxed) {
        return;
    }
    // SAFETY: passed on from the caller.
    let [provider, function, message] = unsafe {
        let name = origin
            .as_ref()
            .map_or(std::ptr::null(), |origin| origin.name);
        [name, function, message].map(|text| match text.is_null() {
            true => Cow::Borrowed(""),
            false => CStr::from_ptr(text).to_string_lossy(),
        })
    };
    let (subsystem, message) = (SUBSYSTEMS.get(subsystem as usize), message.trim_end());
    contain(|| match level {
        WARNING => {
            tracing::debug!(target: TARGET, %provider, subsystem, %function, line, "{message}")
        }
        _ => tracing::trace!(target: TARGET, %provider, subsystem, %function, line, "{message}"),
    });
}

#[cfg(test)]
mod tests {
    use std::{fs, io, ptr};

    use tracing_subscriber::filter::dynamic_filter_fn;
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    #[test]
    fn a_subscriber_cannot_change_errno() {
        let filter = dynamic_filter_fn(|_, _| fs::read("/").is_err());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(filter), || {
            assert!(fs::read("").is_err());
            assert_eq!(is_enabled(ptr::null(), WARNING, 0, 0), 1);
            assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::NotFound);
        });
    }
}
