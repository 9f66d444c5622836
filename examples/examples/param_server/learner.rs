//! What a worker needs of a device, and the CPU as one.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use fabric_async::{Access, Endpoint, Region, Source, Target};
use fabric_example_model::{Images, Shape, cpu};

/// Keeps a copy of the weights and a gradient where transfers can reach them, and computes the one
/// from the other.
pub(crate) trait Learner {
    type Buffer: Source + Target;

    /// The device, and the path that transfers take.
    fn describe(&self) -> String;

    fn weights(&self, bytes: Range<usize>) -> Result<Self::Buffer>;

    fn gradient(&self, bytes: Range<usize>) -> Result<Self::Buffer>;

    /// Replaces the gradient, and gives the loss. Both are sums over the images.
    async fn learn(&mut self, images: &Images) -> Result<f32>;

    async fn copy_weights(&self) -> Result<Vec<f32>>;
}

pub(crate) struct CpuLearner {
    shape: Shape,
    weights: Region,
    gradient: Region,
    /// Why there is no GPU, if one was looked for.
    excuse: Option<String>,
}

impl CpuLearner {
    pub(crate) async fn new(
        endpoint: &Endpoint,
        shape: Shape,
        excuse: Option<String>,
    ) -> Result<Self> {
        let register = || endpoint.register(4 * shape.parameters(), Access::empty());
        Ok(Self {
            shape,
            weights: register().await?,
            gradient: register().await?,
            excuse,
        })
    }
}

impl Learner for CpuLearner {
    type Buffer = Region;

    fn describe(&self) -> String {
        match &self.excuse {
            None => "device cpu, path host memory".into(),
            Some(excuse) => format!("device cpu, path host memory (no GPU: {excuse})"),
        }
    }

    fn weights(&self, bytes: Range<usize>) -> Result<Region> {
        Ok(self.weights.slice(bytes)?)
    }

    fn gradient(&self, bytes: Range<usize>) -> Result<Region> {
        Ok(self.gradient.slice(bytes)?)
    }

    async fn learn(&mut self, images: &Images) -> Result<f32> {
        let (loss, gradient) = cpu::gradient(self.shape, &self.copy_weights().await?, images);
        self.gradient.copy_from(0, cast_slice(&gradient))?;
        Ok(loss)
    }

    async fn copy_weights(&self) -> Result<Vec<f32>> {
        let mut weights = vec![0.0; self.shape.parameters()];
        self.weights.copy_to(0, cast_slice_mut(&mut weights))?;
        Ok(weights)
    }
}
