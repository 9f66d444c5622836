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

use super::payload::Header;
use super::random::Random;
use super::receiver::Receiver;
use super::sender::LARGEST_TAGGED;
use crate::config::{Config, Flow, Kind};
use crate::{lock, worker};

/// A tag whose sender is gone is taken to have no more messages after this long.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

type Routes = Mutex<HashMap<u64, UnboundedSender<Bytes>>>;

pub(crate) struct SharedEndpoint {
    pub(crate) endpoint: Endpoint,
    routes: Arc<Routes>,
    _dispatcher: JoinSet<()>,
}

impl SharedEndpoint {
    /// `on_error` gets what comes in place of an untagged message.
    pub(crate) async fn open(config: &Config, on_error: fn(Error)) -> Result<Self> {
        let builder = Endpoint::builder().provider(&config.provider);
        let endpoint = builder
            .timeout(config.stall)
            .bind((config.source, 0))
            .await?;
        let (routes, mut dispatcher) = (Arc::default(), JoinSet::new());
        dispatcher.spawn(dispatch(endpoint.clone(), Arc::clone(&routes), on_error));
        Ok(Self {
            endpoint,
            routes,
            _dispatcher: dispatcher,
        })
    }

    /// `None` for a flow that has no messages.
    pub(crate) fn receiver(&self, flow: Flow) -> Option<Receiver> {
        match flow.kind {
            Kind::Tags => Some(Receiver::Tagged(self.endpoint.clone(), flow.id)),
            Kind::Endpoint => {
                let (sender, receiver) = mpsc::unbounded_channel();
                lock(&self.routes).insert(flow.id, sender);
                Some(Receiver::Untagged(receiver))
            }
            _ => None,
        }
    }

    /// Discards the messages of a peer that is gone, since tagged ones would be kept for ever.
    pub(crate) async fn drain(&self, flows: &[Flow]) {
        let drain = async |flow: &Flow| {
            lock(&self.routes).remove(&flow.id);
            if flow.kind != Kind::Tags {
                return;
            }
            loop {
                let buffer = Vec::<u8>::with_capacity(LARGEST_TAGGED);
                let receive = self.endpoint.recv_matching(buffer, Filter::tag(flow.id));
                if !matches!(timeout(DRAIN_TIMEOUT, receive).await, Ok(Ok(Some(_)))) {
                    break;
                }
            }
        };
        join_all(flows.iter().map(drain)).await;
    }
}

/// Passes each untagged message to its flow.
async fn dispatch(endpoint: Endpoint, routes: Arc<Routes>, on_error: fn(Error)) {
    let (mut messages, mut random) = (endpoint.messages(), Random::new(0));
    loop {
        match random.maybe_cancel(messages.next()).await {
            Some(Some(Ok(message))) => {
                let header = Header::read(&message).unwrap_or_else(|error| {
                    worker::fail(Error::new(error).context("an untagged message"))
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
