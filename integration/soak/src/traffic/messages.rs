//! Rounds in which both sides send a burst of payloads at once, and check the other's.

use anyhow::{Context, Result};
use fabric_async::net::{Channel, FabricStream};
use fabric_async::{CompletionLevel, Connection, Peer};
use futures::future::try_join;

use super::payload::{Checker, DataError, Generator, HEADER_LEN, Then};
use super::random::Random;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::config::{Config, Flow, Kind};
use crate::{counters, worker};

/// More than may be in flight to one peer.
const LONG_BURST: usize = 300;

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Client,
    Server,
}

pub(crate) struct MessageFlow {
    tx: SendHalf,
    rx: RecvHalf,
}

struct SendHalf {
    sender: Sender,
    generator: Generator,
    random: Random,
}

struct RecvHalf {
    kind: Kind,
    receiver: Receiver,
    checker: Checker,
    random: Random,
}

impl MessageFlow {
    pub(crate) fn on_connection(flow: Flow, role: Role, connection: Connection) -> Self {
        let sender = Sender::Connection(connection.clone());
        Self::new(flow, role, sender, Receiver::Connection(connection))
    }

    pub(crate) fn on_stream(flow: Flow, role: Role, stream: FabricStream) -> Self {
        if flow.kind == Kind::Channel {
            let (sender, receiver) = Channel::new(stream).into_split();
            return Self::new(
                flow,
                role,
                Sender::Channel(sender),
                Receiver::Channel(receiver),
            );
        }
        let (reader, writer) = stream.into_split();
        Self::new(flow, role, Sender::Stream(writer), Receiver::Stream(reader))
    }

    pub(crate) fn between_endpoints(
        flow: Flow,
        role: Role,
        peer: &Peer,
        receiver: Receiver,
    ) -> Self {
        let sender = match flow.kind {
            Kind::Tags => Sender::Tagged(peer.clone(), flow.id),
            _ => Sender::Untagged(peer.clone()),
        };
        Self::new(flow, role, sender, receiver)
    }

    fn new(flow: Flow, role: Role, sender: Sender, receiver: Receiver) -> Self {
        let mut random = Random::new(flow.id ^ role as u64);
        Self {
            tx: SendHalf {
                sender,
                generator: Generator::new(flow.id),
                random: Random::new(random.u64(..)),
            },
            rx: RecvHalf {
                kind: flow.kind,
                receiver,
                checker: Checker::new(flow.id),
                random,
            },
        }
    }

    /// Runs that many rounds, or fewer if the client is told to stop, and closes the link.
    pub(crate) async fn run_client(mut self, config: &Config, rounds: u64) -> Result<()> {
        for round in 1.. {
            let is_last = round == rounds || worker::is_stopping();
            let then = if is_last {
                Then::EndOfFlow
            } else {
                Then::EndOfRound
            };
            let outcome = try_join(
                self.tx.send_burst(then, Some(config)),
                self.rx.recv_burst(Some(config)),
            )
            .await;
            outcome.with_context(|| format!("after payload {}", self.rx.checker.last_seen))?;
            if is_last {
                break;
            }
            self.rx.random.pause(config.pause).await;
        }
        let SendHalf {
            sender, mut random, ..
        } = self.tx;
        config
            .with_timeout("closing", sender.close(&mut random))
            .await
    }

    /// Runs until the client ends the flow. It has no time limit: the client has one, and a dead client must be noticed.
    pub(crate) async fn run_server(&mut self) -> Result<()> {
        let (tx, rx) = (&mut self.tx, &mut self.rx);
        while try_join(tx.send_burst(Then::EndOfRound, None), rx.recv_burst(None))
            .await?
            .1
            != Then::EndOfFlow
        {}
        if rx.receiver.has_end() && rx.receiver.recv(&mut rx.random).await?.is_some() {
            return Err(DataError::Corrupt("a payload follows the last".into()).into());
        }
        Ok(())
    }

    pub(crate) fn has_received(&self) -> bool {
        self.rx.checker.last_seen > 0
    }
}

impl SendHalf {
    /// The burst's last send is never dropped, so a loss shows within the round, or as a stall.
    async fn send_burst(&mut self, last: Then, limits: Option<&Config>) -> Result<()> {
        let is_long = self.random.one_in(100);
        let (count, largest) = match is_long {
            true => (LONG_BURST, 1 << 10),
            false => (self.random.usize(1..=6), self.sender.largest()),
        };
        for left in (0..count).rev() {
            let then = if left == 0 { last } else { Then::More };
            let payload = self
                .generator
                .write(self.random.size(HEADER_LEN, largest), then);
            let level = match self.random.u8(..8) {
                // Waiting for the peer would keep a long burst from piling up.
                0 if !is_long => CompletionLevel::Transmitted,
                1 if !is_long => CompletionLevel::Delivered,
                _ => CompletionLevel::Injected,
            };
            let send = self.sender.send(payload, level, left > 0, &mut self.random);
            if with_timeout(limits, "a send", send).await? {
                self.generator.confirm();
            }
        }
        Ok(())
    }
}

impl RecvHalf {
    async fn recv_burst(&mut self, limits: Option<&Config>) -> Result<Then> {
        loop {
            let payload =
                with_timeout(limits, "a receive", self.receiver.recv(&mut self.random)).await?;
            let payload = payload.context("the link ended in the middle of the flow")?;
            let then = self.checker.check(&payload)?;
            counters::checked(self.kind, payload.len());
            if then != Then::More {
                return Ok(then);
            }
        }
    }
}

/// The limit is for each payload, since a whole burst can be slow on a loaded machine without stalling.
async fn with_timeout<T>(
    limits: Option<&Config>,
    what: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    match limits {
        Some(config) => config.with_timeout(what, work).await,
        None => work.await,
    }
}
