//! Data-parallel training in which each rank keeps only its share of the optimiser's state, as in ZeRO.
//!
//! ```sh
//! cargo build --release --example sharded_training
//! mpiexec -n 4 target/release/examples/sharded_training
//! ```
//!
//! It fits a linear model with Adam, and checks the weights against a serial run.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fabric_async::job::{Group, Reduction};

const FEATURES: usize = 50;
const BATCH: usize = 32;
const STEPS: i32 = 100;

/// Adam's running means of the gradient and of its square.
struct Adam(Vec<[f64; 2]>);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    fabric_examples::report(run().await)
}

async fn run() -> Result<()> {
    let group = Group::join().await?;
    let (rank, size) = (group.rank(), group.size());

    // ANCHOR: step
    // Padding makes the shares equal.
    let share = FEATURES.div_ceil(size);
    let mut weights = vec![0.0; share * size];
    let (mut own_weights, mut own_gradient) = (vec![0.0; share], vec![0.0; share]);
    let mut adam = Adam::new(share);
    for step in 1..=STEPS {
        let gradient = gradient(&weights, step, rank);
        group
            .reduce_scatter_into(&gradient, &mut own_gradient, Reduction::Average)
            .await?;
        adam.update(&mut own_weights, &own_gradient, step);
        group.all_gather_into(&own_weights, &mut weights).await?;
    }
    // ANCHOR_END: step

    // Floats that are summed in another order differ in their last bits.
    let difference = largest_difference(&weights, train_alone(size));
    ensure!(
        difference < 1e-9,
        "a weight differs from a serial run by {difference}"
    );
    if rank == 0 {
        let error = largest_difference(&weights, (0..FEATURES).map(true_weight));
        println!("{size} ranks match a serial run, and no weight is off by over {error:.3}");
    }
    Ok(group.leave().await?)
}

fn train_alone(ranks: usize) -> Vec<f64> {
    let (mut weights, mut adam) = (vec![0.0; FEATURES], Adam::new(FEATURES));
    for step in 1..=STEPS {
        let all = Vec::from_iter((0..ranks).map(|rank| gradient(&weights, step, rank)));
        let mean = |at: usize| all.iter().map(|one| one[at]).sum::<f64>() / ranks as f64;
        adam.update(&mut weights, &Vec::from_iter((0..FEATURES).map(mean)), step);
    }
    weights
}

/// The gradient of the squared error on this rank's batch for this step.
fn gradient(weights: &[f64], step: i32, rank: usize) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed((step as u64) << 32 | rank as u64);
    let mut gradient = vec![0.0; weights.len()];
    for _ in 0..BATCH {
        let inputs = [(); FEATURES].map(|()| random.f64() - 0.5);
        let terms = (0..FEATURES).map(|at| inputs[at] * (weights[at] - true_weight(at)));
        let error: f64 = terms.sum();
        for (slope, input) in gradient.iter_mut().zip(inputs) {
            *slope += 2.0 * error * input / BATCH as f64;
        }
    }
    gradient
}

fn true_weight(at: usize) -> f64 {
    (at as f64).sin()
}

fn largest_difference(ours: &[f64], theirs: impl IntoIterator<Item = f64>) -> f64 {
    let differences = ours.iter().zip(theirs).map(|(a, b)| (a - b).abs());
    differences.max_by(f64::total_cmp).unwrap_or(0.0)
}

impl Adam {
    fn new(weights: usize) -> Self {
        Self(vec![[0.0; 2]; weights])
    }

    fn update(&mut self, weights: &mut [f64], gradient: &[f64], step: i32) {
        for ((weight, slope), [mean, square]) in weights.iter_mut().zip(gradient).zip(&mut self.0) {
            *mean = 0.9 * *mean + 0.1 * slope;
            *square = 0.999 * *square + 0.001 * slope * slope;
            let spread = (*square / (1.0 - 0.999_f64.powi(step))).sqrt();
            *weight -= 0.05 * *mean / (1.0 - 0.9_f64.powi(step)) / (spread + 1e-8);
        }
    }
}
