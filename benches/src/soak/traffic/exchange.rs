//! A connectionless endpoint that many flows share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Error, Result};
use bytes::Bytes;
use fabric_async::{Endpoint, Filter};
use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::dice::Dice;
use super::inlet::Inlet;
use super::outlet::LARGEST_TAGGED;
use super::payload::Header;
use crate::soak::plan::{Flow, Kind, Plan};
use crate::soak::{lock, member};

/// A tag whose sender is gone is taken to have no more messages after this long.
const QUIET: Duration = Duration::from_millis(500);

type Routes = Mutex<HashMap<u64, UnboundedSender<Bytes>>>;

pub(in crate::soak) struct Exchange {
    pub(in crate::soak) endpoint: Endpoint,
    routes: Arc<Routes>,
    _sorter: JoinSet<()>,
}

impl Exchange {
    /// `on_error` gets what comes in place of an untagged message.
    pub(in crate::soak) async fn open(plan: &Plan, on_error: fn(Error)) -> Result<Self> {
        let builder = Endpoint::builder().provider(&plan.provider);
        let endpoint = builder.timeout(plan.stall).bind((plan.source, 0)).await?;
        let (routes, mut sorter) = (Arc::default(), JoinSet::new());
        sorter.spawn(sort(endpoint.clone(), Arc::clone(&routes), on_error));
        Ok(Self {
            endpoint,
            routes,
            _sorter: sorter,
        })
    }

    /// `None` for a flow that has no messages.
    pub(in crate::soak) fn inlet(&self, flow: Flow) -> Option<Inlet> {
        match flow.kind {
            Kind::Tags => Some(Inlet::Tagged(self.endpoint.clone(), flow.id)),
            Kind::Endpoint => {
                let (sender, receiver) = mpsc::unbounded_channel();
                lock(&self.routes).insert(flow.id, sender);
                Some(Inlet::Untagged(receiver))
            }
            _ => None,
        }
    }

    /// Takes what a peer that is gone has left, since tagged messages would be kept for ever.
    pub(in crate::soak) async fn forget(&self, flows: &[Flow]) {
        let forget = async |flow: &Flow| {
            lock(&self.routes).remove(&flow.id);
            if flow.kind != Kind::Tags {
                return;
            }
            loop {
                let buffer = Vec::<u8>::with_capacity(LARGEST_TAGGED);
                let receive = self.endpoint.recv_matching(buffer, Filter::tag(flow.id));
                if !matches!(timeout(QUIET, receive).await, Ok(Ok(Some(_)))) {
                    break;
                }
            }
        };
        join_all(flows.iter().map(forget)).await;
    }
}

/// Passes each untagged message to its flow.
async fn sort(endpoint: Endpoint, routes: Arc<Routes>, on_error: fn(Error)) {
    let (mut messages, mut dice) = (endpoint.messages(), Dice::new(0));
    loop {
        match dice.race(messages.next()).await {
            Some(Some(Ok(message))) => {
                let header = Header::read(&message).unwrap_or_else(|fault| {
                    member::fail(Error::new(fault).context("an untagged message"))
                });
                // A flow whose peer is gone has no route.
                if let Some(route) = lock(&routes).get(&header.flow) {
                    let _ = route.send(message.into());
                }
            }
            Some(Some(Err(error))) => on_error(error.into()),
            Some(None) => return,
            None => {}
        }
    }
}
