//! Memory that was exposed, kept mapped until no peer can still be writing to it (rule 2).

use std::collections::VecDeque;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::keep_for_ever;
use crate::mem::Mapping;

/// What keeps a region's memory alive.
pub(crate) enum Backing {
    Ours(Mapping),
    Foreign {
        len: usize,
        _owner: Box<dyn Send + Sync>,
    },
}

pub(crate) struct Quarantine {
    /// Oldest first, each with the serial of the first endpoint that was opened after it.
    entries: VecDeque<(u64, Backing)>,
    /// The same for those that a peer was seen to be using, each with its key.
    in_use: Vec<(u64, u64, Backing)>,
    bytes: usize,
    limit: usize,
}

impl Quarantine {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            in_use: Vec::new(),
            bytes: 0,
            limit,
        }
    }

    /// Keeps `backing` until every endpoint with a serial below `next_serial` is closed.
    pub(crate) fn keep(&mut self, backing: Backing, next_serial: u64) {
        self.bytes += backing.len();
        // Regions made one after another tend to adjoin, so churn rarely lengthens the list.
        let apart = match (self.entries.back_mut(), backing) {
            (Some((serial, Backing::Ours(last))), Backing::Ours(new)) if *serial == next_serial => {
                last.absorb(new).map(Backing::Ours)
            }
            (_, backing) => Some(backing),
        };
        self.entries
            .extend(apart.map(|backing| (next_serial, backing)));
    }

    /// Like [`keep`](Self::keep), but no longer than `key` is in use.
    pub(crate) fn keep_in_use(&mut self, key: u64, backing: Backing, next_serial: u64) {
        self.bytes += backing.len();
        self.in_use.push((next_serial, key, backing));
    }

    pub(crate) fn has_in_use(&self) -> bool {
        !self.in_use.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Counts memory that is leaked because no proof will ever come.
    pub(crate) fn count_leak(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    /// Takes out what no open endpoint is old enough to touch, and what has a key that nobody `may_use`.
    pub(crate) fn release(
        &mut self,
        oldest_open_serial: u64,
        may_use: impl Fn(u64) -> bool,
    ) -> Vec<Backing> {
        let is_closed = |serial: &u64| *serial <= oldest_open_serial;
        let count = (self.entries).partition_point(|(serial, _)| is_closed(serial));
        let unused =
            (self.in_use).extract_if(.., |(serial, key, _)| !may_use(*key) || is_closed(serial));
        let released: Vec<_> = (self.entries.drain(..count).map(|(_, backing)| backing))
            .chain(unused.map(|(.., backing)| backing))
            .collect();
        self.bytes -= released.iter().map(Backing::len).sum::<usize>();
        released
    }

    pub(crate) fn admit_exposure(&self) -> Result<()> {
        if self.bytes <= self.limit {
            return Ok(());
        }
        let cause = format!(
            "{} bytes of dropped regions are quarantined, over the limit of {}; reuse regions, or \
             close the endpoints that were open when they were dropped",
            self.bytes, self.limit
        );
        Err(Error::new(ErrorKind::Exhausted, cause))
    }
}

impl Backing {
    fn len(&self) -> usize {
        match self {
            Self::Ours(mapping) => mapping.len(),
            Self::Foreign { len, .. } => *len,
        }
    }
}

impl Drop for Quarantine {
    /// Whatever is left belongs to an endpoint that refused to close.
    fn drop(&mut self) {
        self.entries.drain(..).for_each(keep_for_ever);
        self.in_use.drain(..).for_each(keep_for_ever);
    }
}
