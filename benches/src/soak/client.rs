//! A client. The server is never killed, so here every error is a failure.

use anyhow::{Context, Result};
use fabric_async::net::FabricStream;
use fabric_async::{Connection, RemoteRegion};
use futures::future::try_join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::lifeline::{Farewell, Hello, Lifeline, Welcome};
use super::member::{self, Note};
use super::plan::{Doors, Flow, Kind, Plan};
use super::traffic::{Dialogue, Dice, Exchange, Memory, Role};

/// The most rounds on one connection or stream.
const MOST_ROUNDS: u64 = 40;

pub(super) async fn run(plan: &'static Plan, doors: Doors, client: u64) -> Result<()> {
    let mut dice = Dice::new(client);
    let kinds = (0..plan.flows).flat_map(|_| &plan.kinds);
    let flows = kinds.map(|&kind| {
        let id = dice.u64(..);
        Flow { id, client, kind }
    });
    let (lasting, passing): (Vec<_>, Vec<_>) = flows.partition(|flow| flow.kind.is_on_endpoint());

    let exchange = match lasting.is_empty() {
        true => None,
        false => Some(Exchange::open(plan, |error| member::fail(error)).await?),
    };
    // Before the server knows where to send.
    let inlets: Vec<_> = (exchange.iter())
        .flat_map(|exchange| lasting.iter().map(|&flow| exchange.inlet(flow)))
        .collect();
    let mut lifeline = Lifeline::new(TcpStream::connect(doors.lifelines).await?);
    let hello = Hello {
        client,
        endpoint: (exchange.as_ref()).map(|exchange| exchange.endpoint.address().clone()),
        flows: lasting,
    };
    lifeline.send(&hello).await?;
    let welcome: Welcome = plan.step("the welcome", lifeline.recv()).await?;
    member::note(&Note::Joined);

    let mut tasks = Vec::new();
    if let Some((exchange, address)) = exchange.as_ref().zip(welcome.endpoint) {
        let peer = exchange.endpoint.insert(&address)?;
        let mut regions = welcome.regions.into_iter();
        for (flow, inlet) in hello.flows.into_iter().zip(inlets) {
            tasks.push(match inlet {
                Some(inlet) => {
                    let dialogue = Dialogue::between_endpoints(flow, Role::Client, &peer, inlet);
                    spawn(flow, dialogue.lead(plan, u64::MAX))
                }
                None => {
                    let region = regions.next().context("a flow has no region")?;
                    let memory = Memory::new(flow, peer.clone(), region)?;
                    spawn(flow, memory.work(plan, u64::MAX))
                }
            });
        }
    }
    let revisits = passing.into_iter().map(|flow| revisit(plan, doors, flow));
    tasks.extend(revisits.map(tokio::spawn));
    try_join_all(tasks).await?;

    lifeline.send(&Farewell).await?;
    let Farewell = plan.step("the farewell", lifeline.recv()).await?;
    if let Some(exchange) = exchange {
        let shutdown = async { Ok(exchange.endpoint.shutdown().await?) };
        plan.step("closing the endpoint", shutdown).await?;
    }
    Ok(())
}

fn spawn(
    flow: Flow,
    work: impl Future<Output = Result<()>> + Send + 'static,
) -> tokio::task::JoinHandle<()> {
    tokio::spawn(async move { conclude(flow, work.await) })
}

fn conclude(flow: Flow, outcome: Result<()>) {
    outcome.unwrap_or_else(|error| member::fail(error.context(flow.label())));
}

/// Opens link after link, each for a new flow like `first`.
async fn revisit(plan: &Plan, doors: Doors, first: Flow) {
    let mut dice = Dice::new(first.id);
    loop {
        let id = dice.u64(..);
        let flow = Flow { id, ..first };
        conclude(flow, visit(plan, doors, flow, &mut dice).await);
        if member::is_dismissed() {
            return;
        }
    }
}

async fn visit(plan: &Plan, doors: Doors, flow: Flow, dice: &mut Dice) -> Result<()> {
    let rounds = dice.u64(1..=MOST_ROUNDS);
    if flow.kind.is_on_stream() {
        let door = doors.streams.context("the server takes no streams")?;
        let builder = FabricStream::builder().provider(&plan.provider);
        // A machine that is merely busy must not pass for a provider that does not work.
        let builder = (builder.fallback_timeout(plan.stall)).handshake_timeout(plan.stall);
        let connect = async {
            let mut stream = dice.persist(|| builder.connect(door)).await?;
            stream.write_all(&flow.to_bytes()).await?;
            Ok(stream)
        };
        let stream = plan.step("connecting", connect).await?;
        let dialogue = Dialogue::on_stream(flow, Role::Client, stream);
        return dialogue.lead(plan, rounds).await;
    }
    let door = doors
        .connections
        .context("the server takes no connections")?;
    let builder = Connection::builder().provider(&plan.provider);
    let builder = builder
        .handshake_data(flow.to_bytes())
        .connect_timeout(plan.stall);
    let connection = dice.persist(|| builder.connect(door)).await?;
    if flow.kind == Kind::Connection {
        let dialogue = Dialogue::on_connection(flow, Role::Client, connection);
        return dialogue.lead(plan, rounds).await;
    }
    let region = RemoteRegion::from_bytes(connection.handshake_data())?;
    let memory = Memory::new(flow, connection.peer().clone(), region)?;
    memory.work(plan, rounds).await?;
    let close = async { Ok(dice.race(connection.shutdown()).await.transpose()?) };
    plan.step("closing", close).await.map(drop)
}
