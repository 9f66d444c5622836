//! A domain's thread, and the tasks on it.

use std::cell::Cell;
use std::future::pending;
use std::rc::Rc;
use std::{fs, panic, thread};

use fabric_async::{Domain, ErrorKind, Policy, spawn_local};
use futures::StreamExt;
use futures::future::try_join_all;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::oneshot;

use super::support::*;
use crate::harness::{Link, Outcome, Row, cases, connected, every_row, tcp};

cases! {
    tcp => [
        the_thread_is_named,
        the_thread_is_pinned_only_within_the_inherited_mask,
        block_on_needs_no_runtime,
        tasks_need_not_be_send,
        a_task_runs_on_without_its_handle,
        abort_drops_the_task,
        a_panic_stays_within_its_task,
        blocking_or_spawning_on_the_wrong_thread_panics_with_advice,
        a_task_that_never_rests_starves_nothing,
        shutdown_cancels_tasks_on_their_own_thread,
        a_task_may_shut_its_own_domain_down,
    ],
    connected => [shutdown_fails_what_is_pending_and_what_comes_later, several_domains_work_apart],
    every_row => [every_policy_carries_messages, the_last_handle_ends_the_thread],
}

async fn the_thread_is_named(row: Row) -> Outcome {
    let named = row.domain_builder().thread_name("poller").build()?;
    for (domain, name) in [(row.domain()?, "fabric-tcp"), (named, "poller")] {
        let known = fs::read_to_string(thread_of(&domain).await?.join("comm"))?;
        assert_eq!(known.trim_end(), name);
    }
    Ok(())
}

async fn the_thread_is_pinned_only_within_the_inherited_mask(row: Row) -> Outcome {
    let mask_of = async |domain: Domain| domain.spawn(async { sched_getaffinity(None) }).await;
    let inherited = sched_getaffinity(None)?;
    assert_eq!(mask_of(row.domain()?).await??, inherited);

    let last = (0..CpuSet::MAX_CPU).rfind(|&cpu| inherited.is_set(cpu));
    let (last, mut only) = (last.expect("it runs somewhere"), CpuSet::new());
    only.set(last);
    assert_eq!(
        mask_of(row.domain_builder().pin_to_cpu(last).build()?).await??,
        only
    );
    assert_eq!(sched_getaffinity(None)?, inherited);

    // Each case has a thread of its own, so this affects no other.
    sched_setaffinity(None, &only)?;
    let outside = row.domain_builder().pin_to_cpu(last ^ 1).build();
    let (call, allowed) = (call_on("open a domain", row), format!("[{last}]"));
    assert_fails(outside, ErrorKind::InvalidInput, &[&call, &allowed]);
    Ok(())
}

async fn block_on_needs_no_runtime(row: Row) -> Outcome {
    let plain = thread::spawn(move || {
        let link = Link::on(row.domain()?);
        let borrowed = Rc::new(thread::current().id());
        link.domain.block_on(async {
            assert_eq!(thread::current().id(), *borrowed);
            tokio::time::sleep(BRIEF / 50).await;
            let (a, b) = row.join(&link, &link).await?;
            exchange(a.connection(), b.connection()).await
        })
    });
    plain.join().expect("it does not panic")
}

async fn tasks_need_not_be_send(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let domain = b.domain().clone();
    let counting = domain.spawn_with(async move || {
        let count = Rc::new(Cell::new(0));
        let reader = |_| {
            let count = Rc::clone(&count);
            spawn_local(b.messages().for_each(move |message| {
                count.set(count.get() + usize::from(message.is_ok()));
                async {}
            }))
        };
        try_join_all((0..4).map(reader)).await.map(|_| count.get())
    });
    send_numbered(&a, 1000).await?;
    drop(a);
    assert_eq!(counting.await??, 1000);
    Ok(())
}

async fn a_task_runs_on_without_its_handle(row: Row) -> Outcome {
    let domain = row.domain()?;
    let ((ask, asked), (answer, answered)) = (oneshot::channel(), oneshot::channel());
    drop(domain.spawn(async { answer.send(asked.await) }));
    ask.send(7).expect("the task is there");
    assert_eq!(answered.await??, 7);
    Ok(())
}

async fn abort_drops_the_task(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let (domain, (start, started)) = (b.domain().clone(), oneshot::channel());
    let task = domain.spawn(async move { (start.send(()), b.recv().await) });
    started.await?;
    assert!(!task.is_finished());
    task.abort();
    assert!(task.await.is_err_and(|error| error.is_cancelled()));
    expect_end(&a).await?;

    let finished = domain.spawn(async { 7 });
    eventually(|| finished.is_finished()).await;
    finished.abort();
    assert_eq!(finished.await?, 7);
    Ok(())
}

async fn a_panic_stays_within_its_task(row: Row) -> Outcome {
    /// It unwinds without the hook, which would print.
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic::resume_unwind(Box::new("bang"));
        }
    }

    let (a, b) = pair(row).await?;
    let domain = a.domain();
    let in_poll = domain.spawn(async { drop(Bomb) });
    let in_making = domain.spawn_with(|| {
        drop(Bomb);
        async {}
    });
    for task in [in_poll, in_making] {
        let error = task.await.expect_err("it panicked");
        assert_eq!(error.to_string(), "the task panicked: bang");
        assert_eq!(error.try_into_panic()?.downcast_ref(), Some(&"bang"));
    }
    let bomb = Bomb;
    let in_drop = domain.spawn(async move { (pending::<()>().await, drop(bomb)) });
    in_drop.abort();
    assert!(in_drop.await.is_err());
    assert_eq!(domain.spawn(async { 7 }).await?, 7);
    exchange(&a, &b).await
}

async fn blocking_or_spawning_on_the_wrong_thread_panics_with_advice(row: Row) -> Outcome {
    let domain = row.domain()?;
    let inner = domain.clone();
    let blocked = domain.spawn(async move { inner.block_on(async {}) }).await;
    assert!(blocked.is_err_and(|error| error.to_string().contains("await instead")));
    let spawned = tokio::spawn(async { drop(spawn_local(async {})) }).await;
    assert!(spawned.is_err_and(|error| error.to_string().contains("Domain::spawn_with")));
    Ok(())
}

async fn a_task_that_never_rests_starves_nothing(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let restless = link.domain.spawn(std::future::poll_fn(|cx| {
        cx.waker().wake_by_ref();
        std::task::Poll::<()>::Pending
    }));
    let beside = link.domain.clone().spawn(async move {
        let (a, b) = row.join(&link, &link).await?;
        exchange(a.connection(), b.connection()).await
    });
    beside.await??;
    assert!(!restless.is_finished());
    Ok(())
}

async fn shutdown_cancels_tasks_on_their_own_thread(row: Row) -> Outcome {
    struct Witness(Rc<std::sync::mpsc::Sender<thread::ThreadId>>);

    impl Drop for Witness {
        fn drop(&mut self) {
            let _ = self.0.send(thread::current().id());
        }
    }

    let domain = row.domain()?;
    let ((tell, dropped_on), (start, started)) = (std::sync::mpsc::channel(), oneshot::channel());
    let task = domain.spawn_with(async move || {
        let _witness = Witness(Rc::new(tell));
        let _ = start.send(thread::current().id());
        pending::<()>().await
    });
    let ran_on = started.await?;
    domain.shutdown().await;
    assert_eq!(dropped_on.try_recv()?, ran_on);
    for task in [task, domain.spawn(async {}), domain.spawn_with(async || {})] {
        assert!(task.await.is_err_and(|error| error.is_cancelled()));
    }
    Ok(())
}

async fn a_task_may_shut_its_own_domain_down(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let domain = a.domain().clone();
    let task = a.domain().spawn(async move { domain.shutdown().await });
    assert!(task.await.is_err_and(|error| error.is_cancelled()));
    expect_end(&b).await
}

async fn shutdown_fails_what_is_pending_and_what_comes_later(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (a, b) = connect_pair(&listener, &client).await?;
    let (domain, unanswering) = (listener.domain(), Link::on(a.domain().clone()));
    let (own, unanswering) = (Link::on(domain.clone()), unanswering.listen(row).await?);
    let mut incoming = listener.clone().into_incoming();
    let (received, accepted, made, streamed, request) = tokio::join!(
        b.recv(),
        listener.accept(),
        own.connect(unanswering.local_addr()),
        incoming.next(),
        async {
            let request = unanswering.request().await;
            domain.shutdown().await;
            request
        },
    );
    assert!(streamed.is_none() && request.is_ok());
    for (call, result) in [
        ("recv", received.map(drop)),
        ("accept", accepted.map(drop)),
        ("connect", made.map(drop)),
        ("send", b.send_slice(b"late").await),
        ("bind", own.listen(row).await.map(drop)),
        (
            "connect",
            own.connect(unanswering.local_addr()).await.map(drop),
        ),
    ] {
        assert_fails(
            result,
            ErrorKind::Closed,
            &[&call, &row.provider, &"domain was shut down"],
        );
    }
    domain.shutdown().await;
    expect_end(&a).await
}

async fn several_domains_work_apart(row: Row) -> Outcome {
    let (first, second) = (pair(row).await?, pair(row).await?);
    let ends = [&first.0, &first.1, &second.0, &second.1];
    let threads = try_join_all(ends.map(|end| thread_of(end.domain()))).await?;
    assert_eq!(std::collections::HashSet::<_>::from_iter(threads).len(), 4);

    // A connection may be used from another domain's thread.
    let (domain, (a, b)) = (first.0.domain(), second.clone());
    domain
        .spawn(async move { exchange(&a, &b).await })
        .await??;
    domain.shutdown().await;
    exchange(&second.0, &second.1).await
}

async fn every_policy_carries_messages(row: Row) -> Outcome {
    for policy in [Policy::Busy, Policy::Adaptive, Policy::Sleeping] {
        let link = Link::on(row.domain_builder().policy(policy).build()?);
        let (a, b) = row.join(&link, &link).await?;
        // One end is on the domain's thread, and the other is not.
        let echo = link.domain.spawn(async move {
            for _ in 0..20 {
                b.peer.send(b.message().await?).await?;
            }
            anyhow::Ok(b)
        });
        for number in 0..20 {
            let sent = a.peer.send(numbered(number)).await?;
            assert_eq!(*a.message().await?, sent, "{policy:?}");
        }
        echo.await??;
    }
    Ok(())
}

async fn the_last_handle_ends_the_thread(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let thread = thread_of(&link.domain).await?;
    let (a, b) = row.join(&link, &link).await?;
    drop(link.domain.spawn(pending::<()>()));
    drop(link);
    a.peer.send("hello").await?;
    assert_eq!(*b.message().await?, *b"hello");
    assert!(thread.exists());
    drop((a, b));
    eventually(|| !thread.exists()).await;
    Ok(())
}
