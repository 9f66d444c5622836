//! Counts the messages that rxm has been given and that no receive has completed with, by their source.
//!
//! Where it is not known whose message has gone, a count errs on the high side, until none is left.

use fabric_sys::{FI_ADDR_NOTAVAIL, fi_addr_t};
use fnv::FnvHashMap;

/// How many of one peer's messages may wait. Each takes about 16 KiB, however small it is. Senders that are
/// not in the address vector count as one peer. rxm allocates 1,024 buffers at a time, and some more messages
/// come after the pause, so this stays well below a multiple of that.
const LIMIT: usize = 2560;

#[derive(Default)]
pub(super) struct Unexpected {
    /// Unknown senders come first, and then each position in the address vector.
    by_source: Vec<usize>,
    /// By the id of an open connection: no fewer than those of its messages that count as an unknown sender's.
    unknown_by_conn: FnvHashMap<usize, usize>,
    total: usize,
    is_inexact: bool,
}

impl Unexpected {
    #[inline]
    pub(super) fn add(&mut self, conn_id: usize, source: fi_addr_t) {
        if index(source) == 0 {
            if self.of(source) == 0 {
                self.unknown_by_conn.clear();
            }
            *self.unknown_by_conn.entry(conn_id).or_default() += 1;
        }
        *self.count_mut(source) += 1;
        self.total += 1;
    }

    /// `None` means that the provider does not tell the source.
    #[inline]
    pub(super) fn remove(&mut self, source: Option<fi_addr_t>) {
        match source.and_then(|source| self.by_source.get_mut(index(source))) {
            Some(count @ 1..) => *count -= 1,
            _ => self.is_inexact = true,
        }
        self.total = self.total.saturating_sub(1);
        if self.total == 0 && std::mem::take(&mut self.is_inexact) {
            self.by_source.fill(0);
        }
    }

    /// The sender on this connection now has a position, which its waiting messages may turn out to name.
    pub(super) fn note_inserted(&mut self, conn_id: usize, position: fi_addr_t) {
        let on_conn = self.unknown_by_conn.remove(&conn_id).unwrap_or(0);
        let unknown = self.of(FI_ADDR_NOTAVAIL).min(on_conn);
        *self.count_mut(position) += unknown;
        self.is_inexact |= unknown > 0;
    }

    pub(super) fn note_closed(&mut self, conn_id: usize) {
        self.unknown_by_conn.remove(&conn_id);
    }

    /// No fewer than there really are.
    #[inline]
    pub(super) fn of(&self, source: fi_addr_t) -> usize {
        (self.by_source.get(index(source))).map_or(0, |&count| count.min(self.total))
    }

    #[inline]
    pub(super) fn is_full(&self, source: fi_addr_t) -> bool {
        self.of(source) >= LIMIT
    }

    #[inline]
    fn count_mut(&mut self, source: fi_addr_t) -> &mut usize {
        if self.by_source.len() <= index(source) {
            self.by_source.resize(index(source) + 1, 0);
        }
        &mut self.by_source[index(source)]
    }
}

/// Positions fit 32 bits, so anything else is an unknown sender.
#[inline]
fn index(source: fi_addr_t) -> usize {
    u32::try_from(source).map_or(0, |position| position as usize + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_has_its_own_limit() {
        let mut counts = Unexpected::default();
        (0..LIMIT).for_each(|_| counts.add(3, 3));
        counts.add(0, 0);
        assert!(counts.is_full(3) && !counts.is_full(0) && !counts.is_full(FI_ADDR_NOTAVAIL));
        counts.remove(Some(0));
        assert!(counts.is_full(3));
        counts.remove(Some(3));
        assert!(!counts.is_full(3));
    }

    #[test]
    fn a_doubt_errs_high_and_ends_with_the_last_message() {
        let mut counts = Unexpected::default();
        counts.add(0, FI_ADDR_NOTAVAIL);
        counts.note_inserted(0, 0);
        counts.add(0, 0);
        counts.add(1, 1);
        counts.remove(Some(0));
        counts.remove(None);
        assert_eq!([0, 1].map(|source| counts.of(source)), [1, 1]);
        counts.remove(Some(0));
        counts.add(2, 2);
        let sources = [FI_ADDR_NOTAVAIL, 0, 1, 2];
        assert_eq!(sources.map(|source| counts.of(source)), [0, 0, 0, 1]);
    }
}
