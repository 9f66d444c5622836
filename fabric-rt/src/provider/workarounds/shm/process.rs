//! Notices that the process of a peer on this host has ended.
//!
//! shm never completes a transfer to such a peer, and closing the endpoint does not take the buffer from
//! one that lives. So its end is the only proof that it has let go (rule 2).

use std::fs;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use crate::base::address::Address;

/// What is known of a peer's process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Process {
    Unknown,
    Running(Pid),
    Ended,
}

impl Process {
    /// An endpoint is named after its process, but that id may be one of another namespace.
    pub(crate) fn of_shm_peer(address: &Address) -> Self {
        let identify = || {
            let file = super::file_of(address);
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
    pub(crate) fn has_ended(&mut self) -> bool {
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
