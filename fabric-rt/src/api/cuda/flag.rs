//! A word that a GPU and a domain both watch.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, thread};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Gpu;
use super::order::make_current;
use super::waits::add_wait;
use crate::api::Domain;
use crate::api::device::{DropOffThread, Mirror};
use crate::api::memory::{Access, Region};
use crate::base::error::{Error, Result};
use crate::provider::Annotate;

/// A stream compares by the sign of the difference, so no value may be higher.
const HIGHEST: u64 = i64::MAX as u64;

/// A number in host memory that both a GPU and a domain can set and wait for. This needs the `cuda` feature.
///
/// The number starts at 0, and should only ever increase. With it, a kernel can [trigger a
/// transfer](crate::Transfer::after) while the kernel is still running, and a stream can
/// [wait](Self::wait_on) for a transfer without the host having to launch anything in between.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::Access;
/// use fabric_async::cuda::{Flag, Gpu};
///
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// # let to_bob = alice.insert(bob.address())?;
/// # let inbox = bob.register(4, Access::WRITE).await?;
/// let gpu = Gpu::open(0)?;
/// let mut buffer = alice.register(gpu.zeroed::<u8>(4)?, Access::empty()).await?;
/// let flag = Flag::new(&gpu, alice.domain()).await?;
/// let write = to_bob.write(buffer.region(), inbox.remote()).after(flag.reached(1)).start();
///
/// // The write begins when the stream has produced the data and set the flag.
/// gpu.stream().memcpy_htod(b"late", &mut buffer.view_mut())?;
/// flag.set_on(gpu.stream(), 1)?;
/// write.await?;
/// assert_eq!(inbox.to_vec(), b"late");
/// # Ok(()) }
/// ```
///
/// A kernel that is given the flag's [`address`](Self::address) sets it as follows, once all its threads have
/// written their data:
///
/// ```c
/// __threadfence_system();
/// *(volatile unsigned long long *)flag = value;
/// ```
///
/// Clones share the number. When the last clone is dropped, every stream that is waiting for the flag
/// continues.
#[derive(Clone)]
pub struct Flag(Arc<Word>);

struct Word {
    region: Region,
    address: u64,
    context: Arc<CudaContext>,
    /// Work that was queued earlier sees what a card has written only after a flush.
    needs_flush: bool,
    _pin: DropOffThread<(AwaitIdle, Mirror)>,
}

/// Any stream may still have the word's address.
struct AwaitIdle(Arc<CudaContext>, Region);

impl Flag {
    /// Creates a flag that `gpu` can access, and that the thread of `domain` polls.
    ///
    /// # Errors
    ///
    /// Fails if a page of host memory cannot be pinned.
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
                needs_flush: needs_flush(gpu.context())?,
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

    /// Returns the flag's address on the GPU, which you can pass to a kernel.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Waits until the flag is at least `value`.
    ///
    /// The domain's thread polls the flag in the meantime. Under [`Policy::Busy`](crate::Policy::Busy) it
    /// polls continuously. Otherwise the interval is one eighth of the time for which the domain has been
    /// idle.
    ///
    /// # Errors
    ///
    /// Returns [`Closed`](crate::ErrorKind::Closed) if the domain was shut down.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, because it does not change the flag.
    pub fn reached(&self, value: u64) -> impl Future<Output = Result<()>> + Send + use<> {
        let flag = self.clone();
        async move { flag.0.region.wait_u64(0, value).await.map(drop) }
    }

    /// Sets the flag immediately, from the host. GPU work that was waiting for the flag sees everything that
    /// transfers had written before this call.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` is 2⁶³ or more. It also fails if
    /// CUDA reports an error.
    pub fn set(&self, value: u64) -> Result<()> {
        let value = checked(value).during("set a flag")?;
        self.flush().during("set a flag")?;
        set(&self.0.region, value)
    }

    fn flush(&self) -> Result<()> {
        if !self.0.needs_flush {
            return Ok(());
        }
        make_current(&self.0.context)?;
        let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: it takes only values, and the context is current.
        Ok(unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }.result()?)
    }

    /// Makes `stream` set the flag, after the work that is already on that stream.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` is 2⁶³ or more, or if the stream
    /// belongs to another GPU or context. It also fails if CUDA reports an error.
    #[doc(alias = "cuStreamWriteValue64")]
    pub fn set_on(&self, stream: &CudaStream, value: u64) -> Result<()> {
        (self.enqueue(sys::cuStreamWriteValue64_v2, stream, value)).during("set a flag")
    }

    /// Makes the work that you put on `stream` from now on wait until the flag is at least `value`. This call
    /// does not wait for the flag. It blocks only while the library is freeing memory of this GPU.
    ///
    /// CUDA may map several streams to one hardware queue, and the wait then delays all of them. Whatever
    /// sets the flag should therefore not need this GPU. A staged transfer does need it, for its copy.
    ///
    /// Until the wait has ended, the library frees none of this GPU's memory, because that could deadlock.
    /// If your waits always overlap, reuse your buffers, since dropped ones are not freed. For the same reason,
    /// do not make any call that waits for the whole device.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` is 2⁶³ or more, or if the stream
    /// belongs to another GPU or context. It also fails if CUDA reports an error.
    #[doc(alias = "cuStreamWaitValue64")]
    pub fn wait_on(&self, stream: &CudaStream, value: u64) -> Result<()> {
        add_wait(stream, || {
            self.enqueue(sys::cuStreamWaitValue64_v2, stream, value)
        })
        .during("wait for a flag")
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

fn needs_flush(context: &CudaContext) -> Result<bool> {
    use sys::CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS as OPTIONS,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as ORDERING,
    };
    const UNORDERED: i32 = 0;
    const FROM_THE_HOST: i32 = 1;
    Ok(context.attribute(ORDERING)? == UNORDERED
        && context.attribute(OPTIONS)? & FROM_THE_HOST != 0)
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
