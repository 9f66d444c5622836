//! A carrier for tests and fuzzing, which hands each frame to a closure.

use super::Header;
use super::carrier::Carrier;
use crate::Result;

struct Recorder<F> {
    held: Vec<u8>,
    /// The numbered frames that are unacknowledged, if it is to keep them.
    kept: Option<Vec<(u32, Vec<u8>)>>,
    record: F,
}

pub(crate) fn recorder(
    keeps_frames: bool,
    record: impl FnMut(Vec<u8>) + Send + 'static,
) -> Box<dyn Carrier> {
    let (held, kept) = (Vec::new(), keeps_frames.then(Vec::new));
    Box::new(Recorder { held, kept, record })
}

impl<F: FnMut(Vec<u8>) + Send> Carrier for Recorder<F> {
    fn has_tunnel(&self) -> bool {
        self.kept.is_none()
    }

    fn hold(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
    }

    fn send_held(&mut self, header: &Header) -> Result<()> {
        let payload = std::mem::take(&mut self.held);
        self.send_bare(header, &payload)
    }

    fn send_bare(&mut self, header: &Header, payload: &[u8]) -> Result<()> {
        let frame = [&header.encode(), payload].concat();
        if let (Some(kept), true) = (&mut self.kept, header.kind.is_numbered()) {
            kept.push((header.sequence, frame.clone()));
        }
        (self.record)(frame);
        Ok(())
    }

    fn keeps_frames(&self) -> bool {
        self.kept.is_some()
    }

    fn acknowledge(&mut self, received: u32) {
        if let Some(kept) = &mut self.kept {
            kept.retain(|(sequence, _)| *sequence >= received);
        }
    }

    fn retransmit(&mut self) -> Result<()> {
        for (_, frame) in self.kept.iter().flatten() {
            (self.record)(frame.clone());
        }
        Ok(())
    }

    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }
}
