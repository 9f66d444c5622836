//! A server, which holds one shard of the weights and updates it.

use std::convert::Infallible;

use anyhow::Result;
use fabric_async::{Endpoint, Peer};
use fabric_example_model::{State, accumulate};

use crate::messages::{Mailbox, Order, Plan, Report, send};
use crate::schedule::{Update, Version};
use crate::shard::{LocalShard, velocity_slot};

pub(crate) struct Server {
    plan: Plan,
    pub(crate) shard: LocalShard,
    state: State,
    sum: Vec<f32>,
    term: Vec<f32>,
}

impl Server {
    pub(crate) async fn new(endpoint: &Endpoint, plan: Plan, number: usize) -> Result<Self> {
        let shard = LocalShard::new(endpoint, &plan, number).await?;
        let len = shard.parameters();
        Ok(Self {
            plan,
            shard,
            state: State::zeroed(0, len),
            sum: vec![0.0; len],
            term: vec![0.0; len],
        })
    }

    /// No code here runs for a pull, and for a push only once all of it has landed.
    pub(crate) async fn serve(
        &mut self,
        endpoint: &Endpoint,
        coordinator: &Peer,
    ) -> Result<Infallible> {
        let (arrivals, mut orders) = (endpoint.domain().arrivals(), Mailbox::new(endpoint));
        loop {
            tokio::select! {
                worker = arrivals.recv() => {
                    send(coordinator, &Report::Landed { worker: worker? as usize }).await?;
                }
                order = orders.next() => self.obey(order?)?,
            }
        }
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        let (shard, state) = (&self.shard, &mut self.state);
        match order {
            Order::Start { step } => {
                state.step = step;
                shard.copy_slot(0, &mut state.weights)?;
                shard.copy_slot(velocity_slot(&self.plan), &mut state.velocity)?;
                shard.publish(Version { step, slot: 0 }, &state.weights)
            }
            Order::Apply(update) => self.apply(&update),
            Order::PublishVelocity => {
                let (step, slot) = (state.step, velocity_slot(&self.plan));
                shard.publish(Version { step, slot }, &state.velocity)
            }
        }
    }

    fn apply(&mut self, update: &Update) -> Result<()> {
        let (sum, term) = (&mut self.sum[..], &mut self.term[..]);
        // In the order of the workers' numbers, so that a synchronous run repeats bit for bit.
        self.shard.copy_gradient(update.workers[0], sum)?;
        for &worker in &update.workers[1..] {
            self.shard.copy_gradient(worker, term)?;
            accumulate(sum, term);
        }
        self.plan.optimizer.update(&mut self.state, sum);
        self.shard.publish(update.result, &self.state.weights)
    }
}
