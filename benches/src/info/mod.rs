//! `fabric-bench info`: what this host offers, and what is wrong with it.

mod problems;
mod providers;

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use self::problems::Problem;
use self::providers::{Choice, Offering};

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Default, Serialize)]
struct Report {
    fabric_async: &'static str,
    libfabric: Option<Library>,
    providers: Vec<Offering>,
    defaults: Vec<Choice>,
    problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
struct Library {
    version: String,
    path: Option<PathBuf>,
}

/// It fails, after its report, if no program could run here.
pub(crate) fn main(options: &Options) -> Result<()> {
    let report = Report::gather()?;
    let text = match options.json {
        true => serde_json::to_string(&report)? + "\n",
        false => report.to_string(),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written?,
    }
    ensure!(!report.providers.is_empty(), "no provider can be used");
    Ok(())
}

impl Report {
    fn gather() -> Result<Self> {
        let mut report = Self {
            fabric_async: env!("CARGO_PKG_VERSION"),
            ..Self::default()
        };
        let listed = match fabric_async::providers() {
            Ok(listed) => listed,
            Err(error) => {
                report.problems.push(Problem::no_library(&error));
                return Ok(report);
            }
        };
        report.libfabric = fabric_sys::load().ok().map(|library| {
            let packed = library.version();
            Library {
                version: format!("{}.{}", packed >> 16, packed & 0xffff),
                path: library.path(),
            }
        });
        report.defaults = providers::defaults()?;
        for opened in providers::open_each(&listed) {
            match opened {
                Ok(offering) => report.providers.push(offering),
                Err(problem) => report.problems.push(problem),
            }
        }
        report.problems.extend(problems::of_host(&listed));
        Ok(report)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fabric-async {}", self.fabric_async)?;
        if let Some(Library { version, path }) = &self.libfabric {
            write!(f, " on libfabric {version}")?;
            if let Some(path) = path {
                write!(f, ", from {}", path.display())?;
            }
        }
        writeln!(f)?;
        section(f, "Providers, best first", &self.providers)?;
        section(f, "Defaults", &self.defaults)?;
        section(f, "Problems", &self.problems)
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, items: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "\n{title}")?;
    if items.is_empty() {
        return writeln!(f, "  none");
    }
    items.iter().try_for_each(|item| writeln!(f, "  {item}"))
}
