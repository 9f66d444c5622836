//! The trials that are not plotted, as Markdown.

use super::stock::Stock;
use super::trials::Contender;
use super::{Outcome, Reading};
use crate::case::{Case, Mode, WINDOW};
use crate::paths::Via;

pub(super) fn render(outcomes: &[Outcome], runs: u32, missing: &[Stock]) -> String {
    let mut text = format!("Medians of interleaved runs, {runs} of each path.\n");
    for stock in missing {
        text += &format!("{}.\n", stock.absence());
    }
    for Outcome { trial, readings } in outcomes.iter().filter(|one| !one.trial.is_plotted) {
        let row = |(&contender, reading)| row(&trial.case, contender, reading, &readings[0]);
        let rows: Vec<_> = trial.contenders.iter().zip(readings).map(row).collect();
        text += &format!("\n**{}**\n\n", trial.title());
        text += &line(rows[0].iter().map(|(title, _)| *title));
        text += &line(rows[0].iter().map(|_| "---"));
        for row in &rows {
            text += &line(row.iter().map(|(_, cell)| cell.as_str()));
        }
    }
    text
}

/// The cells, each with the title of its column.
fn row(
    case: &Case,
    contender: Contender,
    reading: &Reading,
    raw: &Reading,
) -> Vec<(&'static str, String)> {
    let path = match (contender, case.mode) {
        (Contender::Own(Via::Channel), Mode::Rate) => {
            format!("`{contender}`, coalesced: one flush for {WINDOW}")
        }
        _ => format!("`{contender}`"),
    };
    let micros = |ns: Option<f64>| ns.map_or_else(String::new, |ns| format!("{:.2}", ns / 1e3));
    let times = |ratio: Option<f64>| ratio.map_or_else(String::new, |to| format!("{to:.2} ×"));
    let against = |figure: fn(&Reading) -> Option<f64>| Some(figure(reading)? / figure(raw)?);
    let rate = ("Against `raw`", times(against(|one| Some(one.msgs_per_s))));
    let figures = match case.mode {
        Mode::Latency => vec![
            ("p50 µs", micros(reading.p50_ns)),
            ("Against `raw`", times(against(|one| one.p50_ns))),
            ("p99 µs", micros(reading.p99_ns)),
            ("Against `raw`", times(against(|one| one.p99_ns))),
            ("Mean µs", micros(Some(reading.mean_ns()))),
        ],
        Mode::Rate => {
            let millions = format!("{:.3}", reading.msgs_per_s / 1e6);
            vec![("Million a second", millions), rate]
        }
        Mode::Bandwidth => {
            let gigabytes = reading.msgs_per_s * case.size as f64 / 1e9;
            vec![("GB/s", format!("{gigabytes:.2}")), rate]
        }
    };
    let cpu = ("CPU µs a message", micros(reading.cpu_ns_per_msg));
    [vec![("Path", path)], figures, vec![cpu]].concat()
}

fn line<'a>(cells: impl Iterator<Item = &'a str>) -> String {
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}
