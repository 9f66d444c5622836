//! What a pair of workers is to time, and the loop in which they do.

use std::time::Instant;

use anyhow::{Result, ensure};
use fabric_async::cuda::Gpu;
use fabric_async::job::Group;
use fabric_async::{Capabilities, Domain, DomainBuilder, EndpointKind};
use serde::{Deserialize, Serialize};

use super::{epochs, halo, ringpong};
use crate::case::Role;
use crate::paths::Side;
use crate::size;

/// Keeps a mistyped size from exhausting the host.
const MOST_BYTES_IN_FLIGHT: usize = 1 << 30;
/// So that the timings fit one control message.
const MOST_BATCHES: usize = 30_000;

/// Each exercise at each size. At one size their batches alternate, so that they share the noise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(super) provider: String,
    pub(super) exercises: Vec<Exercise>,
    pub(super) sizes: Vec<usize>,
    pub(super) iters: Option<u32>,
    pub(super) batches: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Exercise {
    Halo(halo::Via),
    Epochs {
        choice: epochs::Choice,
        puts: usize,
        is_triggered: bool,
    },
    /// What epochs are compared with.
    Tagged {
        messages: usize,
    },
    Ring {
        is_one_way: bool,
        slots: usize,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Timings {
    pub(super) transport: String,
    /// The nanoseconds of a round: by size, then by exercise, then by batch.
    pub(super) rounds: Vec<Vec<Vec<f64>>>,
}

/// One side of an exercise that has been set up.
#[allow(clippy::large_enum_variant, reason = "there are two at most")]
enum Player {
    Halo(halo::Player),
    Epochs(epochs::Player),
    Ring(ringpong::Player),
}

impl Plan {
    pub(crate) fn validate(&self) -> Result<()> {
        let batches = self.sizes.len() * self.exercises.len() * usize::from(self.batches);
        ensure!(
            (1..=MOST_BATCHES).contains(&batches),
            "a run has at most {MOST_BATCHES} batches; lower --batches or name fewer sizes"
        );
        for &size in &self.sizes {
            ensure!(
                size > 0 && size.is_multiple_of(size_of::<u32>()),
                "a size is a multiple of 4 here, and {size} is not"
            );
            for buffers in self.exercises.iter().map(Exercise::buffers) {
                ensure!(
                    size.saturating_mul(buffers) <= MOST_BYTES_IN_FLIGHT,
                    "{buffers} buffers of {} exceed {}",
                    size::format(size),
                    size::format(MOST_BYTES_IN_FLIGHT)
                );
            }
        }
        Ok(())
    }

    /// The rounds in a batch. By default it lasts some tens of milliseconds on loopback.
    pub(super) fn iters(&self, exercise: &Exercise, size: usize) -> u32 {
        let messages = match *exercise {
            Exercise::Epochs { puts, .. } | Exercise::Tagged { messages: puts } => puts,
            Exercise::Halo(_) | Exercise::Ring { .. } => 1,
        };
        let by_volume = ((32 << 20) / size).min(2000) / messages;
        self.iters.unwrap_or(by_volume.max(1) as u32)
    }

    /// Plays one side, on the calling thread.
    pub(crate) fn run(&self, side: &Side) -> Result<Timings> {
        self.validate()?;
        if let [Exercise::Halo(via)] = self.exercises[..]
            && via.is_raw()
        {
            return halo::run_raw(self, via, side);
        }
        let needs = self.exercises.iter().map(Exercise::needs);
        let needs = needs.collect::<Result<Vec<_>>>()?.into_iter().collect();
        let mut builder = on_source(builder(&self.provider, needs)?, side)?;
        // The side that times is the one with the window.
        if let [
            Exercise::Epochs {
                is_triggered: true, ..
            },
            ..,
        ] = self.exercises[..]
            && side.role == Role::Target
        {
            builder = builder.for_device(Gpu::open(0)?);
        }
        let domain = builder.build()?;
        domain.block_on(async {
            let group = join(&domain, side).await?;
            let mut rounds = Vec::new();
            for &size in &self.sizes {
                rounds.push(self.time(&group, size).await?);
            }
            group.leave().await?;
            let (provider, (major, minor)) = (
                domain.provider().name(),
                domain.provider().library_version(),
            );
            let transport = format!("{provider} rdm, libfabric {major}.{minor}");
            Ok(Timings { transport, rounds })
        })
    }

    async fn time(&self, group: &Group, size: usize) -> Result<Vec<Vec<f64>>> {
        let mut players = Vec::new();
        for (id, exercise) in (0..).zip(&self.exercises) {
            players.push(Player::open(group, id, exercise, size).await?);
        }
        let mut times = vec![Vec::new(); players.len()];
        for batch in 0..=self.batches {
            for ((player, exercise), times) in
                players.iter_mut().zip(&self.exercises).zip(&mut times)
            {
                // Filling and comparing whole payloads would swamp the figures, so that is not timed.
                player.check(batch.into()).await?;
                group.barrier().await?;
                let (iters, start) = (self.iters(exercise, size), Instant::now());
                player.play(iters).await?;
                let round = start.elapsed().as_nanos() as f64 / f64::from(iters);
                times.extend((batch > 0).then_some(round));
            }
        }
        group.barrier().await?;
        Ok(times)
    }
}

impl Exercise {
    fn buffers(&self) -> usize {
        match *self {
            Self::Halo(_) => 16,
            Self::Epochs { puts, .. } | Self::Tagged { messages: puts } => puts,
            Self::Ring { slots, .. } => slots,
        }
    }

    fn needs(&self) -> Result<Capabilities> {
        Ok(match self {
            Self::Epochs { choice, puts, .. } => epochs::needs(choice.protocol(*puts)?),
            _ => Capabilities::empty(),
        })
    }
}

impl Player {
    async fn open(group: &Group, id: u64, exercise: &Exercise, size: usize) -> Result<Self> {
        Ok(match *exercise {
            Exercise::Halo(via) => Self::Halo(halo::Player::open(group, via, size).await?),
            Exercise::Epochs {
                ref choice,
                puts,
                is_triggered,
            } => {
                let protocol = choice.protocol(puts)?;
                Self::Epochs(epochs::Player::open(group, protocol, is_triggered, puts, size).await?)
            }
            Exercise::Tagged { messages } => {
                Self::Epochs(epochs::Player::tagged(group, messages, size).await?)
            }
            Exercise::Ring { is_one_way, slots } => {
                Self::Ring(ringpong::Player::open(group, id, is_one_way, slots, size).await?)
            }
        })
    }

    /// Plays one round with new payloads, and compares all of them.
    async fn check(&mut self, seed: u32) -> Result<()> {
        match self {
            Self::Halo(player) => player.check(seed).await,
            Self::Epochs(player) => player.check(seed).await,
            Self::Ring(player) => player.check(seed).await,
        }
    }

    async fn play(&mut self, rounds: u32) -> Result<()> {
        match self {
            Self::Halo(player) => player.play(rounds).await,
            Self::Epochs(player) => player.play(rounds).await,
            Self::Ring(player) => player.play(rounds).await,
        }
    }
}

/// A domain with just the capabilities that are needed, as far as the provider has them.
pub(super) fn builder(provider: &str, needs: Capabilities) -> Result<DomainBuilder> {
    let builder = (Domain::builder().provider(provider))
        .endpoint_kind(EndpointKind::Reliable)
        .pool_limit(usize::MAX);
    let granted = builder.providers()?.first().map(|best| best.capabilities());
    let needs = needs & granted.unwrap_or(Capabilities::empty());
    Ok(builder.capabilities(needs | Capabilities::RMA | Capabilities::TAGGED))
}

fn on_source(builder: DomainBuilder, side: &Side) -> Result<DomainBuilder> {
    let has_ip = (builder.providers()?.iter()).all(|provider| provider.address().is_some());
    Ok(if has_ip {
        builder.address(side.source)
    } else {
        builder
    })
}

/// The initiator, whose times count, is rank 0.
async fn join(domain: &Domain, side: &Side) -> Result<Group> {
    let rank = usize::from(side.role == Role::Target);
    let all_gather = async |ours: Vec<u8>| {
        let mut both = vec![side.control.exchange(&ours)?];
        both.insert(rank, ours);
        anyhow::Ok(both)
    };
    Ok(Group::builder()
        .domain(domain)
        .join_with(rank, 2, all_gather)
        .await?)
}

/// Words that differ with `seed` and with their position, and are never zero.
pub(super) fn payload(
    seed: u32,
    positions: std::ops::Range<usize>,
) -> impl Iterator<Item = u32> + Clone {
    positions.map(move |at| (at as u32 ^ seed << 20).wrapping_mul(0x9E37_79B1) | 1)
}
