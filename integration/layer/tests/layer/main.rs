//! Drives the layer through raw calls. Set `FABRIC_LAYER_REAL` to try another libfabric under it.

mod breaches;
mod node;
mod offers;
mod order;
mod transfers;

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::{env, thread};

const CHILD: &str = "FABRIC_LAYER_TEST_CHILD";
const DEADLINE_SECONDS: u32 = 60;

/// Runs the calling test again in a process that loads the layer. In that process, runs `body` and
/// gives `None`.
fn in_child(seed: u64, body: impl FnOnce()) -> Option<Output> {
    if env::var_os(CHILD).is_some() {
        // SAFETY: both calls take only values. The alarm ends the process, which is the deadline.
        unsafe {
            libc::alarm(DEADLINE_SECONDS);
            libc::setrlimit(
                libc::RLIMIT_CORE,
                &libc::rlimit {
                    rlim_cur: 0,
                    rlim_max: 0,
                },
            );
        }
        body();
        return None;
    }
    let program = env::current_exe().unwrap();
    let output = Command::new(&program)
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(
            fabric_sys::LIBRARY_VARIABLE,
            program.with_file_name("libfabric_test_layer.so"),
        )
        .env("FABRIC_LAYER_SEED", seed.to_string())
        .envs([(CHILD, "1"), ("FI_TCP_IFACE", "lo"), ("FI_UDP_IFACE", "lo")])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
    Some(output)
}

/// Gives what `body` wrote to standard error.
fn passes_with_seed(seed: u64, body: impl FnOnce()) -> Option<String> {
    let Output { status, stderr, .. } = in_child(seed, body)?;
    let stderr = String::from_utf8_lossy(&stderr).into_owned();
    assert!(status.success(), "{status}\n{stderr}");
    Some(stderr)
}

fn passes(body: impl FnOnce()) {
    passes_with_seed(0, body);
}

fn aborts(breach: &str, body: impl FnOnce()) {
    if let Some(Output { status, stderr, .. }) = in_child(0, body) {
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(
            status.signal() == Some(libc::SIGABRT) && stderr.contains(breach),
            "{status}\n{stderr}"
        );
    }
}
