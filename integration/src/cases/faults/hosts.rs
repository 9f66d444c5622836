//! The program around the library misbehaves: its tasks, its wakers or its runtime.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::{panic, thread};

use anyhow::{Context as _, ensure};
use bytes::Bytes;
use fabric_async::{Access, CompletionLevel, ErrorKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;

use super::{PATIENT, reliable_software, software};
use crate::cases::connections::support::{BRIEF, assert_fails, block_thread_of, eventually};
use crate::cases::pattern;
use crate::cases::streams::support::{connect_pair, each_carrier, pass, service};
use crate::harness::{End, Outcome, Row, cases};

cases! {
    reliable_software => [
        wakers_and_destructors_may_call_the_library,
        a_panic_or_a_blocked_thread_loses_nothing,
        tokio_may_shut_down_first,
    ],
    |row| software(row) && each_carrier(row) => [a_waker_that_panics_harms_no_other_stream],
}

async fn ping(from: &End, to: &End, len: usize) -> Outcome {
    let sending = async { Ok(from.peer.send(pattern(len, len)).await?) };
    let (sent, got) = tokio::try_join!(sending, to.message())?;
    ensure!(*got == sent);
    Ok(())
}

/// A task that is polled from within its own waker, on whichever thread wakes it.
struct Inline {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    wakes: AtomicUsize,
}

impl Wake for Inline {
    fn wake(self: Arc<Self>) {
        if self.wakes.fetch_add(1, Ordering::SeqCst) > 0 {
            return;
        }
        let (waker, mut due) = (Waker::from(Arc::clone(&self)), 1);
        while due > 0 {
            let cx = &mut Context::from_waker(&waker);
            let mut future = self.future.lock().expect("it does not panic");
            future.take_if(|future| future.as_mut().poll(cx).is_ready());
            drop(future);
            due = self.wakes.fetch_sub(due, Ordering::SeqCst) - due;
        }
    }
}

/// Bytes that send a message when the library lets go of them.
struct Talkative(Vec<u8>, End);

impl AsRef<[u8]> for Talkative {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Talkative {
    fn drop(&mut self) {
        let send = self.1.peer.send("released").start();
        send.try_detach().expect("the link works");
    }
}

async fn wakers_and_destructors_may_call_the_library(row: Row) -> Outcome {
    const COUNT: usize = 40;
    let ((a, b), (report, reported)) = (row.pair().await?, oneshot::channel());
    let bytes = Bytes::from_owner(Talkative(pattern(1, 10_000), a.clone()));
    let send = a.peer.send(bytes).completion(CompletionLevel::Delivered);
    send.start()
        .try_detach()
        .map_err(fabric_async::Error::from)?;
    ensure!(*b.message().await? == pattern(1, 10_000) && *b.message().await? == *b"released");

    // It receives, registers, sends, closes and drops its last handle, all inside a waker.
    let serving = async move {
        for _ in 0..COUNT {
            let message = b.message().await?;
            let region = b.register(message.len(), Access::empty()).await?;
            region.copy_from(0, &message)?;
            b.peer.send(region).await?;
        }
        b.message().await?;
        Outcome::Ok(b.shutdown().await?)
    };
    let future = Box::pin(async { drop(report.send(serving.await)) });
    Arc::new(Inline {
        future: Mutex::new(Some(future)),
        wakes: AtomicUsize::new(0),
    })
    .wake();
    for number in 0..COUNT {
        ping(&a, &a, 1 + number * 600).await?;
    }
    a.peer.send("the end").await?;
    reported.await?
}

/// It unwinds without the hook, which would print.
#[derive(Default)]
struct Panicking(AtomicUsize);

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        // A future that wakes itself does so within its poll, where the panic would be the caller's.
        if self.0.fetch_add(1, Ordering::SeqCst) >= Self::ARMED {
            panic::resume_unwind(Box::new("in a waker"));
        }
    }
}

impl Panicking {
    const ARMED: usize = 1 << 30;

    /// Polls `future` until it sleeps, and has the next wake-up panic.
    fn put_to_sleep(mut future: Pin<&mut impl Future>) -> Arc<Self> {
        let this = Arc::new(Self::default());
        let waker = Waker::from(Arc::clone(&this));
        loop {
            let before = this.0.load(Ordering::SeqCst);
            assert!(
                future
                    .as_mut()
                    .poll(&mut Context::from_waker(&waker))
                    .is_pending()
            );
            let order = Ordering::SeqCst;
            if (this.0.compare_exchange(before, Self::ARMED, order, order)).is_ok() {
                return this;
            }
        }
    }

    async fn has_panicked(&self) {
        eventually(|| self.0.load(Ordering::SeqCst) > Self::ARMED).await;
    }
}

async fn a_panic_or_a_blocked_thread_loses_nothing(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let mut receiving = pin!(tokio::task::unconstrained(b.message()));
    let waker = Panicking::put_to_sleep(receiving.as_mut());
    a.peer.send("woken").await?;
    waker.has_panicked().await;
    ensure!(*receiving.await? == *b"woken");

    // A task panics with a receive pending and a send under way.
    let own = b.clone();
    let task = b.domain().spawn(async move {
        let mut receiving = pin!(own.recv());
        assert!(futures::poll!(&mut receiving).is_pending());
        let mut send = own.peer.send(pattern(2, 10_000)).start();
        (&mut send).await.expect("the link works");
        panic::resume_unwind(Box::new("in a task"));
    });
    ensure!(task.await.is_err_and(|error| !error.is_cancelled()));
    ensure!(*a.message().await? == pattern(2, 10_000));

    // A task blocks the thread while others wait, beyond their spin.
    let (blocked, own) = (block_thread_of(b.domain()).await?, b.clone());
    let waiting = tokio::spawn(async move { own.message().await });
    tokio::time::sleep(BRIEF / 5).await;
    let send = a.peer.send(pattern(3, 10_000)).start();
    tokio::time::sleep(BRIEF / 5).await;
    drop(blocked);
    ensure!(*waiting.await?? == send.await?);
    ping(&b, &a, 8).await
}

async fn a_waker_that_panics_harms_no_other_stream(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let ((mut a, mut b), (mut c, mut d)) = (
        connect_pair(&listener, &client).await?,
        connect_pair(&listener, &client).await?,
    );
    {
        let mut reading = pin!(tokio::task::unconstrained(b.read_u8()));
        let waker = Panicking::put_to_sleep(reading.as_mut());
        a.write_u8(7).await?;
        waker.has_panicked().await;
        ensure!(reading.await? == 7);
    }
    let both = async { tokio::try_join!(pass(&mut a, &mut b, 100), pass(&mut c, &mut d, 100)) };
    tokio::time::timeout(PATIENT / 2, both).await??;
    Ok(())
}

async fn tokio_may_shut_down_first(row: Row) -> Outcome {
    let in_a_runtime = move || {
        tokio::runtime::Runtime::new()?.block_on(async {
            let (a, b) = row.pair().await?;
            let own = b.clone();
            tokio::spawn(async move { own.recv().await });
            let sleeper = b
                .domain()
                .spawn(async { tokio::time::sleep(PATIENT * 9).await });
            // Tasks run in order, so by now it sleeps on this runtime's timer.
            b.domain().spawn(async {}).await?;
            anyhow::Ok((a, b, sleeper))
        })
    };
    let (a, b, sleeper) = thread::spawn(in_a_runtime)
        .join()
        .ok()
        .context("it panicked")??;
    ensure!(
        sleeper.await.is_err(),
        "Tokio's timer panics once its runtime is gone"
    );
    ping(&a, &b, 10_000).await?;

    let region = b.register(8, Access::READ).await?;
    let standing_still = block_thread_of(b.domain()).await?;
    let read = a.peer.read(vec![0; 8], region.remote());
    match super::needs_its_peer(&row) {
        true => _ = assert_fails(read.timeout(BRIEF).await, ErrorKind::TimedOut, &[]),
        false => _ = read.await?,
    }
    drop(standing_still);
    Ok(a.shutdown().await?)
}
