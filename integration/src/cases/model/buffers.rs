//! Buffers whose release can be seen. Their memory outlives it, so an early one is harmless.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};

/// Every buffer of a script, by its address.
#[derive(Clone, Default)]
pub(super) struct Buffers(Arc<Mutex<BTreeMap<usize, Arc<Watch>>>>);

pub(super) struct Watch {
    /// The byte before the buffer, which shares its allocation.
    keeper: Bytes,
    end: usize,
}

impl Buffers {
    pub(super) fn make(&self, contents: &[u8]) -> (BytesMut, Arc<Watch>) {
        let mut keeper = BytesMut::zeroed(1 + contents.len());
        let mut buffer = keeper.split_off(1);
        buffer.copy_from_slice(contents);
        let (keeper, start) = (keeper.freeze(), buffer.as_ptr().addr());
        let end = start + contents.len();
        let watch = Arc::new(Watch { keeper, end });
        let mut all = self.0.lock().expect("no holder panics");
        all.insert(start, Arc::clone(&watch));
        (buffer, watch)
    }

    pub(super) fn is_released(&self, range: &Range<usize>) -> bool {
        let all = self.0.lock().expect("no holder panics");
        let before = all.range(..=range.start).next_back();
        before.is_some_and(|(_, watch)| range.start < watch.end && watch.is_released())
    }
}

impl Watch {
    pub(super) fn is_released(&self) -> bool {
        self.keeper.is_unique()
    }
}
