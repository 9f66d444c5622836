//! `fabric-bench epochs`: the time of a put under each protocol, beside that of a tagged message.

mod player;
mod trigger;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use fabric_async::job::{Close, Landing, Protocol, Ready};
use fabric_async::{Capabilities, Provider};
use serde::{Deserialize, Serialize};

pub(super) use self::player::Player;
use super::Common;
use super::plan::{self, Exercise};
use super::table::{self, Table, mean_and_margin};
use crate::size::{self, Sizes};

/// Each message of the comparison has a receive posted.
const MOST_PUTS: usize = 128;
const NO_CLOSE: &str = "none";

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// How the target says that it is ready: am, tag or atomic [default: tag]
    #[arg(long, short = 'r')]
    ready: Option<Ready>,

    /// How the origin says that it is done: am, tag, cq_data, or none if the target counts the puts
    /// [default: what suits the landing]
    #[arg(long, short = 'd')]
    close: Option<String>,

    /// How the target learns that the puts are complete: delivery, fence, cq_data, counter or order
    /// [default: what suits the close, or the provider's best]
    #[arg(long, short = 'c')]
    landing: Option<Landing>,

    /// Measure each of the 27 protocols that the provider supports, and name the rest
    #[arg(long, conflicts_with_all = ["ready", "close", "landing"])]
    all: bool,

    /// Put from a GPU's memory, when its stream sets a flag. The window stays on the host
    #[arg(long)]
    triggered: bool,

    /// Puts in an epoch, up to 128: a number, the powers of two in a range, or a list of these
    #[arg(long, default_value = "1..128")]
    puts: Sizes,

    /// Bytes in each put, in multiples of 4: a size, a range, or a list of these
    #[arg(long, default_value = "4..4MiB")]
    size: Sizes,

    #[command(flatten)]
    common: Common,
}

/// A protocol by its names, but for the number of puts that one without a close needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Choice([String; 3]);

#[derive(Serialize)]
struct Row<'a> {
    benchmark: &'static str,
    provider: &'a str,
    transport: &'a str,
    protocol: String,
    triggered: bool,
    puts: usize,
    size: usize,
    iters: u32,
    batches: u16,
    /// An epoch's time divided among its puts: the mean, and half its 95% confidence interval.
    put_ns: f64,
    put_margin_ns: f64,
    /// The same for as many tagged messages, sent after a ready message.
    tagged_ns: f64,
    tagged_margin_ns: f64,
    ratio: f64,
}

pub(crate) fn main(options: &Options) -> Result<()> {
    let (common, sizes) = (&options.common, options.size.as_slice());
    common.with_session(|session| {
        let mut plans = Vec::new();
        for choice in options.choices()? {
            for &puts in options.puts.as_slice() {
                ensure!(puts <= MOST_PUTS, "--puts is at most {MOST_PUTS}");
                let exercises = vec![
                    Exercise::Epochs {
                        choice: choice.clone(),
                        puts,
                        is_triggered: options.triggered,
                    },
                    Exercise::Tagged { messages: puts },
                ];
                plans.push((choice.protocol(puts)?, puts, common.plan(exercises, sizes)?));
            }
        }
        let mut table = Table::new(common.json);
        for (protocol, puts, plan) in plans {
            let timings = common.run(session, &plan).context(protocol)?;
            for (&size, rounds) in sizes.iter().zip(&timings.rounds) {
                let [(put_ns, put_margin_ns), (tagged_ns, tagged_margin_ns)] =
                    [0, 1].map(|exercise| {
                        let (mean, margin) = mean_and_margin(&rounds[exercise]);
                        (mean / puts as f64, margin / puts as f64)
                    });
                table.print(&Row {
                    benchmark: "epochs",
                    provider: &common.provider,
                    transport: &timings.transport,
                    protocol: protocol.to_string(),
                    triggered: options.triggered,
                    puts,
                    size,
                    iters: plan.iters(&plan.exercises[0], size),
                    batches: common.batches,
                    put_ns,
                    put_margin_ns,
                    tagged_ns,
                    tagged_margin_ns,
                    ratio: put_ns / tagged_ns,
                })?;
            }
        }
        Ok(())
    })
}

/// What a protocol needs beside RMA and tags.
pub(super) fn needs(protocol: Protocol) -> Capabilities {
    let mut needs = match protocol.landing() {
        Landing::Fence => Capabilities::FENCE,
        Landing::Counter => Capabilities::RMA_EVENT,
        _ => Capabilities::empty(),
    };
    needs.set(Capabilities::ATOMIC, protocol.ready() == Ready::Atomic);
    needs
}

impl Options {
    /// The protocols to measure, all of them supported.
    fn choices(&self) -> Result<Vec<Choice>> {
        if !self.all {
            let choice = self.choice()?;
            let protocol = choice.protocol(1)?;
            protocol.check(&self.provider(needs(protocol))?)?;
            return Ok(vec![choice]);
        }
        let mut choices = Vec::new();
        for protocol in Protocol::all() {
            match protocol.check(&self.provider(needs(protocol))?) {
                Ok(()) => choices.push(Choice::of(protocol)),
                Err(error) => eprintln!("not measured: {error}"),
            }
        }
        Ok(choices)
    }

    fn choice(&self) -> Result<Choice> {
        let ready = self.ready.unwrap_or(Ready::Tag);
        let close = self
            .close
            .as_ref()
            .map(|name| name.trim().to_ascii_lowercase());
        let landing = match (self.landing, &close) {
            (Some(landing), _) => landing,
            (None, Some(name)) if name.parse::<Close>().ok() == Some(Close::CqData) => {
                Landing::Order
            }
            (None, Some(_)) => Landing::CqData,
            (None, None) => {
                let plain = Protocol::new(ready, Close::Tag, Landing::Delivery)?;
                Protocol::best(&self.provider(needs(plain))?)?.landing()
            }
        };
        let suited = if landing == Landing::Order {
            Close::CqData
        } else {
            Close::Tag
        };
        let close = close.unwrap_or(suited.to_string());
        Ok(Choice([ready.to_string(), close, landing.to_string()]))
    }

    fn provider(&self, needs: Capabilities) -> Result<Provider> {
        let name = &self.common.provider;
        match plan::builder(name, needs)?.providers()?.into_iter().next() {
            Some(provider) => Ok(provider),
            None => bail!("there is no provider `{name}` with reliable endpoints, tags and RMA"),
        }
    }
}

impl Choice {
    fn of(protocol: Protocol) -> Self {
        let close = protocol
            .close()
            .map_or(NO_CLOSE.into(), |close| close.to_string());
        Self([
            protocol.ready().to_string(),
            close,
            protocol.landing().to_string(),
        ])
    }

    pub(super) fn protocol(&self, puts: usize) -> Result<Protocol> {
        let [ready, close, landing] = &self.0;
        let (ready, landing) = (ready.parse()?, landing.parse()?);
        Ok(match close.as_str() {
            NO_CLOSE => Protocol::without_close(ready, landing, puts)?,
            close => Protocol::new(ready, close.parse()?, landing)?,
        })
    }
}

impl table::Row for Row<'_> {
    fn title(&self) -> String {
        format!(
            "{}epochs on {}; means of {} batches, with 95% confidence",
            if self.triggered { "GPU-triggered " } else { "" },
            self.transport,
            self.batches
        )
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("protocol", self.protocol.clone()),
            ("puts", self.puts.to_string()),
            ("size", size::format(self.size)),
            ("us/put", table::micros(self.put_ns)),
            ("+-", table::micros(self.put_margin_ns)),
            ("us/tagged", table::micros(self.tagged_ns)),
            ("+-", table::micros(self.tagged_margin_ns)),
            ("ratio", format!("{:.3}", self.ratio)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::{Cli, Command};

    #[test]
    fn all_is_what_the_provider_supports() {
        let cli = Cli::parse_from(["fabric-bench", "epochs", "--all", "--provider", "shm"]);
        let Command::Epochs(options) = cli.command else {
            panic!("it is another command");
        };
        // All but the six with a fence.
        assert_eq!(options.choices().unwrap().len(), 21);
    }
}
