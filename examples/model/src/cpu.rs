//! The network's arithmetic on the CPU.

use ndarray::{Array2, ArrayView2, Axis, aview1};

use crate::{CLASSES, Images, Shape};

/// What the forward pass leaves, with a row for each image.
struct Activations {
    inputs: Array2<f32>,
    hidden: Array2<f32>,
    scores: Array2<f32>,
}

/// The sums over `images` of the cross-entropy, and of its gradient.
pub fn gradient(shape: Shape, weights: &[f32], images: &Images) -> (f32, Vec<f32>) {
    let Activations {
        inputs,
        hidden,
        scores: mut errors,
    } = forward(shape, weights, &images.pixels);

    let mut loss = 0.0;
    for (mut row, &label) in errors.rows_mut().into_iter().zip(&images.labels) {
        let label = usize::from(label);
        // Less the largest, no exponential overflows.
        row -= row.fold(f32::MIN, |largest, &score| largest.max(score));
        let score = row[label];
        row.mapv_inplace(f32::exp);
        let total = row.sum();
        loss += total.ln() - score;
        row /= total;
        row[label] -= 1.0;
    }

    let [_, _, output_weights, _] = split(shape, weights);
    let mut hidden_errors = errors.dot(&matrix(output_weights, shape.hidden));
    hidden_errors.zip_mut_with(&hidden, |error, &activation| {
        if activation <= 0.0 {
            *error = 0.0;
        }
    });

    let mut gradient = Vec::with_capacity(shape.parameters());
    for (errors, inputs) in [(hidden_errors, inputs), (errors, hidden)] {
        for part in [
            errors.t().dot(&inputs).into_dyn(),
            errors.sum_axis(Axis(0)).into_dyn(),
        ] {
            let part = part.as_standard_layout();
            gradient.extend_from_slice(part.as_slice().expect("its layout is standard"));
        }
    }
    (loss, gradient)
}

/// The share of `images` whose own class gets the highest score.
pub fn accuracy(shape: Shape, weights: &[f32], images: &Images) -> f64 {
    const AT_ONCE: usize = 500;
    let mut right = 0;
    let pixels = images.pixels.chunks(AT_ONCE * shape.inputs);
    for (pixels, labels) in pixels.zip(images.labels.chunks(AT_ONCE)) {
        let scores = forward(shape, weights, pixels).scores;
        for (row, &label) in scores.rows().into_iter().zip(labels) {
            let best = (0..CLASSES).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            right += usize::from(best == Some(label.into()));
        }
    }
    right as f64 / images.count() as f64
}

fn forward(shape: Shape, weights: &[f32], pixels: &[u8]) -> Activations {
    let [hidden_weights, hidden_bias, output_weights, output_bias] = split(shape, weights);
    let inputs = pixels.iter().map(|&pixel| input(pixel)).collect();
    let inputs = Array2::from_shape_vec((pixels.len() / shape.inputs, shape.inputs), inputs);
    let inputs = inputs.expect("the images are whole");
    let mut hidden = inputs.dot(&matrix(hidden_weights, shape.inputs).t()) + aview1(hidden_bias);
    hidden.mapv_inplace(|sum| sum.max(0.0));
    let scores = hidden.dot(&matrix(output_weights, shape.hidden).t()) + aview1(output_bias);
    Activations {
        inputs,
        hidden,
        scores,
    }
}

/// Centres a pixel on Fashion-MNIST's mean. Without that, stale gradients make training unsteady.
fn input(pixel: u8) -> f32 {
    (f32::from(pixel) - 73.0) / 255.0
}

fn split(shape: Shape, weights: &[f32]) -> [&[f32]; 4] {
    shape.tensors().map(|tensor| &weights[tensor.range])
}

fn matrix(numbers: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((numbers.len() / columns, columns), numbers).expect("the rows are whole")
}
