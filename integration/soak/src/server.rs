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

use crate::config::{Config, Flow, Kind, ServerAddrs};
use crate::control::{ClientHello, Control, Goodbye, ServerHello};
use crate::session::{ServerEndpoint, Session};
use crate::traffic::{DataError, MemoryFlow, MessageFlow, Random, Role};
use crate::worker::{self, Event, until};
use crate::{counters, lock};

/// The clients whose control connections are open. Each of a client's flows holds a strong reference to its entry.
static CLIENTS: Mutex<BTreeMap<u64, Weak<()>>> = Mutex::new(BTreeMap::new());
static ACTIVE_TASKS: AtomicUsize = AtomicUsize::new(0);

/// The clients and links that are still being served.
pub(crate) fn active_tasks() -> usize {
    ACTIVE_TASKS.load(Ordering::Relaxed)
}

pub(crate) async fn run(config: &'static Config) -> Result<()> {
    let address = (config.source, 0);
    let control_listener = TcpListener::bind(address).await;
    let control_listener =
        control_listener.with_context(|| format!("cannot listen on {}", config.source))?;
    let mut addrs = ServerAddrs {
        control: control_listener.local_addr()?,
        connections: None,
        streams: None,
    };
    let mut acceptors = JoinSet::<Result<()>>::new();
    if config.has(Kind::is_on_connection) {
        let builder = Listener::builder().provider(&config.provider);
        let listener = builder.bind(address).await?;
        addrs.connections = Some(listener.local_addr());
        acceptors.spawn(async move {
            let mut random = Random::new(0);
            loop {
                let request = random.retry_cancelled(|| listener.request()).await?;
                spawn_counted(serve_connection(config, listener.domain().clone(), request));
            }
        });
    }
    if config.has(Kind::is_on_stream) {
        let builder = FabricListener::builder().provider(&config.provider);
        let listener = builder
            .handshake_timeout(config.stall)
            .bind(address)
            .await?;
        addrs.streams = Some(listener.local_addr()?);
        acceptors.spawn(async move {
            let mut random = Random::new(0);
            loop {
                let (stream, _) = random.retry_cancelled(|| listener.accept()).await?;
                spawn_counted(serve_stream(config, stream));
            }
        });
    }
    // On shm a client that is killed can take the endpoint with it, so each gets its own.
    let shared = match config.has(Kind::is_on_endpoint) && config.provider != "shm" {
        true => Some(ServerEndpoint::open(config).await?),
        false => None,
    };
    acceptors.spawn(async move {
        loop {
            let control = Control::new(control_listener.accept().await?.0);
            spawn_counted(serve_client(config, control, shared.clone()));
        }
    });
    worker::emit(&Event::Listening(addrs));
    tokio::select! {
        Some(outcome) = acceptors.join_next() => outcome?,
        () = until(worker::is_stopping) => Ok(()),
        never = trim_while_idle() => match never {},
    }
}

/// glibc keeps tens of MiB that were freed, which would hide a leak from the sample that is taken at rest.
async fn trim_while_idle() -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        #[cfg(target_env = "gnu")]
        if active_tasks() == 0 {
            // SAFETY: it only gives free pages back.
            unsafe { libc::malloc_trim(0) };
        }
    }
}

fn spawn_counted(task: impl Future<Output = Result<()>> + Send + 'static) {
    ACTIVE_TASKS.fetch_add(1, Ordering::Relaxed);
    tokio::spawn(async move {
        task.await.unwrap_or_else(|error| worker::fail(error));
        ACTIVE_TASKS.fetch_sub(1, Ordering::Relaxed);
    });
}

async fn serve_connection(config: &Config, domain: Domain, request: Request) -> Result<()> {
    let flow = Flow::from_bytes(request.handshake_data()).context("a request is corrupt")?;
    // The client reports any failure before its first payload, unless it cancelled the connect.
    if flow.kind == Kind::Connection {
        let Ok(connection) = request.accept() else {
            return Ok(());
        };
        counters::with(|counters| counters.links += 1);
        let messages = MessageFlow::on_connection(flow, Role::Server, connection);
        return serve_messages(config, flow, messages).await;
    }
    let region = MemoryFlow::prepare(domain.register(MemoryFlow::LEN, Access::READ_WRITE).await?)?;
    if let Ok(connection) = request.accept_with(&region.remote().to_bytes()) {
        counters::with(|counters| counters.links += 1);
        let _ = connection.recv().await;
    }
    Ok(())
}

async fn serve_stream(config: &Config, mut stream: FabricStream) -> Result<()> {
    counters::with(|counters| counters.links += 1);
    let mut bytes = [0; Flow::ENCODED_LEN];
    if stream.read_exact(&mut bytes).await.is_err() {
        return Ok(());
    }
    let flow = Flow::from_bytes(&bytes).context("a stream's first bytes are corrupt")?;
    serve_messages(
        config,
        flow,
        MessageFlow::on_stream(flow, Role::Server, stream),
    )
    .await
}

/// Runs the server's side of a flow, and fails unless any error is due to the client's death.
async fn serve_messages(config: &Config, flow: Flow, mut messages: MessageFlow) -> Result<()> {
    let _flow_ref = lock(&CLIENTS).get(&flow.client).and_then(Weak::upgrade);
    let Err(error) = messages.run_server().await else {
        return Ok(());
    };
    let is_expected = !error.is::<DataError>() && {
        let gone = until(|| !lock(&CLIENTS).contains_key(&flow.client));
        // Sooner than the client would call it a stall, since this error says more.
        !messages.has_received() || tokio::time::timeout(config.stall / 2, gone).await.is_ok()
    };
    match is_expected {
        true => Ok(()),
        false => Err(error.context(flow.label())),
    }
}

async fn serve_client(
    config: &'static Config,
    mut control: Control,
    shared: Option<Arc<ServerEndpoint>>,
) -> Result<()> {
    let Ok(hello) = control.recv::<ClientHello>().await else {
        return Ok(());
    };
    let flow_refs = Arc::new(());
    lock(&CLIENTS).insert(hello.client, Arc::downgrade(&flow_refs));
    let (mut reply, mut message_flows) = (ServerHello::default(), JoinSet::new());
    let mut session = match &hello.endpoint {
        Some(address) => Session::open(config, shared, address).await?,
        None => None,
    };
    if let Some(session) = &mut session {
        reply.endpoint = Some(session.shared().endpoint.address().clone());
        for &flow in &hello.flows {
            let Some(receiver) = session.shared().receiver(flow) else {
                reply.regions.push(session.add_region(config).await?);
                continue;
            };
            let messages =
                MessageFlow::between_endpoints(flow, Role::Server, &session.peer, receiver);
            message_flows.spawn(async move {
                (serve_messages(config, flow, messages).await)
                    .unwrap_or_else(|error| worker::fail(error));
            });
        }
    }
    if control.send(&reply).await.is_ok() && control.recv::<Goodbye>().await.is_ok() {
        tokio::select! {
            () = until(|| Arc::strong_count(&flow_refs) == 1) => drop(control.send(&Goodbye).await),
            () = control.closed() => {}
        }
        control.closed().await;
    }
    lock(&CLIENTS).remove(&hello.client);
    // Nothing else tells an endpoint that its peer is gone.
    message_flows.shutdown().await;
    match session {
        Some(session) => session.close(&hello.flows).await,
        None => Ok(()),
    }
}
