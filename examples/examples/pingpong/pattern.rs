//! The bytes that `-c` sends and expects.

use anyhow::{Result, ensure};

const SYMBOLS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// The messages of one direction. Each runs through the symbols, starting seven later than the last.
#[derive(Default)]
pub(crate) struct Pattern {
    start: usize,
}

impl Pattern {
    pub(crate) fn fill(&mut self, message: &mut [u8]) {
        let period = self.next_period();
        for chunk in message.chunks_mut(period.len()) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    pub(crate) fn check(&mut self, message: &[u8]) -> Result<()> {
        let period = self.next_period();
        let mut chunks = message.chunks(period.len());
        let is_intact = chunks.all(|chunk| period.starts_with(chunk));
        ensure!(
            is_intact,
            "a message has wrong bytes; did the peer get -c too?"
        );
        Ok(())
    }

    fn next_period(&mut self) -> Vec<u8> {
        let (before, after) = SYMBOLS.split_at(self.start);
        self.start = (self.start + 7) % SYMBOLS.len();
        [after, before].concat()
    }
}
