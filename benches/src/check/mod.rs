//! Tests a provider between two processes, and says what is wrong with it.
//!
//! Each side has a [`supervisor`], which runs every one of the [`cases`] in a new process. So a provider
//! that crashes or hangs fails only that case.

mod cases;
mod memory;
mod report;
pub(crate) mod side;
mod supervisor;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use fabric_async::job::Group;
use fabric_async::{Domain, EndpointKind};
use tokio::net::{TcpListener, TcpStream};

use self::cases::Case;
use self::report::{Pair, Report};
use self::side::{Job, Place};
use self::supervisor::Supervisor;
use crate::case::Memory;

/// The provider for each kind of endpoint that the chosen one has, and whether that kind is connected.
type Providers = Vec<(String, bool)>;

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The libfabric provider [default: RDMA hardware, or else tcp]
    #[arg(long, value_parser = crate::cli::provider)]
    provider: Option<String>,

    /// Where this side's buffers are
    #[arg(long, default_value = "host", ignore_case = true)]
    memory: Memory,

    /// This side's network interface or device
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,

    /// Wait here for one other host, which chooses the provider and the cases and prints the result
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with_all = ["connect", "provider", "only", "json", "timeout"])]
    listen: Option<String>,

    /// Check the way to a host that is listening
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    /// The cases to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    only: Vec<Case>,

    /// Also write the result to this file, for a bug report
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Give up on a case after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    timeout: u16,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let Some(pairs) = runtime.block_on(options.run())? else {
        return Ok(());
    };
    let report = Report::new(pairs);
    let printed = report.print(&mut std::io::stdout().lock());
    if let Some(path) = &options.json {
        let text = serde_json::to_string_pretty(&report)? + "\n";
        std::fs::write(path, text).with_context(|| format!("cannot write {path:?}"))?;
    }
    printed?;
    ensure!(
        report.failures() == 0,
        "{} of the checks failed",
        report.failures()
    );
    Ok(())
}

impl Options {
    /// Gives `None` in a process that does not report.
    async fn run(&self) -> Result<Option<Vec<Pair>>> {
        if let Some(address) = &self.listen {
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen at {address:?}"))?;
            eprintln!("listening at {}", listener.local_addr()?);
            return self.serve(listener).await.map(|()| None);
        }
        if let Some(address) = &self.connect {
            let connecting = tokio::time::timeout(self.limit(), TcpStream::connect(address));
            let stream = async { anyhow::Ok(connecting.await??) }.await;
            let stream = stream.with_context(|| {
                format!("cannot reach `fabric-bench check --listen` at {address:?}")
            })?;
            return Ok(Some(vec![self.lead(stream, self.providers()?).await?]));
        }
        // The ranks agree over tcp, since the provider may be what is broken.
        let has_tcp = Domain::builder()
            .provider("tcp")
            .providers()
            .is_ok_and(|all| !all.is_empty());
        let builder = if has_tcp {
            Group::builder().provider("tcp")
        } else {
            Group::builder()
        };
        let group = builder.join().await?;
        if group.size() > 1 {
            return self.run_ranks(&group).await;
        }
        drop(group);
        Ok(Some(vec![self.run_alone(self.providers()?).await?]))
    }

    async fn run_alone(&self, providers: Providers) -> Result<Pair> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let stream = TcpStream::connect(listener.local_addr()?).await?;
        Ok(tokio::try_join!(self.lead(stream, providers), self.serve(listener))?.0)
    }

    /// Each rank of the first half leads one of the second, which a launcher usually puts on another host.
    async fn run_ranks(&self, group: &Group) -> Result<Option<Vec<Pair>>> {
        let (rank, half) = (group.rank(), group.size() / 2);
        // A host that lacks the provider fails its own rows, and the other pairs are still reported.
        let named = || self.provider.clone().unwrap_or_else(|| "tcp".into());
        let providers = self.providers().unwrap_or_else(|_| vec![(named(), false)]);
        let pair = if rank < half {
            let mut text = [0; 128];
            let len = group.recv(rank + half, 0, &mut text).await?;
            let address: SocketAddr = str::from_utf8(&text[..len])?.parse()?;
            Some(
                self.lead(TcpStream::connect(address).await?, providers)
                    .await?,
            )
        } else if rank < 2 * half {
            let ip = group
                .domain()
                .provider()
                .address()
                .context("the ranks need the provider tcp; add it to FI_PROVIDER")?;
            let listener = TcpListener::bind((ip, 0)).await?;
            group
                .send(
                    rank - half,
                    0,
                    listener.local_addr()?.to_string().as_bytes(),
                )
                .await?;
            if let Err(error) = self.serve(listener).await {
                eprintln!("rank {rank}: {error:#}");
            }
            None
        } else {
            Some(self.run_alone(providers).await?)
        };
        let ranks = Some([rank, if rank < half { rank + half } else { rank }]);
        let pair = pair.map(|pair| Pair { ranks, ..pair });
        let all = group.gather_uneven(&serde_json::to_vec(&pair)?, 0).await?;
        group.leave().await?;
        let read = |bytes: &Vec<u8>| serde_json::from_slice::<Option<Pair>>(bytes).transpose();
        Ok(all
            .map(|all| all.iter().filter_map(read).collect())
            .transpose()?)
    }

    async fn serve(&self, listener: TcpListener) -> Result<()> {
        self.supervisor(listener.accept().await?.0)
            .await?
            .serve()
            .await
    }

    async fn lead(&self, stream: TcpStream, providers: Providers) -> Result<Pair> {
        let supervisor = self.supervisor(stream).await?;
        let cases = if self.only.is_empty() {
            Case::value_variants()
        } else {
            &self.only
        };
        let jobs = providers.into_iter().flat_map(|(provider, is_connected)| {
            cases.iter().map(move |&case| Job {
                provider: provider.clone(),
                is_connected,
                case,
                limit: self.limit(),
            })
        });
        Ok(supervisor.lead(jobs).await)
    }

    async fn supervisor(&self, stream: TcpStream) -> Result<Supervisor> {
        let place = Place {
            ip: stream.local_addr()?.ip().to_canonical(),
            interface: self.interface.clone(),
            is_on_gpu: self.memory == Memory::Cuda,
        };
        Supervisor::meet(stream, place, self.limit()).await
    }

    fn providers(&self) -> Result<Providers> {
        let builder = self
            .provider
            .iter()
            .fold(Domain::builder(), |builder, name| builder.provider(name));
        let builder =
            (self.interface.iter()).fold(builder, |builder, name| builder.interface(name));
        let all = builder.providers()?;
        let core = |name: &str| name.split(';').next().map(str::to_owned);
        let best = |kind| {
            let is_alike = |name| core(name) == core(all[0].name());
            let found = all
                .iter()
                .find(|one| one.endpoint_kind() == kind && is_alike(one.name()));
            Some((found?.name().to_owned(), kind == EndpointKind::Connected))
        };
        let found = Vec::from_iter(
            [EndpointKind::Connected, EndpointKind::Reliable]
                .into_iter()
                .filter_map(best),
        );
        if found.is_empty() {
            // Its error lists what there is.
            builder.endpoint_kind(EndpointKind::Reliable).build()?;
        }
        Ok(found)
    }

    fn limit(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}
