//! Runs the package's binary under a deadline. The tests of `integration/soak` include this file too.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Pid;
use serde_json::Value;

pub(crate) const BINARY: &str = env!(concat!("CARGO_BIN_EXE_", env!("CARGO_PKG_NAME")));
const DEADLINE: Duration = Duration::from_secs(60);

/// A running [`BINARY`], killed on drop.
pub(crate) struct Program {
    child: Child,
    stderr: mpsc::Receiver<String>,
}

/// Makes tests take turns, since their workers spin on the same two cores.
pub(crate) fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A field of a process's status in `/proc`, unless the process is gone.
pub(crate) fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim_start_matches(':').trim().to_owned())
}

pub(crate) fn is_running(pid: Pid) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// A field of a JSON object, which must be positive.
pub(crate) fn number(row: &Value, field: &str) -> f64 {
    let value = row[field].as_f64();
    let value = value.filter(|&value| value > 0.0);
    value.unwrap_or_else(|| panic!("no positive {field} in {row}"))
}

impl Program {
    pub(crate) fn start(args: &str) -> Self {
        Self::start_with(args, &[])
    }

    pub(crate) fn start_with(args: &str, variables: &[(&str, &OsStr)]) -> Self {
        let mut command = Command::new(BINARY);
        command.args(args.split_whitespace());
        Self::spawn(command.envs(variables.iter().copied()))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (sender, stderr) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|l| sender.send(l)));
        Self { child, stderr }
    }

    /// The next line of its standard error.
    pub(crate) fn stderr_line(&self) -> String {
        self.stderr.recv_timeout(DEADLINE).unwrap()
    }

    pub(crate) fn children(&self) -> Vec<Pid> {
        let parent = Some(self.child.id().to_string());
        (fs::read_dir("/proc").unwrap())
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
            .filter(|&pid| status(pid, "PPid") == parent)
            .collect()
    }

    /// Waits for success and returns the standard output.
    pub(crate) fn output(self) -> String {
        self.output_with_code(0)
    }

    pub(crate) fn output_with_code(mut self, expected: i32) -> String {
        let (code, stderr) = self.finish();
        assert_eq!(code, Some(expected), "{stderr}");
        io::read_to_string(self.child.stdout.take().unwrap()).unwrap()
    }

    pub(crate) fn json(self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).expect(line);
        self.output().lines().map(parse).collect()
    }

    /// Waits for a failure, not a panic or a signal, whose message holds `reason`.
    #[track_caller]
    pub(crate) fn fails_with(mut self, reason: &str) {
        let (code, stderr) = self.finish();
        assert!(matches!(code, Some(1 | 2)), "{code:?}: {stderr}");
        assert!(stderr.contains(reason), "no `{reason}` in: {stderr}");
    }

    fn finish(&mut self) -> (Option<i32>, String) {
        let status = eventually("the exit", || self.child.try_wait().unwrap());
        let lines = std::iter::from_fn(|| self.stderr.recv_timeout(DEADLINE).ok());
        (status.code(), lines.collect::<Vec<_>>().join("\n"))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
