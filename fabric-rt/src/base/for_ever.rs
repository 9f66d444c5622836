//! What may never be freed (rule 2).

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Like `mem::forget`, but the value stays reachable, so that a leak checker reports only mistakes.
#[cold]
pub(crate) fn keep_for_ever<T>(value: T) {
    // It takes no lock, because it also runs while the process exits.
    static LATEST: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
    let link = Box::leak(Box::new((ptr::null_mut(), value)));
    link.0 = LATEST.swap(ptr::from_mut(link).cast(), Ordering::Relaxed);
}
