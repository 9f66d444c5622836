//! `fabric-bench ringpong`: ping-pong through a ring each way, and the rate of one ring.

use anyhow::{Context, Result, ensure};
use clap::Args;
use fabric_async::job::{Group, Ring, RingReceiver, RingSender};
use serde::Serialize;

use super::Common;
use super::plan::{Exercise, payload};
use super::table::{self, Table, mean_and_margin};
use crate::size::{self, Sizes};

const CLOSED: &str = "the ring was closed";

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// Slots in each ring: a number, the powers of two in a range, or a list of these
    #[arg(long, default_value = "1,4,16,64")]
    slots: Sizes,

    /// Bytes in a slot, which each message fills, in multiples of 4: a size, a range, or a list
    #[arg(long, default_value = "8,256,4k,64k,1M")]
    size: Sizes,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Row<'a> {
    benchmark: &'static str,
    provider: &'a str,
    transport: &'a str,
    slots: usize,
    size: usize,
    batches: u16,
    /// Half a round trip: the mean, and half its 95% confidence interval.
    latency_ns: f64,
    latency_margin_ns: f64,
    /// One way.
    msgs_per_s: f64,
    bytes_per_s: f64,
}

/// Each message is copied into its slot, and starts with its number.
pub(super) struct Player {
    sender: RingSender,
    receiver: RingReceiver,
    is_first: bool,
    is_one_way: bool,
    message: Vec<u8>,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let (common, sizes) = (&options.common, options.size.as_slice());
    let plan = |&slots| {
        let exercises = [false, true].map(|is_one_way| Exercise::Ring { is_one_way, slots });
        Ok((slots, common.plan(exercises.into(), sizes)?))
    };
    let plans = options
        .slots
        .as_slice()
        .iter()
        .map(plan)
        .collect::<Result<Vec<_>>>()?;
    common.with_session(|session| {
        let mut table = Table::new(common.json);
        for (slots, plan) in plans {
            let timings = common.run(session, &plan)?;
            for (&size, rounds) in sizes.iter().zip(&timings.rounds) {
                let (round_trip, margin) = mean_and_margin(&rounds[0]);
                let msgs_per_s = 1e9 / mean_and_margin(&rounds[1]).0;
                table.print(&Row {
                    benchmark: "ringpong",
                    provider: &common.provider,
                    transport: &timings.transport,
                    slots,
                    size,
                    batches: common.batches,
                    latency_ns: round_trip / 2.0,
                    latency_margin_ns: margin / 2.0,
                    msgs_per_s,
                    bytes_per_s: msgs_per_s * size as f64,
                })?;
            }
        }
        Ok(())
    })
}

impl Player {
    pub(super) async fn open(
        group: &Group,
        id: u64,
        is_one_way: bool,
        slots: usize,
        size: usize,
    ) -> Result<Self> {
        let (ring, other) = (
            Ring::builder(group, id).slots(slots).slot_size(size),
            1 - group.rank(),
        );
        let (sender, receiver) = futures::try_join!(ring.send_to(other), ring.recv_from(other))?;
        Ok(Self {
            sender,
            receiver,
            is_first: group.rank() == 0,
            is_one_way,
            message: vec![0; size],
        })
    }

    pub(super) async fn check(&mut self, seed: u32) -> Result<()> {
        let words = Vec::from_iter(payload(seed, 0..self.message.len() / 4));
        self.message = bytemuck::pod_collect_to_vec(&words);
        // With one slot, neither side has room until the other receives.
        let (_, received) =
            futures::try_join!(self.sender.send(&self.message), self.receiver.recv())?;
        ensure!(
            received == Some(&self.message[..]),
            "a ring brought the wrong data"
        );
        Ok(())
    }

    pub(super) async fn play(&mut self, rounds: u32) -> Result<()> {
        for number in 0..rounds {
            // One way, only the last message is answered.
            let is_answered = !self.is_one_way || number + 1 == rounds;
            if self.is_first {
                self.send(number).await?;
            }
            if !self.is_first || is_answered {
                let message = self.receiver.recv().await?.context(CLOSED)?;
                let is_right = message.len() == self.message.len()
                    && message.starts_with(&number.to_le_bytes());
                ensure!(is_right, "message {number} did not come in its turn");
            }
            if !self.is_first && is_answered {
                self.send(number).await?;
            }
        }
        Ok(())
    }

    async fn send(&mut self, number: u32) -> Result<()> {
        self.message[..4].copy_from_slice(&number.to_le_bytes());
        Ok(self.sender.send(&self.message).await?)
    }
}

impl table::Row for Row<'_> {
    fn title(&self) -> String {
        format!(
            "rings on {}; half a round trip with 95% confidence, and the rate one way",
            self.transport
        )
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("slots", self.slots.to_string()),
            ("size", size::format(self.size)),
            ("latency us", table::micros(self.latency_ns)),
            ("+-", table::micros(self.latency_margin_ns)),
            ("msgs/s", format!("{:.0}", self.msgs_per_s)),
            ("MB/s", format!("{:.1}", self.bytes_per_s / 1e6)),
        ]
    }
}
