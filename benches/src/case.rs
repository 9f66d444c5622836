//! What one run measures, and the shape that every path must give it.
//!
//! A run is a number of *rounds*. In each, the initiator issues [`Case::window`] operations and
//! waits for their completions; for sends it also waits for a reply of [`Case::reply_size`] bytes.
//! The target of one-sided operations only makes progress, until a one-byte message from the
//! initiator ends the phase. In [`Mode::Echo`], rounds of one message overlap.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::size;

/// Operations in a round of `rate` and `bandwidth`.
pub(crate) const WINDOW: usize = 64;
/// Untagged receives that each side keeps posted.
pub(crate) const RECEIVE_DEPTH: usize = 16;
/// The least size of an untagged receive buffer.
pub(crate) const MIN_RECEIVE_SIZE: usize = 64 << 10;
/// The size of an atomic's operand, a `u64`.
pub(crate) const ATOMIC_SIZE: usize = size_of::<u64>();
/// The tag of every tagged message.
pub(crate) const TAG: u64 = 1;
/// The byte that fills what is sent, written or read.
pub(crate) const PAYLOAD: u8 = 0xa5;
/// The byte that fills a destination beforehand. Zeros would leave its pages unmapped.
pub(crate) const BLANK: u8 = 0x11;

/// Keeps a mistyped size from exhausting the host: a side's main buffers stay within this.
const MAX_BUFFER_BYTES: usize = 4 << 30;
const MAX_CROWD: usize = 100_000;
/// Every round leaves a time stamp in memory.
const MAX_ROUNDS: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Mode {
    Latency,
    Rate,
    Bandwidth,
    Echo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Policy {
    #[default]
    Adaptive,
    Busy,
    Sleeping,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum EndpointKind {
    /// Connected
    Msg,
    /// Reliable and connectionless
    Rdm,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Op {
    /// Send and receive
    Send,
    /// Tagged send and receive
    Tagged,
    /// RMA write, delivery-complete
    Write,
    /// RMA read
    Read,
    /// Fetch-add on one u64
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Memory {
    Host,
    /// The first GPU that CUDA_VISIBLE_DEVICES leaves
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Role {
    /// Issues the operations and times them.
    Initiator,
    /// Answers.
    Target,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) mode: Mode,
    pub(crate) provider: String,
    pub(crate) endpoint: EndpointKind,
    pub(crate) op: Op,
    /// The initiator's, then the target's.
    pub(crate) memory: [Memory; 2],
    /// Bytes in each operation.
    pub(crate) size: usize,
    /// Operations to time, before rounding up to whole windows.
    pub(crate) iters: u64,
    /// Operations to issue first, likewise.
    pub(crate) warmup: u64,
    pub(crate) setting: Setting,
}

/// The circumstances of a run, which are plain by default.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Setting {
    pub(crate) policy: Policy,
    /// Threads of Tokio's runtime, where there is not to be one for each core.
    pub(crate) workers: Option<usize>,
    /// Tagged receives that are posted first, and that no message matches.
    pub(crate) posted_tags: usize,
    /// In an echo, the links between the two sides. Those that no task uses stay idle.
    pub(crate) links: usize,
    /// In an echo, those who ask at the same time. They are dealt out over the links.
    pub(crate) tasks: usize,
    /// In an echo, the silence before each timed round.
    pub(crate) gap: Duration,
}

impl Default for Setting {
    fn default() -> Self {
        Self {
            policy: Policy::Adaptive,
            workers: None,
            posted_tags: 0,
            links: 1,
            tasks: 1,
            gap: Duration::ZERO,
        }
    }
}

impl Mode {
    /// Whether a round is one operation, which is timed on its own.
    pub(crate) fn is_round_trip(self) -> bool {
        matches!(self, Self::Latency | Self::Echo)
    }
}

impl Op {
    pub(crate) fn is_one_sided(self) -> bool {
        matches!(self, Self::Write | Self::Read | Self::Atomic)
    }
}

impl Case {
    pub(crate) fn memory(&self, role: Role) -> Memory {
        self.memory[usize::from(role == Role::Target)]
    }

    pub(crate) fn has_gpu(&self) -> bool {
        self.memory.contains(&Memory::Cuda)
    }

    /// Operations in a round. Each has its own buffer at the initiator, unless it is injected, and
    /// its own part of the target's region, except that atomics share one counter.
    pub(crate) fn window(&self) -> usize {
        if self.mode.is_round_trip() { 1 } else { WINDOW }
    }

    /// Bytes in the message that answers a round of sends.
    pub(crate) fn reply_size(&self) -> usize {
        if self.mode.is_round_trip() {
            self.size
        } else {
            1
        }
    }

    /// The number and size of the messages that a side sends in a round, then of those it receives.
    pub(crate) fn traffic(&self, role: Role) -> ((usize, usize), (usize, usize)) {
        let (window, reply) = ((self.window(), self.size), (1, self.reply_size()));
        match role {
            Role::Initiator => (window, reply),
            Role::Target => (reply, window),
        }
    }

    /// How many receives a side keeps posted, and the size of each.
    pub(crate) fn receive_buffers(&self, role: Role) -> (usize, usize) {
        let Setting { links, tasks, .. } = self.setting;
        match (self.op, role) {
            _ if self.mode == Mode::Echo => {
                ((2 * tasks.div_ceil(links)).min(RECEIVE_DEPTH), self.size)
            }
            (Op::Tagged, Role::Initiator) => (1, self.reply_size()),
            (Op::Tagged, Role::Target) => (self.window(), self.size),
            _ => (RECEIVE_DEPTH, self.size.max(MIN_RECEIVE_SIZE)),
        }
    }

    /// Rounds that are timed.
    pub(crate) fn rounds(&self) -> u64 {
        self.iters.div_ceil(self.window() as u64)
    }

    /// Rounds in the warm-up, then in the timed phase.
    pub(crate) fn phases(&self) -> [u64; 2] {
        [self.warmup.div_ceil(self.window() as u64), self.rounds()]
    }

    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(self.size > 0 && self.iters > 0, "nothing to measure");
        ensure!(
            self.op != Op::Atomic || self.size == ATOMIC_SIZE,
            "--op atomic works on one u64, so --size must be {ATOMIC_SIZE}"
        );
        ensure!(
            !self.has_gpu() || matches!(self.op, Op::Write | Op::Read),
            "--memory cuda needs --op write or --op read"
        );
        let Setting {
            links,
            tasks,
            posted_tags,
            ..
        } = self.setting;
        ensure!(
            (1..=MAX_CROWD).contains(&links)
                && (1..=MAX_CROWD).contains(&tasks)
                && posted_tags <= MAX_CROWD,
            "--links, --tasks and --posted-tags are at most {MAX_CROWD}"
        );
        ensure!(
            posted_tags == 0 || self.op == Op::Tagged,
            "--posted-tags needs --op tagged"
        );
        ensure!(
            self.mode != Mode::Echo || self.op == Op::Send,
            "an echo has only --op send"
        );
        let buffers = self.window().max(RECEIVE_DEPTH).max(3 * (links + tasks));
        let max_size = MAX_BUFFER_BYTES / buffers;
        ensure!(
            self.size <= max_size,
            "--size is at most {} here, which already takes {} of buffers",
            size::format(max_size),
            size::format(MAX_BUFFER_BYTES)
        );
        ensure!(
            self.phases().iter().all(|&rounds| rounds <= MAX_ROUNDS),
            "--iters and --warmup are at most {} here",
            MAX_ROUNDS * self.window() as u64
        );
        Ok(())
    }
}

/// A choice as it is spelled on the command line and in JSON.
pub(crate) fn name(choice: impl Serialize) -> String {
    match serde_json::to_value(choice) {
        Ok(serde_json::Value::String(name)) => name,
        _ => unreachable!("a choice is a unit variant"),
    }
}
