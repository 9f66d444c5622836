//! Latency or bandwidth against size, as SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

use super::trials::{Contender, Part};
use super::{Outcome, Reading};
use crate::case::{Mode, name};
use crate::size;

/// Okabe and Ito's, which readers who are colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];

/// A contender's name and points. Sizes are given by their powers of two.
type Curve = (String, Vec<(f64, f64)>);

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
    chart(&file, &title, unit, &curves).with_context(|| format!("cannot write {}", file.display()))
}

fn chart(file: &Path, title: &str, unit: &str, curves: &[Curve]) -> Result<()> {
    let bounds = |axis: fn(&(f64, f64)) -> f64| {
        let values = curves.iter().flat_map(|(_, points)| points).map(axis);
        values.fold((f64::MAX, f64::MIN), |(low, high), value| {
            (low.min(value), high.max(value))
        })
    };
    let ((left, right), (low, high)) = (bounds(|point| point.0), bounds(|point| point.1));
    let canvas = SVGBackend::new(file, (720, 440)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(title, ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(left - 0.5..right + 0.5, (low / 1.5..high * 1.5).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&|power| size::format(power.exp2().round() as usize))
        .y_label_formatter(&|value| format!("{}", (value * 1e3).round() / 1e3))
        .x_desc("message size")
        .y_desc(unit)
        .draw()?;
    for ((name, points), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        let stroke = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points.iter().copied(), stroke).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
