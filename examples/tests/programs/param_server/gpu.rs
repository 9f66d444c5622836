//! Workers on a real GPU. They need NVRTC too.

use super::support::{Site, accuracy, assert_close};
use crate::process::{Process, example, run};

#[tokio::test]
#[ignore = "needs a GPU"]
async fn gpu_workers_learn_fashion_mnist() {
    let program = run("param_server", "--device cuda --verify --steps 1200");
    let output = program.succeeds().await;
    println!("{output}");
    assert_eq!(output.matches("device cuda:").count(), 2);
    assert!(!output.contains("died"));
    assert!(accuracy(&output) >= 0.85);
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn gpu_workers_match_one_process() {
    let site = Site::new();
    let args = "--hidden 16 --batch 33 --steps 30 --checkpoint";
    site.run(&format!("{args} cpu --alone")).succeeds().await;
    let mut on_gpu = example(
        "param_server",
        &format!("{args} gpu --device cuda --data ."),
    );
    (Process::start(on_gpu.current_dir(site.path("."))).succeeds()).await;
    assert_close(&site.checkpoint("gpu").1, &site.checkpoint("cpu").1, 1e-4);
}
