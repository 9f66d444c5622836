//! Sets each process up for its role. They meet twice: for rank 0's plan, and for each other's addresses.

use anyhow::{Context, Result, bail, ensure};
use fabric_async::transfer::Pool;
use fabric_example_model::State;
use fabric_examples::one_line;

use crate::coordinator::Coordinator;
use crate::data::{self, Sequence};
use crate::launch::{Launch, Node};
use crate::learner::{CpuLearner, Learner};
use crate::messages::{Plan, RankInfo};
use crate::options::{DeviceChoice, Options};
use crate::progress::Progress;
use crate::server::Server;
use crate::shards::Shards;
use crate::worker::Worker;

/// Rank 0: the coordinator, and the first server.
pub(crate) async fn lead(launch: &mut Launch, options: &Options) -> Result<()> {
    let prepared = prepare(launch, options).await;
    (launch.gather(prepared.as_ref().map(|(plan, ..)| Some(*plan)))).await?;
    let (plan, mut progress, state) = prepared?;
    let (node, server, ranks) = meet_as_server(launch, options, plan).await?;

    let (servers, workers) = ranks.split_at(plan.servers);
    let shards = Shards {
        servers: node.connect(servers).await?,
        pool: Shards::pool(&plan).build().await?,
    };
    let mut coordinator = Coordinator::new(
        plan,
        shards,
        node.connect(workers).await?,
        options,
        &mut progress,
    );
    coordinator.introduce(node.domain.provider().name(), &ranks);
    let fatal_death = launch.fatal_death(plan.servers);
    let state = tokio::select! {
        error = fatal_death => Err(error),
        Err(error) = server.serve(&node.listener) => Err(error),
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
    let (node, server, _) = meet_as_server(launch, options, plan).await?;
    let name = name(launch, plan);
    tokio::select! {
        biased;
        ended = launch.end() => ended,
        Err(error) = server.serve(&node.listener) => Err(error.context(name)),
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
) -> Result<(Node, Server, Vec<RankInfo>)> {
    let opening = async {
        anyhow::Ok((
            launch.open_node(options, None).await?,
            Server::new(plan).await?,
        ))
    };
    let opened = opening.await.context(name(launch, plan));
    let ranks = launch
        .gather(opened.as_ref().map(|(node, _)| info(node, None)))
        .await?;
    let (node, server) = opened?;
    Ok((node, server, ranks))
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
        let learner = CpuLearner {
            shape: plan.shape,
            excuse: excuse.as_ref().map(one_line),
        };
        Ok((
            launch.open_node(options, None).await?,
            Shards::pool(&plan).build().await?,
            learner,
        ))
    };
    let opened = on_cpu.await;
    work(launch, options, plan, opened).await
}

async fn work(
    launch: &mut Launch,
    options: &Options,
    plan: Plan,
    opened: Result<(Node, Pool, impl Learner)>,
) -> Result<()> {
    let name = name(launch, plan);
    let ready = opened.and_then(|(node, pool, learner)| {
        let images = data::training_set(&options.data)?;
        ensure!(
            data::fingerprint(&images) == plan.data_fingerprint,
            "{} holds other data than rank 0 has",
            options.data.display()
        );
        Ok((node, pool, learner, images))
    });
    let ready = ready.context(name.clone());
    let own = (ready.as_ref()).map(|(node, _, learner, _)| info(node, Some(learner.describe())));
    let ranks = launch.gather(own).await?;
    let (node, pool, learner, images) = ready?;
    let servers = node
        .connect(&ranks[..plan.servers])
        .await
        .context(name.clone())?;

    let mut worker = Worker {
        number: launch.rank() - plan.servers,
        plan,
        sequence: Sequence::new(images, plan.seed),
        learner,
        shards: Shards { servers, pool },
    };
    tokio::select! {
        biased;
        ended = launch.end() => ended,
        Err(error) = async { worker.work(&node.listener.accept().await?).await } => Err(error.context(name)),
    }
}

fn info(node: &Node, device: Option<String>) -> RankInfo {
    RankInfo {
        pid: std::process::id(),
        address: node.listener.local_addr(),
        device,
    }
}

fn name(launch: &Launch, plan: Plan) -> String {
    match launch.rank().checked_sub(plan.servers) {
        Some(worker) => format!("worker {worker}"),
        None => format!("server {}", launch.rank()),
    }
}
