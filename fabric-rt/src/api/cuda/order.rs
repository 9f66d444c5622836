//! Turns points in a stream into futures.
//!
//! Each wait or copy has a stream to itself, which ends in a callback. So none waits for another, and
//! the user's streams never stall for the host.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use tokio::sync::oneshot;

use crate::api::device::{Work, failed};
use crate::base::error::{Error, ErrorKind, Result};

/// Streams beyond this many are closed once they are idle.
const SPARE_LIMIT: usize = 16;

pub(super) struct SideStreams {
    context: Arc<CudaContext>,
    spare: Mutex<Vec<Arc<CudaStream>>>,
    /// cudarc waits for the whole device when it opens its only stream, and tracks no events without one.
    _anchor: Arc<CudaStream>,
}

impl SideStreams {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            spare: Mutex::default(),
            _anchor: context.new_stream()?,
        }))
    }

    /// Has `enqueue` put work on an idle stream. `None` means that it has ended already. If `enqueue`
    /// fails, it must have started nothing that touches memory.
    pub(super) fn run(
        self: &Arc<Self>,
        enqueue: impl FnOnce(&CudaStream) -> Result<()>,
    ) -> Option<Work> {
        let stream = match self
            .take()
            .and_then(|stream| enqueue(&stream).map(|()| stream))
        {
            Ok(stream) => stream,
            Err(error) => return Some(failed(error)),
        };
        // SAFETY: the stream is open, and its context is current.
        if unsafe { sys::cuStreamQuery(stream.cu_stream()) } == CUresult::CUDA_SUCCESS {
            self.give_back(stream);
            return None;
        }
        let (streams, ended) = (Arc::clone(self), announce_end(&stream));
        Some(Box::pin(async move {
            let Some(ended) = ended else {
                return Ok(blocking::unblock(move || synchronize(&stream)).await?);
            };
            let lost = |_| Error::new(ErrorKind::Other, "CUDA dropped a callback");
            ended.await.map_err(lost)?.result()?;
            streams.give_back(stream);
            Ok(())
        }))
    }

    pub(super) fn take(&self) -> Result<Arc<CudaStream>> {
        self.context.bind_to_thread()?;
        let spare = self.spare().pop();
        Ok(spare.map_or_else(|| self.context.new_stream(), Ok)?)
    }

    fn give_back(&self, stream: Arc<CudaStream>) {
        let mut spare = self.spare();
        if spare.len() < SPARE_LIMIT {
            spare.push(stream);
        }
    }

    fn spare(&self) -> MutexGuard<'_, Vec<Arc<CudaStream>>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `None` if the stream takes no callback. `cuLaunchHostFunc` would not do: after a fault, it never calls.
fn announce_end(stream: &CudaStream) -> Option<oneshot::Receiver<CUresult>> {
    unsafe extern "C" fn announce(_: sys::CUstream, status: CUresult, sender: *mut c_void) {
        // SAFETY: it is the box from below, and the driver calls exactly once.
        let sender = unsafe { Box::from_raw(sender.cast::<oneshot::Sender<CUresult>>()) };
        let _ = sender.send(status);
    }
    let (sender, receiver) = oneshot::channel::<CUresult>();
    let sender = Box::into_raw(Box::new(sender));
    // SAFETY: the stream is open. The box passes to the callback, unless the call fails.
    unsafe {
        if sys::cuStreamAddCallback(stream.cu_stream(), Some(announce), sender.cast(), 0)
            != CUresult::CUDA_SUCCESS
        {
            drop(Box::from_raw(sender));
            return None;
        }
    }
    Some(receiver)
}

pub(super) fn or_done(work: Option<Work>) -> Work {
    work.unwrap_or_else(|| Box::pin(std::future::ready(Ok(()))))
}

/// cudarc's own way fails without doing so if any earlier call has left an error behind.
pub(super) fn make_current(context: &CudaContext) -> std::result::Result<(), DriverError> {
    // SAFETY: the context is alive.
    unsafe { result::ctx::set_current(context.cu_ctx()) }
}

/// Blocks until the stream is idle, or the GPU has faulted.
pub(super) fn synchronize(stream: &CudaStream) -> std::result::Result<(), DriverError> {
    make_current(stream.context())?;
    // SAFETY: the stream is open.
    unsafe { result::stream::synchronize(stream.cu_stream()) }
}
