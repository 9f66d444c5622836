//! Keeps the calls that wait for the whole device apart from streams that wait for the host.
//!
//! `cuMemFree` may wait for every stream while it holds a lock of the driver's. If a stream waits for a flag,
//! and setting that needs a copy or a flush, neither would ever go on.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use crate::base::error::Result;

/// Has `enqueue` put a wait for the host on `stream`.
pub(super) fn add_wait(stream: &CudaStream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
    let event = stream.context().new_event(None)?;
    let mut waits = outstanding(stream.context());
    enqueue()?;
    event.record(stream)?;
    waits.push(event);
    Ok(())
}

/// Blocks until no stream of `context` waits for the host, and lets none begin to while `call` runs.
pub(super) fn between_waits<T>(context: &CudaContext, call: impl FnOnce() -> T) -> T {
    loop {
        let waits = outstanding(context);
        if waits.is_empty() {
            _ = super::order::make_current(context);
            return call();
        }
        drop(waits);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// An event behind each wait that has not ended. Each GPU has its own lock, since a free holds it for long.
fn outstanding(context: &CudaContext) -> MutexGuard<'static, Vec<CudaEvent>> {
    static WAITS: Mutex<BTreeMap<usize, &Mutex<Vec<CudaEvent>>>> = Mutex::new(BTreeMap::new());
    let own = *(WAITS.lock().unwrap_or_else(PoisonError::into_inner))
        .entry(context.ordinal())
        .or_insert_with(|| Box::leak(Box::default()));
    let mut waits = own.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the event is alive. After a fault it gives another error, and nothing waits any more.
    waits.retain(
        |wait| unsafe { sys::cuEventQuery(wait.cu_event()) } == CUresult::CUDA_ERROR_NOT_READY,
    );
    waits
}
