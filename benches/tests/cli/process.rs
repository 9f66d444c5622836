//! Runs the binary under a deadline.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Pid;
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(60);

/// A running `fabric-bench`, killed on drop.
pub(crate) struct Bench {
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

impl Bench {
    pub(crate) fn start(args: &str) -> Self {
        Self::start_with(args, &[])
    }

    pub(crate) fn start_with(args: &str, variables: &[(&str, &OsStr)]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fabric-bench"));
        command.args(args.split_whitespace());
        Self::spawn(command.envs(variables.iter().copied()))
    }

    /// Starts it from a shell, after `setup`.
    pub(crate) fn start_after(setup: &str, args: &str) -> Self {
        let script = format!("{setup} && exec \"$0\" {args}");
        Self::spawn(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_fabric-bench")]))
    }

    fn spawn(command: &mut Command) -> Self {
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

    /// Starts a `--listen` on loopback and returns its address too.
    pub(crate) fn listen() -> (Self, String) {
        let bench = Self::start("latency --listen 127.0.0.1:0");
        let line = bench.remark();
        let address = line.strip_prefix("listening on ").expect(&line).to_owned();
        (bench, address)
    }

    /// The next line of its standard error.
    pub(crate) fn remark(&self) -> String {
        self.stderr.recv_timeout(DEADLINE).unwrap()
    }

    pub(crate) fn children(&self) -> Vec<Pid> {
        let parent = Some(self.child.id().to_string());
        (fs::read_dir("/proc").unwrap())
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
            .filter(|&pid| status(pid, "PPid") == parent)
            .collect()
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

    /// Waits for success and returns the standard output.
    pub(crate) fn output(mut self) -> String {
        let (code, stderr) = self.finish();
        assert_eq!(code, Some(0), "{stderr}");
        io::read_to_string(self.child.stdout.take().unwrap()).unwrap()
    }

    pub(crate) fn json(self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).expect(line);
        self.output().lines().map(parse).collect()
    }

    /// Waits for a failure, and returns the standard output.
    pub(crate) fn output_of_failure(mut self) -> String {
        let (code, stderr) = self.finish();
        assert_eq!(code, Some(1), "{stderr}");
        io::read_to_string(self.child.stdout.take().unwrap()).unwrap()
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

impl Drop for Bench {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
