//! Rounds in which both sides send a burst of payloads at once, and check the other's.

use anyhow::{Context, Result};
use fabric_async::net::{Channel, FabricStream};
use fabric_async::{CompletionLevel, Connection, Peer};
use futures::future::try_join;

use super::dice::Dice;
use super::inlet::Inlet;
use super::outlet::Outlet;
use super::payload::{Author, Checker, Fault, HEADER_LEN, Then};
use crate::soak::plan::{Flow, Kind, Plan};
use crate::soak::{member, tally};

/// More than may be in flight to one peer.
const LONG_BURST: usize = 300;

#[derive(Clone, Copy)]
pub(in crate::soak) enum Role {
    Client,
    Server,
}

pub(in crate::soak) struct Dialogue {
    mouth: Mouth,
    ear: Ear,
}

struct Mouth {
    outlet: Outlet,
    author: Author,
    dice: Dice,
}

struct Ear {
    kind: Kind,
    inlet: Inlet,
    checker: Checker,
    dice: Dice,
}

impl Dialogue {
    pub(in crate::soak) fn on_connection(flow: Flow, role: Role, connection: Connection) -> Self {
        let outlet = Outlet::Connection(connection.clone());
        Self::new(flow, role, outlet, Inlet::Connection(connection))
    }

    pub(in crate::soak) fn on_stream(flow: Flow, role: Role, stream: FabricStream) -> Self {
        if flow.kind == Kind::Channel {
            let (sender, receiver) = Channel::new(stream).into_split();
            return Self::new(
                flow,
                role,
                Outlet::Channel(sender),
                Inlet::Channel(receiver),
            );
        }
        let (reader, writer) = stream.into_split();
        Self::new(flow, role, Outlet::Stream(writer), Inlet::Stream(reader))
    }

    pub(in crate::soak) fn between_endpoints(
        flow: Flow,
        role: Role,
        peer: &Peer,
        inlet: Inlet,
    ) -> Self {
        let outlet = match flow.kind {
            Kind::Tags => Outlet::Tagged(peer.clone(), flow.id),
            _ => Outlet::Untagged(peer.clone()),
        };
        Self::new(flow, role, outlet, inlet)
    }

    fn new(flow: Flow, role: Role, outlet: Outlet, inlet: Inlet) -> Self {
        let mut dice = Dice::new(flow.id ^ role as u64);
        Self {
            mouth: Mouth {
                outlet,
                author: Author::new(flow.id),
                dice: Dice::new(dice.u64(..)),
            },
            ear: Ear {
                kind: flow.kind,
                inlet,
                checker: Checker::new(flow.id),
                dice,
            },
        }
    }

    /// The client's part: that many rounds, or fewer if it is dismissed, and the closing.
    pub(in crate::soak) async fn lead(mut self, plan: &Plan, rounds: u64) -> Result<()> {
        for round in 1.. {
            let is_last = round == rounds || member::is_dismissed();
            let then = if is_last {
                Then::EndOfFlow
            } else {
                Then::EndOfRound
            };
            let outcome = try_join(
                self.mouth.speak(then, Some(plan)),
                self.ear.listen(Some(plan)),
            )
            .await;
            outcome.with_context(|| format!("after payload {}", self.ear.checker.last_seen))?;
            if is_last {
                break;
            }
            self.ear.dice.pause(plan.pause).await;
        }
        let Mouth {
            outlet, mut dice, ..
        } = self.mouth;
        plan.step("closing", outlet.close(&mut dice)).await
    }

    /// The server's part. It has no time limit, since the client has, and a dead one must be noticed.
    pub(in crate::soak) async fn follow(&mut self) -> Result<()> {
        let (mouth, ear) = (&mut self.mouth, &mut self.ear);
        while try_join(mouth.speak(Then::EndOfRound, None), ear.listen(None))
            .await?
            .1
            != Then::EndOfFlow
        {}
        if ear.inlet.has_end() && ear.inlet.recv(&mut ear.dice).await?.is_some() {
            return Err(Fault::Corrupt("a payload follows the last".into()).into());
        }
        Ok(())
    }

    pub(in crate::soak) fn has_heard(&self) -> bool {
        self.ear.checker.last_seen > 0
    }
}

impl Mouth {
    /// The burst's last send is never dropped, so a loss shows within the round, or as a stall.
    async fn speak(&mut self, last: Then, limits: Option<&Plan>) -> Result<()> {
        let is_long = self.dice.one_in(100);
        let (count, largest) = match is_long {
            true => (LONG_BURST, 1 << 10),
            false => (self.dice.usize(1..=6), self.outlet.largest()),
        };
        for left in (0..count).rev() {
            let then = if left == 0 { last } else { Then::More };
            let payload = self.author.write(self.dice.size(HEADER_LEN, largest), then);
            let level = match self.dice.u8(..8) {
                // Waiting for the peer would keep a long burst from piling up.
                0 if !is_long => CompletionLevel::Transmitted,
                1 if !is_long => CompletionLevel::Delivered,
                _ => CompletionLevel::Injected,
            };
            let send = self.outlet.send(payload, level, left > 0, &mut self.dice);
            if step(limits, "a send", send).await? {
                self.author.confirm();
            }
        }
        Ok(())
    }
}

impl Ear {
    async fn listen(&mut self, limits: Option<&Plan>) -> Result<Then> {
        loop {
            let payload = step(limits, "a receive", self.inlet.recv(&mut self.dice)).await?;
            let payload = payload.context("the link ended in the midst of the flow")?;
            let then = self.checker.check(&payload)?;
            tally::checked(self.kind, payload.len());
            if then != Then::More {
                return Ok(then);
            }
        }
    }
}

/// The limit is for each payload, since a whole burst can be slow on a loaded machine without stalling.
async fn step<T>(
    limits: Option<&Plan>,
    what: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    match limits {
        Some(plan) => plan.step(what, work).await,
        None => work.await,
    }
}
