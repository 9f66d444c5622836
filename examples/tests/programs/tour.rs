//! The tour, from which the book quotes.

use std::fs;

use crate::process::{Process, example};

#[tokio::test]
async fn every_anchor_runs() {
    let driver = std::env::current_exe()
        .unwrap()
        .with_file_name("libfabric_test_cuda.so");
    let output = Process::start(example("tour", "").env("LD_PRELOAD", driver))
        .succeeds()
        .await;
    let mut anchors = 0;
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tour")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().display();
        if module.to_string() == "gpus" && !cfg!(feature = "cuda") {
            continue;
        }
        for line in fs::read_to_string(&path).unwrap().lines() {
            if let Some(name) = line.trim().strip_prefix("// ANCHOR: ") {
                let verdict = format!("ok {module}::{name}\n");
                assert!(output.contains(&verdict), "{name} did not run: {output}");
                anchors += 1;
            }
        }
    }
    assert!(anchors > 0);
}
