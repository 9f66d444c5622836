//! What every target does around its check: it bounds the memory that an input may cost.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// An input may cost this much, and so much more for each of its bytes, whatever lengths it claims.
const BASE_COST: isize = 512 << 10;
const COST_PER_BYTE: isize = 512;

thread_local! {
    /// What this thread has allocated and not freed since its check began, and the most that has been.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: as the caller promised.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as the caller promised.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn count(bytes: isize) {
    let (held, peak) = HELD.get();
    let held = held.saturating_add(bytes);
    HELD.set((held, peak.max(held)));
}

pub fn run(check: fn(&[u8]), input: &[u8]) {
    HELD.set((0, 0));
    check(input);
    let ((_, peak), len) = (HELD.get(), input.len().cast_signed());
    assert!(
        peak <= BASE_COST + COST_PER_BYTE * len,
        "{len} bytes of input cost {peak}"
    );
}

#[macro_export]
macro_rules! target {
    ($check:path) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::run($check, input));
    };
}
