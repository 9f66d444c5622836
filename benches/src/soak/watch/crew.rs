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
use super::report::Record;
use crate::soak::member::{Job, Note};
use crate::soak::plan::{Doors, Plan};

const SERVER: u64 = 0;
const GLANCE: Duration = Duration::from_millis(50);
/// How long after one failure others are gathered, any of which may be its cause.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(super) struct Crew<'a> {
    plan: &'a Plan,
    members: BTreeMap<u64, Member>,
    started: u64,
    replaced: u64,
    /// From a member, with `None` when its output ends.
    notes: mpsc::Receiver<(u64, Option<Note>)>,
    sender: mpsc::Sender<(u64, Option<Note>)>,
    doors: Option<Doors>,
    duties: usize,
    record: Record,
}

/// It is killed on drop.
struct Member {
    child: Child,
    state: State,
    heard: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Working,
    Leaving,
    Killed,
}

impl<'a> Crew<'a> {
    /// Starts the server.
    pub(super) fn start(plan: &'a Plan) -> Result<Self> {
        let (sender, notes) = mpsc::channel();
        let mut crew = Self {
            plan,
            members: BTreeMap::new(),
            started: SERVER,
            replaced: 0,
            notes,
            sender,
            doors: None,
            duties: 0,
            record: Record::default(),
        };
        crew.recruit(0)?;
        crew.wait_until("the server's start", |crew| crew.doors.is_some())?;
        Ok(crew)
    }

    pub(super) fn record(&self) -> &Record {
        &self.record
    }

    pub(super) fn recruit(&mut self, seed: u64) -> Result<()> {
        let (plan, server) = (self.plan.clone(), self.doors);
        let job = serde_json::to_string(&Job { plan, seed, server })?;
        // In a group of its own, so that Ctrl-C reaches only us, and it leaves in good order.
        let mut child = (Command::new(env::current_exe()?).args(["soak-member", &job]))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        let lines = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        let (number, sender) = (self.started, self.sender.clone());
        thread::spawn(move || {
            // A provider may print too.
            let notes = (lines.map_while(Result::ok)).flat_map(|line| serde_json::from_str(&line));
            (notes.map(Some).chain([None])).try_for_each(|note| sender.send((number, note)).ok())
        });
        let (state, heard) = (State::Starting, Instant::now());
        self.members.insert(
            number,
            Member {
                child,
                state,
                heard,
            },
        );
        self.started += 1;
        Ok(())
    }

    pub(super) fn have_all_joined(&self) -> bool {
        (self.members.values()).all(|member| member.state == State::Working)
    }

    /// Kills or dismisses one of the clients that are at work, and starts another. It does nothing while
    /// one is starting, or a busy machine would be left with no traffic.
    pub(super) fn replace(&mut self, choice: usize, seed: u64) -> Result<()> {
        if (self.members.values()).any(|member| member.state == State::Starting) {
            return Ok(());
        }
        let clients = self.members.values_mut().skip(1);
        let mut working: Vec<_> = clients.filter(|c| c.state == State::Working).collect();
        let Some(position) = choice.checked_rem(working.len()) else {
            return Ok(());
        };
        let client = &mut working[position];
        self.replaced += 1;
        if !self.replaced.is_multiple_of(4) {
            client.child.kill()?;
            client.state = State::Killed;
            self.record.killed += 1;
        } else {
            client.dismiss();
        }
        self.recruit(seed)
    }

    /// Returns once the server has finished with every client, the dead ones included.
    pub(super) fn dismiss_clients(&mut self) -> Result<()> {
        let clients = self.members.values_mut().skip(1);
        (clients.filter(|client| client.state != State::Killed)).for_each(Member::dismiss);
        self.wait_until("the clients' leaving", |crew| crew.members.len() == 1)?;
        self.duties = usize::MAX;
        let what = "the server's noticing that its clients are gone";
        self.wait_until(what, |crew| crew.duties == 0)
    }

    pub(super) fn disband(&mut self) -> Result<()> {
        self.members.values_mut().for_each(Member::dismiss);
        self.wait_until("the server's leaving", |crew| crew.members.is_empty())
    }

    pub(super) fn sample(&mut self) -> Result<Gauges> {
        let gauges = Gauges::read(Pid::from_child(&self.members[&SERVER].child));
        if gauges.is_err() {
            self.wait(Instant::now() + LAST_WORDS)?;
        }
        gauges.context("cannot sample the server")
    }

    pub(super) fn wait(&mut self, until: Instant) -> Result<()> {
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            self.attend(left.min(GLANCE))?;
        }
        Ok(())
    }

    pub(super) fn wait_until(&mut self, what: &str, is_done: fn(&Self) -> bool) -> Result<()> {
        // Longer than a member's own limit, since its error says more.
        let (start, limit) = (Instant::now(), self.plan.stall * 3 / 2);
        while !is_done(self) {
            ensure!(
                start.elapsed() < limit,
                "stalled: {what} took over {limit:?}"
            );
            self.attend(GLANCE)?;
        }
        Ok(())
    }

    /// Takes one note, or else sees that nobody has fallen silent.
    fn attend(&mut self, patience: Duration) -> Result<()> {
        let Ok((number, note)) = self.notes.recv_timeout(patience) else {
            let stall = self.plan.stall;
            let mut members = self.members.iter();
            return match members.find(|(_, member)| member.heard.elapsed() > stall) {
                Some((&number, _)) => bail!("stalled: {} is silent for {stall:?}", title(number)),
                None => Ok(()),
            };
        };
        let Err(first) = self.take(number, note) else {
            return Ok(());
        };
        let (end, mut causes) = (Instant::now() + LAST_WORDS, vec![format!("{first:#}")]);
        let left = || end.checked_duration_since(Instant::now());
        while let Some(Ok((number, note))) = left().map(|left| self.notes.recv_timeout(left)) {
            causes.extend(self.take(number, note).err().map(|e| format!("{e:#}")));
        }
        bail!(causes.join("\n  and "))
    }

    fn take(&mut self, number: u64, note: Option<Note>) -> Result<()> {
        let Some(member) = self.members.get_mut(&number) else {
            return Ok(());
        };
        member.heard = Instant::now();
        if let (Some(Note::Joined | Note::Listening(_)), State::Starting) = (&note, member.state) {
            member.state = State::Working;
        }
        match note {
            Some(Note::Joined) => {}
            Some(Note::Listening(doors)) => self.doors = Some(doors),
            Some(Note::Pulse(tally, duties)) => {
                self.record.tally.add(tally);
                if number == SERVER {
                    self.duties = duties;
                }
            }
            Some(Note::Failed(cause)) => {
                member.state = State::Killed;
                bail!("{}: {cause}", title(number));
            }
            None => {
                let mut member = self.members.remove(&number).expect("it was just found");
                self.record.left += u64::from(number != SERVER && member.state == State::Leaving);
                member.bury().with_context(|| title(number))?;
            }
        }
        Ok(())
    }
}

impl Member {
    fn dismiss(&mut self) {
        self.child.stdin = None;
        self.state = State::Leaving;
    }

    /// Waits for its end, which must be the one that was meant.
    fn bury(&mut self) -> Result<()> {
        // Until it is reaped, the files that bear its id can be nobody else's.
        let pid = Pid::from_child(&self.child);
        waitid(
            WaitId::Pid(pid),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        let files = remove_shm_files(pid);
        let status = self.child.wait()?;
        if self.state != State::Killed {
            let has_left = self.state == State::Leaving && status.success();
            ensure!(has_left, "it died ({status})");
            ensure!(files == 0, "it left {files} files in /dev/shm");
        }
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Both fail harmlessly if it was buried.
        let _ = self.child.kill();
        let _ = self.bury();
    }
}

fn title(number: u64) -> String {
    match number {
        SERVER => "the server".into(),
        _ => format!("client {number}"),
    }
}
