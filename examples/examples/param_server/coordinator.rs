//! The coordinator, which carries out the schedule and deals with the processes that die.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fabric_async::transfer::Session;
use fabric_example_model::State;
use futures::StreamExt;
use futures::stream::{self, LocalBoxStream};
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::children::Death;
use crate::launch::Launch;
use crate::messages::{Plan, RankInfo, Report, Request, recv, send};
use crate::options::Options;
use crate::progress::{Interruptions, Progress};
use crate::schedule::{Mode, Schedule, Update};
use crate::shards::{Shards, fill, numbers};
use crate::status::WorkerStatus;

pub(crate) struct Coordinator<'a> {
    plan: Plan,
    options: &'a Options,
    progress: &'a mut Progress,
    schedule: Schedule,
    shards: Shards,
    workers: Vec<Session>,
    /// The seconds that each worker has had for its task. They are counted, rather than read from a
    /// clock, so that a pause of this process is not held against the workers.
    waited: Vec<u32>,
}

impl<'a> Coordinator<'a> {
    pub(crate) fn new(
        plan: Plan,
        shards: Shards,
        workers: Vec<Session>,
        options: &'a Options,
        progress: &'a mut Progress,
    ) -> Self {
        let steps = progress.status.borrow().step..options.steps.into();
        Self {
            plan,
            options,
            progress,
            schedule: Schedule::new(options.mode, plan.workers, options.batch.into(), steps),
            shards,
            workers,
            waited: vec![0; plan.workers],
        }
    }

    pub(crate) fn introduce(&self, provider: &str, ranks: &[RankInfo]) {
        let mode = match self.options.mode {
            Mode::Sync => "synchronous",
            Mode::Async => "asynchronous",
        };
        println!("training: {mode}, on {provider}");
        let edge = |server: usize| {
            self.plan
                .shape
                .parameters()
                .min(server * self.plan.shard_len())
        };
        for (number, RankInfo { pid, .. }) in ranks[..self.plan.servers].iter().enumerate() {
            println!(
                "server {number}: pid {pid}, parameters {:?}",
                edge(number)..edge(number + 1)
            );
        }
        for (number, rank) in ranks[self.plan.servers..].iter().enumerate() {
            let (pid, device) = (rank.pid, rank.device.clone().unwrap_or_default());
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
        self.patiently(self.preload(&state)).await?;
        self.progress.start_clock();
        let (mut reports, mut verified) = (self.reports(), 0_u64);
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
                self.waited[worker] = 0;
                // If it fails, the worker's death or `count_second` deals with it.
                if let Err(error) = send(&self.workers[worker], &task).await {
                    tracing::debug!(worker, %error, "a task was not sent");
                }
            }
            let is_live_worker = |rank: usize| {
                (rank.checked_sub(self.plan.servers))
                    .is_some_and(|worker| self.schedule.is_alive(worker))
            };
            tokio::select! {
                Some((worker, report)) = reports.next() => {
                    ensure!(report.is_whole != Some(false), "a worker pulled torn weights");
                    verified += u64::from(report.is_whole.is_some());
                    self.progress.add_loss(report.loss, report.images)?;
                    self.schedule.landed(worker);
                }
                death = launch.death_of(is_live_worker) => self.bury(death),
                _ = seconds.tick() => self.count_second(launch)?,
                () = interruptions.next() => self.schedule.wind_down(),
            }
        }
    }

    /// Each worker's reports end with its session.
    fn reports(&self) -> LocalBoxStream<'static, (usize, Report)> {
        let from = |(worker, session): (usize, &Session)| {
            let next = move |session: Session| async move {
                Some(((worker, recv(&session).await.ok()?), session))
            };
            stream::unfold(session.clone(), next).boxed_local()
        };
        stream::select_all(self.workers.iter().enumerate().map(from)).boxed_local()
    }

    async fn preload(&self, state: &State) -> Result<()> {
        for (inbox, numbers) in [&state.weights, &state.velocity].into_iter().enumerate() {
            let mut pages = self.shards.outgoing()?;
            fill(&mut pages, numbers)?;
            self.shards.push(inbox, pages).await?;
        }
        self.shards
            .order(&Request::Start { step: state.step })
            .await
    }

    async fn apply(&mut self, update: Update) -> Result<()> {
        let step = update.result.step;
        self.progress.status.send_modify(|status| {
            for &worker in &update.workers {
                status.workers[worker].gradients += 1;
            }
        });
        self.patiently(self.shards.order(&Request::Apply(update)))
            .await?;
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
        let pull = async |slot| {
            let mut numbers = numbers(&self.patiently(self.shards.pull(slot)).await?.0)?;
            numbers.truncate(self.plan.shape.parameters());
            anyhow::Ok(numbers)
        };
        Ok(State {
            step: latest.step,
            weights: pull(Some(latest.slot)).await?,
            velocity: pull(None).await?,
        })
    }

    async fn patiently<T>(&self, calls: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = Duration::from_secs(self.options.timeout.into());
        timeout(limit, calls)
            .await
            .map_err(|_| anyhow!("a server did not answer within {limit:?}"))?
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
