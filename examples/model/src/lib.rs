//! The network, one hidden layer of rectifiers under a softmax, and the rule that updates it.
//!
//! Everything else sees its parameters as one flat array, which can be cut anywhere. This is a crate
//! of its own so that debug builds can optimise it.

pub mod cpu;

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The number of labels.
pub const CLASSES: usize = 10;
/// The most pixels, hidden units or images in a batch. A kernel's `int` holds any product of two.
pub const MAX_EXTENT: usize = 1 << 14;

/// The learning rate is a half after this many steps, a third after twice as many, and so on.
const DECAY_STEPS: f32 = 200.0;

/// The size of a network.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    /// The pixels of an image.
    pub inputs: usize,
    /// The units of the hidden layer.
    pub hidden: usize,
}

/// One of the network's arrays, named and laid out as by PyTorch's `Linear`.
#[derive(Debug)]
pub struct Tensor {
    /// Its name in a checkpoint.
    pub name: &'static str,
    /// Its length in each dimension.
    pub extents: Vec<usize>,
    /// Its place among the parameters.
    pub range: Range<usize>,
}

/// At least one image, each with its class.
#[derive(Debug, Default)]
pub struct Images {
    /// One image after another.
    pub pixels: Vec<u8>,
    /// Each below [`CLASSES`].
    pub labels: Vec<u8>,
}

/// All that training carries from one step to the next, for the network or for a shard of it.
#[derive(Clone, Debug)]
pub struct State {
    /// The number of updates so far, which is the version of the weights.
    pub step: u64,
    /// The parameters, biases included.
    pub weights: Vec<f32>,
    /// The optimizer's running sum of gradients.
    pub velocity: Vec<f32>,
}

/// Stochastic gradient descent with momentum.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Optimizer {
    /// The learning rate at the first step.
    pub rate: f32,
    /// The share of the velocity that a step keeps.
    pub momentum: f32,
    /// The images in a step.
    pub batch: u16,
}

impl Shape {
    /// The arrays, in the order in which they lie among the parameters.
    pub fn tensors(self) -> [Tensor; 4] {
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

    /// The number of weights and biases.
    pub fn parameters(self) -> usize {
        self.hidden * (self.inputs + 1) + CLASSES * (self.hidden + 1)
    }
}

impl Images {
    /// The number of images.
    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// The pixels of one image.
    pub fn inputs(&self) -> usize {
        self.pixels.len() / self.count()
    }
}

impl State {
    /// A state of `len` parameters, to be filled in.
    pub fn zeroed(step: u64, len: usize) -> Self {
        Self {
            step,
            weights: vec![0.0; len],
            velocity: vec![0.0; len],
        }
    }

    /// Random weights, scaled to the number of each layer's inputs, and no biases.
    pub fn initial(shape: Shape, seed: u64) -> Self {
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
    pub fn update(self, state: &mut State, gradient: &[f32]) {
        // It does not depend on --steps, so a run that is extended equals one that was longer.
        let rate = self.rate / (1.0 + state.step as f32 / DECAY_STEPS);
        let scale = 1.0 / f32::from(self.batch);
        let parameters = state.weights.iter_mut().zip(&mut state.velocity);
        for ((weight, velocity), slope) in parameters.zip(gradient) {
            *velocity = self.momentum * *velocity + scale * slope;
            *weight -= rate * *velocity;
        }
        state.step += 1;
    }
}

/// Adds one gradient to another.
pub fn accumulate(sum: &mut [f32], term: &[f32]) {
    for (sum, term) in sum.iter_mut().zip(term) {
        *sum += term;
    }
}
