//! Starts a worker and sees that it ends.
//!
//! The watching is done from outside, so that no path pays for a check in its loop or a second
//! thread, and a worker that is stuck inside a provider is ended too.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::case::{Role, name};
use crate::control::{Control, PeerGone};
use crate::worker::{Job, Outcome, Report};

/// How long a worker has to act on SIGTERM, which lets shm remove its file.
const GRACE: Duration = Duration::from_secs(2);
/// How long a worker whose peer has failed may take to give a reason of its own.
const LAST_WORDS: Duration = Duration::from_millis(300);

enum Event {
    WorkerExited,
    PeerFailed,
}

/// Runs `job` and trades outcomes with the `peer` coordinator. Returns our report, then theirs.
pub(crate) fn supervise(
    job: &Job,
    control: TcpStream,
    peer: &Control,
    timeout: Duration,
) -> Result<(Report, Report)> {
    let patience = timeout.saturating_add(2 * GRACE);
    peer.stream().set_read_timeout(Some(patience))?;
    let mut child = Command::new(env::current_exe()?)
        .args(["worker", &serde_json::to_string(job)?])
        .stdin(OwnedFd::from(control))
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start a worker process")?;
    let stdout = child.stdout.take().expect("stdout is piped");

    let (events, event) = mpsc::channel();
    let (ours, theirs) = thread::scope(|scope| {
        let output = scope.spawn(|| {
            let output = io::read_to_string(stdout);
            let _ = events.send(Event::WorkerExited);
            output.unwrap_or_default()
        });
        let theirs = scope.spawn(|| {
            let outcome = peer.recv();
            if !matches!(outcome, Ok(Outcome::Done(_))) {
                let _ = events.send(Event::PeerFailed);
            }
            outcome
        });

        let verdict = match event.recv_timeout(timeout) {
            Ok(Event::WorkerExited) => None,
            Ok(Event::PeerFailed) => event
                .recv_timeout(LAST_WORDS)
                .is_err()
                .then_some(Outcome::Abandoned),
            Err(_) => Some(Outcome::Failed(format!(
                "not finished after {timeout:?}; give it less work, or raise --timeout if the command has that"
            ))),
        };
        if verdict.is_some() {
            terminate(&mut child, &event);
        }
        let status = child.wait();
        let output = output.join().expect("reading does not panic");
        // A provider may have printed something first.
        let reported = serde_json::from_str(output.lines().last().unwrap_or_default());
        let ours = reported.ok().or(verdict).unwrap_or_else(|| {
            let cause = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            Outcome::Failed(format!("the process died ({cause})"))
        });
        // If this fails, so does the receive.
        let _ = peer.send(&ours);
        (ours, theirs.join().expect("receiving does not panic"))
    });
    conclude(job.role, ours, theirs?)
}

fn terminate(child: &mut Child, events: &mpsc::Receiver<Event>) {
    // The child has not been waited for, so its id is still its own and signalling cannot fail.
    let _ = kill_process(Pid::from_child(child), Signal::TERM);
    while let Ok(Event::PeerFailed) = events.recv_timeout(GRACE) {}
    let _ = child.kill();
}

fn conclude(role: Role, ours: Outcome, theirs: Outcome) -> Result<(Report, Report)> {
    use Outcome::{Done, Failed};
    let (we, they) = match role {
        Role::Initiator => (name(role), name(Role::Target)),
        Role::Target => (name(role), name(Role::Initiator)),
    };
    match (ours, theirs) {
        (Done(ours), Done(theirs)) => Ok((ours, theirs)),
        (Failed(ours), Failed(theirs)) if ours == theirs => bail!(ours),
        (Failed(ours), Failed(theirs)) => bail!("{we}: {ours}; {they}: {theirs}"),
        (Failed(ours), _) => bail!("{we}: {ours}"),
        (_, Failed(theirs)) => bail!("{they}: {theirs}"),
        _ => bail!(PeerGone),
    }
}
