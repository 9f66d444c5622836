//! The check of rank 0's answer.

use super::{OPENING, decode_answer, encode_answer};
use crate::fuzzing::Input;
use crate::job::fuzzing::reprint;

pub(crate) fn answer(bytes: &[u8]) {
    let mut input = Input(bytes);
    let size = input.large();
    let encode = |answer: &_| {
        let frame = encode_answer(answer);
        OPENING.read(&frame).unwrap().bytes().unwrap().to_vec()
    };
    reprint(input.0, |body| decode_answer(body, size), encode);
}
