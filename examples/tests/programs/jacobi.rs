//! `jacobi`, alone and under MPICH's `mpiexec`.

use std::fs::File;
use std::io::BufReader;

use crate::process::{Process, example, mpiexec, run};

#[tokio::test]
async fn any_grid_of_ranks_matches_a_serial_run() {
    for (ranks, args, heading) in [
        (4, "--size 33", "2 x 2 ranks, on local"),
        (4, "--size 33 --provider tcp", "2 x 2 ranks, on tcp"),
        (9, "--size 4", "3 x 3 ranks, on local"),
    ] {
        let args = format!("{args} --steps 100 --check");
        let output = mpiexec("jacobi", &[(ranks, &args)]).succeeds().await;
        for words in [heading, "step 100 of 100", "identical to a serial run"] {
            assert_eq!(output.matches(words).count(), 1, "{words}: {output}");
        }
    }
}

#[tokio::test]
async fn the_check_fails_when_a_rank_computes_something_else() {
    let args = "--size 8 --steps 10 --check";
    let job = mpiexec("jacobi", &[(1, args), (3, &format!("{args} --heat 99"))]);
    let output = job.finish().await;
    assert!(!output.status.success());
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains("differ from a serial run"), "{stderr}");
}

#[tokio::test]
async fn alone_it_draws_the_solution() {
    let directory = tempfile::tempdir().unwrap();
    let mut jacobi = example("jacobi", "--size 9 --steps 500 --picture plate.png");
    Process::start(jacobi.current_dir(&directory))
        .succeeds()
        .await;

    let file = File::open(directory.path().join("plate.png")).unwrap();
    let mut reader = png::Decoder::new(BufReader::new(file)).read_info().unwrap();
    let mut pixels = [[0; 3]; 81];
    reader.next_frame(pixels.as_flattened_mut()).unwrap();
    // By symmetry the centre has a quarter of the heat, which is three quarters of full red.
    assert_eq!(pixels[40], [191, 0, 0]);
    assert!(pixels[4][2] > 0 && pixels[76][0] < 50, "{pixels:?}");
}

#[tokio::test]
async fn bad_input_is_an_error() {
    let unwritable = "--size 2 --steps 1 --picture /nonexistent/plate.png";
    run("jacobi", unwritable).fails_with("cannot save").await;
    run("jacobi", "--heat nan").fails_with("finite").await;
    let output = mpiexec("jacobi", &[(3, "--size 2")]).finish().await;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains("--size of at least 3"),
        "{stderr}"
    );
}
