//! A small data set, and ways to run the program on it and to read what it leaves.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::{Pid, Signal, kill_process};
use safetensors::SafeTensors;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::process::{Process, command, example, in_time};

/// More steps than any test waits for, so that the run is still going when the test acts.
pub(super) const ENDLESS: &str = "--steps 4000000000 --report-every 10";

/// A working directory with images of 6 by 6 pixels, in which the class decides which are bright.
pub(super) struct Site(TempDir);

impl Site {
    /// The training set is gzipped, and the test set is not.
    pub(super) fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        let mut random = fastrand::Rng::with_seed(7);
        for (set, count, suffix) in [("train", 300, ".gz"), ("t10k", 100, "")] {
            let labels: Vec<_> = (0..count).map(|_| random.u8(..10)).collect();
            let mut pixels = Vec::new();
            for &label in &labels {
                let brightness = |pixel: u8| if pixel % 10 == label { 155 } else { 0 };
                pixels.extend((0..36).map(|pixel| brightness(pixel) + random.u8(..100)));
            }
            for (name, bytes) in [
                ("images-idx3", idx(&[count, 6, 6], &pixels)),
                ("labels-idx1", idx(&[count], &labels)),
            ] {
                let bytes = if suffix == ".gz" { gzip(&bytes) } else { bytes };
                fs::write(site.path(&format!("{set}-{name}-ubyte{suffix}")), bytes).unwrap();
            }
        }
        site
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// It hides any GPU, so that the tests mean the same on every machine.
    pub(super) fn command(&self, args: &str) -> Command {
        let mut program = example("param_server", &format!("--data . {args}"));
        program.current_dir(&self.0).env("CUDA_VISIBLE_DEVICES", "");
        program
    }

    pub(super) fn run(&self, args: &str) -> Process {
        Process::start(&mut self.command(args))
    }

    /// Starts so many ranks with each of the argument lists, keeping the launcher to loopback.
    pub(super) fn mpiexec(&self, parts: &[(usize, &str)]) -> Process {
        let own_args = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";
        let mut launcher = command("mpiexec.mpich", own_args);
        for (position, (ranks, args)) in parts.iter().enumerate() {
            let program = self.command(args).into_std();
            launcher.args((position > 0).then_some(":"));
            launcher.args(["-n", &ranks.to_string()]);
            launcher.arg(program.get_program()).args(program.get_args());
        }
        launcher
            .current_dir(&self.0)
            .env("CUDA_VISIBLE_DEVICES", "");
        Process::start_from("mpich", &mut launcher)
    }

    /// A checkpoint's step, and all of its numbers.
    pub(super) fn checkpoint(&self, name: &str) -> (u64, Vec<f32>) {
        let bytes = fs::read(self.path(name)).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let step = header.metadata().as_ref().unwrap()["step"].parse().unwrap();
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        assert_eq!(tensors.len(), 8);
        let words = tensors.iter().flat_map(|(_, view)| view.data().chunks(4));
        (step, words.map(bytemuck::pod_read_unaligned).collect())
    }
}

pub(super) fn idx(extents: &[u32], bytes: &[u8]) -> Vec<u8> {
    let mut file = vec![0, 0, 8, extents.len() as u8];
    file.extend(extents.iter().flat_map(|extent| extent.to_be_bytes()));
    file.extend(bytes);
    file
}

pub(super) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// What the last line says.
pub(super) fn accuracy(output: &str) -> f64 {
    let last = output.lines().last().unwrap_or_default();
    let number = last.strip_prefix("test accuracy: ").expect(output);
    number.parse().unwrap()
}

#[track_caller]
pub(super) fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance,
            "number {index} is {found}, not {expected}"
        );
    }
}

/// Waits until the program introduces one of its processes, such as `worker 1`.
pub(super) async fn pid_of(program: &mut Process, name: &str) -> u32 {
    let rest = program.line_after(&format!("{name}: pid ")).await;
    rest.split(',').next().unwrap().parse().unwrap()
}

pub(super) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub(super) async fn status_address(program: &mut Process) -> String {
    let rest = program.line_after("status: http://").await;
    rest.trim_end_matches('/').to_owned()
}

pub(super) async fn status(address: &str) -> serde_json::Value {
    let mut answer = String::new();
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        stream.read_to_string(&mut answer).await
    };
    in_time(exchange).await.unwrap();
    serde_json::from_str(answer.split_once("\r\n\r\n").expect(&answer).1).unwrap()
}
