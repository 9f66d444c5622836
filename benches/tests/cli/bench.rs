//! The process helpers that only `fabric-bench` needs.

use std::fs;
use std::process::Command;

use rustix::process::Pid;

use crate::process::{BINARY, Program, eventually};

impl Program {
    /// Starts it from a shell, after `setup`.
    pub(crate) fn start_after(setup: &str, args: &str) -> Self {
        let script = format!("{setup} && exec \"$0\" {args}");
        Self::spawn(Command::new("sh").args(["-c", &script, BINARY]))
    }

    /// Starts a `--listen` on loopback and returns its address too.
    pub(crate) fn listen() -> (Self, String) {
        let bench = Self::start("latency --listen 127.0.0.1:0");
        let line = bench.stderr_line();
        let address = line.strip_prefix("listening on ").expect(&line).to_owned();
        (bench, address)
    }

    /// Waits until this many workers are spinning.
    pub(crate) fn workers(&self, count: usize) -> Vec<Pid> {
        // Set-up sleeps or runs in the kernel, so half a second of user time means the loop.
        let spins = |pid: &Pid| {
            let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
            stat.is_ok_and(|stat| stat.split(' ').nth(13).unwrap().parse::<u64>().unwrap() > 50)
        };
        eventually("the workers", || {
            let workers: Vec<_> = self.children().into_iter().filter(spins).collect();
            (workers.len() == count).then_some(workers)
        })
    }
}
