//! Keeps a child that was forked without `exec` away from its parent's domains.
//!
//! The child has none of the library's threads, and shares every socket with its parent. So new work
//! fails at once there, and what was inherited fails and is dropped without a call to libfabric.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::error::{Error, ErrorKind, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Returns whether this process was forked, without `exec`, from one that had already used the library.
///
/// Such a child has none of the library's threads, so the library's operations fail in it with
/// [`Unsupported`](crate::ErrorKind::Unsupported). Fork before you first use the library, or start a new
/// program with `exec`.
///
/// ```
/// assert!(!fabric_async::process::is_forked_child());
/// ```
#[inline]
pub fn is_forked_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

/// Comes before the library starts a thread or calls libfabric. It fails in a forked child.
pub(crate) fn check() -> Result<()> {
    extern "C" fn in_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
    }
    static REGISTER: Once = Once::new();
    if is_forked_child() {
        return Err(error());
    }
    // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    Ok(())
}

pub(crate) fn error() -> Error {
    let cause = "this process was forked from one that had used the library; \
                 fork before the first use, or start a new program with exec";
    Error::new(ErrorKind::Unsupported, cause)
}

/// Runs blocking `work` on another thread.
///
/// # Errors
///
/// Fails in a forked child, where the pool of threads exists only on paper.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    check()?;
    Ok(blocking::unblock(work).await)
}
