//! The server's and the clients' processes.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::gauges::{Gauges, remove_shm_files};
use super::report::Totals;
use crate::config::{Config, ServerAddrs};
use crate::worker::{Event, WorkerArgs};

const SERVER: u64 = 0;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long after one failure others are gathered, any of which may be its cause.
const FAILURE_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Workers<'a> {
    config: &'a Config,
    by_number: BTreeMap<u64, Worker>,
    started: u64,
    replaced: u64,
    /// From a worker, with `None` when its output ends.
    events: mpsc::Receiver<(u64, Option<Event>)>,
    sender: mpsc::Sender<(u64, Option<Event>)>,
    addrs: Option<ServerAddrs>,
    active_tasks: usize,
    totals: Totals,
}

/// It is killed on drop.
struct Worker {
    child: Child,
    state: State,
    last_event: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Running,
    Stopping,
    Killed,
}

impl<'a> Workers<'a> {
    /// Starts the server.
    pub(super) fn start(config: &'a Config) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut workers = Self {
            config,
            by_number: BTreeMap::new(),
            started: SERVER,
            replaced: 0,
            events,
            sender,
            addrs: None,
            active_tasks: 0,
            totals: Totals::default(),
        };
        workers.spawn(0)?;
        workers.wait_until("the server's start", |workers| workers.addrs.is_some())?;
        Ok(workers)
    }

    pub(super) fn totals(&self) -> &Totals {
        &self.totals
    }

    pub(super) fn spawn(&mut self, seed: u64) -> Result<()> {
        let (config, server) = (self.config.clone(), self.addrs);
        let args = serde_json::to_string(&WorkerArgs {
            config,
            seed,
            server,
        })?;
        // In a group of its own, so that Ctrl-C reaches only us, and the worker exits cleanly.
        let mut child = (Command::new(env::current_exe()?).args(["--worker", &args]))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        let lines = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        let (number, sender) = (self.started, self.sender.clone());
        thread::spawn(move || {
            // A provider may print too.
            let events = (lines.map_while(Result::ok)).flat_map(|line| serde_json::from_str(&line));
            (events.map(Some).chain([None])).try_for_each(|event| sender.send((number, event)).ok())
        });
        let (state, last_event) = (State::Starting, Instant::now());
        self.by_number.insert(
            number,
            Worker {
                child,
                state,
                last_event,
            },
        );
        self.started += 1;
        Ok(())
    }

    pub(super) fn have_all_joined(&self) -> bool {
        (self.by_number.values()).all(|worker| worker.state == State::Running)
    }

    /// Kills or stops one of the running clients, and starts another. It does nothing while
    /// one is starting, or a busy machine would be left with no traffic.
    pub(super) fn replace(&mut self, choice: usize, seed: u64) -> Result<()> {
        if (self.by_number.values()).any(|worker| worker.state == State::Starting) {
            return Ok(());
        }
        let clients = self.by_number.values_mut().skip(1);
        let mut running: Vec<_> = clients.filter(|c| c.state == State::Running).collect();
        let Some(position) = choice.checked_rem(running.len()) else {
            return Ok(());
        };
        let client = &mut running[position];
        self.replaced += 1;
        if !self.replaced.is_multiple_of(4) {
            client.child.kill()?;
            client.state = State::Killed;
            self.totals.killed += 1;
        } else {
            client.stop();
        }
        self.spawn(seed)
    }

    /// Returns once the server has finished with every client, the dead ones included.
    pub(super) fn stop_clients(&mut self) -> Result<()> {
        let clients = self.by_number.values_mut().skip(1);
        (clients.filter(|client| client.state != State::Killed)).for_each(Worker::stop);
        self.wait_until("the clients' exit", |workers| workers.by_number.len() == 1)?;
        self.active_tasks = usize::MAX;
        let what = "the server's cleanup after its clients";
        self.wait_until(what, |workers| workers.active_tasks == 0)
    }

    pub(super) fn stop_all(&mut self) -> Result<()> {
        self.by_number.values_mut().for_each(Worker::stop);
        self.wait_until("the server's exit", |workers| workers.by_number.is_empty())
    }

    pub(super) fn sample(&mut self) -> Result<Gauges> {
        let gauges = Gauges::read(Pid::from_child(&self.by_number[&SERVER].child));
        if gauges.is_err() {
            self.wait(Instant::now() + FAILURE_GRACE)?;
        }
        gauges.context("cannot sample the server")
    }

    pub(super) fn wait(&mut self, until: Instant) -> Result<()> {
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            self.poll(left.min(POLL_INTERVAL))?;
        }
        Ok(())
    }

    pub(super) fn wait_until(&mut self, what: &str, is_done: fn(&Self) -> bool) -> Result<()> {
        // Longer than a worker's own limit, since its error says more.
        let (start, limit) = (Instant::now(), self.config.stall * 3 / 2);
        while !is_done(self) {
            ensure!(
                start.elapsed() < limit,
                "stalled: {what} took over {limit:?}"
            );
            self.poll(POLL_INTERVAL)?;
        }
        Ok(())
    }

    /// Handles one event, or else checks that no heartbeat is overdue.
    fn poll(&mut self, timeout: Duration) -> Result<()> {
        let Ok((number, event)) = self.events.recv_timeout(timeout) else {
            let stall = self.config.stall;
            let mut by_number = self.by_number.iter();
            return match by_number.find(|(_, worker)| worker.last_event.elapsed() > stall) {
                Some((&number, _)) => bail!("stalled: {} is silent for {stall:?}", label(number)),
                None => Ok(()),
            };
        };
        let Err(first) = self.handle(number, event) else {
            return Ok(());
        };
        let (end, mut causes) = (Instant::now() + FAILURE_GRACE, vec![format!("{first:#}")]);
        let left = || end.checked_duration_since(Instant::now());
        while let Some(Ok((number, event))) = left().map(|left| self.events.recv_timeout(left)) {
            causes.extend(self.handle(number, event).err().map(|e| format!("{e:#}")));
        }
        bail!(causes.join("\n  and "))
    }

    fn handle(&mut self, number: u64, event: Option<Event>) -> Result<()> {
        let Some(worker) = self.by_number.get_mut(&number) else {
            return Ok(());
        };
        worker.last_event = Instant::now();
        if let (Some(Event::Joined | Event::Listening(_)), State::Starting) = (&event, worker.state)
        {
            worker.state = State::Running;
        }
        match event {
            Some(Event::Joined) => {}
            Some(Event::Listening(addrs)) => self.addrs = Some(addrs),
            Some(Event::Heartbeat(counters, active_tasks)) => {
                self.totals.counters.add(counters);
                if number == SERVER {
                    self.active_tasks = active_tasks;
                }
            }
            Some(Event::Failed(cause)) => {
                worker.state = State::Killed;
                bail!("{}: {cause}", label(number));
            }
            None => {
                let mut worker = self.by_number.remove(&number).expect("it was just found");
                self.totals.left += u64::from(number != SERVER && worker.state == State::Stopping);
                worker.reap().with_context(|| label(number))?;
            }
        }
        Ok(())
    }
}

impl Worker {
    fn stop(&mut self) {
        self.child.stdin = None;
        self.state = State::Stopping;
    }

    /// Waits for its exit, and fails if that was not asked for or not clean.
    fn reap(&mut self) -> Result<()> {
        // Until it is reaped, the files that bear its id can be nobody else's.
        let pid = Pid::from_child(&self.child);
        waitid(
            WaitId::Pid(pid),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        let files = remove_shm_files(pid);
        let status = self.child.wait()?;
        if self.state != State::Killed {
            let is_clean = self.state == State::Stopping && status.success();
            ensure!(is_clean, "it died ({status})");
            ensure!(files == 0, "it left {files} files in /dev/shm");
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail harmlessly if it was reaped.
        let _ = self.child.kill();
        let _ = self.reap();
    }
}

fn label(number: u64) -> String {
    match number {
        SERVER => "the server".into(),
        _ => format!("client {number}"),
    }
}
