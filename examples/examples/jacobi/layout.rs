//! How the plate is shared among the ranks.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Points along each side of the plate.
    pub(crate) size: usize,
    /// Of ranks, which are numbered row by row.
    rows: usize,
    columns: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Top,
    Bottom,
    Left,
    Right,
}

impl Layout {
    /// The grid of ranks that is nearest to a square.
    pub(crate) fn new(size: usize, ranks: usize) -> Result<Self> {
        let divides = |columns: &usize| ranks.is_multiple_of(*columns);
        let columns = (1..=ranks.isqrt()).rfind(divides).unwrap_or(1);
        let rows = ranks / columns;
        ensure!(
            rows <= size,
            "{ranks} ranks need a --size of at least {rows}"
        );
        Ok(Self {
            size,
            rows,
            columns,
        })
    }

    /// The rows and columns of points that `rank` has.
    pub(crate) fn block_of(self, rank: usize) -> (Range<usize>, Range<usize>) {
        let share =
            |index: usize, parts: usize| index * self.size / parts..(index + 1) * self.size / parts;
        (
            share(rank / self.columns, self.rows),
            share(rank % self.columns, self.columns),
        )
    }

    pub(crate) fn largest_block(self) -> usize {
        self.size.div_ceil(self.rows) * self.size.div_ceil(self.columns)
    }

    pub(crate) fn neighbour(self, rank: usize, side: Side) -> Option<usize> {
        let (row, column) = (rank / self.columns, rank % self.columns);
        match side {
            Side::Top => (row > 0).then(|| rank - self.columns),
            Side::Bottom => (row + 1 < self.rows).then(|| rank + self.columns),
            Side::Left => (column > 0).then(|| rank - 1),
            Side::Right => (column + 1 < self.columns).then(|| rank + 1),
        }
    }
}

impl Side {
    pub(crate) fn opposite(self) -> Self {
        match self {
            Self::Top => Self::Bottom,
            Self::Bottom => Self::Top,
            Self::Left => Self::Right,
            Self::Right => Self::Left,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            size,
            rows,
            columns,
        } = self;
        write!(f, "{size} x {size} points, {rows} x {columns} ranks")
    }
}
