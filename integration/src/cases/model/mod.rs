//! Random scripts of operations on two ends, under injected faults, checked against a model.
//!
//! `script` makes them, `play` runs them, and `verdict` and `order` compare what the library said with what the
//! provider was given.

mod buffers;
mod finale;
mod operation;
mod order;
mod play;
mod requests;
mod script;
mod verdict;

use std::env;

use anyhow::{Context, bail, ensure};
use proptest::prelude::TestCaseError;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::script::Weather;
use crate::harness::{Case, Outcome, Row, Suite, cases, model_scripts, reliable};

pub(super) const ALL: &[&[Case]] = &[CASES];

cases! {
    |row| reliable(row) && row.suite != Suite::Verbs => [
        storms_and_late_completions_are_not_noticed,
        errors_reach_the_operations_that_they_befall,
        missing_completions_end_at_the_time_limit,
        closes_deliver_or_say_that_they_did_not,
    ],
}

const SEED_VARIABLE: &str = "FABRIC_MODEL_SEED";
const SCRIPTS: u64 = 4;
const SHRINKING_MILLIS: u32 = 20_000;

async fn storms_and_late_completions_are_not_noticed(row: Row) -> Outcome {
    check(row, Weather::Slow).await
}

async fn errors_reach_the_operations_that_they_befall(row: Row) -> Outcome {
    check(row, Weather::Failing).await
}

async fn missing_completions_end_at_the_time_limit(row: Row) -> Outcome {
    check(row, Weather::Silent).await
}

async fn closes_deliver_or_say_that_they_did_not(row: Row) -> Outcome {
    check(row, Weather::Closing).await
}

async fn check(row: Row, weather: Weather) -> Outcome {
    let first = env::var(SEED_VARIABLE).map_or(Ok(0), |seed| seed.parse::<u64>());
    let first = first.context(SEED_VARIABLE)?;
    let count = model_scripts()?.unwrap_or(SCRIPTS);
    let all = move || {
        let mut faults = 0;
        for seed in (0..count).map(|n| first.wrapping_add(n)) {
            faults += check_seed(row, weather, seed).with_context(|| {
                format!("replay it with {SEED_VARIABLE}={seed} FABRIC_MODEL_SCRIPTS=1")
            })?;
        }
        ensure!(count < SCRIPTS || faults > 0, "no fault was injected");
        Ok(())
    };
    tokio::task::spawn_blocking(all).await?
}

/// Counts the faults that were injected. A script that fails is shrunk.
fn check_seed(row: Row, weather: Weather, seed: u64) -> anyhow::Result<usize> {
    tracing::info!(%row, ?weather, seed, "playing a script");
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(
            seed ^ u64::from(crc32fast::hash(row.to_string().as_bytes())) << 32,
        ),
        max_shrink_time: SHRINKING_MILLIS,
        failure_persistence: None,
        ..Config::default()
    });
    let tree = script::scripts(weather).new_tree(&mut runner);
    let tree = tree.map_err(|reason| anyhow::anyhow!("{reason}"))?;
    let script = tree.current();
    let error = match play::run(row, &script) {
        Ok(faults) => return Ok(faults),
        Err(error) => error,
    };
    // Shrinking may outlast the case's deadline.
    eprintln!("{row}, {weather:?}, {SEED_VARIABLE}={seed}: {error:#}");
    let again = |script| match play::run(row, &script) {
        Ok(_) => Ok(()),
        Err(error) => Err(TestCaseError::fail(format!("{error:#}"))),
    };
    match runner.run_one(tree, again) {
        Err(TestError::Fail(reason, script)) => bail!("{reason}, shrunk to\n{script}"),
        _ => bail!("{error:#}, which depends on timing, in\n{script}"),
    }
}
