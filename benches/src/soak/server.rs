//! The server. A flow may break only if its client is gone, and no payload may ever be wrong.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Access, Domain, Listener, Request};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::lifeline::{Farewell, Hello, Lifeline, Welcome};
use super::lodging::{Host, Lodging};
use super::member::{self, Note, until};
use super::plan::{Doors, Flow, Kind, Plan};
use super::traffic::{Dialogue, Dice, Fault, Memory, Role};
use super::{lock, tally};

/// The clients whose lifelines are open. Each of a client's flows holds a share of its entry.
static CLIENTS: Mutex<BTreeMap<u64, Weak<()>>> = Mutex::new(BTreeMap::new());
static DUTIES: AtomicUsize = AtomicUsize::new(0);

/// The clients and links that are still being served.
pub(super) fn duties() -> usize {
    DUTIES.load(Ordering::Relaxed)
}

pub(super) async fn run(plan: &'static Plan) -> Result<()> {
    let address = (plan.source, 0);
    let lifelines = TcpListener::bind(address).await;
    let lifelines = lifelines.with_context(|| format!("cannot listen on {}", plan.source))?;
    let mut doors = Doors {
        lifelines: lifelines.local_addr()?,
        connections: None,
        streams: None,
    };
    let mut doormen = JoinSet::<Result<()>>::new();
    if plan.has(Kind::is_on_connection) {
        let builder = Listener::builder().provider(&plan.provider);
        let listener = builder.bind(address).await?;
        doors.connections = Some(listener.local_addr());
        doormen.spawn(async move {
            let mut dice = Dice::new(0);
            loop {
                let request = dice.persist(|| listener.request()).await?;
                take_on(serve_connection(plan, listener.domain().clone(), request));
            }
        });
    }
    if plan.has(Kind::is_on_stream) {
        let builder = FabricListener::builder().provider(&plan.provider);
        let listener = builder.handshake_timeout(plan.stall).bind(address).await?;
        doors.streams = Some(listener.local_addr()?);
        doormen.spawn(async move {
            let mut dice = Dice::new(0);
            loop {
                let (stream, _) = dice.persist(|| listener.accept()).await?;
                take_on(serve_stream(plan, stream));
            }
        });
    }
    // On shm a client that is killed can take the endpoint with it, so each gets its own.
    let shared = match plan.has(Kind::is_on_endpoint) && plan.provider != "shm" {
        true => Some(Host::open(plan).await?),
        false => None,
    };
    doormen.spawn(async move {
        loop {
            let lifeline = Lifeline::new(lifelines.accept().await?.0);
            take_on(serve_client(plan, lifeline, shared.clone()));
        }
    });
    member::note(&Note::Listening(doors));
    tokio::select! {
        Some(outcome) = doormen.join_next() => outcome?,
        () = until(member::is_dismissed) => Ok(()),
        never = trim_while_idle() => match never {},
    }
}

/// glibc keeps tens of MiB that were freed, which would hide a leak from the sample that is taken at rest.
async fn trim_while_idle() -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        #[cfg(target_env = "gnu")]
        if duties() == 0 {
            // SAFETY: it only gives free pages back.
            unsafe { libc::malloc_trim(0) };
        }
    }
}

fn take_on(duty: impl Future<Output = Result<()>> + Send + 'static) {
    DUTIES.fetch_add(1, Ordering::Relaxed);
    tokio::spawn(async move {
        duty.await.unwrap_or_else(|error| member::fail(error));
        DUTIES.fetch_sub(1, Ordering::Relaxed);
    });
}

async fn serve_connection(plan: &Plan, domain: Domain, request: Request) -> Result<()> {
    let flow = Flow::from_bytes(request.handshake_data()).context("a request is corrupt")?;
    // The client reports any failure before its first payload, unless it has withdrawn.
    if flow.kind == Kind::Connection {
        let Ok(connection) = request.accept() else {
            return Ok(());
        };
        tally::with(|tally| tally.links += 1);
        let dialogue = Dialogue::on_connection(flow, Role::Server, connection);
        return follow(plan, flow, dialogue).await;
    }
    let region = Memory::prepare(domain.register(Memory::LEN, Access::READ_WRITE).await?)?;
    if let Ok(connection) = request.accept_with(&region.remote().to_bytes()) {
        tally::with(|tally| tally.links += 1);
        let _ = connection.recv().await;
    }
    Ok(())
}

async fn serve_stream(plan: &Plan, mut stream: FabricStream) -> Result<()> {
    tally::with(|tally| tally.links += 1);
    let mut bytes = [0; Flow::ENCODED_LEN];
    if stream.read_exact(&mut bytes).await.is_err() {
        return Ok(());
    }
    let flow = Flow::from_bytes(&bytes).context("a stream's first bytes are corrupt")?;
    follow(plan, flow, Dialogue::on_stream(flow, Role::Server, stream)).await
}

/// Plays the server's part, and judges how it ended.
async fn follow(plan: &Plan, flow: Flow, mut dialogue: Dialogue) -> Result<()> {
    let _share = lock(&CLIENTS).get(&flow.client).and_then(Weak::upgrade);
    let Err(error) = dialogue.follow().await else {
        return Ok(());
    };
    let is_excused = !error.is::<Fault>() && {
        let gone = until(|| !lock(&CLIENTS).contains_key(&flow.client));
        // Sooner than the client would call it a stall, since this error says more.
        !dialogue.has_heard() || tokio::time::timeout(plan.stall / 2, gone).await.is_ok()
    };
    match is_excused {
        true => Ok(()),
        false => Err(error.context(flow.label())),
    }
}

async fn serve_client(
    plan: &'static Plan,
    mut lifeline: Lifeline,
    shared: Option<Arc<Host>>,
) -> Result<()> {
    let Ok(hello) = lifeline.recv::<Hello>().await else {
        return Ok(());
    };
    let shares = Arc::new(());
    lock(&CLIENTS).insert(hello.client, Arc::downgrade(&shares));
    let (mut welcome, mut dialogues) = (Welcome::default(), JoinSet::new());
    let mut lodging = match &hello.endpoint {
        Some(address) => Lodging::take(plan, shared, address).await?,
        None => None,
    };
    if let Some(lodging) = &mut lodging {
        welcome.endpoint = Some(lodging.exchange().endpoint.address().clone());
        for &flow in &hello.flows {
            let Some(inlet) = lodging.exchange().inlet(flow) else {
                welcome.regions.push(lodging.add_region(plan).await?);
                continue;
            };
            let dialogue = Dialogue::between_endpoints(flow, Role::Server, &lodging.peer, inlet);
            dialogues.spawn(async move {
                (follow(plan, flow, dialogue).await).unwrap_or_else(|error| member::fail(error));
            });
        }
    }
    if lifeline.send(&welcome).await.is_ok() && lifeline.recv::<Farewell>().await.is_ok() {
        tokio::select! {
            () = until(|| Arc::strong_count(&shares) == 1) => drop(lifeline.send(&Farewell).await),
            () = lifeline.end() => {}
        }
        lifeline.end().await;
    }
    lock(&CLIENTS).remove(&hello.client);
    // Nothing else tells an endpoint that its peer is gone.
    dialogues.shutdown().await;
    match lodging {
        Some(lodging) => lodging.vacate(&hello.flows).await,
        None => Ok(()),
    }
}
