//! The check of what neighbours in the failure detector say.

use super::notice::{Hello, Notice};
use crate::ErrorKind;
use crate::fuzzing::round_trip;
use crate::job::fuzzing::reprint;

pub(crate) fn notices(bytes: &[u8]) {
    round_trip(bytes, ErrorKind::InvalidData, Hello::decode, |hello| {
        hello.encode()
    });
    reprint(bytes, Notice::decode, |notice| {
        let mut stream = Vec::new();
        notice.encode(&mut stream);
        let body = stream.split_off(2);
        assert_eq!(stream, (body.len() as u16).to_le_bytes());
        body
    });
}
