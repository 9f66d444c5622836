//! The checks of what ranks tell each other, and of what launchers tell them.

use std::fmt::Debug;

use super::bootstrap::launch;
pub use super::bootstrap::launch::fuzzing::launch;
use super::bootstrap::rank_info::{self, Contact, Introduction};
use super::collective;
use super::group::{failure_detector, mail};
use super::rma::{epoch, pairing};
use crate::fuzzing::{Input, assert_printable};
use crate::{ErrorKind, Result};

/// Each kind of message is refused, or survives being written again.
pub fn job_messages(bytes: &[u8]) {
    let checks: [fn(&[u8]); 8] = [
        introduction,
        contact,
        collective::fuzzing::call,
        epoch::fuzzing::messages,
        launch::fuzzing::answer,
        mail::fuzzing::frames,
        pairing::fuzzing::notice,
        failure_detector::fuzzing::notices,
    ];
    let mut input = Input(bytes);
    checks[input.small() % checks.len()](input.0);
}

fn introduction(bytes: &[u8]) {
    rank_info_or_failure(bytes, Introduction::decode, Introduction::encode);
}

fn contact(bytes: &[u8]) {
    rank_info_or_failure(bytes, Contact::decode, Contact::encode);
}

fn rank_info_or_failure<T: Debug + PartialEq>(
    bytes: &[u8],
    decode: fn(&[u8]) -> Result<T>,
    encode: fn(&T) -> Vec<u8>,
) {
    let first = decode(bytes).inspect_err(assert_printable);
    let again = first.as_ref().map_or_else(rank_info::failure, encode);
    match (decode(&again), first) {
        (Ok(again), Ok(first)) => assert_eq!(again, first),
        (Err(again), Err(first)) => assert_eq!(again.kind(), first.kind()),
        both => panic!("{both:?}"),
    }
}

/// A round trip for messages that cannot be compared, or hold an error's text, of which a long one is cut.
pub(super) fn reprint<T: Debug>(
    bytes: &[u8],
    decode: impl Fn(&[u8]) -> Result<T>,
    encode: impl Fn(&T) -> Vec<u8>,
) {
    match decode(bytes).inspect_err(assert_printable) {
        Ok(value) => {
            let (first, again) = (format!("{value:?}"), decode(&encode(&value)).unwrap());
            let errors = ["Err(", "Failed(", "Refuse("];
            let is_cut = first.len() > 480 && errors.iter().any(|name| first.starts_with(name));
            assert!(
                is_cut || format!("{again:?}") == first,
                "{first} became {again:?}"
            );
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
    }
}
