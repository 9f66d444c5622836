//! Notices that the process of a peer on this host has ended.
//!
//! shm never completes a transfer to such a peer, and closing the endpoint does not take the buffer from
//! one that lives. So its end is the only proof that it has let go (rule 2).

use std::fs;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use super::Reactor;
use super::endpoint::Status;
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind};

/// What is known of a peer's process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Process {
    Unknown,
    Running(Pid),
    Ended,
}

impl Process {
    /// An endpoint is named after its process, but that id may be one of another namespace.
    pub(super) fn of_shm_peer(address: &Address) -> Self {
        let identify = || {
            let file = super::shm::file_of(address);
            let (id, _) = file.file_name()?.to_str()?.split_once(':')?;
            let pid = Pid::from_raw(id.parse().ok().filter(|&id| id > 0)?)?;
            let maps = fs::read(format!("/proc/{id}/maps")).ok()?;
            let (maps, file) = (String::from_utf8_lossy(&maps), file.to_str()?);
            let has_it_open = maps.lines().any(|line| line.ends_with(file));
            (has_it_open && !has_ended(pid)).then_some(pid)
        };
        identify().map_or(Self::Unknown, Self::Running)
    }

    /// An id that has been given out again only delays the answer.
    pub(super) fn has_ended(&mut self) -> bool {
        if matches!(*self, Self::Running(pid) if has_ended(pid)) {
            *self = Self::Ended;
        }
        *self == Self::Ended
    }
}

/// Whether every thread is gone, which the state in `/proc` does not tell.
fn has_ended(pid: Pid) -> bool {
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => {
            let process = &mut [PollFd::new(&process, PollFlags::IN)];
            poll(process, Some(&Timespec::default())) == Ok(1)
        }
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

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
