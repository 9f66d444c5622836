//! The examples that work on a peer's memory.

use crate::process::run;

#[tokio::test]
async fn rma_checks_both_directions() {
    for (args, provider) in [
        ("", "tcp"),
        ("--provider tcp", "tcp"),
        ("--provider shm", "shm"),
    ] {
        let output = run("rma", args).succeeds().await;
        assert!(
            output.starts_with(&format!("provider: {provider}")),
            "{output}"
        );
        assert!(output.contains("immediate data 42 arrived"), "{output}");
        assert!(output.contains("read the same bytes back"), "{output}");
    }
}

async fn atomics_reach(total: u32, provider: &str, args: &str) {
    let output = run("atomics", args).succeeds().await;
    assert!(
        output.starts_with(&format!("provider: {provider}")),
        "{output}"
    );
    for counter in ["atomic", "locked"] {
        let line = format!("{counter} counter: {total},");
        assert!(output.contains(&line), "{output}");
    }
}

#[tokio::test]
async fn atomics_need_no_arguments() {
    atomics_reach(400, "tcp", "").await;
}

#[tokio::test]
async fn atomics_on_tcp() {
    atomics_reach(
        40,
        "tcp",
        "--provider tcp --domain lo --workers 2 --rounds 20",
    )
    .await;
}

#[tokio::test]
async fn atomics_on_shm() {
    atomics_reach(150, "shm", "--provider shm --workers 3 --rounds 50").await;
}

#[tokio::test]
async fn an_unknown_provider_is_named() {
    for name in ["rma", "atomics"] {
        let process = run(name, "--provider nonesuch");
        process
            .fails_with("no provider matches name \"nonesuch\"")
            .await;
    }
}
