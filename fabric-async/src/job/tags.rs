//! How the tags of a group's endpoint are shared out. Only 48 bits are used, since cxi has no more.
//!
//! | Bit 47 | Bits 44 to 46 | Bits 0 to 43 |
//! |---|---|---|
//! | 0 | The user's | The user's |
//! | 1 | A [`Protocol`] | That protocol's |

/// Set in every tag of the library's.
pub(super) const LIBRARY_BIT: u64 = 1 << 47;

/// The bits that a protocol may use as it likes.
pub(super) const PROTOCOL_BITS: u32 = 44;

/// An owner of tags. There is room for eight.
#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    Collective = 0,
    Mail = 1,
    Pairing = 2,
    Epoch = 3,
    Rendezvous = 4,
}

impl Protocol {
    /// The protocol's tag that ends in the low [`PROTOCOL_BITS`] of `bits`.
    #[inline]
    pub(super) fn tag(self, bits: u64) -> u64 {
        LIBRARY_BIT | (self as u64) << PROTOCOL_BITS | bits & ((1 << PROTOCOL_BITS) - 1)
    }
}
