//! What the ranks compare of the element type of a collective.

use std::any::type_name;
use std::cell::Cell;
use std::fmt;
use std::hash::Hasher;

use crate::Result;
use crate::job::wire::Reader;

const NAME_LEN: usize = 16;

/// A type's identity, as far as it means the same in two programs: its size, and its path without the
/// names of crates. Programs that share a module's source have it under different crates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Element {
    digest: u64,
    /// The start of its short name, for errors. Zeros fill the rest.
    name: [u8; NAME_LEN],
}

impl Element {
    pub(super) const LEN: usize = 8 + NAME_LEN;

    pub(super) fn of<T>() -> Self {
        thread_local! {
            /// Reading a name takes a good part of a small collective's time.
            static LAST: Cell<Option<(&'static str, usize, Element)>> = const { Cell::new(None) };
        }
        let (name, size) = (type_name::<T>(), size_of::<T>());
        match LAST.get() {
            Some((last_name, last_size, element)) if (last_name, last_size) == (name, size) => {
                element
            }
            _ => {
                let element = Self::named(name, size);
                LAST.set(Some((name, size, element)));
                element
            }
        }
    }

    fn named(full_name: &str, size: usize) -> Self {
        let mut digest = fnv::FnvHasher::default();
        digest.write(&(size as u64).to_le_bytes());
        let mut name = [0; NAME_LEN];
        let mut room = name.iter_mut();
        let is_punctuation = |symbol| "<>[](),; ".contains(symbol);
        for piece in full_name.split_inclusive(is_punctuation) {
            let (path, punctuation) = piece.split_at(piece.trim_end_matches(is_punctuation).len());
            // These are the same numbers.
            let path = match (path, usize::BITS) {
                ("usize", 64) => "u64",
                ("isize", 64) => "i64",
                _ => path.split_once("::").map_or(path, |(_, rest)| rest),
            };
            digest.write(path.as_bytes());
            digest.write(punctuation.as_bytes());
            let short = path.rsplit(':').next().unwrap_or(path);
            let shown = short.bytes().chain(punctuation.bytes());
            shown.zip(&mut room).for_each(|(byte, to)| *to = byte);
        }
        Self {
            digest: digest.finish(),
            name,
        }
    }

    pub(super) fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.digest.to_le_bytes());
        bytes[8..].copy_from_slice(&self.name);
        bytes
    }

    pub(super) fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let (digest, mut name) = (reader.u64()?, [0; NAME_LEN]);
        name[..8].copy_from_slice(&reader.u64()?.to_le_bytes());
        name[8..].copy_from_slice(&reader.u64()?.to_le_bytes());
        Ok(Self { digest, name })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.split(|&byte| byte == 0).next().unwrap_or(&[]);
        let more = if name.len() == NAME_LEN { "…" } else { "" };
        write!(f, "{}{more}", name.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_a_name_counts_but_the_crates() {
        let named = |name| Element::named(name, 8);
        let ours = named("[server::shared::Pair<server::Cell>; 2]");
        assert_eq!(ours, named("[worker::shared::Pair<worker::Cell>; 2]"));
        assert_eq!(ours.to_string(), "[Pair<Cell>; 2]");
        for other in [
            "[server::private::Pair<server::Cell>; 2]",
            "[server::shared::Pair<server::Cent>; 2]",
            "[server::shared::Pair<server::Cell>; 4]",
        ] {
            assert_ne!(ours, named(other), "{other}");
        }
        assert_ne!(named("a::Cell"), Element::named("a::Cell", 4));
        assert_eq!(
            named("a::AVeryLongNameIndeed").to_string(),
            "AVeryLongNameInd…"
        );
    }
}
