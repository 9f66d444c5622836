//! Many futures that wait for the messages of one endpoint.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use fabric_async::{Message, Policy};
use tokio::sync::Notify;

use crate::harness::{End, Link, Outcome, Row, cases, every_row};

cases! {
    every_row => [
        a_message_wakes_the_first_of_many_readers_and_a_dropped_one_passes_it_on,
        a_reader_that_is_not_polled_again_holds_up_no_other,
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
