//! The check of a collective's header.

use super::call::Call;
use crate::ErrorKind;
use crate::fuzzing::round_trip;

pub(in crate::job) fn call(bytes: &[u8]) {
    if let Some(call) = round_trip(bytes, ErrorKind::InvalidData, Call::decode, |call| {
        call.header().to_vec()
    }) {
        assert!(!call.to_string().contains(char::is_control));
    }
}
