//! A GPU as a worker's device. The weights are pulled into its memory, and gradients pushed from there.

mod kernels;

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{CudaModule, CudaSlice, LaunchConfig, PushKernelArg};
use fabric_async::Domain;
use fabric_async::cuda::Gpu;
use fabric_async::transfer::{Pages, Pool};
use fabric_example_model::{CLASSES, Images, Shape};

use crate::launch::{Launch, Node};
use crate::learner::Learner;
use crate::messages::Plan;
use crate::options::Options;
use crate::shards::Shards;

const THREADS_IN_BLOCK: usize = 256;

pub(crate) struct CudaLearner {
    gpu: Gpu,
    shape: Shape,
    kernels: Arc<CudaModule>,
    // These have room for a whole batch, and never leave the process.
    pixels: CudaSlice<u8>,
    labels: CudaSlice<u8>,
    activations: CudaSlice<f32>,
    scores: CudaSlice<f32>,
    hidden_errors: CudaSlice<f32>,
    losses: CudaSlice<f32>,
}

/// Takes a GPU, and opens a node near it.
pub(crate) async fn open(
    launch: &Launch,
    options: &Options,
    plan: Plan,
) -> Result<(Node, Pool, CudaLearner)> {
    let gpu = Gpu::open(launch.local_rank() % Gpu::count()?.max(1))?;
    let stream = Arc::clone(gpu.stream());
    let kernels = stream.context().load_module(kernels::compile()?);
    let kernels = kernels.context("the driver refuses the kernels; is it older than NVRTC?")?;

    let near_gpu = Domain::builder().for_device(gpu.clone());
    let node = launch.open_node(options, Some(near_gpu)).await?;
    let (shape, batch) = (plan.shape, usize::from(plan.optimizer.batch));
    let pool = Shards::pool(&plan).device(gpu.clone()).build().await?;
    let learner = CudaLearner {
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
    Ok((node, pool, learner))
}

impl Learner for CudaLearner {
    fn describe(&self) -> String {
        format!("device cuda:{}", self.gpu.stream().context().ordinal())
    }

    async fn learn(
        &mut self,
        weights: &Pages,
        images: &Images,
        gradient: &mut Pages,
    ) -> Result<f32> {
        let (weights, gradient) = (weights.address(0, 0)?, gradient.address(0, 0)?);
        let (stream, count) = (self.gpu.stream(), images.count());
        assert!(count <= self.labels.len(), "a task is at most a batch");
        stream.memcpy_htod(&images.pixels, &mut self.pixels)?;
        stream.memcpy_htod(&images.labels, &mut self.labels)?;

        let sizes = [count, self.shape.inputs, self.shape.hidden].map(|size| size as i32);
        for (name, threads) in kernels::passes(self.shape, count) {
            let kernel = self.kernels.load_function(name)?;
            let mut launch = stream.launch_builder(&kernel);
            (launch.arg(&weights).arg(&self.pixels).arg(&self.labels))
                .arg(&mut self.activations)
                .arg(&mut self.scores)
                .arg(&mut self.hidden_errors)
                .arg(&mut self.losses)
                .arg(&gradient);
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

    async fn copy_weights(&self, pages: &Pages) -> Result<Vec<f32>> {
        let mut weights = vec![0.0; pages.len() * pages.pool().page_size() / 4];
        self.gpu.stream().context().bind_to_thread()?;
        // SAFETY: the pages follow each other, have that many numbers, and are at rest.
        unsafe { cudarc::driver::result::memcpy_dtoh_sync(&mut weights, pages.address(0, 0)?) }?;
        Ok(weights)
    }
}
