//! `--memory cuda` and `--triggered`, on an imitation of the CUDA driver. The binary itself checks the data.

use crate::process::{Program, turn};

const BRIEF: &str = "--provider shm --iters 2 --warmup 1 --json";

pub(crate) fn on_imitation(args: &str) -> Program {
    let driver = std::env::current_exe()
        .unwrap()
        .with_file_name("libfabric_test_cuda.so");
    Program::start_with(args, &[("LD_PRELOAD", driver.as_os_str())])
}

#[test]
fn each_side_has_its_own_memory() {
    let _turn = turn();
    for (op, memory, places) in [
        ("write", "cuda", "cuda staged with cuda staged"),
        ("read", "cuda,host", "cuda staged with host"),
        ("read", "HOST,cuda", "host with cuda staged"),
    ] {
        let args = format!("latency --op {op} --memory {memory} --size 1,600k {BRIEF}");
        let rows = on_imitation(&args).json();
        assert_eq!(rows.len(), 2);
        for row in &rows {
            assert!(
                row["transport"].as_str().unwrap().ends_with(places),
                "{row}"
            );
        }
    }
}

#[test]
fn staging_is_compared_with_its_two_legs() {
    let _turn = turn();
    let args =
        format!("bandwidth --op write --memory cuda --size 4k --via wire,copy,tokio {BRIEF}");
    let rows = on_imitation(&args).json();
    let transport = |at: usize| rows[at]["transport"].as_str().unwrap();
    assert!(
        !transport(0).contains("cuda")
            && transport(1).contains("copies")
            && transport(2).contains("cuda")
    );
}

#[test]
fn a_stream_triggers_epochs() {
    let _turn = turn();
    let args =
        "epochs --triggered --provider shm --puts 3 --size 4,8k --iters 3 --batches 2 --json";
    let rows = on_imitation(args).json();
    assert_eq!(rows.len(), 2);
    assert!(rows.iter().all(|row| row["triggered"] == true));
}
