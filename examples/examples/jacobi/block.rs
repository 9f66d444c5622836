//! One rank's points, and the arithmetic on them.

use std::ops::Range;

use anyhow::{Context, Result};

use crate::layout::{Layout, Side};

/// The points are ringed by ghosts, which hold a neighbour's edge or the plate's fixed boundary.
pub(crate) struct Block {
    height: usize,
    width: usize,
    current: Vec<f64>,
    /// The next step's points while it is being taken, and else the last one's.
    other: Vec<f64>,
}

impl Block {
    pub(crate) fn new(layout: Layout, rank: usize, heat: f64) -> Result<Self> {
        let (rows, columns) = layout.block_of(rank);
        let (height, width) = (rows.len(), columns.len());
        let start = || {
            let (mut points, len) = (Vec::new(), (height + 2) * (width + 2));
            points
                .try_reserve_exact(len)
                .context("--size is too large")?;
            points.resize(width + 2, if rows.start == 0 { heat } else { 0.0 });
            points.resize(len, 0.0);
            anyhow::Ok(points)
        };
        Ok(Self {
            height,
            width,
            current: start()?,
            other: start()?,
        })
    }

    pub(crate) fn edge_len(&self, side: Side) -> usize {
        self.line(side, 0).len()
    }

    pub(crate) fn copy_edge(&self, side: Side, edge: &mut [f64]) {
        for (value, at) in edge.iter_mut().zip(self.line(side, 1)) {
            *value = self.current[at];
        }
    }

    pub(crate) fn set_ghosts(&mut self, side: Side, edge: &[f64]) {
        for (value, at) in edge.iter().zip(self.line(side, 0)) {
            self.current[at] = *value;
        }
    }

    /// Begins a step, with the points that need no ghost.
    pub(crate) fn relax_inside(&mut self) {
        for row in 2..self.height {
            let start = row * (self.width + 2);
            self.relax(start + 2..start + self.width);
        }
    }

    /// Ends the step.
    pub(crate) fn relax_edges(&mut self) {
        for side in [Side::Top, Side::Bottom, Side::Left, Side::Right] {
            self.relax(self.line(side, 1));
        }
        std::mem::swap(&mut self.current, &mut self.other);
    }

    /// In the last step.
    pub(crate) fn largest_change(&self) -> f64 {
        let changes = (self.places()).map(|at| (self.current[at] - self.other[at]).abs());
        changes.fold(0.0, f64::max)
    }

    /// Row by row, without the ghosts.
    pub(crate) fn points(&self) -> Vec<f64> {
        self.places().map(|at| self.current[at]).collect()
    }

    fn relax(&mut self, places: impl Iterator<Item = usize>) {
        let (old, new, stride) = (&self.current[..], &mut self.other[..], self.width + 2);
        for at in places {
            new[at] = average(old[at - stride], old[at + stride], old[at - 1], old[at + 1]);
        }
    }

    fn places(&self) -> impl Iterator<Item = usize> {
        let starts = (1..=self.height).map(|row| row * (self.width + 2));
        starts.flat_map(|start| start + 1..=start + self.width)
    }

    /// The places along one side: its ghosts at depth 0, and its edge at depth 1.
    fn line(&self, side: Side, depth: usize) -> std::iter::StepBy<Range<usize>> {
        let stride = self.width + 2;
        let (first, len, step) = match side {
            Side::Top => (depth * stride + 1, self.width, 1),
            Side::Bottom => ((self.height + 1 - depth) * stride + 1, self.width, 1),
            Side::Left => (stride + depth, self.height, stride),
            Side::Right => (2 * stride - 1 - depth, self.height, stride),
        };
        (first..first + len * step).step_by(step)
    }
}

/// The whole field, computed in the plainest way, with no blocks and no ghosts.
pub(crate) fn solve_serially(size: usize, heat: f64, steps: u64) -> Vec<f64> {
    let (mut old, mut new) = (vec![0.0; size * size], vec![0.0; size * size]);
    for _ in 0..steps {
        for row in 0..size {
            for column in 0..size {
                let at = row * size + column;
                new[at] = average(
                    if row > 0 { old[at - size] } else { heat },
                    if row + 1 < size { old[at + size] } else { 0.0 },
                    if column > 0 { old[at - 1] } else { 0.0 },
                    if column + 1 < size { old[at + 1] } else { 0.0 },
                );
            }
        }
        std::mem::swap(&mut old, &mut new);
    }
    old
}

fn average(top: f64, bottom: f64, left: f64, right: f64) -> f64 {
    (top + bottom + left + right) / 4.0
}
