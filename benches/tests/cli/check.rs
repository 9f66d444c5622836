//! `fabric-bench check`, on providers that work and on imitations that are told to misbehave.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;

use serde_json::Value;

use crate::process::{BINARY, Program, turn};

fn library(name: &str) -> std::path::PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name(format!("libfabric_test_{name}.so"))
}

fn on_layer(args: &str, fault: &str) -> Program {
    let (layer, driver) = (library("layer"), library("cuda"));
    let real = std::env::var_os("FABRIC_ASYNC_LIBFABRIC").unwrap_or("libfabric.so.1".into());
    let text = [
        ("FABRIC_LAYER_FAULT", fault),
        ("FI_TCP_IFACE", "lo"),
        ("FI_UDP_IFACE", "lo"),
        ("FI_OFI_RXM_MSG_RX_SIZE", "512"),
        ("FI_OFI_RXM_SAR_LIMIT", "0"),
    ];
    let paths = [
        ("FABRIC_ASYNC_LIBFABRIC", layer.as_os_str()),
        ("FABRIC_LAYER_REAL", &*real),
        ("LD_PRELOAD", driver.as_os_str()),
    ];
    Program::start_with(
        args,
        &[
            &text.map(|(name, value)| (name, OsStr::new(value)))[..],
            &paths,
        ]
        .concat(),
    )
}

#[track_caller]
fn assert_passes(output: &str, least: usize) {
    assert!(
        output.matches(" passed").count() >= least && !output.contains("FAILED"),
        "{output}"
    );
}

#[test]
fn it_passes_on_tcp_and_on_local() {
    let _turn = turn();
    assert_passes(&Program::start("check --provider local").output(), 12);
    assert_passes(
        &Program::start_with("check --provider tcp", &[("FI_TCP_IFACE", "lo".as_ref())]).output(),
        21,
    );
}

#[test]
fn it_passes_on_the_imitations_and_with_device_memory() {
    let _turn = turn();
    assert_passes(&on_layer("check --provider efa", "").output(), 12);
    let output = on_layer("check --provider cxi --memory cuda", "").output();
    assert_passes(&output, 12);
    assert!(output.contains("direct path"), "{output}");
    let output = on_layer(
        "check --provider local --memory cuda --only messages,writes,reads",
        "",
    )
    .output();
    assert_eq!(output.matches("staged path").count(), 3, "{output}");
}

#[test]
fn it_catches_injected_faults_and_goes_on() {
    let _turn = turn();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("report.json");
    for (fault, case, cause) in [
        (
            "corrupt",
            "messages",
            "at the target: with 4097 bytes: 1 bytes are wrong",
        ),
        ("corrupt", "writes", "1 bytes are wrong"),
        ("lose-reads", "reads", "within"),
        ("keep-keys", "revocation", "a revoked key has succeeded"),
        ("crash", "immediates", "SIGABRT"),
    ] {
        let args = format!(
            "check --provider efa --only {case},atomics --timeout 8 --json {}",
            file.display()
        );
        let output = on_layer(&args, fault).output_with_code(1);
        assert!(
            output.contains(cause) && output.contains("remedy: "),
            "{output}"
        );
        let report: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        let rows = &report["pairs"][0]["rows"];
        assert!(
            rows[0]["outcome"]["failed"]["cause"]
                .as_str()
                .unwrap()
                .contains(cause)
        );
        assert!(rows[1]["outcome"]["passed"].is_string(), "{report}");
    }
}

#[test]
fn it_runs_between_two_commands_and_under_a_launcher() {
    let _turn = turn();
    let target = Program::start("check --listen 127.0.0.1:0");
    let address = target.stderr_line().replace("listening at ", "");
    let initiator = Program::start(&format!(
        "check --connect {address} --provider tcp --only writes"
    ));
    assert_passes(&initiator.output(), 2);
    target.output();

    let mut launcher = Command::new("mpiexec.mpich");
    launcher.args("-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n 5".split(' '));
    launcher
        .arg(BINARY)
        .args("check --provider local --only reads".split(' '));
    let output = Program::spawn(launcher.stdin(std::process::Stdio::null())).output();
    assert_passes(&output, 3);
    assert!(
        output.contains("from rank 1 on") && output.contains("to rank 3 on"),
        "{output}"
    );
}

#[test]
fn ranks_that_lack_the_provider_fail_only_their_own_rows() {
    let _turn = turn();
    let mut launcher = Command::new("mpiexec.mpich");
    launcher.args("-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1".split(' '));
    for (ranks, provider) in [("-n 1", "nonesuch"), (": -n 3", "local")] {
        launcher.args(ranks.split(' ')).arg(BINARY);
        launcher.args(["check", "--only", "reads", "--provider", provider]);
    }
    let output = Program::spawn(launcher.stdin(std::process::Stdio::null())).output_with_code(1);
    assert_eq!(output.matches(" passed").count(), 1, "{output}");
    assert!(output.contains("no provider matches"), "{output}");
}

#[test]
fn it_keeps_the_rows_from_before_the_other_host_was_lost() {
    let _turn = turn();
    let target = Program::start("check --listen 127.0.0.1:0");
    let far = TcpStream::connect(target.stderr_line().replace("listening at ", "")).unwrap();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = relay.local_addr().unwrap();
    // It cuts the link where the second case would start.
    std::thread::spawn(move || {
        let near = relay.accept().unwrap().0;
        std::thread::scope(|threads| {
            threads.spawn(|| std::io::copy(&mut &far, &mut &near));
            let lines = BufReader::new(&near).lines().map(Result::unwrap);
            for line in lines.take_while(|line| !line.contains(r#""case":"reads""#)) {
                writeln!(&far, "{line}").unwrap();
            }
            _ = [&near, &far].map(|stream| stream.shutdown(Shutdown::Both));
        });
    });
    let args = format!("check --connect {address} --provider local --only writes,reads,atomics");
    let output = Program::start(&args).output_with_code(1);
    assert_eq!(output.matches(" passed").count(), 1, "{output}");
    assert!(
        output.contains("could not go on: the other side has gone"),
        "{output}"
    );
    target.fails_with("the other side has gone");
}

#[test]
fn it_refuses_bad_input() {
    Program::start("check --provider nonesuch").fails_with("no provider matches");
    Program::start("check --connect 127.0.0.1:1").fails_with("cannot reach");
    Program::start("check --only everything").fails_with("possible values");
}
