//! Latency or bandwidth against size, as SVG.

use std::path::Path;

use anyhow::{Context, Result};

use super::trials::{Contender, Part};
use super::{Outcome, Reading};
use crate::case::{Mode, name};
use crate::chart::{self, Curve};
use crate::size;

pub(super) fn draw(outcomes: &[Outcome], provider: &str, mode: Mode, out: &Path) -> Result<()> {
    let (unit, height): (_, fn(&Reading, usize) -> f64) = match mode {
        Mode::Latency => ("mean µs, one way", |reading, _| reading.mean_ns() / 1e3),
        _ => ("MB/s", |reading, size| {
            reading.msgs_per_s * size as f64 / 1e6
        }),
    };
    let mut plotted: Vec<_> = (outcomes.iter().filter(|one| one.trial.part == Part::Plots))
        .filter(|one| one.trial.case().mode == mode && one.trial.case().provider == provider)
        .collect();
    plotted.sort_by_key(|one| one.trial.case().size);
    let contenders = &plotted
        .first()
        .context("there is no size")?
        .trial
        .contenders;
    let curve = |(position, contender): (usize, &Contender)| {
        let point = |one: &&Outcome| {
            let size = one.trial.case().size;
            ((size as f64).log2(), height(&one.readings[position], size))
        };
        (contender.label.clone(), plotted.iter().map(point).collect())
    };
    let curves: Vec<Curve> = contenders.iter().enumerate().map(curve).collect();

    let file = out.join(format!("{}-{}.svg", name(mode), provider.replace(';', "-")));
    let title = format!("{provider}: {} against size", name(mode));
    let label = |power: &f64| size::format(power.exp2().round() as usize);
    chart::draw(&file, &title, ("message size", &label), unit, &curves)
}
