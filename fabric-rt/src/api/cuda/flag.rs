//! A word that a GPU and a domain both watch.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, thread};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Gpu;
use super::order::make_current;
use crate::api::Domain;
use crate::api::device::{DropOffThread, Mirror};
use crate::api::memory::{Access, Region};
use crate::base::error::{Error, Result};
use crate::provider::Annotate;

/// A stream compares by the sign of the difference, so no value may be higher.
const HIGHEST: u64 = i64::MAX as u64;

/// A number in host memory that is mapped into a GPU. It starts at 0, and should only rise.
///
/// With it a kernel [releases a transfer](crate::Transfer::after) while it is still running, and a
/// stream [waits](Self::wait_on) for a transfer with no launch in between. A kernel sets it so, once all
/// its threads have written their data:
///
/// ```c
/// __threadfence_system();
/// *(volatile unsigned long long *)flag = value;
/// ```
///
/// Clones share the number. Dropping the last lets every stream that waits for it go on.
#[derive(Clone)]
pub struct Flag(Arc<Word>);

struct Word {
    region: Region,
    address: u64,
    context: Arc<CudaContext>,
    _pin: DropOffThread<(AwaitIdle, Mirror)>,
}

/// Any stream may still have the word's address.
struct AwaitIdle(Arc<CudaContext>, Region);

impl Flag {
    /// Makes a flag for the thread of `domain` to watch.
    ///
    /// # Errors
    ///
    /// Fails if a page cannot be pinned.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the flag.
    pub async fn new(gpu: &Gpu, domain: &Domain) -> Result<Self> {
        let (gpu, shared) = (gpu.clone(), Arc::clone(domain.shared()));
        let pin = move || {
            let mirror = Mirror::new(&shared, None, &gpu, size_of::<u64>(), Access::empty())?;
            let (start, mut address) = (mirror.region.as_ptr().cast(), 0);
            // SAFETY: the page is registered, with the context that pinning made current.
            unsafe { sys::cuMemHostGetDevicePointer_v2(&raw mut address, start, 0) }.result()?;
            Ok(Self(Arc::new(Word {
                region: mirror.region.clone(),
                address,
                context: Arc::clone(gpu.context()),
                _pin: DropOffThread::new((
                    AwaitIdle(Arc::clone(gpu.context()), mirror.region.clone()),
                    mirror,
                )),
            })))
        };
        let flag = crate::base::fork::unblock(pin).await;
        flag.and_then(|flag| flag).during("make a flag")
    }

    /// Its address on the GPU, to be passed to a kernel.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Waits until it is at least `value`. The domain's thread polls it meanwhile: without rest under
    /// [`Policy::Busy`](crate::Policy::Busy), and else at an eighth of the time that it has been idle.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so dropping it loses nothing.
    pub fn reached(&self, value: u64) -> impl Future<Output = Result<()>> + Send + use<> {
        let flag = self.clone();
        async move { flag.0.region.wait_u64(0, value).await.map(drop) }
    }

    /// Sets it now.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for 2⁶³ or more.
    pub fn set(&self, value: u64) -> Result<()> {
        set(&self.0.region, checked(value).during("set a flag")?)
    }

    /// Has `stream` set it, after the work that is there now.
    ///
    /// # Errors
    ///
    /// As for [`set`](Self::set), and if CUDA refuses.
    pub fn set_on(&self, stream: &CudaStream, value: u64) -> Result<()> {
        (self.enqueue(sys::cuStreamWriteValue64_v2, stream, value)).during("set a flag")
    }

    /// Holds what is put on `stream` from now on, until the flag is at least `value`.
    ///
    /// CUDA may map several streams to one queue, and then holds them all. So what sets the flag should
    /// not need this GPU, as a staged transfer does.
    ///
    /// # Errors
    ///
    /// As for [`set_on`](Self::set_on).
    pub fn wait_on(&self, stream: &CudaStream, value: u64) -> Result<()> {
        (self.enqueue(sys::cuStreamWaitValue64_v2, stream, value)).during("wait for a flag")
    }

    fn enqueue(
        &self,
        call: unsafe fn(sys::CUstream, u64, u64, u32) -> CUresult,
        stream: &CudaStream,
        value: u64,
    ) -> Result<()> {
        if stream.context() != &self.0.context {
            return Err(Error::invalid("the stream is of another GPU or context"));
        }
        stream.context().bind_to_thread()?;
        // SAFETY: the word stays mapped until that context is idle. No flags mean "at least" for a wait,
        // and a barrier before a write.
        Ok(unsafe { call(stream.cu_stream(), self.0.address, checked(value)?, 0) }.result()?)
    }
}

fn set(word: &Region, value: u64) -> Result<()> {
    word.atomic_u64(0)?.store(value, Ordering::Release);
    Ok(())
}

fn checked(value: u64) -> Result<u64> {
    match value {
        ..=HIGHEST => Ok(value),
        _ => Err(Error::invalid(format!("{value} is too high for a flag"))),
    }
}

impl Drop for AwaitIdle {
    fn drop(&mut self) {
        let Self(context, word) = &*self;
        // It fails only after a fault, when nothing runs any more.
        let wait = || make_current(context).and_then(|()| result::ctx::synchronize());
        thread::scope(|scope| {
            let waiting = scope.spawn(wait);
            // What is still queued may lower it again, and then wait for it.
            while set(word, HIGHEST).is_ok() && !waiting.is_finished() {
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

impl fmt::Debug for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flag").finish_non_exhaustive()
    }
}
