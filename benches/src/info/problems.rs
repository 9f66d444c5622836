//! What keeps a host from using RDMA or GPUs, each with its remedy.

use std::{env, fmt, fs};

use fabric_async::cuda::Gpu;
use fabric_async::device::Path;
use fabric_async::{Access, Domain, Error, Provider};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

/// One rxm endpoint pins about 100 MB before it has moved a byte.
const ENOUGH_LOCKED_MEMORY: u64 = 1 << 30;

#[derive(Debug, Serialize)]
pub(super) struct Problem {
    /// For scripts: it does not change with the wording.
    id: &'static str,
    finding: String,
    remedy: &'static str,
}

pub(super) fn of_host(listed: &[Provider]) -> impl Iterator<Item = Problem> {
    [narrowed(), no_hardware(listed), locked_memory(), cuda()]
        .into_iter()
        .flatten()
}

impl Problem {
    pub(super) fn no_library(error: &Error) -> Self {
        Self {
            id: "no-libfabric",
            finding: error.to_string(),
            remedy: "Install libfabric, or point FABRIC_ASYNC_LIBFABRIC to it.",
        }
    }

    pub(super) fn cannot_open(provider: &Provider, error: &Error) -> Self {
        Self {
            id: "cannot-open",
            finding: format!("{provider} is listed, but does not open: {error}"),
            remedy: "RUST_LOG=libfabric=debug shows the provider's own reason.",
        }
    }
}

fn narrowed() -> Option<Problem> {
    Some(Problem {
        id: "narrowed",
        finding: format!("FI_PROVIDER is {:?}.", env::var_os("FI_PROVIDER")?),
        remedy: "Unset it to see every provider.",
    })
}

fn no_hardware(listed: &[Provider]) -> Option<Problem> {
    if listed.iter().any(Provider::is_hardware) {
        return None;
    }
    let devices: Vec<_> = ["/sys/class/infiniband", "/sys/class/cxi"]
        .into_iter()
        .flat_map(|class| fs::read_dir(class).into_iter().flatten().flatten())
        .map(|device| device.file_name().to_string_lossy().into_owned())
        .collect();
    Some(match devices.is_empty() {
        true => Problem {
            id: "no-rdma-device",
            finding: "There is no RDMA device, so traffic between hosts goes over TCP.".into(),
            remedy: "If the host has a card, load its driver.",
        },
        false => Problem {
            id: "unused-rdma-device",
            finding: format!("No provider serves {}.", devices.join(", ")),
            remedy: "Install ibverbs-providers or the vendor's libfabric, and bring the port up. \
                     Give a container /dev/infiniband or /dev/cxi*, and the host's network.",
        },
    })
}

fn locked_memory() -> Option<Problem> {
    let limit = getrlimit(Resource::Memlock).current?;
    (limit < ENOUGH_LOCKED_MEMORY).then(|| Problem {
        id: "memlock",
        finding: format!(
            "A process may lock only {} KiB, and RDMA hardware pins all that it registers.",
            limit >> 10
        ),
        remedy: "Set `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, \
                 or Docker's --ulimit memlock=-1.",
    })
}

fn cuda() -> Option<Problem> {
    let (id, finding, remedy) = match Gpu::open(0).map(path_of) {
        Ok(Ok(Path::Staged)) => (
            "staged-cuda",
            "GPU memory is staged through the host's.".into(),
            "For the direct path, use a libfabric that was built with CUDA, on a provider with \
             FI_HMEM. RUST_LOG=fabric_rt=debug gives the reason.",
        ),
        Ok(Ok(_)) => return None,
        Ok(Err(error)) => (
            "cannot-register-cuda",
            format!("GPU memory cannot be registered: {error}"),
            "RUST_LOG=fabric_rt=debug,libfabric=debug says more.",
        ),
        Err(error) => (
            "no-cuda",
            format!("GPU memory cannot be used: {error}"),
            "If the host has an NVIDIA GPU, install a driver for CUDA 12 or later. \
             Give a container --gpus all.",
        ),
    };
    Some(Problem {
        id,
        finding,
        remedy,
    })
}

/// The path that the GPU's memory takes on the default provider.
fn path_of(gpu: Gpu) -> fabric_async::Result<Path> {
    let memory = gpu.zeroed::<u8>(4096)?;
    let domain = Domain::builder().for_device(gpu).build()?;
    let buffer = domain.block_on(domain.register(memory, Access::empty()))?;
    Ok(buffer.path())
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n      {}", self.finding, self.remedy)
    }
}
