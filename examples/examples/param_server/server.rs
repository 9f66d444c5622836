//! A server, which holds one shard of the weights and updates it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use fabric_async::transfer::{Pages, Pool, Session, SessionListener};
use fabric_example_model::{State, accumulate};
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::messages::{Plan, Request, recv, send};
use crate::shards::{fill, numbers};

pub(crate) struct Server {
    plan: Plan,
    pool: Pool,
    state: RefCell<State>,
    /// A write shares its page, so a slot can take a new version while the old one is on its way.
    slots: RefCell<HashMap<usize, Pages>>,
    inboxes: RefCell<HashMap<usize, Pages>>,
}

impl Server {
    pub(crate) async fn new(plan: Plan) -> Result<Self> {
        Ok(Self {
            plan,
            // Each client can have a slot, an inbox and a transfer.
            pool: Pool::new(4 * plan.shard_len(), 3 * (plan.workers + 2)).await?,
            state: RefCell::new(State::zeroed(0, plan.shard_len())),
            slots: RefCell::default(),
            inboxes: RefCell::default(),
        })
    }

    pub(crate) async fn serve(&self, listener: &SessionListener) -> Result<Infallible> {
        let mut clients = FuturesUnordered::new();
        loop {
            tokio::select! {
                client = listener.accept() => clients.push(self.answer(client?)),
                Some(Err(error)) = clients.next() => tracing::debug!(%error, "a client has gone"),
            }
        }
    }

    async fn answer(&self, client: Session) -> Result<Infallible> {
        loop {
            let (request, mut checksum) = (recv(&client).await?, None);
            match request {
                Request::Pull { slot, to } => {
                    let page = match slot {
                        Some(slot) => self
                            .slots
                            .borrow()
                            .get(&slot)
                            .context("the slot is empty")?
                            .clone(),
                        None => self.copy_of(|state| &state.velocity).await?,
                    };
                    let bytes = page.page(0, 0)?;
                    checksum = self.plan.verify.then(|| crc32fast::hash(bytes));
                    client.write(&page, to).await?;
                }
                Request::Push { inbox, from } => {
                    let page = client.read(self.pool.allocate(1).await?, from).await?;
                    self.inboxes.borrow_mut().insert(inbox, page);
                }
                Request::Start { step } => {
                    let (weights, velocity) = (numbers(&self.take(0)?)?, numbers(&self.take(1)?)?);
                    self.state.replace(State {
                        step,
                        weights,
                        velocity,
                    });
                    self.publish(0).await?;
                }
                Request::Apply(update) => {
                    // In the order of the workers' numbers, so that a synchronous run repeats bit for bit.
                    let mut sum = numbers(&self.take(update.workers[0])?)?;
                    for &worker in &update.workers[1..] {
                        accumulate(&mut sum, cast_slice(self.take(worker)?.page(0, 0)?));
                    }
                    self.plan
                        .optimizer
                        .update(&mut self.state.borrow_mut(), &sum);
                    self.publish(update.result.slot).await?;
                }
            }
            send(&client, &checksum).await?;
        }
    }

    fn take(&self, inbox: usize) -> Result<Pages> {
        self.inboxes
            .borrow_mut()
            .remove(&inbox)
            .context("the inbox is empty")
    }

    async fn publish(&self, slot: usize) -> Result<()> {
        let page = self.copy_of(|state| &state.weights).await?;
        self.slots.borrow_mut().insert(slot, page);
        Ok(())
    }

    async fn copy_of(&self, part: fn(&State) -> &Vec<f32>) -> Result<Pages> {
        let mut page = self.pool.allocate(1).await?;
        fill(&mut page, part(&self.state.borrow()))?;
        Ok(page)
    }
}
