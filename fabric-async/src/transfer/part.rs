//! Some layers of some pages.

use std::ops::{Bound, Range, RangeBounds};

use super::invalid;
use crate::Result;

/// Its bytes are counted layer by layer, and within a layer page by page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub(super) first_layer: u32,
    pub(super) layers: u32,
    pub(super) first_page: u32,
    pub(super) pages: u32,
}

impl Part {
    pub(super) fn whole(layers: u32, pages: u32) -> Self {
        Self {
            first_layer: 0,
            layers,
            first_page: 0,
            pages,
        }
    }

    pub(super) fn layer(self, layer: usize) -> Result<Self> {
        let first_layer = self.first_layer + index("layer", layer, self.layers)?;
        Ok(Self {
            first_layer,
            layers: 1,
            ..self
        })
    }

    pub(super) fn slice(self, pages: impl RangeBounds<usize>) -> Result<Self> {
        let count = self.pages as usize;
        let start = match pages.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match pages.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => count,
        };
        if start > end || end > count {
            return Err(invalid(format!(
                "pages {start}..{end} are outside 0..{count}"
            )));
        }
        Ok(Self {
            first_page: self.first_page + start as u32,
            pages: (end - start) as u32,
            ..self
        })
    }

    pub(super) fn layer_range(self) -> Range<u32> {
        self.first_layer..self.first_layer + self.layers
    }

    pub(super) fn page_range(self) -> Range<u32> {
        self.first_page..self.first_page + self.pages
    }

    /// It must be part of something that exists, so that this cannot overflow.
    pub(super) fn byte_len(self, page_size: usize) -> usize {
        self.layers as usize * self.pages as usize * page_size
    }
}

pub(super) fn index(name: &str, index: usize, count: u32) -> Result<u32> {
    let checked = u32::try_from(index).ok().filter(|&index| index < count);
    checked.ok_or_else(|| invalid(format!("{name} {index} is outside 0..{count}")))
}
