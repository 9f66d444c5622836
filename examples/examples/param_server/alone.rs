//! Training in one process: what the servers and workers compute, with nothing in between.

use anyhow::Result;
use fabric_example_model::cpu;
use futures::FutureExt;

use crate::data::{self, Sequence};
use crate::options::Options;
use crate::progress::{Interruptions, Progress};

pub(crate) async fn train(options: &Options) -> Result<()> {
    let training_set = data::training_set(&options.data)?;
    let (mut progress, mut state) = Progress::start(options, &training_set).await?;
    let mut sequence = Sequence::new(training_set, options.seed);
    let (optimizer, batch) = (options.optimizer(1), u64::from(options.batch));
    let mut interruptions = Interruptions::catch()?;
    println!("alone: device cpu, no transfers");

    while state.step < options.steps.into() && interruptions.next().now_or_never().is_none() {
        let images = sequence.at(state.step * batch..(state.step + 1) * batch);
        let (loss, gradient) = cpu::gradient(progress.shape, &state.weights, &images);
        progress.add_loss(loss.is_finite().then_some(loss), images.count())?;
        optimizer.update(&mut state, &gradient);
        progress.reach(state.step);
        if progress.is_checkpoint_due(state.step) {
            progress.save(state.clone()).await?;
        }
    }
    progress.conclude(state).await
}
