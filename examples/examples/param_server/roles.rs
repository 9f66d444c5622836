//! Sets each process up for its role. They meet twice: for rank 0's plan, and for each other's cards.

use anyhow::{Context, Result, bail, ensure};
use fabric_async::{Endpoint, RemoteRegion};
use fabric_example_model::State;
use fabric_examples::one_line;

use crate::coordinator::Coordinator;
use crate::data::{self, Sequence};
use crate::launch::Launch;
use crate::learner::{CpuLearner, Learner};
use crate::messages::{Card, Plan};
use crate::options::{DeviceChoice, Options};
use crate::progress::Progress;
use crate::server::Server;
use crate::shard::RemoteShard;
use crate::worker::Worker;

/// Rank 0: the coordinator, and the first server.
pub(crate) async fn lead(launch: &mut Launch, options: &Options) -> Result<()> {
    let prepared = prepare(launch, options).await;
    (launch.gather(prepared.as_ref().map(|(plan, ..)| Some(*plan)))).await?;
    let (plan, mut progress, state) = prepared?;
    let (endpoint, mut server, cards) = meet_as_server(launch, options, plan).await?;

    let mut coordinator = Coordinator::new(&endpoint, plan, &cards, options, &mut progress)?;
    coordinator.introduce(&cards);
    let itself = endpoint.insert(endpoint.address())?;
    let fatal_death = launch.fatal_death(plan.servers);
    let state = tokio::select! {
        // By itself, a transfer to a dead server could wait for its whole time limit.
        error = fatal_death => Err(error),
        Err(error) = server.serve(&endpoint, &itself) => Err(error),
        state = coordinator.train(launch, state) => state,
    }?;
    // The result is saved first, so that nothing that goes wrong in leaving can lose it.
    progress.conclude(state).await?;
    launch.end().await
}

/// Any other rank: a server or a worker.
pub(crate) async fn follow(launch: &mut Launch, options: &Options) -> Result<()> {
    let plans = launch.gather::<Option<Plan>>(Ok(None)).await?;
    let plan = plans[0].context("rank 0 has no plan")?;
    if launch.rank() >= plan.servers {
        return choose_device(launch, options, plan).await;
    }
    let (endpoint, mut server, cards) = meet_as_server(launch, options, plan).await?;
    let (name, coordinator) = (name(launch, plan), endpoint.insert(&cards[0].address)?);
    tokio::select! {
        biased;
        ended = launch.end() => ended,
        Err(error) = server.serve(&endpoint, &coordinator) => Err(error.context(name)),
    }
}

async fn prepare(launch: &Launch, options: &Options) -> Result<(Plan, Progress, State)> {
    let (servers, workers) = launch.roles(options)?;
    let training_set = data::training_set(&options.data)?;
    let (progress, state) = Progress::start(options, &training_set).await?;
    let parameters = progress.shape.parameters();
    ensure!(
        servers <= parameters,
        "{servers} servers cannot share {parameters} parameters"
    );
    let plan = Plan {
        servers,
        workers,
        shape: progress.shape,
        optimizer: options.optimizer(workers),
        seed: options.seed,
        data_fingerprint: data::fingerprint(&training_set),
        verify: options.verify,
    };
    Ok((plan, progress, state))
}

async fn meet_as_server(
    launch: &mut Launch,
    options: &Options,
    plan: Plan,
) -> Result<(Endpoint, Server, Vec<Card>)> {
    let opening = async {
        let endpoint = launch.open_endpoint(options, None).await?;
        let server = Server::new(&endpoint, plan, launch.rank()).await?;
        anyhow::Ok((endpoint, server))
    };
    let opened = opening.await.context(name(launch, plan));
    let own = (opened.as_ref()).map(|(at, server)| card(at, Some(server.shard.remote()), None));
    let cards = launch.gather(own).await?;
    let (endpoint, server) = opened?;
    Ok((endpoint, server, cards))
}

async fn choose_device(launch: &mut Launch, options: &Options, plan: Plan) -> Result<()> {
    let excuse = match options.device {
        DeviceChoice::Cpu => None,
        #[cfg(feature = "cuda")]
        _ => match crate::cuda::open(launch, options, plan).await {
            Ok(opened) => return work(launch, options, plan, Ok(opened)).await,
            Err(error) => Some(error),
        },
        #[cfg(not(feature = "cuda"))]
        _ => Some(anyhow::anyhow!("this build lacks the `cuda` feature")),
    };
    let on_cpu = async {
        if let (DeviceChoice::Cuda, Some(error)) = (options.device, &excuse) {
            bail!("cannot use --device cuda: {}", one_line(error));
        }
        let endpoint = launch.open_endpoint(options, None).await?;
        let learner = CpuLearner::new(&endpoint, plan.shape, excuse.as_ref().map(one_line)).await?;
        Ok((endpoint, learner))
    };
    let opened = on_cpu.await;
    work(launch, options, plan, opened).await
}

async fn work(
    launch: &mut Launch,
    options: &Options,
    plan: Plan,
    opened: Result<(Endpoint, impl Learner)>,
) -> Result<()> {
    let name = name(launch, plan);
    let ready = opened.and_then(|(endpoint, learner)| {
        let images = data::training_set(&options.data)?;
        ensure!(
            data::fingerprint(&images) == plan.data_fingerprint,
            "{} holds other data than rank 0 has",
            options.data.display()
        );
        Ok((endpoint, learner, images))
    });
    let ready = ready.context(name.clone());
    let own = (ready.as_ref()).map(|(at, learner, _)| card(at, None, Some(learner.describe())));
    let cards = launch.gather(own).await?;
    let (endpoint, learner, images) = ready?;

    let mut worker = Worker {
        number: launch.rank() - plan.servers,
        plan,
        sequence: Sequence::new(images, plan.seed),
        learner,
        shards: RemoteShard::all(&endpoint, &plan, &cards)?,
    };
    let coordinator = endpoint.insert(&cards[0].address)?;
    tokio::select! {
        biased;
        ended = launch.end() => ended,
        Err(error) = worker.work(&endpoint, &coordinator) => Err(error.context(name)),
    }
}

fn card(endpoint: &Endpoint, memory: Option<RemoteRegion>, device: Option<String>) -> Card {
    Card {
        pid: std::process::id(),
        address: endpoint.address().clone(),
        memory,
        device,
    }
}

fn name(launch: &Launch, plan: Plan) -> String {
    match launch.rank().checked_sub(plan.servers) {
        Some(worker) => format!("worker {worker}"),
        None => format!("server {}", launch.rank()),
    }
}
