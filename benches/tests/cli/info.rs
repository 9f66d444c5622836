//! `info`, on this host and on ones that are made to lack something.

use std::path::Path;

use serde_json::{Value, json};

use crate::gpu::on_imitation;
use crate::process::Program;

fn problem<'a>(report: &'a Value, id: &str) -> Option<&'a str> {
    let problems = report["problems"].as_array().unwrap();
    let found = problems.iter().find(|problem| problem["id"] == id)?;
    assert!(found["remedy"].is_string(), "{found}");
    found["finding"].as_str()
}

#[test]
fn providers_are_listed_with_what_works() {
    let report = &Program::start("info --json").json()[0];
    assert!(Path::new(report["libfabric"]["path"].as_str().unwrap()).is_file());
    let providers = report["providers"].as_array().unwrap();
    let has = |name: &str, kind: &str, capability: &str| {
        let is_it = |one: &&Value| one["name"] == name && one["kind"] == kind;
        let provider = providers.iter().find(is_it).expect(name);
        let capabilities = provider["capabilities"].as_array().unwrap();
        capabilities.contains(&json!(capability))
    };
    assert!(has("tcp", "connected", "RMA") && !has("tcp", "connected", "ATOMIC"));
    // shm grants multi-receive, and gets it wrong.
    assert!(has("shm", "reliable", "ATOMIC") && !has("shm", "reliable", "MULTI_RECV"));
    assert_eq!(problem(report, "cannot-open"), None);

    let text = Program::start("info").output();
    let version = report["libfabric"]["version"].as_str().unwrap();
    assert!(text.contains(&format!("libfabric {version}")), "{text}");
    assert!(text.contains("shm (reliable) on "), "{text}");
}

#[test]
fn a_poor_host_is_told_why() {
    let setup = "ulimit -l 32 && export FI_PROVIDER=shm CUDA_VISIBLE_DEVICES=";
    let report = &Program::start_after(setup, "info --json").json()[0];
    assert!(problem(report, "memlock").unwrap().contains("32 KiB"));
    assert!(problem(report, "narrowed").unwrap().contains("shm"));
    assert!(problem(report, "no-cuda").is_some());
    let hardware = ["no-rdma-device", "unused-rdma-device"];
    assert!(hardware.iter().any(|id| problem(report, id).is_some()));
    let only_choice = json!([{"kind": "reliable", "provider": "shm", "domain": "shm"}]);
    assert_eq!(report["defaults"], only_choice);
}

#[test]
fn a_staged_gpu_is_noticed() {
    let report = &on_imitation("info --json").json()[0];
    assert!(problem(report, "staged-cuda").is_some(), "{report}");
}

#[test]
fn without_libfabric_it_reports_and_fails() {
    let bench = Program::start_after("export FABRIC_ASYNC_LIBFABRIC=/nowhere", "info --json");
    let report: Value = serde_json::from_str(&bench.output_with_code(1)).unwrap();
    assert!(
        problem(&report, "no-libfabric")
            .unwrap()
            .contains("/nowhere")
    );
}

#[test]
fn rust_log_shows_libfabrics_own_log() {
    let bench = Program::start_after("export RUST_LOG=libfabric=trace", "info");
    let line = bench.stderr_line();
    assert!(line.contains("libfabric: "), "{line}");
}
