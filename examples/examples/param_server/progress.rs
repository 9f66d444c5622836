//! What a run shows and keeps: lines of progress, the status, checkpoints and the final accuracy.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fabric_example_model::{Images, Shape, State, cpu};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::options::Options;
use crate::status::{self, Status};
use crate::{checkpoint, data};

const DIVERGED: &str = "training has diverged; try a lower --rate";

pub(crate) struct Progress {
    pub(crate) shape: Shape,
    pub(crate) status: watch::Sender<Status>,
    test_set: Images,
    report_every: u64,
    checkpoint: Option<PathBuf>,
    checkpoint_every: u64,
    saving: Option<JoinHandle<Result<()>>>,
    /// The loss and the images since the last line, and when that was.
    loss: f64,
    images: usize,
    since: Instant,
}

/// Ctrl-C and SIGTERM, which end a run early and in good order.
pub(crate) struct Interruptions([Signal; 2]);

impl Progress {
    /// Also gives the state from which to go on: the checkpoint's, or a new one.
    pub(crate) async fn start(options: &Options, training_set: &Images) -> Result<(Self, State)> {
        let shape = Shape {
            inputs: training_set.inputs(),
            hidden: options.hidden.into(),
        };
        let test_set = data::test_set(&options.data, shape.inputs)?;
        let resumed = match &options.checkpoint {
            Some(path) => checkpoint::load(path, shape)?,
            None => None,
        };
        let is_resumed = resumed.is_some();
        let state = resumed.unwrap_or_else(|| State::initial(shape, options.seed));
        let (status, watcher) = watch::channel(Status {
            mode: options.mode,
            step: state.step,
            steps: options.steps.into(),
            loss: None,
            saved: options.checkpoint.as_ref().map(|_| state.step),
            workers: Vec::new(),
        });
        let address = status::serve(options.status, watcher).await?;

        let (directory, count) = (options.data.display(), training_set.count());
        println!("data: {count} images from {directory}");
        println!("network: {} parameters", shape.parameters());
        println!("status: http://{address}/");
        match &options.checkpoint {
            None => println!("checkpoints: none without --checkpoint FILE"),
            Some(path) if is_resumed => {
                println!("resuming from {} at step {}", path.display(), state.step);
            }
            Some(path) => {
                // A place that cannot be written should fail now, before there is work to lose.
                checkpoint::save(path, shape, &state)?;
                println!("checkpoints: {}", path.display());
            }
        }
        let progress = Self {
            shape,
            status,
            test_set,
            report_every: options.report_every,
            checkpoint: options.checkpoint.clone(),
            checkpoint_every: options.checkpoint_every,
            saving: None,
            loss: 0.0,
            images: 0,
            since: Instant::now(),
        };
        Ok((progress, state))
    }

    /// Leaves the time of setting up out of the first line's speed.
    pub(crate) fn start_clock(&mut self) {
        self.since = Instant::now();
    }

    pub(crate) fn add_loss(&mut self, sum: Option<f32>, images: usize) -> Result<()> {
        self.loss += f64::from(sum.context(DIVERGED)?);
        self.images += images;
        Ok(())
    }

    pub(crate) fn reach(&mut self, step: u64) {
        self.status.send_modify(|status| status.step = step);
        let steps = self.status.borrow().steps;
        if (step.is_multiple_of(self.report_every) || step == steps) && self.images > 0 {
            let loss = self.loss / self.images as f64;
            let speed = self.images as f64 / self.since.elapsed().as_secs_f64();
            self.status.send_modify(|status| status.loss = Some(loss));
            println!("step {step} of {steps}: loss {loss:.4}, {speed:.0} images a second");
            (self.loss, self.images, self.since) = (0.0, 0, Instant::now());
        }
    }

    pub(crate) fn is_checkpoint_due(&self, step: u64) -> bool {
        self.checkpoint.is_some() && step.is_multiple_of(self.checkpoint_every)
    }

    /// Writes in the background, once the last checkpoint is written.
    pub(crate) async fn save(&mut self, state: State) -> Result<()> {
        self.finish_saving().await?;
        ensure!(state.weights.iter().all(|w| w.is_finite()), DIVERGED);
        let is_new = self.status.borrow().saved != Some(state.step);
        if let Some(path) = self.checkpoint.clone().filter(|_| is_new) {
            let (shape, status) = (self.shape, self.status.clone());
            self.saving = Some(spawn_blocking(move || {
                checkpoint::save(&path, shape, &state)?;
                status.send_modify(|status| status.saved = Some(state.step));
                println!("saved step {}", state.step);
                Ok(())
            }));
        }
        Ok(())
    }

    /// Saves the last state, and prints the last line.
    pub(crate) async fn conclude(mut self, state: State) -> Result<()> {
        let (step, accuracy) = (
            state.step,
            cpu::accuracy(self.shape, &state.weights, &self.test_set),
        );
        self.save(state).await?;
        self.finish_saving().await?;
        if step < self.status.borrow().steps {
            println!("interrupted after step {step}");
        }
        println!("test accuracy: {accuracy:.4}");
        Ok(())
    }

    async fn finish_saving(&mut self) -> Result<()> {
        match self.saving.take() {
            Some(saving) => saving.await?,
            None => Ok(()),
        }
    }
}

impl Interruptions {
    pub(crate) fn catch() -> Result<Self> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self([interrupt, signal(SignalKind::terminate())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
