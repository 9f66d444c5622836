//! A GPU as a worker's device. The weights are pulled into its memory, and gradients pushed from there.

mod kernels;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{CudaModule, CudaSlice, LaunchConfig, PushKernelArg};
use fabric_async::cuda::{CudaBuffer, Gpu};
use fabric_async::device::DeviceRegion;
use fabric_async::{Access, Domain, Endpoint};
use fabric_example_model::{CLASSES, Images, Shape};

use crate::launch::Launch;
use crate::learner::Learner;
use crate::messages::Plan;
use crate::options::Options;

const THREADS_IN_BLOCK: usize = 256;

pub(crate) struct CudaLearner {
    gpu: Gpu,
    shape: Shape,
    kernels: Arc<CudaModule>,
    weights: CudaBuffer<f32>,
    gradient: CudaBuffer<f32>,
    // These have room for a whole batch, and never leave the process.
    pixels: CudaSlice<u8>,
    labels: CudaSlice<u8>,
    activations: CudaSlice<f32>,
    scores: CudaSlice<f32>,
    hidden_errors: CudaSlice<f32>,
    losses: CudaSlice<f32>,
}

/// Takes a GPU, and opens an endpoint near it.
pub(crate) async fn open(
    launch: &Launch,
    options: &Options,
    plan: Plan,
) -> Result<(Endpoint, CudaLearner)> {
    let gpu = Gpu::open(launch.local_rank() % Gpu::count()?.max(1))?;
    let stream = Arc::clone(gpu.stream());
    let kernels = stream.context().load_module(kernels::compile()?);
    let kernels = kernels.context("the driver refuses the kernels; is it older than NVRTC?")?;

    let near_gpu = Domain::builder().for_device(gpu.clone());
    let endpoint = launch.open_endpoint(options, Some(near_gpu)).await?;
    let (shape, batch) = (plan.shape, usize::from(plan.optimizer.batch));
    let register = async || {
        let memory = gpu.zeroed::<f32>(shape.parameters())?;
        endpoint.register(memory, Access::empty()).await
    };
    let learner = CudaLearner {
        weights: register().await?,
        gradient: register().await?,
        pixels: stream.alloc_zeros(batch * shape.inputs)?,
        labels: stream.alloc_zeros(batch)?,
        activations: stream.alloc_zeros(batch * shape.hidden)?,
        scores: stream.alloc_zeros(batch * CLASSES)?,
        hidden_errors: stream.alloc_zeros(batch * shape.hidden)?,
        losses: stream.alloc_zeros(batch)?,
        gpu,
        shape,
        kernels,
    };
    Ok((endpoint, learner))
}

impl Learner for CudaLearner {
    // Unlike a `CudaBuffer`, it does not keep kernels away during a transfer. The worker does, by turns.
    type Buffer = DeviceRegion;

    fn describe(&self) -> String {
        let (ordinal, path) = (self.gpu.stream().context().ordinal(), self.weights.path());
        format!("device cuda:{ordinal}, path {path}")
    }

    fn weights(&self, bytes: Range<usize>) -> Result<DeviceRegion> {
        Ok(self.weights.region().slice(bytes)?)
    }

    fn gradient(&self, bytes: Range<usize>) -> Result<DeviceRegion> {
        Ok(self.gradient.region().slice(bytes)?)
    }

    async fn learn(&mut self, images: &Images) -> Result<f32> {
        let (stream, count) = (self.gpu.stream(), images.count());
        assert!(count <= self.labels.len(), "a task is at most a batch");
        stream.memcpy_htod(&images.pixels, &mut self.pixels)?;
        stream.memcpy_htod(&images.labels, &mut self.labels)?;

        let sizes = [count, self.shape.inputs, self.shape.hidden].map(|size| size as i32);
        for (name, threads) in kernels::passes(self.shape, count) {
            let kernel = self.kernels.load_function(name)?;
            let (weights, mut gradient) = (self.weights.view(), self.gradient.view_mut());
            let mut launch = stream.launch_builder(&kernel);
            (launch.arg(&weights).arg(&self.pixels).arg(&self.labels))
                .arg(&mut self.activations)
                .arg(&mut self.scores)
                .arg(&mut self.hidden_errors)
                .arg(&mut self.losses)
                .arg(&mut gradient);
            for size in &sizes {
                launch.arg(size);
            }
            let config = LaunchConfig {
                grid_dim: (threads.div_ceil(THREADS_IN_BLOCK) as u32, 1, 1),
                block_dim: (THREADS_IN_BLOCK as u32, 1, 1),
                shared_mem_bytes: 0,
            };
            // SAFETY: the arguments are those of `PASS`, and the arrays have room for these sizes. The
            // labels, which are indices, were checked when they were read.
            unsafe { launch.launch(config) }?;
        }

        // A copy to ordinary memory would block this thread until the kernels had run.
        self.gpu.finished(stream).await?;
        let losses = stream.clone_dtoh(&self.losses.slice(..count))?;
        stream.synchronize()?;
        Ok(losses.iter().sum())
    }

    async fn copy_weights(&self) -> Result<Vec<f32>> {
        let weights = self.gpu.stream().clone_dtoh(&self.weights.view())?;
        self.gpu.stream().synchronize()?;
        Ok(weights)
    }
}
