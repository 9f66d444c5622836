//! Many futures that wait for the messages of one endpoint.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use fabric_async::{Message, Policy};
use tokio::sync::Notify;

use crate::harness::{End, Link, Outcome, Row, cases, every_row};

cases! {
    every_row => [
        a_message_wakes_the_first_of_many_readers_and_a_dropped_one_passes_it_on,
        a_reader_that_is_not_polled_again_holds_up_no_other,
        readers_in_one_task_do_not_keep_each_other_spinning,
    ],
}

const READERS: usize = 40;

struct Reader<'a> {
    future: Pin<Box<dyn Future<Output = anyhow::Result<Message>> + 'a>>,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Bell {
    has_rung: AtomicBool,
    ring: Notify,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::SeqCst);
        self.ring.notify_one();
    }
}

/// Ends on which nothing spins, so that only a message wakes a reader.
async fn quiet_pair(row: Row) -> anyhow::Result<(End, End)> {
    let link = Link::on(row.domain_builder().policy(Policy::Sleeping).build()?);
    Ok(row.join(&Link::on(row.domain()?), &link).await?)
}

fn line_up(end: &End) -> Vec<Reader<'_>> {
    let waiting_reader = |_| {
        let mut reader = Reader {
            future: Box::pin(tokio::task::unconstrained(end.message())),
            bell: Arc::default(),
        };
        let waker = Waker::from(Arc::clone(&reader.bell));
        let polled = reader
            .future
            .as_mut()
            .poll(&mut Context::from_waker(&waker));
        assert!(polled.is_pending());
        reader
    };
    (0..READERS).map(waiting_reader).collect()
}

async fn a_message_wakes_the_first_of_many_readers_and_a_dropped_one_passes_it_on(
    row: Row,
) -> Outcome {
    let (a, b) = quiet_pair(row).await?;
    // On a busy host a message can wait so long that everyone is woken, so it may take several tries.
    loop {
        let mut readers = line_up(&b);
        a.peer.send("for one").await?;
        readers[0].bell.ring.notified().await;
        drop(readers.remove(0));
        let second = readers.remove(0);
        let was_passed_on = second.bell.has_rung.load(Ordering::SeqCst);
        assert_eq!(second.future.await?, "for one");
        let is_asleep = |reader: &Reader<'_>| !reader.bell.has_rung.load(Ordering::SeqCst);
        if was_passed_on && readers.iter().all(is_asleep) {
            return Ok(());
        }
    }
}

async fn a_reader_that_is_not_polled_again_holds_up_no_other(row: Row) -> Outcome {
    let (a, b) = quiet_pair(row).await?;
    let mut readers = line_up(&b);
    a.peer.send("for anyone").await?;
    let last = readers.pop().expect("there are many");
    last.bell.ring.notified().await;
    assert_eq!(last.future.await?, "for anyone");
    Ok(())
}

/// Each is polled when the other's right to spin has lapsed, and takes it, as can happen in a `join!`.
async fn readers_in_one_task_do_not_keep_each_other_spinning(row: Row) -> Outcome {
    const OTHER_WORK: Duration = Duration::from_millis(1);
    let (_a, b) = row.pair().await?;
    // Away from Tokio's scheduler, a future that wants another poll wakes itself at once.
    let comes_to_rest = tokio::task::spawn_blocking(move || {
        let (mut readers, bell) = ([(); 2].map(|()| Box::pin(b.recv())), Arc::<Bell>::default());
        let waker = Waker::from(Arc::clone(&bell));
        (0..200).any(|_| {
            for order in [[0, 1], [1, 0]] {
                std::thread::sleep(OTHER_WORK);
                for reader in order {
                    let reader = readers[reader].as_mut();
                    assert!(reader.poll(&mut Context::from_waker(&waker)).is_pending());
                }
            }
            !bell.has_rung.swap(false, Ordering::SeqCst)
        })
    });
    assert!(comes_to_rest.await?);
    Ok(())
}
