//! A carrier for tests and fuzzing, which hands each frame to a closure.

use super::{Carrier, Header};
use crate::Result;

struct Recorder<F> {
    held: Vec<u8>,
    record: F,
}

pub(in crate::net::pipe) fn recorder(
    record: impl FnMut(Vec<u8>) + Send + 'static,
) -> Box<dyn Carrier> {
    let held = Vec::new();
    Box::new(Recorder { held, record })
}

impl<F: FnMut(Vec<u8>) + Send> Carrier for Recorder<F> {
    fn hold(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
    }

    fn send_held(&mut self, header: &Header) -> Result<()> {
        let payload = std::mem::take(&mut self.held);
        self.send_bare(header, &payload)
    }

    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        (self.record)([&header.encode(), payload].concat());
        Ok(())
    }

    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }
}
