//! Run-time checks of libfabric's private structures, which can change while its version stays the same.

use std::mem::MaybeUninit;
use std::sync::{LazyLock, Once, OnceLock};

use crate::base::error::{Error, Result};
use crate::base::foreign::log;

const VARIABLE: &str = "FABRIC_ASYNC_LAYOUT_WORKAROUNDS";

/// Whether workarounds may rely on private structures at all.
pub(crate) fn is_enabled() -> Result<bool> {
    static SETTING: LazyLock<Result<bool>> = LazyLock::new(|| {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "on" | "1" | "true" | "yes" => Ok(true),
            "off" | "0" | "false" | "no" => Ok(false),
            _ => Err(Error::invalid(format!(
                "{VARIABLE} is {value:?}, but must be on or off"
            ))),
        }
    });
    SETTING.clone()
}

/// A private structure that a workaround relies on.
pub(super) struct Layout {
    name: &'static str,
    /// What can go wrong without the workaround.
    loss: &'static str,
    verdict: OnceLock<bool>,
    warning: Once,
}

impl Layout {
    pub(super) const fn new(name: &'static str, loss: &'static str) -> Self {
        Self {
            name,
            loss,
            verdict: OnceLock::new(),
            warning: Once::new(),
        }
    }

    /// Runs `check` unless the workarounds are off, and logs the first failure.
    pub(super) fn verify<T>(&self, check: impl FnOnce() -> Option<T>) -> Option<T> {
        let (found, cause) = match is_enabled() {
            Ok(true) => (check(), "this libfabric lays it out differently".into()),
            _ => (None, format!("{VARIABLE} is off")),
        };
        if found.is_none() {
            let (name, loss) = (self.name, self.loss);
            let warn = || {
                log!(
                    warn,
                    "not using libfabric's {name}, because {cause}: {loss}"
                )
            };
            self.warning.call_once(warn);
        }
        found
    }

    /// Like [`verify`](Self::verify), but the first verdict stands for the whole process.
    #[inline]
    pub(super) fn verify_once(&self, check: impl FnOnce() -> Option<bool>) -> bool {
        let verify = || self.verify(|| check()?.then_some(())).is_some();
        *self.verdict.get_or_init(verify)
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.warning.is_completed()
    }
}

/// Has the kernel do the reading, so that an address that is not mapped gives `None` and no fault.
///
/// # Safety
///
/// Any bytes are a valid `T`.
pub(super) unsafe fn read<T>(address: *const T) -> Option<T> {
    let mut copy = MaybeUninit::<T>::zeroed();
    let [to, from] = [copy.as_mut_ptr(), address.cast_mut()].map(|start| libc::iovec {
        iov_base: start.cast(),
        iov_len: size_of::<T>(),
    });
    // SAFETY: the call writes only `copy`, and the caller's promise.
    unsafe {
        let len = libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0);
        (len == size_of::<T>() as isize).then(|| copy.assume_init())
    }
}
