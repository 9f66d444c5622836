//! The network, one hidden layer of rectifiers under a softmax, and the rule that updates it.
//!
//! Everything else sees its parameters as one flat array, which can be cut anywhere.

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) const CLASSES: usize = 10;
/// The most pixels, hidden units or images in a batch. A kernel's `int` holds any product of two.
pub(crate) const MAX_EXTENT: usize = 1 << 14;

/// The learning rate is a half after this many steps, a third after twice as many, and so on.
const DECAY_STEPS: f32 = 200.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) inputs: usize,
    pub(crate) hidden: usize,
}

/// One of the network's arrays, named and laid out as by PyTorch's `Linear`.
pub(crate) struct Tensor {
    pub(crate) name: &'static str,
    pub(crate) extents: Vec<usize>,
    /// Its place among the parameters.
    pub(crate) range: Range<usize>,
}

/// At least one image, each with its class.
#[derive(Default)]
pub(crate) struct Images {
    pub(crate) pixels: Vec<u8>,
    pub(crate) labels: Vec<u8>,
}

/// All that training carries from one step to the next, for the network or for a shard of it.
#[derive(Clone)]
pub(crate) struct State {
    /// The number of updates so far, which is the version of the weights.
    pub(crate) step: u64,
    pub(crate) weights: Vec<f32>,
    pub(crate) velocity: Vec<f32>,
}

/// Stochastic gradient descent with momentum.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Optimizer {
    pub(crate) rate: f32,
    pub(crate) momentum: f32,
    pub(crate) batch: u16,
}

impl Shape {
    pub(crate) fn tensors(self) -> [Tensor; 4] {
        let mut end = 0;
        [
            ("hidden.weight", vec![self.hidden, self.inputs]),
            ("hidden.bias", vec![self.hidden]),
            ("output.weight", vec![CLASSES, self.hidden]),
            ("output.bias", vec![CLASSES]),
        ]
        .map(|(name, extents)| {
            let start = end;
            end += extents.iter().product::<usize>();
            Tensor {
                name,
                extents,
                range: start..end,
            }
        })
    }

    pub(crate) fn parameters(self) -> usize {
        self.hidden * (self.inputs + 1) + CLASSES * (self.hidden + 1)
    }
}

impl Images {
    pub(crate) fn len(&self) -> usize {
        self.labels.len()
    }

    /// The pixels of one image.
    pub(crate) fn inputs(&self) -> usize {
        self.pixels.len() / self.len()
    }
}

impl State {
    pub(crate) fn zeroed(step: u64, len: usize) -> Self {
        Self {
            step,
            weights: vec![0.0; len],
            velocity: vec![0.0; len],
        }
    }

    /// Random weights, scaled to the number of each layer's inputs, and no biases.
    pub(crate) fn initial(shape: Shape, seed: u64) -> Self {
        let mut state = Self::zeroed(0, shape.parameters());
        let mut random = fastrand::Rng::with_seed(seed);
        for tensor in shape.tensors() {
            if let [_, inputs] = tensor.extents[..] {
                let bound = (3.0 / inputs as f32).sqrt();
                state.weights[tensor.range].fill_with(|| (2.0 * random.f32() - 1.0) * bound);
            }
        }
        state
    }
}

impl Optimizer {
    /// Takes one step, given the sum of the gradients of a batch's images.
    pub(crate) fn update(self, state: &mut State, gradient: &[f32]) {
        // It does not depend on --steps, so a run that is extended equals one that was longer.
        let rate = self.rate / (1.0 + state.step as f32 / DECAY_STEPS);
        let scale = 1.0 / f32::from(self.batch);
        let (weights, velocity) = (&mut state.weights[..], &mut state.velocity[..]);
        for index in 0..gradient.len() {
            velocity[index] = self.momentum * velocity[index] + scale * gradient[index];
            weights[index] -= rate * velocity[index];
        }
        state.step += 1;
    }
}
