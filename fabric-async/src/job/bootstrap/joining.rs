//! Makes a group out of any way for its ranks to gather a few bytes from each other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::background::unblock;
use tracing::Instrument;

use super::launch::JobIdentity;
use super::placement::{self, Network, Situation};
use super::rank_info::{self, Contact, Introduction};
use crate::job::collective::Collectives;
use crate::job::group::failure_detector::{self, FailureDetector};
use crate::job::group::health::{Health, NO_LIMIT};
use crate::job::group::hosts::Hosts;
use crate::job::group::{Member, Shared};
use crate::job::{Group, GroupBuilder, wire};
use crate::{Endpoint, Error, ErrorKind, Result, background};

/// Far beyond any job, and small enough that a mistyped size cannot exhaust memory.
const MOST_RANKS: usize = 1 << 20;

/// The number of all-gathers in a join: one for the introductions, and one for the contacts.
pub(crate) const ROUNDS: usize = 2;

/// What the others hear of a rank whose join was dropped.
pub(crate) const GAVE_UP: &str = "it gave up joining";

/// How ranks reach each other before they have a group.
pub(crate) trait Exchange {
    /// Gives every rank's bytes, in the order of ranks, or fails after about `limit`.
    async fn all_gather(&mut self, own: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>>;

    /// This rank's end and rank 0's end of a TCP connection between the two.
    fn route_to_rank_0(&self) -> Option<(IpAddr, IpAddr)> {
        None
    }
}

/// Fails the group if a join is dropped in its last stage. The others would take it for leaving.
struct Unfinished<'a>(Option<&'a Group>);

pub(crate) fn check_place(rank: usize, size: usize) -> Result<()> {
    let cause = match size {
        1..=MOST_RANKS if rank < size => return Ok(()),
        1..=MOST_RANKS => format!("there is no rank {rank} in a group of {size}"),
        _ => format!("a group has from 1 to {MOST_RANKS} ranks, not {size}"),
    };
    Err(Error::new(ErrorKind::InvalidInput, cause))
}

pub(crate) async fn join(
    builder: &GroupBuilder,
    rank: usize,
    size: usize,
    exchange: &mut impl Exchange,
) -> Result<Group> {
    let span = tracing::debug_span!("join", rank, size);
    (form(builder, rank, size, exchange).instrument(span)).await
}

async fn form(
    builder: &GroupBuilder,
    rank: usize,
    size: usize,
    exchange: &mut impl Exchange,
) -> Result<Group> {
    check_place(rank, size)?;
    let (join_limit, collective_limit) = (
        builder.join_limit()?,
        builder.collective_limit()?.min(NO_LIMIT),
    );
    if builder.limit().min(join_limit).min(collective_limit) < Duration::from_millis(1) {
        let cause = "a time limit must be at least a millisecond";
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    let route = exchange.route_to_rank_0();
    let no_randomness = |error| Error::new(ErrorKind::Other, format!("getrandom: {error}"));
    let own = Introduction {
        job: JobIdentity::given(builder.job_id.as_deref())?.digest(),
        rank,
        size,
        host: placement::host_id(),
        nodes: wire::digest(bytemuck::cast_slice(
            &unblock(crate::host::numa_nodes).await?,
        )),
        nonce: getrandom::u64().map_err(no_randomness)?,
        limit: builder.limit().min(NO_LIMIT),
        network: unblock(move || Network::read(route)).await?,
    };
    let rank_infos = exchange.all_gather(own.encode(), join_limit).await?;
    let everybody = read_rank_infos(&rank_infos, size, Introduction::decode)?;
    check_introductions(&everybody)?;
    let limits = everybody.iter().map(|other| other.limit.min(NO_LIMIT));
    let limit = limits.fold(own.limit, Duration::max);
    let count_local =
        |ranks: &[Introduction]| ranks.iter().filter(|one| one.host == own.host).count();
    let (local_rank, local_size) = (count_local(&everybody[..rank]), count_local(&everybody));

    let networks = Vec::from_iter(everybody.iter().map(|one| &one.network));
    let situation = Situation {
        size,
        local_rank,
        card_index: (everybody[..rank].iter())
            .filter(|one| (one.host, one.nodes) == (own.host, own.nodes))
            .count(),
        is_one_host: local_size == size,
        reached_at: own.network.reachable_address(&networks),
    };
    let mut first_ranks = HashMap::new();
    let leaders = Vec::from_iter(
        everybody
            .iter()
            .enumerate()
            .map(|(rank, one)| *first_ranks.entry(one.host).or_insert(rank)),
    );
    let has_two_levels = (2..size).contains(&first_ranks.len());
    let opened = open(builder, situation, limit, has_two_levels).await;
    let rank_info =
        (opened.as_ref()).map_or_else(rank_info::failure, |(.., contact)| contact.encode());
    let rank_infos = exchange.all_gather(rank_info, join_limit).await;
    let (endpoint, nearby, listener, contact) = opened?;
    let contacts = read_rank_infos(&rank_infos?, size, Contact::decode)?;
    check_contacts(&contacts, rank, &contact)?;

    let health = Arc::new(Health::new(limit));
    let roster = failure_detector::Roster {
        group: everybody[0].nonce,
        rank,
        join_limit: join_limit.max(limit),
        addresses: contacts
            .iter()
            .map(|contact| contact.failure_detector)
            .collect(),
    };
    let hosts = nearby
        .filter(|_| contacts.iter().all(|contact| contact.nearby.is_some()))
        .map(|endpoint| Hosts {
            own: (0..size)
                .filter(|&other| leaders[other] == leaders[rank])
                .collect(),
            leaders: (0..size).filter(|&other| leaders[other] == other).collect(),
            endpoint,
        });
    let member = |(contact, &leader): (Contact, &usize)| {
        Member::new(
            contact.endpoint,
            leader,
            contact.nearby.filter(|_| leader == leaders[rank]),
        )
    };
    let group = Group::new(Shared {
        rank,
        local_rank,
        local_size,
        collectives: Collectives::new(endpoint.domain().provider()),
        // No tag is out of its reach.
        sending: endpoint.restricted(1 << 63, |_| false)?,
        endpoint,
        secret: everybody.iter().fold(0, |all, one| all ^ one.nonce),
        members: contacts.into_iter().zip(&leaders).map(member).collect(),
        hosts,
        builder: builder.clone(),
        collective_limit,
        has_shrunk: false.into(),
        splits: Arc::default(),
        failure_detector: FailureDetector::start(listener, roster, Arc::clone(&health))?,
        health,
        rails: Default::default(),
    })?;
    prove(&group, join_limit).await?;
    tracing::debug!(rank, size, local_rank, provider = %group.domain().provider(), "joined a group");
    Ok(group)
}

async fn open(
    builder: &GroupBuilder,
    situation: Situation,
    limit: Duration,
    has_two_levels: bool,
) -> Result<(Endpoint, Option<Endpoint>, tokio::net::TcpListener, Contact)> {
    let preferences = builder.preferences.clone();
    let (domain, ip) = unblock(move || preferences.place(situation)).await??;
    let endpoint = Endpoint::builder().domain(&domain).timeout(limit);
    let endpoint = endpoint.open().await?;
    let (preferences, mut nearby) = (builder.preferences.clone(), None);
    if has_two_levels && let Some(domain) = unblock(move || preferences.open_nearby()).await?? {
        nearby = Some(
            Endpoint::builder()
                .domain(&domain)
                .timeout(limit)
                .open()
                .await?,
        );
    }
    let listener = failure_detector::listen(ip)?;
    let contact = Contact {
        provider: domain.provider().name().to_owned(),
        endpoint: endpoint.address().clone(),
        failure_detector: listener.local_addr()?,
        nearby: nearby.as_ref().map(|nearby| nearby.address().clone()),
    };
    Ok((endpoint, nearby, listener, contact))
}

/// Collectives have a long time limit, so this one shows early whether the fabric carries them at all.
async fn prove(group: &Group, limit: Duration) -> Result<()> {
    let proof = async {
        group.shared().failure_detector.until_linked().await?;
        group.barrier().await
    };
    let (rank, provider) = (group.rank(), group.domain().provider());
    let awaited = format!("the other ranks' first messages to rank {rank}, over {provider},");
    let mut unfinished = Unfinished(Some(group));
    let proved = background::within(limit, &awaited, proof).await;
    unfinished.0 = None;
    proved.map_err(|error| group.shared().fail(error))
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            group.abort(GAVE_UP);
        }
    }
}

fn read_rank_infos<T>(
    rank_infos: &[Vec<u8>],
    size: usize,
    read: fn(&[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    if rank_infos.len() != size {
        let cause = format!(
            "the all-gather gave {} entries for {size} ranks",
            rank_infos.len()
        );
        return Err(wire::malformed(cause));
    }
    let read = |(rank, rank_info): (usize, &Vec<u8>)| {
        read(rank_info).map_err(|error| wire::about(format_args!("rank {rank}"), &error))
    };
    rank_infos.iter().enumerate().map(read).collect()
}

fn check_introductions(everybody: &[Introduction]) -> Result<()> {
    let size = everybody.len();
    let is_foreign = |one: &Introduction| one.job.differs_from(everybody[0].job);
    if let Some(rank) = everybody.iter().position(is_foreign) {
        let cause = format!("rank {rank} has another job id than rank 0");
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    let mut places = everybody.iter().enumerate();
    match places.find(|(rank, one)| (one.rank, one.size) != (*rank, size)) {
        None => Ok(()),
        Some((rank, one)) => Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "rank {rank} of {size} takes itself for rank {} of {}",
                one.rank, one.size
            ),
        )),
    }
}

fn check_contacts(contacts: &[Contact], rank: usize, own: &Contact) -> Result<()> {
    let family = |one: &Contact| one.endpoint.socket_addr().map(|address| address.is_ipv4());
    for (other, theirs) in contacts.iter().enumerate() {
        let cause = if theirs.provider != own.provider {
            format!(
                "rank {rank} uses {} and rank {other} uses {}; name one provider on every rank",
                own.provider, theirs.provider
            )
        } else if family(theirs) != family(own) {
            format!(
                "rank {rank} is at {} and rank {other} at {}; all ranks need IPv4, or all IPv6",
                own.endpoint, theirs.endpoint
            )
        } else {
            continue;
        };
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    Ok(())
}
