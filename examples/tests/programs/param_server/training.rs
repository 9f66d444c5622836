//! What it computes, and what it shows meanwhile.

use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::support::{ENDLESS, Site, accuracy, assert_close, pid_of, status, status_address};
use crate::process::{run, success};

#[tokio::test]
async fn it_learns_fashion_mnist() {
    let args = "--device cpu --hidden 64 --batch 256 --rate 0.2 --steps 600";
    let output = run("param_server", args).succeeds().await;
    for words in ["60000 images", "server 1:", "worker 1:", "step 600 of 600"] {
        assert!(output.contains(words), "no `{words}` in: {output}");
    }
    assert!(accuracy(&output) >= 0.85, "{output}");
}

#[tokio::test]
async fn two_synchronous_workers_match_one_process() {
    let site = Site::new();
    // The shares are unequal, and batches straddle the ends of epochs.
    let args = "--hidden 16 --batch 33 --steps 30 --checkpoint";
    let (alone, shared) = (
        site.run(&format!("{args} alone --alone")),
        site.run(&format!("{args} shared --servers 3 --workers 2")),
    );
    let (alone, shared) = (alone.succeeds().await, shared.succeeds().await);
    assert!(accuracy(&alone) > 0.9, "{alone}");
    assert_eq!(accuracy(&shared), accuracy(&alone));
    let (alone, shared) = (site.checkpoint("alone"), site.checkpoint("shared"));
    assert_eq!((alone.0, shared.0), (30, 30));
    assert_close(&shared.1, &alone.1, 1e-5);
}

#[tokio::test]
async fn no_pull_is_torn_while_others_update() {
    // Large shards and tiny batches, so that updates fall in the midst of reads.
    let args = "--mode async --verify --hidden 4096 --batch 1 --rate 0.001 --steps 120";
    let site = Site::new();
    for (run, provider) in [
        (
            site.run(&format!("{args} --workers 3 --provider tcp")),
            "tcp",
        ),
        (site.mpiexec(&[(5, args)]), "local"),
    ] {
        let output = run.succeeds().await;
        let heading = format!("training: asynchronous, on {provider}");
        assert!(output.contains(&heading), "{output}");
        assert!(!output.contains("died"), "{output}");
        let (_, rest) = output.split_once("matched their checksums: ").unwrap();
        let pulls: u32 = rest.lines().next().unwrap().parse().unwrap();
        assert_eq!(pulls, 120, "{output}");
    }
}

#[tokio::test]
async fn a_job_trains_over_tcp() {
    let site = Site::new();
    let job = site.mpiexec(&[(2, "--provider tcp --hidden 16 --steps 30")]);
    let output = job.succeeds().await;
    assert!(output.contains("on tcp"), "{output}");
    assert!(accuracy(&output) > 0.9, "{output}");
}

#[tokio::test]
async fn it_serves_its_status_and_saves_when_interrupted() {
    let site = Site::new();
    let args = "--servers 1 --workers 1 --hidden 16 --checkpoint run";
    let mut program = site.run(&format!("{args} {ENDLESS}"));
    let address = status_address(&mut program).await;
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let pid = pid_of(&mut program, "worker 0").await;
    program.line_after("step 30 of").await;

    // Neither a silent client nor a babbling one holds anything up.
    let _silent = TcpStream::connect(&address).await.unwrap();
    let mut babbling = TcpStream::connect(&address).await.unwrap();
    babbling.write_all(&[0xff; 100]).await.unwrap();
    let status = status(&address).await;
    let (step, worker) = (status["step"].as_u64().unwrap(), &status["workers"][0]);
    assert!(step >= 30 && status["loss"].is_f64(), "{status}");
    assert!(worker["pid"] == pid && worker["alive"] == true, "{status}");
    assert!(worker["gradients"].as_u64().unwrap() >= step, "{status}");
    let device = worker["device"].as_str().unwrap();
    let fallback = "device cpu (no GPU: ";
    assert!(device.starts_with(fallback), "{status}");

    let taken = site.run(&format!("--alone --status {address}"));
    taken.fails_with("cannot serve the status").await;

    let output = success(program.stop(Signal::INT).await);
    let (saved, _) = site.checkpoint("run");
    assert!(saved >= step);
    let notice = format!("interrupted after step {saved}\n");
    assert!(output.contains(&notice), "{output}");
    assert!(accuracy(&output) > 0.9, "{output}");
}
