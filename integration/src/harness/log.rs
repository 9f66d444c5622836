//! The process's log: printed as `RUST_LOG` says, and its warnings kept for the cases.

use std::fmt::Display;
use std::io;
use std::sync::Mutex;

use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// It is given one whole event at a time.
struct Keeper;

pub(super) fn start() {
    let printed = fmt::layer().with_writer(io::stderr);
    let kept = fmt::layer().with_ansi(false).with_writer(|| Keeper);
    tracing_subscriber::registry()
        .with(printed.with_filter(EnvFilter::from_default_env()))
        .with(kept.with_filter(LevelFilter::WARN))
        .init();
}

/// Whether one warning had all of `parts`. Cases share the log, so let one part be an address.
pub(crate) fn has_warned(parts: &[&dyn Display]) -> bool {
    count_warnings(parts) > 0
}

/// The number of warnings that had all of `parts`.
pub(crate) fn count_warnings(parts: &[&dyn Display]) -> usize {
    let has_all = |line: &&String| parts.iter().all(|part| line.contains(&part.to_string()));
    WARNINGS
        .lock()
        .expect("no holder panics")
        .iter()
        .filter(has_all)
        .count()
}

impl io::Write for Keeper {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event).into_owned();
        WARNINGS.lock().expect("no holder panics").push(line);
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
