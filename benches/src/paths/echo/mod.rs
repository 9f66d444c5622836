//! The echo on every path that has tasks. The target has a task for each link, and the initiator has
//! one that waits on each idle link, as a service would.

mod line;

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fabric_async::Domain;
use futures::future::{BoxFuture, select_all, try_join_all};
use tokio::sync::Notify;

use self::line::Line;
use super::{Side, Via, library};
use crate::case::{Case, EndpointKind, Mode, Role, Setting, name};
use crate::meter::{Meter, Samples};

/// Where tasks run.
enum Home {
    Tokio,
    Domain(Domain),
}

type Task<T> = BoxFuture<'static, Result<T>>;

/// Counts the requests of a phase down.
#[derive(Default)]
struct Tally {
    left: AtomicU64,
    done: Notify,
}

pub(super) fn check(via: Via, case: &Case) -> Result<()> {
    let Setting { links, tasks, .. } = case.setting;
    match (via, case.mode) {
        (Via::TcpBesideFabric, mode) if mode != Mode::Echo => {
            bail!("--via {} is only for an echo", name(via))
        }
        (Via::Raw | Via::RawNoFd | Via::Executor | Via::Tokio, Mode::Echo) => ensure!(
            links == 1 || case.endpoint == EndpointKind::Msg,
            "--links needs --endpoint msg, or --via stream"
        ),
        (Via::Stream | Via::TokioTcp | Via::TcpBesideFabric, Mode::Echo) => ensure!(
            tasks <= links,
            "--via {} needs a link for each task",
            name(via)
        ),
        (_, Mode::Echo) => bail!("--via {} has no echo", name(via)),
        _ => {}
    }
    Ok(())
}

pub(super) fn run(via: Via, case: &Case, side: &Side) -> Result<Samples> {
    let runtime = super::runtime(case)?;
    let samples = runtime.block_on(async {
        match via {
            Via::Stream => measure(case, side, Home::Tokio, line::streams(case, side).await?).await,
            Via::TokioTcp => measure(case, side, Home::Tokio, line::tcp(case, side).await?).await,
            Via::TcpBesideFabric => beside_fabric(case, side).await,
            _ => {
                let domain = library::domain(case, side)?;
                let lines = line::messages(&domain, case, side).await?;
                let home = match via {
                    Via::Executor => Home::Domain(domain),
                    _ => Home::Tokio,
                };
                measure(case, side, home, lines).await
            }
        }
    })?;
    side.control.barrier()?;
    Ok(samples)
}

async fn beside_fabric(case: &Case, side: &Side) -> Result<Samples> {
    let alone = Case {
        setting: Setting {
            links: 1,
            tasks: 1,
            ..case.setting
        },
        ..case.clone()
    };
    let (_, mut lines) = line::messages(&library::domain(case, side)?, &alone, side).await?;
    let (mut line, role) = (lines.remove(0), side.role);
    let busy = Home::Tokio.spawn(async move {
        if role == Role::Initiator {
            line.send().await?;
        }
        answer(line, Arc::default()).await
    });
    let lines = line::tcp(case, side).await?;
    tokio::select! {
        samples = measure(case, side, Home::Tokio, lines) => samples,
        ended = busy => ended,
    }
}

/// `lines` has one for each task, and then one for each idle link; at the target, one for each link.
async fn measure<L: Line>(
    case: &Case,
    side: &Side,
    home: Home,
    (transport, mut lines): (String, Vec<L>),
) -> Result<Samples> {
    let (tally, mut meter) = (Arc::new(Tally::default()), Meter::new(case, side.role));
    let askers = match side.role {
        Role::Initiator => case.setting.tasks,
        Role::Target => 0,
    };
    let answerers = lines.split_off(askers).into_iter();
    let answering: Vec<_> = answerers
        .map(|line| home.spawn(answer(line, tally.clone())))
        .collect();
    // In a task of its own, so that a phase's end does not poll them all.
    let mut failure = Home::Tokio.spawn(async {
        match answering.is_empty() {
            true => pending().await,
            false => select_all(answering).await.0,
        }
    });

    let mut times = Vec::new();
    for (rounds, gap) in case
        .phases()
        .into_iter()
        .zip([Duration::ZERO, case.setting.gap])
    {
        tally.left.store(rounds, Ordering::Relaxed);
        side.control.barrier()?;
        meter.start();
        let phase = async {
            if side.role == Role::Target && rounds > 0 {
                tally.done.notified().await;
            }
            let asking = lines
                .drain(..)
                .map(|line| home.spawn(ask(line, tally.clone(), gap)));
            try_join_all(asking).await
        };
        (lines, times) = tokio::select! {
            asked = phase => asked?.into_iter().unzip(),
            failed = &mut failure => return failed,
        };
    }
    let samples = meter.finish_with(&transport, times.concat());
    side.control.barrier()?;
    Ok(samples)
}

/// Gives the time of each of its rounds in nanoseconds.
async fn ask<L: Line>(mut line: L, tally: Arc<Tally>, gap: Duration) -> Result<(L, Vec<u64>)> {
    let mut times = Vec::new();
    while tally.take().is_some() {
        if !gap.is_zero() {
            tokio::time::sleep(gap).await;
        }
        let start = Instant::now();
        line.send().await?;
        line.recv().await?;
        times.push(start.elapsed().as_nanos() as u64);
    }
    Ok((line, times))
}

/// It ends only in failure.
async fn answer<T>(mut line: impl Line, tally: Arc<Tally>) -> Result<T> {
    loop {
        line.recv().await?;
        line.send().await?;
        if tally.take() == Some(0) {
            tally.done.notify_one();
        }
    }
}

impl Tally {
    /// Takes a request if there is one, and says how many are left then.
    fn take(&self) -> Option<u64> {
        let less = |left: u64| left.checked_sub(1);
        let before = self
            .left
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
        before.ok().and_then(less)
    }
}

impl Home {
    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Task<T> {
        match self {
            Self::Tokio => {
                let task = tokio::spawn(task);
                Box::pin(async { task.await? })
            }
            Self::Domain(domain) => {
                let task = domain.spawn(task);
                Box::pin(async { task.await? })
            }
        }
    }
}
