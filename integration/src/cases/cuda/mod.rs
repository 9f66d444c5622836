//! The `cuda` feature. These cases run on an imitation of the driver, and in `make test-gpu` on the real one.
//!
//! A stream that waits for a flag, and then copies, stands in for a kernel.

mod buffers;
mod order;

use std::env;
use std::sync::LazyLock;

use fabric_async::cuda::{CudaBuffer, Flag, Gpu};
use fabric_async::device::Path;
use fabric_async::{Access, ReceiveBuffers, Result};
use libloading::Library;

use super::pattern;
use crate::harness::{Case, End, Link, Role, Row, Suite, reliable, tcp};

pub(super) const CASES: &[&[Case]] = &[buffers::CASES, order::CASES];
pub(super) const ROLES: &[&[Role]] = &[buffers::ROLES];

/// Set for a real GPU, to the path that shm must take with the loaded libfabric.
const GPU_VARIABLE: &str = "FABRIC_TEST_GPU";
/// Several chunks, and a short one.
const LEN: usize = (3 << 20) + 1004;

/// An end with a GPU, and its peer.
struct Rig {
    gpu: Gpu,
    own: End,
    other: End,
}

/// One row for each way of taking device memory.
fn some_rows(row: &Row) -> bool {
    tcp(row)
        || ["local", "shm"].contains(&row.provider)
        || row.suite == Suite::Layer && reliable(row)
}

fn expected_path(row: Row) -> Path {
    let is_direct = match env::var(GPU_VARIABLE) {
        Ok(path) => row.provider == "shm" && path == "direct",
        Err(_) => row.suite == Suite::Layer,
    };
    if is_direct {
        Path::Direct
    } else {
        Path::Staged
    }
}

/// `None` on a real GPU.
fn imitation() -> Option<&'static Library> {
    static IMITATION: LazyLock<Library> = LazyLock::new(|| {
        let own_path = env::current_exe().expect("the test knows its own path");
        // SAFETY: it is our own library, and is never unloaded.
        unsafe { Library::new(own_path.with_file_name("libfabric_test_cuda.so")) }
            .expect("Cargo has built it")
    });
    env::var_os(GPU_VARIABLE).is_none().then(|| &*IMITATION)
}

fn open_gpu() -> Result<Gpu> {
    imitation();
    Gpu::open(0)
}

impl Rig {
    async fn new(row: Row) -> Result<Self> {
        let gpu = open_gpu()?;
        let link = || {
            row.domain_builder()
                .for_device(gpu.clone())
                .build()
                .map(Link::on)
        };
        let mut links = [link()?, link()?];
        links[0].receives = ReceiveBuffers::caller_posted();
        links[1].receives = ReceiveBuffers::pooled(LEN, 2);
        let (own, other) = row.join(&links[0], &links[1]).await?;
        Ok(Self { gpu, own, other })
    }

    /// A buffer whose copy of the pattern of `seed` may still be under way.
    async fn buffer(&self, seed: usize, len: usize, access: Access) -> Result<CudaBuffer<u8>> {
        let mut buffer = self.own.register(self.gpu.zeroed(len)?, access).await?;
        (self.gpu.stream()).memcpy_htod(&pattern(seed, len), &mut buffer.view_mut())?;
        Ok(buffer)
    }

    fn read(&self, buffer: &CudaBuffer<u8>) -> Result<Vec<u8>> {
        let bytes = self.gpu.stream().clone_dtoh(&buffer.view())?;
        self.gpu.stream().synchronize()?;
        Ok(bytes)
    }

    async fn flag(&self) -> Result<Flag> {
        Flag::new(&self.gpu, self.own.domain()).await
    }
}
