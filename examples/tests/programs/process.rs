//! Runs programs under a deadline.

use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

/// A running program, killed on drop.
pub(crate) struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
    _leftovers: ShmFiles,
}

/// A process that is killed leaves its shm endpoints behind, as files named after its id.
pub(crate) struct ShmFiles(pub(crate) u32);

impl Drop for ShmFiles {
    fn drop(&mut self) {
        let prefix = format!("{}:", self.0);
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

fn deadline() -> Duration {
    let is_emulated = std::env::var_os("SOFTROCE_ADDR").is_some();
    Duration::from_secs(if is_emulated { 300 } else { 60 })
}

#[track_caller]
pub(crate) fn in_time<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let outcome = tokio::time::timeout(deadline(), work).await;
        outcome.unwrap_or_else(|_| panic!("timed out at {caller}"))
    }
}

/// A command line, split at spaces, whose libfabric keeps to loopback.
pub(crate) fn command(program: impl Into<PathBuf>, args: &str) -> Command {
    let mut command = Command::new(program.into());
    command.args(args.split_whitespace()).env_remove("RUST_LOG");
    for provider in ["TCP", "NET", "UDP", "SOCKETS"] {
        command.env(format!("FI_{provider}_IFACE"), "lo");
    }
    // Else Debian's libfabric leaves a file behind when a C program crashes.
    command.env("IPATH_NO_BACKTRACE", "1");
    command
}

pub(crate) fn example(name: &str, args: &str) -> Command {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(
        path.exists(),
        "{} is not built; `cargo test` builds it unless `--test` is given",
        path.display()
    );
    command(path, args)
}

impl Process {
    /// Starts a program of our own.
    pub(crate) fn start(command: &mut Command) -> Self {
        Self::spawn(command).unwrap()
    }

    /// Starts a program that comes with a Debian package.
    pub(crate) fn start_from(package: &str, command: &mut Command) -> Self {
        Self::spawn(command).unwrap_or_else(|error| {
            let program = command.as_std().get_program().display();
            panic!("cannot run {program}, from the Debian package {package}: {error}")
        })
    }

    /// Waits for a server to announce its address.
    pub(crate) async fn address(&mut self) -> std::net::SocketAddr {
        let mut line = String::new();
        in_time(self.stdout.read_line(&mut line)).await.unwrap();
        let address = line.strip_prefix("listening on ");
        address.expect(&line).trim_end().parse().unwrap()
    }

    /// Skips to the next line of the standard output that begins with `prefix`, and gives its rest.
    pub(crate) async fn line_after(&mut self, prefix: &str) -> String {
        let mut lines = (&mut self.stdout).lines();
        let search = async {
            while let Some(line) = lines.next_line().await.unwrap() {
                if let Some(rest) = line.strip_prefix(prefix) {
                    return Ok(rest.to_owned());
                }
            }
            let (stderr, mut log) = (self.child.stderr.as_mut().unwrap(), String::new());
            stderr.read_to_string(&mut log).await.unwrap();
            Err(log)
        };
        let found = in_time(search).await;
        found.unwrap_or_else(|log| panic!("it ended without `{prefix}`: {log}"))
    }

    /// Waits until the standard error holds `text`.
    pub(crate) async fn logs(&mut self, text: &str) {
        let (stderr, mut log) = (self.child.stderr.as_mut().unwrap(), Vec::new());
        while !String::from_utf8_lossy(&log).contains(text) {
            let byte = in_time(stderr.read_u8()).await;
            log.push(byte.unwrap_or_else(|_| panic!("no `{text}` in: {}", log.escape_ascii())));
        }
    }

    /// Gives the program all of its standard input.
    pub(crate) async fn fed(mut self, input: &[u8]) -> Self {
        let mut stdin = self.child.stdin.take().unwrap();
        in_time(stdin.write_all(input)).await.unwrap();
        self
    }

    /// Sends `signal`, and waits for the end.
    pub(crate) async fn stop(self, signal: Signal) -> Output {
        let pid = Pid::from_raw(self.child.id().unwrap() as i32).unwrap();
        kill_process(pid, signal).unwrap();
        self.finish().await
    }

    pub(crate) async fn finish(mut self) -> Output {
        let mut stdout = Vec::new();
        let both = async {
            let reading = self.stdout.read_to_end(&mut stdout);
            tokio::try_join!(self.child.wait_with_output(), reading)
        };
        let (output, _) = in_time(both).await.unwrap();
        Output { stdout, ..output }
    }

    /// Waits for success, and gives the standard output.
    pub(crate) async fn succeeds(self) -> String {
        success(self.finish().await)
    }

    /// Waits for a failure that is no panic, and is told in one line that holds `reason`.
    pub(crate) async fn fails_with(self, reason: &str) {
        let output = self.finish().await;
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert!(stderr.contains(reason), "no `{reason}` in: {stderr}");
    }

    fn spawn(command: &mut Command) -> std::io::Result<Self> {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let _leftovers = ShmFiles(child.id().unwrap());
        Ok(Self {
            child,
            stdout,
            _leftovers,
        })
    }
}

pub(crate) fn run(name: &str, args: &str) -> Process {
    Process::start(&mut example(name, args))
}

/// Starts a server, and waits until it listens.
pub(crate) async fn serve(name: &str, args: &str) -> (Process, std::net::SocketAddr) {
    let mut server = run(name, args);
    let address = server.address().await;
    (server, address)
}

pub(crate) fn success(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A port that no other test gets, since it is below those that Linux gives to whoever asks for any.
pub(crate) fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(21_000);
    let mut ports = (0..100).map(|_| NEXT.fetch_add(1, Ordering::Relaxed));
    let is_free = |&port: &u16| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok();
    ports.find(is_free).expect("some port is free")
}

/// Starts so many ranks with each of the argument lists, keeping the launcher to loopback.
pub(crate) fn mpiexec(name: &str, parts: &[(usize, &str)]) -> Process {
    let own_args = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";
    let mut launcher = command("mpiexec.mpich", own_args);
    for (position, (ranks, args)) in parts.iter().enumerate() {
        let rank = example(name, args).into_std();
        launcher.args((position > 0).then_some(":"));
        launcher.args(["-n", &ranks.to_string()]);
        launcher.arg(rank.get_program()).args(rank.get_args());
    }
    Process::start_from("mpich", &mut launcher)
}
