//! What a worker needs of a device, and the CPU as one.

use anyhow::Result;
use fabric_async::transfer::Pages;
use fabric_example_model::{Images, Shape, cpu};

use crate::shards::{fill, numbers};

/// Computes a gradient from the weights. Both are in pages on its device, which follow each other there.
pub(crate) trait Learner {
    fn describe(&self) -> String;

    /// Fills `gradient`, and gives the loss. Both are sums over the images.
    async fn learn(
        &mut self,
        weights: &Pages,
        images: &Images,
        gradient: &mut Pages,
    ) -> Result<f32>;

    async fn copy_weights(&self, weights: &Pages) -> Result<Vec<f32>>;
}

pub(crate) struct CpuLearner {
    pub(crate) shape: Shape,
    /// Why there is no GPU, if one was looked for.
    pub(crate) excuse: Option<String>,
}

impl Learner for CpuLearner {
    fn describe(&self) -> String {
        match &self.excuse {
            None => "device cpu".into(),
            Some(excuse) => format!("device cpu (no GPU: {excuse})"),
        }
    }

    async fn learn(&mut self, weights: &Pages, images: &Images, pages: &mut Pages) -> Result<f32> {
        let (loss, gradient) = cpu::gradient(
            self.shape,
            &numbers(weights)?[..self.shape.parameters()],
            images,
        );
        fill(pages, &gradient)?;
        Ok(loss)
    }

    async fn copy_weights(&self, weights: &Pages) -> Result<Vec<f32>> {
        numbers(weights)
    }
}
