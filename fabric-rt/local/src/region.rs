//! The regions that peers may read and write.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasherDefault, Hasher};

use fabric_sys as sys;

use crate::error::{Error, Result};
use crate::span::Span;

/// A range of a region, as an initiator names it.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) key: u64,
    pub(crate) offset: u64,
}

/// Tells a region from a later one with the same key, so that no transfer goes on from one to the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Serial(u64);

#[derive(Default)]
pub(crate) struct Regions {
    by_key: HashMap<u64, Region, BuildHasherDefault<KeyHasher>>,
    count: u64,
}

struct Region {
    span: Span<'static>,
    access: u64,
    serial: Serial,
}

impl Regions {
    pub(crate) fn insert(&mut self, key: u64, span: Span<'static>, access: u64) -> Result {
        let Entry::Vacant(entry) = self.by_key.entry(key) else {
            return Err(Error(sys::FI_ENOKEY as i32));
        };
        self.count += 1;
        let serial = Serial(self.count);
        entry.insert(Region {
            span,
            access,
            serial,
        });
        Ok(())
    }

    /// From here on nothing touches the region, since each part of a transfer looks it up anew (rule 2).
    pub(crate) fn remove(&mut self, key: u64) {
        self.by_key.remove(&key);
    }

    /// `None` unless the key is known, the range lies within its region, and that gives all of `access`.
    #[inline]
    pub(crate) fn find(&self, target: Target, len: u64, access: u64) -> Option<(Span<'_>, Serial)> {
        let region =
            (self.by_key.get(&target.key)).filter(|region| access & !region.access == 0)?;
        let span = (region.span).get(target.offset.try_into().ok()?, len.try_into().ok()?)?;
        Some((span, region.serial))
    }
}

/// The application chooses the keys, so they need no defence against flooding.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, key: u64) {
        self.0 = (self.0 ^ key)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
