//! The tour, from which the book quotes.

use std::fs;

use crate::process::run;

#[tokio::test]
async fn every_anchor_runs() {
    let output = run("tour", "").succeeds().await;
    let mut anchors = 0;
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tour")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().display();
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
