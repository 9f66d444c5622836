//! Curves on logarithmic axes, as SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

/// Okabe and Ito's, which readers who are colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];

/// A name and points, whose first coordinate is a logarithm already.
pub(crate) type Curve = (String, Vec<(f64, f64)>);
/// The name of the horizontal axis, and what gives its labels.
pub(crate) type Axis<'a> = (&'a str, &'a dyn Fn(&f64) -> String);

pub(crate) fn draw(
    file: &Path,
    title: &str,
    axis: Axis<'_>,
    unit: &str,
    curves: &[Curve],
) -> Result<()> {
    chart(file, title, axis, unit, curves)
        .with_context(|| format!("cannot write {}", file.display()))
}

fn chart(file: &Path, title: &str, axis: Axis<'_>, unit: &str, curves: &[Curve]) -> Result<()> {
    let bounds = |axis: fn(&(f64, f64)) -> f64| {
        let values = curves.iter().flat_map(|(_, points)| points).map(axis);
        values.fold((f64::MAX, f64::MIN), |(low, high), value| {
            (low.min(value), high.max(value))
        })
    };
    let ((left, right), (low, high)) = (bounds(|point| point.0), bounds(|point| point.1));
    let margin = ((right - left) / 30.0).max(0.1);
    let canvas = SVGBackend::new(file, (720, 440)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(title, ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(
            left - margin..right + margin,
            (low / 1.5..high * 1.5).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_label_formatter(axis.1)
        .y_label_formatter(&|value| format!("{}", (value * 1e3).round() / 1e3))
        .x_desc(axis.0)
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
