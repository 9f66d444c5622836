//! Processes that die or freeze, and runs that resume.

use rustix::process::Signal;

use super::support::{ENDLESS, Site, accuracy, pid_of, signal, status, status_address};
use crate::process::{Process, ShmFiles, success};

/// Does this to worker 1, and checks that training goes on without it.
async fn outlives(args: &str, blow: Signal, report: &str) {
    let site = Site::new();
    let mut program = site.run(&format!("--hidden 16 --batch 32 {ENDLESS} {args}"));
    let address = status_address(&mut program).await;
    let victim = pid_of(&mut program, "worker 1").await;
    program.line_after("step 10 of").await;
    signal(victim, blow);
    assert_eq!(program.line_after("worker 1 died ").await, report);
    for _ in 0..25 {
        program.line_after("step ").await;
    }
    let workers = &status(&address).await["workers"];
    assert!(workers[0]["alive"] == true && workers[1]["alive"] == false);

    let output = success(program.stop(Signal::TERM).await);
    assert!(!output.contains("died"), "{output}");
    assert!(accuracy(&output) > 0.9, "{output}");
}

#[tokio::test]
async fn synchronous_workers_outlive_one_that_is_killed() {
    outlives("--workers 3", Signal::KILL, "(signal: 9 (SIGKILL)); 2 left").await;
}

#[tokio::test]
async fn asynchronous_workers_outlive_one_that_is_killed() {
    let report = "(signal: 9 (SIGKILL)); 1 left";
    outlives("--mode async", Signal::KILL, report).await;
}

#[tokio::test]
async fn a_frozen_worker_is_given_up() {
    let report = "(killed: no gradient within 4 s); 1 left";
    outlives("--servers 1 --timeout 4", Signal::STOP, report).await;
}

/// Starts a run, and kills one of its processes. The output ends only once all of them have.
async fn errors_after_killing(name: &str, args: &str) -> String {
    let site = Site::new();
    let mut program = site.run(&format!("--hidden 16 --workers 1 {ENDLESS} {args}"));
    let victim = pid_of(&mut program, name).await;
    program.line_after("step 10 of").await;
    signal(victim, Signal::KILL);
    errors(program).await
}

async fn errors(program: Process) -> String {
    let output = program.finish().await;
    assert!(!output.status.success(), "{output:?}");
    assert!(!String::from_utf8_lossy(&output.stdout).contains("test accuracy"));
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[tokio::test]
async fn the_run_fails_without_its_last_worker() {
    let errors = errors_after_killing("worker 0", "--servers 1").await;
    assert!(errors.contains("no worker is left"), "{errors}");
}

#[tokio::test]
async fn the_run_fails_without_a_server() {
    let errors = errors_after_killing("server 1", "--servers 2").await;
    assert!(errors.contains("server 1"), "{errors}");
}

#[tokio::test]
async fn no_process_outlives_the_first() {
    let errors = errors_after_killing("server 0", "--servers 2").await;
    assert!(!errors.contains("panicked"), "{errors}");
}

#[tokio::test]
async fn a_job_fails_with_a_worker_and_resumes_as_if_it_had_not() {
    let site = Site::new();
    let args = "--hidden 16 --batch 32 --checkpoint-every 10 --checkpoint";
    let mut job = site.mpiexec(&[(4, &format!("{args} broken {ENDLESS}"))]);
    let mut ranks = Vec::new();
    for name in ["server 0", "server 1", "worker 0", "worker 1"] {
        ranks.push(ShmFiles(pid_of(&mut job, name).await));
    }
    job.line_after("saved step 20").await;
    signal(ranks[3].0, Signal::KILL);
    errors(job).await;

    let (saved, _) = site.checkpoint("broken");
    assert!(saved >= 20);
    let steps = saved + 15;
    let resumed = site.mpiexec(&[(4, &format!("{args} broken --steps {steps}"))]);
    let whole = site.run(&format!("{args} whole --steps {steps}"));
    let (resumed, _) = (resumed.succeeds().await, whole.succeeds().await);
    let notice = format!("resuming from broken at step {saved}\n");
    assert!(resumed.contains(&notice), "{resumed}");
    assert!(!resumed.contains("saved step 10\n"), "{resumed}");
    assert_eq!(site.checkpoint("broken").0, steps);
    assert_eq!(site.checkpoint("broken"), site.checkpoint("whole"));
}
