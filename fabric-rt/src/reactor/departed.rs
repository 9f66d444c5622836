//! Peers whose process has ended.

use super::Reactor;
use super::endpoint::Status;
use crate::base::error::{Error, ErrorKind};
use crate::provider::workarounds::shm::Process;

impl Reactor {
    /// Keeps an orderly close from waiting out its time limit for peers that have ended.
    pub(super) fn sweep_departed(&mut self) {
        let mut departed = Vec::new();
        for (id, endpoint) in &mut self.endpoints {
            if !endpoint.closing || endpoint.status != Status::Open {
                continue;
            }
            for (index, lane) in endpoint.lanes.iter_mut().filter(|(_, lane)| lane.users > 0) {
                // One sweep after it is seen, so that what the peer did complete has been read.
                match lane.process {
                    Process::Ended => departed.push((id, index)),
                    _ => self.sweep_wanted |= lane.process.has_ended(),
                }
            }
        }
        let stuck = self.transfers.iter().filter(|(_, transfer)| {
            departed.contains(&(transfer.endpoint.0, transfer.lane)) && transfer.is_counted
        });
        for id in stuck.map(|(id, _)| id).collect::<Vec<_>>() {
            let cause = "the peer's process has ended";
            self.give_up(id, Error::new(ErrorKind::ConnectionLost, cause));
        }
    }

    /// Whether the peer of a transfer on a closed endpoint can no longer touch its memory.
    pub(super) fn has_peer_let_go(&mut self, transfer: usize) -> bool {
        self.provider.quirks.endpoint_close_lets_go
            || self.transfers.get(transfer).is_some_and(|transfer| {
                let lane = &mut self.endpoints[transfer.endpoint.0].lanes[transfer.lane];
                lane.process.has_ended()
            })
    }
}
