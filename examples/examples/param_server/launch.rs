//! How the processes start, meet and end: as the ranks of a launcher's job, or as our own children.
//!
//! A [`Group`] fails on every rank when one dies, which suits a launcher. Our own children outlive each
//! other, so they have only sessions.

use std::future::pending;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fabric_async::job::{Group, Reduction};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::transfer::{Session, SessionListener};
use fabric_async::{Domain, DomainBuilder, EndpointKind, Policy};
use fabric_examples::{Place, one_line};
use futures::FutureExt;
use futures::future::{LocalBoxFuture, try_join_all};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::children::{Children, Death, Line};
use crate::messages::{MAX_WORKERS, RankInfo};
use crate::options::Options;

/// `--timeout` deals with a worker that is frozen, and a pause of the whole run does no harm.
const KEEP_ALIVE: Duration = Duration::from_secs(24 * 60 * 60);

/// Where one process takes sessions, and opens them.
pub(crate) struct Node {
    pub(crate) domain: Domain,
    pub(crate) listener: SessionListener,
}

pub(crate) enum Launch {
    Job(Group),
    Parent(Children),
    Child { rank: usize, parent: Line },
}

impl Launch {
    pub(crate) async fn start(options: &Options) -> Result<Self> {
        if let Some(rank) = options.child {
            let parent = Line::to_parent()?;
            return Ok(Self::Child { rank, parent });
        }
        let mut builder = Group::builder().timeout(Duration::from_secs(options.timeout.into()));
        if let Some(name) = &options.place.provider {
            builder = builder.provider(name);
        }
        let builder = builder.join_timeout(Duration::from_secs(60));
        let group = builder.interfaces(&options.place.domain).join().await?;
        if group.size() > 1 {
            return Ok(Self::Job(group));
        }
        // With no launcher, the group is of one.
        group.leave().await?;
        group.domain().shutdown().await;
        let size = options.servers.unwrap_or(2) + options.workers.unwrap_or(2);
        Ok(Self::Parent(Children::start(usize::from(size) - 1)?))
    }

    pub(crate) fn rank(&self) -> usize {
        match self {
            Self::Job(group) => group.rank(),
            Self::Parent(_) => 0,
            Self::Child { rank, .. } => *rank,
        }
    }

    /// The rank among the processes of this host.
    #[cfg(feature = "cuda")]
    pub(crate) fn local_rank(&self) -> usize {
        match self {
            Self::Job(group) => group.local_rank(),
            _ => self.rank(),
        }
    }

    /// The numbers of servers and of workers.
    pub(crate) fn roles(&self, options: &Options) -> Result<(usize, usize)> {
        let [servers, workers] = [options.servers, options.workers].map(|n| n.map(usize::from));
        let Self::Job(group) = self else {
            return Ok((servers.unwrap_or(2), workers.unwrap_or(2)));
        };
        let size = group.size();
        let servers = (servers.or(workers.map(|workers| size.saturating_sub(workers))))
            .unwrap_or(if size < 4 { 1 } else { 2 });
        let workers = workers.unwrap_or(size.saturating_sub(servers));
        ensure!(
            servers > 0 && (1..=MAX_WORKERS).contains(&workers) && servers + workers == size,
            "--servers and --workers must share the job's {size} ranks, with 1 to {MAX_WORKERS} workers"
        );
        Ok((servers, workers))
    }

    /// Opens this process's node, on a domain of its own. A worker with a GPU begins the builder.
    pub(crate) async fn open_node(
        &self,
        options: &Options,
        near_gpu: Option<DomainBuilder>,
    ) -> Result<Node> {
        let gpu_chooses_card = near_gpu.is_some() && options.place.domain.is_none();
        let mut builder = (near_gpu.unwrap_or_else(Domain::builder))
            .endpoint_kind(EndpointKind::Reliable)
            // Spinning would take the cores from the arithmetic.
            .policy(Policy::Sleeping);
        if let Self::Job(group) = self {
            // Where the group went, the ranks reach each other.
            let provider = group.domain().provider();
            builder = builder.provider(provider.name());
            if !(gpu_chooses_card && provider.is_hardware()) {
                builder = builder.domain_name(provider.domain_name());
                if let Some(address) = provider.address() {
                    builder = builder.address(address);
                }
            }
        } else {
            let Place { provider, domain } = &options.place;
            builder = match (provider, domain) {
                (Some(name), _) => builder.provider(name),
                (None, None) => builder.provider("local"),
                (None, Some(_)) => builder,
            };
            builder = match domain {
                Some(name) => builder.domain_name(name),
                None => builder.address(Ipv4Addr::LOCALHOST),
            };
        }
        let domain = builder.build()?;
        let provider = domain.provider();
        let ip = match provider.address() {
            Some(ip) => ip,
            None if provider.is_host_local() || !matches!(self, Self::Job(_)) => {
                Ipv4Addr::LOCALHOST.into()
            }
            None => {
                fabric_async::process::local_addresses()
                    .first()
                    .context("this host has no address")?
                    .0
            }
        };
        let listener = FabricListener::builder()
            .domain(&domain)
            .keep_alive(KEEP_ALIVE)
            .bind((ip, 0))
            .await?;
        Ok(Node {
            listener: SessionListener::new([listener])?,
            domain,
        })
    }

    /// Gives every rank's value. If any rank has an error, so has the run.
    pub(crate) async fn gather<T>(&mut self, own: Result<T, &anyhow::Error>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let own = serde_json::to_string(&own.map_err(one_line))?;
        match self {
            Self::Job(group) => {
                // An all-gather takes equal shares, and JSON allows spaces.
                let mut longest = [own.len()];
                group.all_reduce(&mut longest, Reduction::Max).await?;
                let mut share = own.into_bytes();
                share.resize(longest[0], b' ');
                let shares = group.all_gather(&share).await?;
                shares.chunks(share.len()).map(decode).collect()
            }
            Self::Parent(children) => {
                let mut values = vec![decode(own.as_bytes())?];
                for line in &mut children.lines {
                    let text = line.hear().await;
                    let text = text.with_context(|| format!("rank {} died", values.len()))?;
                    values.push(decode(text.as_bytes())?);
                }
                let all = serde_json::to_string(&values)?;
                for line in &mut children.lines {
                    line.say(&all).await;
                }
                Ok(values)
            }
            Self::Child { parent, .. } => {
                parent.say(&own).await;
                match parent.hear().await {
                    Some(all) => Ok(serde_json::from_str(&all)?),
                    // The parent has the error, and prints it once.
                    None => std::process::exit(1),
                }
            }
        }
    }

    /// On rank 0, waits for a death that the run cannot survive: a server's, or in a job any.
    pub(crate) fn fatal_death(&self, servers: usize) -> LocalBoxFuture<'static, anyhow::Error> {
        if let Self::Job(group) = self {
            let group = group.clone();
            return async move { group.failed().await.into() }.boxed_local();
        }
        let death = self.death_of(move |rank| rank < servers);
        (death.map(|Death { rank, cause }| anyhow!("server {rank} died ({cause})"))).boxed_local()
    }

    /// Waits until a child of ours is dead whose rank is `wanted`.
    pub(crate) fn death_of<F: Fn(usize) -> bool>(
        &self,
        wanted: F,
    ) -> impl Future<Output = Death> + use<F> {
        match self {
            Self::Parent(children) => children.death_of(wanted).left_future(),
            _ => pending().right_future(),
        }
    }

    /// On rank 0, brings about a death, or fails if the run would not survive it.
    pub(crate) fn kill(&mut self, rank: usize, reason: String) -> Result<()> {
        let Self::Parent(children) = self else {
            bail!(reason);
        };
        children.kill(rank, reason);
        Ok(())
    }

    /// On rank 0, ends the run. On the others, waits until it does.
    pub(crate) async fn end(&mut self) -> Result<()> {
        match self {
            Self::Job(group) => {
                group.barrier().await?;
                group.leave().await?;
            }
            Self::Parent(children) => children.dismiss().await,
            Self::Child { parent, .. } => _ = parent.hear().await,
        }
        Ok(())
    }

    /// Ends the run after an error.
    pub(crate) async fn abort(&mut self, error: &anyhow::Error) {
        match self {
            Self::Job(group) => group.abort(one_line(error)),
            Self::Parent(children) => children.dismiss().await,
            Self::Child { .. } => {}
        }
    }
}

impl Node {
    pub(crate) async fn connect(&self, ranks: &[RankInfo]) -> Result<Vec<Session>> {
        let stream = FabricStream::builder()
            .domain(&self.domain)
            .keep_alive(KEEP_ALIVE);
        let connect = async |rank: &RankInfo| {
            Session::builder()
                .rail_with(rank.address, stream.clone())
                .connect()
                .await
        };
        Ok(try_join_all(ranks.iter().map(connect)).await?)
    }
}

fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice::<Result<T, String>>(json)?.map_err(|error| anyhow!(error))
}
