//! The kernels' source, and the order in which they run. Nothing here needs a GPU.

use anyhow::{Result, anyhow, ensure};
use cudarc::nvrtc::{self, CompileError, Ptx};
use fabric_example_model::{CLASSES, Shape};

pub(crate) const SOURCE: &str = include_str!("kernels.cu");

/// Each kernel's name, and the threads that it needs. It ignores any more.
pub(crate) fn passes(shape: Shape, images: usize) -> [(&'static str, usize); 5] {
    [
        ("hidden_layer", images * shape.hidden),
        ("output_layer", images * CLASSES),
        ("cross_entropy", images),
        ("back_to_hidden", images * shape.hidden),
        ("sum_over_images", shape.parameters()),
    ]
}

pub(crate) fn compile() -> Result<Ptx> {
    // cudarc would panic without it.
    // SAFETY: this loads NVIDIA's library, whose initialisers ask nothing of us.
    let is_present = unsafe { nvrtc::sys::is_culib_present() };
    ensure!(
        is_present,
        "libnvrtc was not found; put the directory that scripts/nvrtc-directory prints on LD_LIBRARY_PATH"
    );
    nvrtc::compile_ptx(SOURCE).map_err(|error| match error {
        CompileError::CompileError { log, .. } => {
            anyhow!("the kernels do not compile: {}", log.to_string_lossy())
        }
        error => anyhow!("NVRTC failed: {error}"),
    })
}
