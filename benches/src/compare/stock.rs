//! Other projects' benchmarks, run on loopback and pinned like ours.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};

use super::Reading;
use crate::case::{Case, Mode, Op, Role, name};
use crate::worker;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stock {
    Pingpong,
    Ucx,
}

/// It is killed when dropped.
struct Running(Child);

impl Stock {
    pub(super) const ALL: [Self; 2] = [Self::Pingpong, Self::Ucx];

    pub(super) fn program(self) -> &'static str {
        match self {
            Self::Pingpong => "fi_pingpong",
            Self::Ucx => "ucx_perftest",
        }
    }

    pub(super) fn is_installed(self) -> bool {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).any(|directory| directory.join(self.program()).is_file())
    }

    pub(super) fn absence(self) -> String {
        let package = match self {
            Self::Pingpong => "libfabric-bin",
            Self::Ucx => "ucx-utils",
        };
        let program = self.program();
        format!("{program} is left out, because it is not installed; Debian has it in {package}")
    }

    pub(super) fn can_run(self, case: &Case) -> bool {
        let has_mode = match case.mode {
            Mode::Latency => true,
            Mode::Rate | Mode::Bandwidth => self == Self::Ucx,
            Mode::Echo => false,
        };
        // `fi_pingpong` would need the loadable build of `local`.
        let has_provider = matches!(&*case.provider, "tcp" | "shm")
            || case.provider == "local" && self == Self::Ucx;
        has_mode && case.op == Op::Send && has_provider
    }

    pub(super) fn run(self, case: &Case, limit: Duration) -> Result<Reading> {
        let deadline = Instant::now() + limit;
        let run = || {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
                .local_addr()?
                .port();
            let mut server = self.start(Role::Target, case, port)?;
            // It would take a probe for its one client.
            wait_until(deadline, || {
                ensure!(server.0.try_wait()?.is_none(), "its server ended early");
                is_listening(port)
            })?;
            let output = self.start(Role::Initiator, case, port)?.finish(deadline)?;
            server.finish(deadline)?;
            (self.parse(&output, case.mode)).with_context(|| format!("no figures in {output:?}"))
        };
        run().with_context(|| self.program())
    }

    fn start(self, role: Role, case: &Case, port: u16) -> Result<Running> {
        let mut command = Command::new(self.program());
        let (size, iters, warmup) = (case.size, case.iters, case.warmup);
        let arguments = match self {
            Self::Pingpong => {
                command.env("FI_TCP_IFACE", "lo");
                let (provider, endpoint) = (&case.provider, name(case.endpoint));
                let flag = if role == Role::Target { "B" } else { "P" };
                format!("-p {provider} -e {endpoint} -S {size} -I {iters} -{flag} {port}")
            }
            Self::Ucx => {
                match &*case.provider {
                    "local" | "shm" => command.env("UCX_TLS", "self,sm"),
                    _ => command.envs([("UCX_TLS", "self,tcp"), ("UCX_NET_DEVICES", "lo")]),
                };
                let test = match case.mode {
                    Mode::Latency => "tag_lat".to_owned(),
                    _ => format!("tag_bw -O {}", case.window()),
                };
                format!("-t {test} -s {size} -n {iters} -w {warmup} -p {port} -f -v")
            }
        };
        command.args(arguments.split(' '));
        command.args((role == Role::Initiator).then_some("127.0.0.1"));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        // A process inherits the cores of the thread that starts it.
        let spawn = || worker::pin(role).and_then(|()| Ok(Running(command.spawn()?)));
        thread::scope(|scope| scope.spawn(spawn).join().expect("it does not panic"))
    }

    /// Each ends with a line of titles and a line of figures.
    fn parse(self, output: &str, mode: Mode) -> Option<Reading> {
        let mut lines = output.lines().rev().filter(|line| !line.trim().is_empty());
        let cells = |line: &str| -> Vec<String> {
            let cells = line.split([' ', ',']).filter(|cell| !cell.is_empty());
            cells.map(str::to_owned).collect()
        };
        let (figures, titles) = (cells(lines.next()?), cells(lines.next()?));
        let figure = |title: &str| {
            let column = titles.iter().position(|other| other == title)?;
            figures.get(column)?.parse::<f64>().ok()
        };
        let (msgs_per_s, p50_us) = match (self, mode) {
            (Self::Pingpong, _) => (1e6 / figure("usec/xfer")?, None),
            (Self::Ucx, Mode::Latency) => {
                (1e6 / figure("overall_lat")?, figure("50.0_percentile_lat"))
            }
            (Self::Ucx, _) => (figure("overall_mr")?, None),
        };
        let p50_ns = p50_us.map(|micros| micros * 1e3);
        Some(Reading {
            msgs_per_s,
            p50_ns,
            best_p50_ns: p50_ns,
            best_msgs_per_s: msgs_per_s,
            p99_ns: None,
            cpu_ns_per_msg: None,
            resident_bytes: None,
        })
    }
}

impl Running {
    /// Its output must fit a pipe.
    fn finish(mut self, deadline: Instant) -> Result<String> {
        wait_until(deadline, || Ok(self.0.try_wait()?.is_some()))?;
        let (status, mut output) = (self.0.wait()?, String::new());
        let mut stdout = self.0.stdout.take().expect("stdout is piped");
        stdout.read_to_string(&mut output)?;
        ensure!(status.success(), "it ended with {status}\n{output}");
        Ok(output)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_until(deadline: Instant, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    while !is_done()? {
        if Instant::now() > deadline {
            bail!("it did not finish in time");
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn is_listening(port: u16) -> Result<bool> {
    const LISTEN: &str = "0A";
    let (sockets, port) = (fs::read_to_string("/proc/net/tcp")?, format!(":{port:04X}"));
    Ok(sockets.lines().any(|line| {
        let cells: Vec<_> = line.split_whitespace().collect();
        matches!(cells[..], [_, local, _, LISTEN, ..] if local.ends_with(&port))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_found_by_their_titles() {
        let pingpong = "bytes #sent #ack total time MB/sec usec/xfer Mxfers/sec\n\
                        64    10    =10  1.2k  0.03s 0.04  4.00      0.25\n";
        let reading = Stock::Pingpong.parse(pingpong, Mode::Latency).unwrap();
        assert_eq!((reading.mean_ns(), reading.p50_ns), (4000.0, None));

        let ucx =
            "a warning\niterations,50.0_percentile_lat,overall_lat,overall_mr\n 640,1.5,2,9\n";
        let latency = Stock::Ucx.parse(ucx, Mode::Latency).unwrap();
        assert_eq!((latency.mean_ns(), latency.p50_ns), (2000.0, Some(1500.0)));
        assert_eq!(Stock::Ucx.parse(ucx, Mode::Rate).unwrap().msgs_per_s, 9.0);
        assert!(Stock::Ucx.parse(pingpong, Mode::Rate).is_none());
    }
}
