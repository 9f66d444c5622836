//! The outcomes, as a table and as JSON. The field names are the JSON format.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitStatus;
use std::time::Duration;

use fabric_async::ErrorKind;
use serde::{Deserialize, Serialize};

use super::cases::Case;
use super::side::{Job, Place};
use crate::case::name;

#[derive(Serialize)]
pub(super) struct Report {
    format: u32,
    pairs: Vec<Pair>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pair {
    /// The initiator's and the target's.
    pub(super) hosts: [Host; 2],
    /// Their ranks, under a launcher.
    pub(super) ranks: Option<[usize; 2]>,
    pub(super) rows: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Host {
    name: String,
    kernel: String,
    architecture: String,
    version: String,
    libfabric: Option<(u32, u32)>,
    providers: Vec<String>,
    place: Place,
    /// The settings of libfabric and of this library.
    variables: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    provider: String,
    endpoint: String,
    case: Case,
    outcome: Outcome,
    seconds: f64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Outcome {
    Passed(String),
    NotOffered(String),
    /// A row takes an empty remedy from its case.
    Failed {
        cause: String,
        remedy: String,
    },
}

impl Outcome {
    pub(super) fn of(error: &anyhow::Error) -> Self {
        let ours = error
            .chain()
            .find_map(|cause| cause.downcast_ref::<fabric_async::Error>());
        let remedy = match ours.map(fabric_async::Error::kind) {
            Some(ErrorKind::NoProvider | ErrorKind::NoLibrary | ErrorKind::AddrNotAvailable) => {
                "Run `fabric-bench info` on that host, and choose a device with --interface."
            }
            Some(ErrorKind::NoDevice) => "Install NVIDIA's driver, or use --memory host.",
            Some(ErrorKind::Exhausted) => {
                "Raise the limits on locked memory and on open files (ulimit -l and -n)."
            }
            _ => "",
        };
        Self::Failed {
            cause: format!("{error:#}"),
            remedy: remedy.into(),
        }
    }

    pub(super) fn crashed(status: ExitStatus, log: &[u8]) -> Self {
        let last = String::from_utf8_lossy(&log[log.len().saturating_sub(500)..]);
        Self::Failed {
            cause: format!("the process ended with {status}: {}", last.trim()),
            remedy: "Try a newer libfabric, and report this with the file from --json.".into(),
        }
    }

    pub(super) fn interrupted(error: &anyhow::Error) -> Self {
        Self::Failed {
            cause: format!("the check could not go on: {error:#}"),
            remedy:
                "Read the other host's output and kernel log, and run the later cases with --only."
                    .into(),
        }
    }

    pub(super) fn hung(limit: Duration) -> Self {
        Self::Failed {
            cause: format!("nothing more happened within {limit:?}"),
            remedy: String::new(),
        }
    }
}

impl Row {
    pub(super) fn new(job: Job, outcomes: [Outcome; 2], time: Duration) -> Self {
        let failure = |side, cause, remedy: String| Outcome::Failed {
            cause: format!("at the {side}: {cause}"),
            remedy: if remedy.is_empty() {
                job.case.remedy().into()
            } else {
                remedy
            },
        };
        let outcome = match outcomes {
            // Either may only have followed from the other. A crash is told by its remedy.
            [
                Outcome::Failed { cause, remedy },
                Outcome::Failed {
                    cause: theirs,
                    remedy: other,
                },
            ] => failure(
                "initiator",
                format!("{cause}; at the target: {theirs}"),
                if remedy.is_empty() { other } else { remedy },
            ),
            [Outcome::Failed { cause, remedy }, _] => failure("initiator", cause, remedy),
            [_, Outcome::Failed { cause, remedy }] => failure("target", cause, remedy),
            [_, lacking @ Outcome::NotOffered(_)] => lacking,
            [ours, _] => ours,
        };
        let endpoint = if job.is_connected {
            "connected"
        } else {
            "reliable"
        };
        Self {
            provider: job.provider,
            endpoint: endpoint.into(),
            case: job.case,
            outcome,
            seconds: time.as_secs_f64(),
        }
    }
}

impl Host {
    pub(super) fn describe(place: &Place) -> Self {
        let (system, providers) = (
            rustix::system::uname(),
            fabric_async::providers().unwrap_or_default(),
        );
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let is_setting = |name: &str| {
            ["FI_", "FABRIC_ASYNC_"]
                .iter()
                .any(|start| name.starts_with(start))
                && !name.ends_with("UUID")
        };
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self {
            name: system.nodename().to_string_lossy().into(),
            kernel: system.release().to_string_lossy().into(),
            architecture: std::env::consts::ARCH.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            libfabric: providers
                .iter()
                .find(|one| one.name() != "local")
                .map(|one| one.library_version()),
            providers: providers
                .iter()
                .take(200)
                .map(ToString::to_string)
                .collect(),
            place: place.clone(),
            variables: variables.filter(|(name, _)| is_setting(name)).collect(),
        }
    }
}

impl Report {
    pub(super) fn new(pairs: Vec<Pair>) -> Self {
        Self { format: 1, pairs }
    }

    pub(super) fn failures(&self) -> usize {
        let rows = self.pairs.iter().flat_map(|pair| &pair.rows);
        rows.filter(|row| matches!(row.outcome, Outcome::Failed { .. }))
            .count()
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        // Some of it comes from another host.
        let plain = |text: &str| text.replace(char::is_control, " ");
        for Pair { hosts, ranks, rows } in &self.pairs {
            let [from, to] = [0, 1].map(|side| match ranks {
                Some(ranks) => format!("rank {} on {}", ranks[side], plain(&hosts[side].name)),
                None => plain(&hosts[side].name),
            });
            writeln!(out, "from {from} to {to}")?;
            for Row {
                provider,
                endpoint,
                case,
                outcome,
                ..
            } in rows
            {
                let (result, note) = match outcome {
                    Outcome::Passed(note) => ("passed", plain(note)),
                    Outcome::NotOffered(reason) => ("not offered", plain(reason)),
                    Outcome::Failed { cause, remedy } => (
                        "FAILED",
                        format!(
                            "\n      cause: {}\n      remedy: {}",
                            plain(cause),
                            plain(remedy)
                        ),
                    ),
                };
                let line = format!(
                    "  {provider:<14} {endpoint:<10} {:<13} {result:<12} {note}",
                    name(*case)
                );
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        Ok(())
    }
}
