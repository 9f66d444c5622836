//! The trials that are not plotted, as Markdown.

use super::stock::Stock;
use super::trials::{Contender, Part, Program};
use super::{Outcome, Reading};
use crate::case::{Mode, WINDOW};
use crate::paths::Via;

pub(super) fn render(outcomes: &[Outcome], runs: u32, missing: &[Stock]) -> String {
    let mut text = format!(
        "Medians of interleaved runs, {runs} of each. A ratio is to the first row of its case, \
         and the best runs are compared in the same way.\n"
    );
    for stock in missing {
        text += &format!("{}.\n", stock.absence());
    }
    let mut title = "";
    for Outcome { trial, readings } in outcomes.iter().filter(|one| one.trial.part != Part::Plots) {
        for (contender, reading) in trial.contenders.iter().zip(readings) {
            let row = row(&trial.label, contender, reading, &readings[0]);
            if std::mem::replace(&mut title, &trial.title) != title {
                text += &format!("\n**{title}**\n\n");
                text += &line(row.iter().map(|(title, _)| *title));
                text += &line(row.iter().map(|_| "---"));
            }
            text += &line(row.iter().map(|(_, cell)| cell.as_str()));
        }
    }
    text
}

/// The cells, each with the title of its column.
fn row(
    label: &str,
    contender: &Contender,
    reading: &Reading,
    first: &Reading,
) -> Vec<(&'static str, String)> {
    let (case, mut path) = (&contender.case, format!("`{}`", contender.label));
    if contender.program == Program::Own(Via::Channel) {
        path += &format!(", coalesced: one flush for {WINDOW}");
    }
    let micros = |ns: Option<f64>| ns.map_or_else(String::new, |ns| format!("{:.2}", ns / 1e3));
    let times = |ratio: Option<f64>| ratio.map_or_else(String::new, |to| format!("{to:.2} ×"));
    let against = |figure: fn(&Reading) -> Option<f64>| {
        let both = figure(reading).zip(figure(first));
        ("Ratio", times(both.map(|(own, first)| own / first)))
    };
    let latency = [
        ("p50 µs", micros(reading.p50_ns)),
        against(|one| one.p50_ns),
        ("p99 µs", micros(reading.p99_ns)),
        against(|one| one.p99_ns),
    ];
    let rate = |title, units: f64| {
        let rate = (title, format!("{:.3}", reading.msgs_per_s * units));
        vec![rate, against(|one| Some(one.msgs_per_s))]
    };
    let best = |figure| ("Best runs", against(figure).1);
    let best_rate = vec![best(|one| Some(one.best_msgs_per_s))];
    let figures = match case.mode {
        Mode::Latency => {
            let mean = ("Mean µs", micros(Some(reading.mean_ns())));
            [&latency[..], &[best(|one| one.best_p50_ns), mean]].concat()
        }
        Mode::Rate => [rate("Million a second", 1e-6), best_rate].concat(),
        Mode::Bandwidth => [rate("GB/s", case.size as f64 / 1e9), best_rate].concat(),
        Mode::Echo => {
            let mebibytes = reading.resident_bytes.unwrap_or(0.0) / f64::from(1 << 20);
            let memory = ("MiB", format!("{mebibytes:.0}"));
            [&latency[..], &rate("Million a second", 1e-6), &[memory]].concat()
        }
    };
    let cpu = ("CPU µs a message", micros(reading.cpu_ns_per_msg));
    [
        vec![("Case", label.into()), ("Path", path)],
        figures,
        vec![cpu],
    ]
    .concat()
}

fn line<'a>(cells: impl Iterator<Item = &'a str>) -> String {
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}
