//! Where each layer of each page lies in a pool's memory.

use crate::Result;
use crate::transfer::invalid;

const MAX_PAGES: usize = 1 << 26;
const MAX_LAYERS: usize = 1 << 16;

/// No two pieces overlap, and all lie within `len` bytes. The soundness of `Pages` rests on that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) page_size: usize,
    pub(super) pages: u32,
    pub(super) layers: u32,
    page_stride: usize,
    layer_stride: usize,
    pub(super) len: usize,
}

impl Layout {
    pub(super) fn new(
        page_size: usize,
        pages: usize,
        layers: usize,
        strides: Option<(usize, usize)>,
    ) -> Result<Self> {
        if page_size == 0
            || !(1..=MAX_PAGES).contains(&pages)
            || !(1..=MAX_LAYERS).contains(&layers)
        {
            return Err(invalid(format!(
                "a pool has 1 to {MAX_PAGES} pages of 1 to {MAX_LAYERS} layers that are not empty, and not {pages} pages \
                 of {layers} layers of {page_size} bytes"
            )));
        }
        let (page_stride, layer_stride) =
            strides.unwrap_or((page_size, page_size.saturating_mul(pages)));
        // Repeats a piece of `len` bytes, and gives the length of the whole unless the copies overlap.
        let repeat = |len: usize, (count, stride): (usize, usize)| {
            (count == 1 || stride >= len)
                .then(|| stride.saturating_mul(count - 1).saturating_add(len))
        };
        let (by_page, by_layer) = ((pages, page_stride), (layers, layer_stride));
        let nest = |inner, outer| repeat(repeat(page_size, inner)?, outer);
        match nest(by_page, by_layer).or(nest(by_layer, by_page)) {
            None => Err(invalid(format!(
                "pages of {page_size} bytes overlap with strides of {page_stride} for a page and {layer_stride} for a layer"
            ))),
            Some(len) if isize::try_from(len).is_err() => {
                Err(invalid("the pool is larger than the address space"))
            }
            Some(len) => Ok(Self {
                page_size,
                pages: pages as u32,
                layers: layers as u32,
                page_stride,
                layer_stride,
                len,
            }),
        }
    }

    pub(super) fn offset(&self, layer: u32, page: u32) -> usize {
        layer as usize * self.layer_stride + page as usize * self.page_stride
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_is_accepted_neither_overlaps_nor_overruns(
            size in 1..4usize, pages in 1..4usize, layers in 1..4usize, strides in prop::option::of((0..12usize, 0..12usize))
        ) {
            let Ok(layout) = Layout::new(size, pages, layers, strides) else {
                prop_assert!(strides.is_some());
                return Ok(());
            };
            let mut is_used = vec![false; layout.len];
            for (layer, page) in (0..layout.layers).flat_map(|layer| (0..layout.pages).map(move |page| (layer, page))) {
                for is_used in &mut is_used[layout.offset(layer, page)..][..size] {
                    prop_assert!(!std::mem::replace(is_used, true));
                }
            }
        }
    }
}
