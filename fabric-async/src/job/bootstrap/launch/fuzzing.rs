//! The check of what a launcher says.

use std::cell::RefCell;
use std::collections::HashMap;

use super::environment::Launch;
pub(crate) use super::rendezvous::fuzzing::answer;
use crate::ErrorKind;
use crate::fuzzing::{Input, assert_printable};

/// A launcher's replies over PMI, or its variables, are understood or refused with a clear error.
pub fn launch(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.small() % 2 {
        0 => super::pmi::fuzzing::replies(input),
        _ => variables(input),
    }
}

/// Each variable takes its value from the input when it is first looked up.
fn variables(input: Input<'_>) {
    let state = RefCell::new((input, HashMap::<String, String>::new()));
    let lookup = |name: &str| {
        let (input, values) = &mut *state.borrow_mut();
        let draw = || String::from_utf8_lossy(input.bytes()).into_owned();
        Some(values.entry(name.into()).or_insert_with(draw).clone())
    };
    match Launch::detect(&lookup).inspect_err(assert_printable) {
        Ok(launch) => {
            // Spaces do not matter, and an empty variable is as good as none.
            let padded = |name: &str| {
                let value = lookup(name).filter(|value| !value.is_empty());
                value.map(|value| format!(" {value}\n"))
            };
            assert_eq!(Launch::detect(&padded).unwrap(), launch);
            assert!(!matches!(launch, Launch::Rendezvous { size: 1, .. }));
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput),
    }
}
