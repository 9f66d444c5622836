//! The check of the handshake's messages.

use super::wire::{self, MOST_OFFERS, PREAMBLE_LEN, Step};
use crate::ErrorKind;
use crate::fuzzing::assert_printable;
use crate::net::proto::{Header, Terms};

/// A message is refused, or is within every limit and survives being written again.
pub fn handshake(bytes: &[u8]) {
    let preamble = &bytes[..bytes.len().min(PREAMBLE_LEN)];
    let checked = wire::check_preamble(preamble).inspect_err(assert_printable);
    assert_eq!(checked.is_ok(), preamble == wire::preamble());

    let step = match Step::decode(bytes).inspect_err(assert_printable) {
        Ok(step) => step,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::InvalidData),
    };
    let again = Step::decode(&step.encode()[2..]).unwrap();
    let terms = match &step {
        Step::Hello { offers, socket, .. } => {
            assert!(offers.len() <= MOST_OFFERS);
            *socket
        }
        Step::Propose { terms, .. } | Step::Ready { terms, .. } | Step::Stay(terms) => Some(*terms),
        Step::Go | Step::Confirm => None,
        Step::Decline(reason) | Step::Refuse(reason) => {
            assert!(!reason.contains(char::is_control));
            // A long one is cut.
            return assert!(again == step || reason.len() > 2048);
        }
    };
    assert_eq!(again, step);
    if let Some(terms) = terms {
        assert!(Terms::WINDOWS.contains(&terms.window));
        assert!(Terms::KEEP_ALIVES.contains(&terms.keep_alive));
        assert!(terms.frame_size as usize > Header::PADDED_LEN);
    }
}
