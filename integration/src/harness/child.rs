//! A second process: the same binary, playing a role.

use std::env;
use std::ffi::OsString;
use std::process::{ExitCode, ExitStatus, Stdio};

use anyhow::{Context, ensure};
use futures::future::LocalBoxFuture;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdout, Command};

use super::{Outcome, Row, Suite};
use crate::cases;

const ROLE_VARIABLE: &str = "FABRIC_TEST_ROLE";

/// What a second process does. It talks to its case in lines, on standard input and output.
pub(crate) struct Role {
    pub(crate) name: &'static str,
    pub(crate) play: fn(Row) -> LocalBoxFuture<'static, Outcome>,
}

/// Lists a module's roles, each an `async fn(Row) -> Outcome` with a name that is unique in the crate.
macro_rules! roles {
    ($($role:ident),* $(,)?) => {
        pub(super) const ROLES: &[$crate::harness::Role] = &[$($crate::harness::Role {
            name: stringify!($role),
            play: |row| Box::pin($role(row)),
        }),*];
    };
}

pub(crate) use roles;

/// A running role. It is killed when this is dropped, or when the case's thread ends.
pub(crate) struct Child {
    process: tokio::process::Child,
    pid: Pid,
    is_on_shm: bool,
    output: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub(crate) fn start(row: Row, role: &str) -> anyhow::Result<Self> {
        Self::launch(row, role, &[])
    }

    /// Starts it through `launcher`, a command such as `env` that replaces itself with its last argument.
    pub(crate) fn launch(row: Row, role: &str, launcher: &[&str]) -> anyhow::Result<Self> {
        let mut words: Vec<OsString> = launcher.iter().map(Into::into).collect();
        words.push(env::current_exe()?.into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        Self::start_as(command, row, role)
    }

    /// Starts `command`, which must come to run this binary, perhaps under a launcher.
    pub(crate) fn start_as(mut command: Command, row: Row, role: &str) -> anyhow::Result<Self> {
        command.env(ROLE_VARIABLE, format!("{row} {role}"));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let pid = process
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .context("it has no id")?;
        let output = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        Ok(Self {
            process,
            pid,
            is_on_shm: row.provider == "shm",
            output,
        })
    }

    pub(crate) fn id(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    pub(crate) async fn read_line(&mut self) -> anyhow::Result<String> {
        self.output
            .next_line()
            .await?
            .context("the child ended early")
    }

    pub(crate) async fn write_line(&mut self, line: impl std::fmt::Display) -> Outcome {
        let input = self.process.stdin.as_mut().context("it has no input")?;
        Ok(input.write_all(format!("{line}\n").as_bytes()).await?)
    }

    /// In the child: the next line from the case.
    pub(crate) async fn hear() -> anyhow::Result<String> {
        let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?;
        Ok(line.context("the case is gone")??)
    }

    /// Stops the process, and returns once it has stopped.
    pub(crate) fn freeze(&self) -> Outcome {
        rustix::process::kill_process(self.pid, Signal::STOP)?;
        rustix::process::waitid(WaitId::Pid(self.pid), WaitIdOptions::STOPPED)?;
        Ok(())
    }

    /// Stops an idle process between its calls to the provider. On shm, one that is stopped inside a call
    /// may hold a lock, and then nothing can be posted to it.
    pub(crate) fn freeze_at_rest(&self) -> Outcome {
        loop {
            self.freeze()?;
            if !self.is_on_shm || self.is_asleep()? {
                return Ok(());
            }
            self.thaw()?;
            while !self.is_asleep()? {
                std::thread::yield_now();
            }
        }
    }

    /// Whether every thread is in a system call that waits.
    fn is_asleep(&self) -> anyhow::Result<bool> {
        const WAITS: &[libc::c_long] = &[
            libc::SYS_futex,
            libc::SYS_ppoll,
            libc::SYS_read,
            libc::SYS_restart_syscall,
            libc::SYS_epoll_pwait,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait,
        ];
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.id()))? {
            let call = match std::fs::read_to_string(thread?.path().join("syscall")) {
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                    return Err(error).context("cannot see what the child is doing");
                }
                // A thread that has just ended is gone at the next look.
                call => call.unwrap_or_default(),
            };
            let number = call.split(' ').next().and_then(|word| word.parse().ok());
            if !number.is_some_and(|number| WAITS.contains(&number)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn thaw(&self) -> Outcome {
        Ok(rustix::process::kill_process(self.pid, Signal::CONT)?)
    }

    /// Kills the process, and returns once it is gone.
    pub(crate) async fn kill(mut self) -> Outcome {
        Ok(self.process.kill().await?)
    }

    /// Waits for the process, which must succeed.
    pub(crate) async fn finish(mut self) -> Outcome {
        let status: ExitStatus = self.process.wait().await?;
        ensure!(status.success(), "the child ended with {status}");
        Ok(())
    }
}

impl Drop for Child {
    /// A process that is killed leaves its shm endpoints behind, as files named after its id.
    fn drop(&mut self) {
        let prefix = format!("{}:", self.id());
        for file in std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
        {
            if file.file_name().to_string_lossy().starts_with(&prefix) {
                let _ = std::fs::remove_file(file.path());
            }
        }
    }
}

pub(super) fn requested_role() -> Option<String> {
    env::var(ROLE_VARIABLE).ok()
}

pub(super) fn play(suite: Suite, request: &str) -> ExitCode {
    let played = (|| {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let (row, name) = request.split_once(' ').context("the role is malformed")?;
        let row = Row::named(suite, row).context("no such row")?;
        let role = cases::roles()
            .find(|role| role.name == name)
            .context("no such role")?;
        super::block_on(|| (role.play)(row))
    })();
    match played {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{request}: {error:?}");
            ExitCode::FAILURE
        }
    }
}
