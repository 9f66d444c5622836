//! `sample_sort` and `sharded_training`, which compare themselves with serial runs.

use crate::process::mpiexec;

#[tokio::test]
async fn the_sort_matches_a_serial_one_even_with_empty_shares() {
    for (ranks, count) in [(1, 10), (3, 0), (5, 1), (4, 50_000)] {
        let job = mpiexec("sample_sort", &[(ranks, &format!("--count {count}"))]);
        let (output, all) = (job.succeeds().await, ranks * count);
        assert!(
            output.contains(&format!("{all} numbers are identical")),
            "{output}"
        );
        assert!(output.contains(&format!(" to {all}\n")), "{output}");
    }
}

#[tokio::test]
async fn the_sort_notices_numbers_that_do_not_belong() {
    let job = mpiexec("sample_sort", &[(1, "--count 5"), (1, "--count 6")]);
    let output = job.finish().await;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains("differs"),
        "{stderr}"
    );
}

#[tokio::test]
async fn sharded_training_matches_a_serial_run_and_learns() {
    for ranks in [1, 3] {
        let output = mpiexec("sharded_training", &[(ranks, "")]).succeeds().await;
        assert!(
            output.contains("match a serial run, and no weight is off by over 0.0"),
            "{output}"
        );
    }
}
