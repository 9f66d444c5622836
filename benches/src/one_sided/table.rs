//! Figures from batches, and the two forms of output.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

/// Student's t for a two-sided 95% interval, by degrees of freedom from 1.
const STUDENT_95: [f64; 30] = [
    12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160,
    2.145, 2.131, 2.120, 2.110, 2.101, 2.093, 2.086, 2.080, 2.074, 2.069, 2.064, 2.060, 2.056,
    2.052, 2.048, 2.045, 2.042,
];

pub(super) struct Table {
    json: bool,
    has_heading: bool,
}

/// One line. The field names are the JSON format.
pub(super) trait Row: Serialize {
    fn title(&self) -> String;

    /// The table's columns, each with its heading.
    fn cells(&self) -> Vec<(&'static str, String)>;
}

impl Table {
    pub(super) fn new(json: bool) -> Self {
        Self {
            json,
            has_heading: false,
        }
    }

    pub(super) fn print(&mut self, row: &impl Row) -> Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            return Ok(writeln!(out, "{}", serde_json::to_string(row)?)?);
        }
        let (headings, cells): (Vec<_>, Vec<_>) = row.cells().into_iter().unzip();
        if !std::mem::replace(&mut self.has_heading, true) {
            writeln!(out, "{}\n{}", row.title(), line(&headings))?;
        }
        Ok(writeln!(out, "{}", line(&cells))?)
    }
}

fn line(cells: &[impl AsRef<str>]) -> String {
    let width = |column| if column == 0 { 21 } else { 11 };
    let cells = cells.iter().enumerate();
    cells
        .map(|(column, cell)| format!(" {:>1$}", cell.as_ref(), width(column)))
        .collect()
}

/// The mean of two or more samples, and half the width of its 95% confidence interval.
pub(super) fn mean_and_margin(samples: &[f64]) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
    let student = STUDENT_95[(samples.len() - 2).min(STUDENT_95.len() - 1)];
    (mean, student * (squares / (count - 1.0) / count).sqrt())
}

pub(super) fn micros(nanos: f64) -> String {
    format!("{:.3}", nanos / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_is_students() {
        assert_eq!(mean_and_margin(&[9.0, 11.0]), (10.0, 12.706));
        let (mean, margin) = mean_and_margin(&[1.0, 2.0, 3.0, 4.0, 5.0]);
        assert!(mean == 3.0 && (margin - 1.963).abs() < 1e-3, "{margin}");
        assert_eq!(mean_and_margin(&[4.0; 100]), (4.0, 0.0));
    }
}
