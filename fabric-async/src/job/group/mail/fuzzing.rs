//! The check of the frames that carry ranks' messages.

use super::frame::Header;
use super::link::{Limits, Link};
use crate::ErrorKind;
use crate::fuzzing::{Input, round_trip};
use crate::job::wire::Reader;

/// Any frames are read or refused, and a link has only so much to answer.
pub(crate) fn frames(bytes: &[u8]) {
    let (mut input, mut link) = (Input(bytes), Link::new(0, Limits::of_group(2)));
    let wakers = &mut Vec::new();
    link.inbound.post(0, 0, 64, wakers);
    link.outbound.push(0, vec![0; 1 << 16]);
    while !input.0.is_empty() {
        let actions = std::iter::from_fn(|| link.next_action(wakers));
        assert!(actions.take(100).count() < 100);
        let frame = input.bytes();
        let encode = |header: &Header| {
            let mut bytes = Vec::new();
            header.put(&mut bytes);
            bytes
        };
        let decode = |bytes: &[u8]| Header::read(&mut Reader(bytes));
        let Some(header) = round_trip(frame, ErrorKind::InvalidData, decode, encode) else {
            return;
        };
        if let Err(error) = link.on_frame(header, &frame[Header::LEN..], wakers) {
            return assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    }
}
