//! The checks of an epoch's signal and of its protocol's terms.

use super::{Protocol, signal};

pub(crate) fn messages(bytes: &[u8]) {
    if let Some((mailbox, count)) = signal::decode(bytes) {
        assert_eq!([mailbox, count].map(u64::to_le_bytes).concat(), bytes);
    }
    let terms = bytes.as_chunks().0.first_chunk();
    if let Some(protocol) = terms.and_then(|terms| Protocol::decode(terms.map(u64::from_le_bytes)))
    {
        assert_eq!(Protocol::decode(protocol.encode()), Some(protocol));
    }
}
