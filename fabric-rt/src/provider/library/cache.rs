//! Keeps libfabric's registration cache away from new domains.

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use fabric_sys::{FI_CLASS_MEM_MONITOR, FI_ENOSYS, Library, fid};

/// `fid_mem_monitor` of `fi_ext.h`.
#[repr(C)]
struct Monitor {
    fid: fid,
    export_ops: &'static MonitorOps,
    import_ops: usize,
}

/// `fi_ops_mem_monitor`. A monitor that never starts gets no other call.
#[repr(C)]
struct MonitorOps {
    size: usize,
    start: extern "C" fn(*mut Monitor) -> c_int,
    others: [usize; 4],
}

/// Runs `open`, whose domains get no registration cache if it is told `true`. It is told `false`
/// where other code in the process has a cache in use, or has imported a memory monitor.
///
/// This imports a monitor that refuses to start, so it holds for all later domains of the process.
/// The documented way, `FI_MR_CACHE_MAX_COUNT=0`, cannot be set soundly once there are threads.
pub(crate) fn without_registration_cache<T>(library: &Library, open: impl FnOnce(bool) -> T) -> T {
    // Held throughout, because a domain that opens during another's attempt takes it for a success.
    static IS_IMPORTED: Mutex<bool> = Mutex::new(false);
    let mut is_imported = IS_IMPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    *is_imported = *is_imported || import_refusing_monitor(library);
    open(*is_imported)
}

fn import_refusing_monitor(library: &Library) -> bool {
    extern "C" fn refuse(_: *mut Monitor) -> c_int {
        -(FI_ENOSYS as c_int)
    }
    static OPS: MonitorOps = MonitorOps {
        size: size_of::<MonitorOps>(),
        start: refuse,
        others: [0; 4],
    };
    let monitor = Monitor {
        fid: fid {
            fclass: FI_CLASS_MEM_MONITOR as usize,
            ..Default::default()
        },
        export_ops: &OPS,
        import_ops: 0,
    };
    // SAFETY: the cache takes a `fid_mem_monitor`.
    unsafe { super::import(library, c"mr_cache", monitor) }
}
