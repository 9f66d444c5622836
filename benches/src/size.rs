//! Sizes as people write them.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

/// A comma-separated list of sizes and of ranges, which stand for the powers of two within them.
#[derive(Clone, Debug)]
pub(crate) struct Sizes(Vec<usize>);

impl Sizes {
    pub(crate) fn as_slice(&self) -> &[usize] {
        &self.0
    }
}

impl FromStr for Sizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut sizes = Vec::new();
        for item in text.split(',') {
            let separators = ["..=", "..", "-", ":"];
            let ends = separators.iter().find_map(|&mark| item.split_once(mark));
            match ends.filter(|(low, _)| !low.is_empty()) {
                None => sizes.push(parse(item)?),
                Some((low, high)) => {
                    let range = parse(low)?..=parse(high)?;
                    ensure!(!range.is_empty(), "the range `{item}` runs backwards");
                    let powers = (0..usize::BITS).map(|bit| 1 << bit);
                    let before = sizes.len();
                    sizes.extend(powers.filter(|size| range.contains(size)));
                    ensure!(sizes.len() > before, "`{item}` holds no power of two");
                }
            }
        }
        Ok(Self(sizes))
    }
}

/// Writes a size in the largest unit that divides it.
pub(crate) fn format(size: usize) -> String {
    [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| size.trailing_zeros() >= shift)
        .map_or_else(
            || format!("{size} B"),
            |(shift, unit)| format!("{} {unit}", size >> shift),
        )
}

fn parse(text: &str) -> Result<usize> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &text[..text.len() - unit.len()];
    let scale: usize = match (digits, unit.trim().to_ascii_lowercase().as_str()) {
        ("", _) => bail!("expected a size such as 64, 4k or 1MiB, found `{text}`"),
        (_, "" | "b") => 1,
        (_, "k" | "kb" | "kib") => 1 << 10,
        (_, "m" | "mb" | "mib") => 1 << 20,
        (_, "g" | "gb" | "gib") => 1 << 30,
        _ => bail!("expected a whole number of B, KiB, MiB or GiB, found `{text}`"),
    };
    let size = digits.parse().ok().and_then(|n| scale.checked_mul(n));
    let size = size.with_context(|| format!("`{text}` is too large"))?;
    ensure!(size > 0, "a size is at least one byte");
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Vec<usize> {
        text.parse::<Sizes>().unwrap().0
    }

    #[test]
    fn units_are_binary_in_any_spelling() {
        assert_eq!(sizes("64,100B"), [64, 100]);
        assert_eq!(sizes("4k,4K,4kB, 4 KiB "), [4096; 4]);
        assert_eq!(sizes("1MiB,3m,1G"), [1 << 20, 3 << 20, 1 << 30]);
    }

    #[test]
    fn a_range_is_the_powers_of_two_within_it() {
        for range in ["512..2k", "512..=2k", "512-2k", "512:2k", "300..4000"] {
            assert_eq!(sizes(range), [512, 1024, 2048], "{range}");
        }
        assert_eq!(sizes("1..2,5,8..8"), [1, 2, 5, 8]);
    }

    #[test]
    fn bad_sizes_say_what_is_wrong() {
        for (text, reason) in [
            ("", "expected a size"),
            ("k", "expected a size"),
            ("-4", "found `-4`"),
            ("64..", "expected a size"),
            ("1.5k", "whole number"),
            ("4é", "whole number"),
            ("0", "at least one byte"),
            ("4k..64", "backwards"),
            ("5..7", "no power of two"),
            ("99999999999999999999", "too large"),
            ("99999999999G", "too large"),
        ] {
            let error = text.parse::<Sizes>().unwrap_err().to_string();
            assert!(error.contains(reason), "{text}: {error}");
        }
    }

    #[test]
    fn formatting_never_rounds() {
        let texts = [64, 1536, 4096, 3 << 20, 1 << 30].map(format);
        assert_eq!(texts, ["64 B", "1536 B", "4 KiB", "3 MiB", "1 GiB"]);
    }
}
