//! The coordinator, which carries out the schedule and deals with the processes that die.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::cast_slice_mut;
use fabric_async::{Endpoint, Peer};
use fabric_example_model::State;
use futures::future::try_join_all;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::children::Death;
use crate::launch::Launch;
use crate::messages::{Card, Mailbox, Order, Plan, Report, send};
use crate::options::Options;
use crate::progress::{Interruptions, Progress};
use crate::schedule::{Mode, Schedule, Task, Update, Version};
use crate::shard::{RemoteShard, velocity_slot};
use crate::status::WorkerStatus;

pub(crate) struct Coordinator<'a> {
    plan: Plan,
    options: &'a Options,
    progress: &'a mut Progress,
    schedule: Schedule,
    reports: Mailbox<Report>,
    shards: Vec<RemoteShard>,
    workers: Vec<Peer>,
    /// The seconds that each worker has had for its task. They are counted, rather than read from a
    /// clock, so that a pause of this process is not held against the workers.
    waited: Vec<u32>,
}

impl<'a> Coordinator<'a> {
    pub(crate) fn new(
        endpoint: &Endpoint,
        plan: Plan,
        cards: &[Card],
        options: &'a Options,
        progress: &'a mut Progress,
    ) -> Result<Self> {
        let steps = progress.status.borrow().step..options.steps.into();
        let (mode, batch) = (options.mode, options.batch.into());
        let workers = (cards[plan.servers..].iter()).map(|card| endpoint.insert(&card.address));
        Ok(Self {
            plan,
            options,
            progress,
            schedule: Schedule::new(mode, plan.servers, plan.workers, batch, steps),
            reports: Mailbox::new(endpoint),
            shards: RemoteShard::all(endpoint, &plan, cards)?,
            workers: workers.collect::<Result<_, _>>()?,
            waited: vec![0; plan.workers],
        })
    }

    pub(crate) fn introduce(&self, cards: &[Card]) {
        let mode = match self.options.mode {
            Mode::Sync => "synchronous",
            Mode::Async => "asynchronous",
        };
        let provider = self.shards[0].server.domain().provider();
        println!("training: {mode}, on {}", provider.name());
        for (number, (shard, card)) in self.shards.iter().zip(cards).enumerate() {
            let (pid, parameters) = (card.pid, shard.parameters());
            println!("server {number}: pid {pid}, parameters {parameters:?}");
        }
        for (number, card) in cards[self.plan.servers..].iter().enumerate() {
            let (pid, device) = (card.pid, card.device.clone().unwrap_or_default());
            println!("worker {number}: pid {pid}, {device}");
            self.progress.status.send_modify(|status| {
                status.workers.push(WorkerStatus {
                    pid,
                    device,
                    alive: true,
                    gradients: 0,
                });
            });
        }
    }

    /// Trains from `state`, and gives the last one.
    pub(crate) async fn train(&mut self, launch: &mut Launch, state: State) -> Result<State> {
        let mut interruptions = Interruptions::catch()?;
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.preload(&state).await?;
        self.progress.start_clock();
        let mut verified = 0_u64;
        loop {
            while let Some(update) = self.schedule.next_update() {
                self.apply(update).await?;
            }
            if self.schedule.is_over() {
                if self.plan.verify {
                    println!("pulls that matched their checksums: {verified}");
                }
                return self.collect().await;
            }
            ensure!(self.schedule.survivors() > 0, "no worker is left");
            for (worker, task) in self.schedule.assign() {
                self.hand_out(worker, task);
            }
            let is_live_worker = |rank: usize| {
                (rank.checked_sub(self.plan.servers))
                    .is_some_and(|worker| self.schedule.is_alive(worker))
            };
            tokio::select! {
                report = self.reports.next() => match report? {
                    Report::Landed { worker } => self.schedule.landed(worker),
                    Report::Loss { sum, images } => self.progress.add_loss(sum, images)?,
                    Report::Verified { is_whole: true } => verified += 1,
                    Report::Verified { is_whole: false } => bail!("a worker pulled torn weights"),
                },
                death = launch.death_of(is_live_worker) => self.bury(death),
                _ = seconds.tick() => self.count_second(launch)?,
                () = interruptions.next() => self.schedule.wind_down(),
            }
        }
    }

    async fn preload(&self, state: &State) -> Result<()> {
        for shard in &self.shards {
            shard.preload(0, &state.weights).await?;
            (shard.preload(velocity_slot(&self.plan), &state.velocity)).await?;
        }
        self.order(&Order::Start { step: state.step }).await
    }

    fn hand_out(&mut self, worker: usize, task: Task) {
        self.waited[worker] = 0;
        let peer = self.workers[worker].clone();
        // A send to a worker that has just died can take until its time limit, and must not hold up the
        // others. If it fails, that death or `count_second` deals with it.
        tokio::spawn(async move {
            if let Err(error) = send(&peer, &task).await {
                tracing::debug!(worker, %error, "a task was not sent");
            }
        });
    }

    async fn apply(&mut self, update: Update) -> Result<()> {
        let step = update.result.step;
        self.progress.status.send_modify(|status| {
            for &worker in &update.workers {
                status.workers[worker].gradients += 1;
            }
        });
        self.order(&Order::Apply(update)).await?;
        self.progress.reach(step);
        if self.progress.is_checkpoint_due(step) {
            let state = self.collect().await?;
            self.progress.save(state).await?;
        }
        Ok(())
    }

    /// Pulls the latest state. No update is ordered meanwhile, so its slots stay as they are.
    async fn collect(&self) -> Result<State> {
        let latest = self.schedule.latest();
        let velocity = Version {
            slot: velocity_slot(&self.plan),
            ..latest
        };
        self.order(&Order::PublishVelocity).await?;
        let both = async { tokio::try_join!(self.pull(latest), self.pull(velocity)) };
        let limit = Duration::from_secs(self.options.timeout.into());
        let (weights, velocity) = (timeout(limit, both).await)
            .map_err(|_| anyhow!("a server did not answer within {limit:?}"))??;
        Ok(State {
            step: latest.step,
            weights,
            velocity,
        })
    }

    async fn pull(&self, version: Version) -> Result<Vec<f32>> {
        let parts = (self.shards.iter())
            .map(|shard| shard.pull(version, Vec::<u8>::with_capacity(shard.bytes().len())));
        let mut all = vec![0.0; self.plan.shape.parameters()];
        cast_slice_mut(&mut all).copy_from_slice(&try_join_all(parts).await?.concat());
        Ok(all)
    }

    async fn order(&self, order: &Order) -> Result<()> {
        for shard in &self.shards {
            shard.blame(send(&shard.server, order).await)?;
        }
        Ok(())
    }

    fn bury(&mut self, Death { rank, cause }: Death) {
        let worker = rank - self.plan.servers;
        self.schedule.died(worker);
        (self.progress.status).send_modify(|status| status.workers[worker].alive = false);
        let survivors = self.schedule.survivors();
        println!("worker {worker} died ({cause}); {survivors} left");
    }

    fn count_second(&mut self, launch: &mut Launch) -> Result<()> {
        let limit = u32::from(self.options.timeout);
        for (worker, waited) in self.waited.iter_mut().enumerate() {
            *waited += u32::from(self.schedule.owes_gradient(worker));
            if *waited > limit {
                *waited = 0;
                let cause = format!("no gradient within {limit} s");
                let killed = launch.kill(self.plan.servers + worker, cause);
                killed.with_context(|| format!("worker {worker} is stuck"))?;
            }
        }
        Ok(())
    }
}
