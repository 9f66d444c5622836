//! Jobs under a real `mpiexec`, and with the variables that other launchers set.

use anyhow::Context;
use fabric_async::job::Group;
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::process::Command;

use super::remote::expect;
use super::{NEVER, exercise, rendezvous_point, shm, short_limit};
use crate::harness::{Child, Outcome, Row, cases, roles};

cases! {
    shm => [
        mpiexec_starts_32_ranks_on_shm,
        mpiexec_can_serve_pmi_at_a_port,
        a_rank_that_mpiexec_starts_and_that_never_joins_is_named,
        a_pmi_descriptor_that_was_closed_is_an_error,
        a_rank_under_mpiexec_that_drops_its_join_fails_the_others_at_once,
        a_ranks_child_does_not_inherit_the_pmi_descriptor,
        a_task_of_another_launch_is_refused,
        with_no_launcher_there_is_one_rank,
        torchrun_may_hold_the_master_port,
        slurm_and_open_mpi_tasks_find_each_other,
        tasks_that_cannot_meet_do_not_run_alone,
        a_launcher_that_has_gone_raises_no_signal,
        the_environment_sets_the_time_for_joining,
    ],
}

roles![
    launched_rank,
    impatient_rank,
    fickle_rank,
    rank_with_a_child,
    rank_with_sigpipe,
    default_rank
];

/// Keeps the launcher's own traffic on loopback.
const MPIEXEC: &str = "mpiexec.mpich -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";

/// Starts this binary under a shell command, in which it is `$0`. It gets no input, because `mpiexec`
/// fails if that ends just as the ranks do.
fn launch(row: Row, role: &str, script: &str) -> anyhow::Result<Child> {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("exec env {script} </dev/null")])
        .arg(std::env::current_exe()?);
    Child::start_as(command, row, role)
}

async fn expect_ranks(children: &mut [Child], size: usize, provider: &str) -> Outcome {
    let mut lines = Vec::new();
    for at in 0..size {
        let line = children[at % children.len()].read_line().await;
        lines.push(line.context("mpiexec.mpich is in the Debian package mpich")?);
    }
    lines.sort();
    let expected = (0..size).map(|rank| format!("{rank:02} of {size} on {provider}"));
    assert_eq!(lines, Vec::from_iter(expected));
    Ok(())
}

/// Starts three tasks, each with the variables that `of_rank` gives.
async fn run_tasks(row: Row, provider: &str, of_rank: impl Fn(usize) -> String) -> Outcome {
    let start = |rank| launch(row, "launched_rank", &format!("{} $0", of_rank(rank)));
    let mut tasks = (0..3).map(start).collect::<anyhow::Result<Vec<_>>>()?;
    expect_ranks(&mut tasks, 3, provider).await?;
    futures::future::try_join_all(tasks.into_iter().map(Child::finish)).await?;
    Ok(())
}

async fn run_job(row: Row, script: &str, size: usize) -> Outcome {
    let mut job = [launch(row, "launched_rank", script)?];
    expect_ranks(&mut job, size, "local").await?;
    let [job] = job;
    job.finish().await
}

async fn mpiexec_starts_32_ranks_on_shm(row: Row) -> Outcome {
    run_job(row, &format!("{MPIEXEC} -n 32 $0"), 32).await
}

async fn mpiexec_can_serve_pmi_at_a_port(row: Row) -> Outcome {
    run_job(row, &format!("{MPIEXEC} -pmi-port -n 3 $0"), 3).await
}

async fn with_no_launcher_there_is_one_rank(row: Row) -> Outcome {
    run_job(row, "$0", 1).await
}

async fn a_rank_that_mpiexec_starts_and_that_never_joins_is_named(row: Row) -> Outcome {
    let script = format!("{MPIEXEC} -n 1 $0 : -n 1 true 2>&1");
    let mut job = launch(row, "impatient_rank", &script)?;
    expect(&mut job, "rank 1 did not come within 2s [TimedOut]").await
}

async fn a_pmi_descriptor_that_was_closed_is_an_error(row: Row) -> Outcome {
    let mut task = launch(row, "impatient_rank", "PMI_FD=999 PMI_RANK=0 PMI_SIZE=2 $0")?;
    expect(&mut task, "PMI_FD is 999, which is no open socket").await
}

async fn a_rank_under_mpiexec_that_drops_its_join_fails_the_others_at_once(row: Row) -> Outcome {
    let mut job = launch(row, "fickle_rank", &format!("{MPIEXEC} -n 2 $0"))?;
    expect(&mut job, "rank 1: it gave up joining [ConnectionLost]").await
}

async fn a_ranks_child_does_not_inherit_the_pmi_descriptor(row: Row) -> Outcome {
    let mut job = launch(row, "rank_with_a_child", &format!("{MPIEXEC} -n 1 $0"))?;
    expect(&mut job, "before: true, after: false").await?;
    job.finish().await
}

/// The job's own rank 1 starts only when the other has been refused.
async fn a_task_of_another_launch_is_refused(row: Row) -> Outcome {
    let with_id = async |own: &str, other: &str| {
        let master = rendezvous_point();
        let (host, port) = (master.ip(), master.port());
        let start = |role, rank, id| {
            let shared = format!("MASTER_ADDR={host} MASTER_PORT={port} WORLD_SIZE=2");
            launch(row, role, &format!("{shared} RANK={rank} {id} $0"))
        };
        let first = start("launched_rank", 0, own)?;
        let mut foreign = start("fickle_rank", 1, other)?;
        expect(&mut foreign, "another job has this port").await?;
        expect_ranks(&mut [first, start("launched_rank", 1, own)?], 2, "local").await
    };
    with_id("PBS_JOBID=1", "PBS_JOBID=2").await?;
    with_id(
        "TORCHELASTIC_RUN_ID=a FABRIC_ASYNC_JOB_ID=1",
        "TORCHELASTIC_RUN_ID=a FABRIC_ASYNC_JOB_ID=2",
    )
    .await?;
    // The user's id joins what the batch system divides.
    let place = rendezvous_point();
    run_tasks(row, "local", |rank| {
        let shared = format!("FABRIC_ASYNC_RENDEZVOUS={place} FABRIC_ASYNC_JOB_ID=1 WORLD_SIZE=3");
        format!("{shared} RANK={rank} PBS_JOBID={rank}")
    })
    .await
}

async fn torchrun_may_hold_the_master_port(row: Row) -> Outcome {
    let master = rendezvous_point();
    let _store = TcpListener::bind(master).await?;
    let (host, port) = (master.ip(), master.port());
    let shared =
        format!("TORCHELASTIC_RUN_ID=none MASTER_ADDR={host} MASTER_PORT={port} FI_PROVIDER=tcp");
    run_tasks(row, "tcp;ofi_rxm", |rank| {
        format!("{shared} WORLD_SIZE=3 RANK={rank}")
    })
    .await
}

async fn slurm_and_open_mpi_tasks_find_each_other(row: Row) -> Outcome {
    let host = rendezvous_point().ip();
    let step =
        format!("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST={host} SLURM_STEP_NUM_TASKS=3");
    run_tasks(row, "local", |rank| format!("{step} SLURM_PROCID={rank}")).await?;
    let job = format!("PMIX_NAMESPACE=job@1 MASTER_ADDR={host} OMPI_COMM_WORLD_SIZE=3");
    run_tasks(row, "local", |rank| {
        format!("{job} OMPI_COMM_WORLD_RANK={rank}")
    })
    .await
}

async fn tasks_that_cannot_meet_do_not_run_alone(row: Row) -> Outcome {
    let mut task = launch(row, "impatient_rank", "SLURM_PROCID=1 SLURM_NTASKS=4 $0")?;
    expect(&mut task, "set FABRIC_ASYNC_RENDEZVOUS").await
}

async fn a_launcher_that_has_gone_raises_no_signal(row: Row) -> Outcome {
    let mut task = launch(
        row,
        "rank_with_sigpipe",
        "PMI_FD=100 PMI_RANK=0 PMI_SIZE=2 $0",
    )?;
    expect(&mut task, "the launcher's PMI socket").await?;
    task.finish().await
}

async fn the_environment_sets_the_time_for_joining(row: Row) -> Outcome {
    for (limit, words) in [
        ("100ms", "ranks 1, 2 did not come within 100ms"),
        ("soon", "FABRIC_ASYNC_JOIN_TIMEOUT"),
    ] {
        let place = format!(
            "RANK=0 WORLD_SIZE=3 FABRIC_ASYNC_RENDEZVOUS={}",
            rendezvous_point()
        );
        let script = format!("{place} FABRIC_ASYNC_JOIN_TIMEOUT={limit} $0");
        expect(&mut launch(row, "default_rank", &script)?, words).await?;
    }
    Ok(())
}

async fn default_rank(_: Row) -> Outcome {
    println!("{:?}", Group::join().await);
    Ok(())
}

async fn rank_with_sigpipe(row: Row) -> Outcome {
    let (socket, _) = std::os::unix::net::UnixStream::pair()?;
    // SAFETY: no handler is installed, and nothing else in this process has that descriptor.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&socket), 100);
    }
    default_rank(row).await
}

async fn launched_rank(_: Row) -> Outcome {
    let group = Group::builder().timeout(NEVER).join().await?;
    exercise(&group, 1).await?;
    let (rank, size, provider) = (group.rank(), group.size(), group.domain().provider().name());
    assert_eq!((group.local_rank(), group.local_size()), (rank, size));
    println!("{rank:02} of {size} on {provider}");
    Ok(())
}

/// Under `mpiexec`, rank 1 drops its join and lives on. Any other rank tells how its own ended.
async fn fickle_rank(_: Row) -> Outcome {
    let builder = Group::builder().timeout(NEVER);
    if std::env::var("PMI_RANK").is_ok_and(|rank| rank == "1") {
        assert!(builder.join().now_or_never().is_none());
        return std::future::pending().await;
    }
    println!("{:?}", builder.join().await);
    Ok(())
}

async fn rank_with_a_child(_: Row) -> Outcome {
    let is_inherited = async || {
        let mut child = Command::new("sh");
        child.args(["-c", "test -S /proc/$$/fd/$PMI_FD"]);
        anyhow::Ok(child.status().await?.success())
    };
    let before = is_inherited().await?;
    let _group = Group::builder().timeout(NEVER).join().await?;
    println!("before: {before}, after: {}", is_inherited().await?);
    Ok(())
}

async fn impatient_rank(row: Row) -> Outcome {
    println!(
        "{:?}",
        Group::builder().timeout(short_limit(row)).join().await
    );
    Ok(())
}
