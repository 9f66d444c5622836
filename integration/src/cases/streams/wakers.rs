//! A waker that runs inline may drop the stream whose work woke it.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use fabric_async::net::FabricStream;
use tokio::sync::oneshot;

use super::support::*;
use crate::harness::{Outcome, Row, cases, tcp};

cases! {
    |row| each_carrier(row) && fabric(row) => [a_waker_may_drop_a_stream_that_failed],
    tcp => [a_waker_may_drop_a_stream_that_freed_a_buffer],
}

/// The sender is dropped after the stream, which shows that the stream's drop has returned.
type Owned = (FabricStream, oneshot::Sender<()>);

/// The outer option is empty once it has been woken.
struct Dropper(Mutex<Option<Option<Owned>>>);

impl Wake for Dropper {
    fn wake(self: Arc<Self>) {
        let owned = self.0.lock().unwrap().take();
        drop(owned);
    }
}

/// Leaves `future` pending, with a waker that drops `stream`. Gives the stream back if it is ready.
fn drop_when_woken(
    mut future: Pin<&mut impl Future>,
    stream: FabricStream,
) -> Result<oneshot::Receiver<()>, Box<FabricStream>> {
    loop {
        let dropper = Arc::new(Dropper(Mutex::new(Some(None))));
        let waker = Waker::from(Arc::clone(&dropper));
        let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
        if polled.is_ready() {
            return Err(Box::new(stream));
        }
        // A future that spins has woken itself already.
        if let Some(slot) = &mut *dropper.0.lock().unwrap() {
            let (watch, dropped) = oneshot::channel();
            *slot = Some((stream, watch));
            return Ok(dropped);
        }
    }
}

async fn a_waker_may_drop_a_stream_that_failed(row: Row) -> Outcome {
    let (a, b) = pair(row).await?;
    let arrivals = a.link().peer()?.domain().arrivals();
    let mut arrival = pin!(tokio::task::unconstrained(arrivals.recv()));
    let dropped = drop_when_woken(arrival.as_mut(), a).expect("nothing has arrived");
    b.reset("on purpose");
    assert!(dropped.await.is_err());
    assert!(arrival.await.is_err());
    Ok(())
}

async fn a_waker_may_drop_a_stream_that_freed_a_buffer(row: Row) -> Outcome {
    let domain = row.domain_builder().pool_limit(MIB).build()?;
    let listener = server(row)?.bind(row.any_port()).await?;
    let (mut a, mut b) = connect_pair(&listener, &any_client().domain(&domain)).await?;
    loop {
        // The frame's buffer is freed by a later frame or by the keep-alive timer.
        pass(&mut a, &mut b, 32 * KIB).await?;
        let mut whole_pool = pin!(tokio::task::unconstrained(domain.buffer(MIB)));
        match drop_when_woken(whole_pool.as_mut(), a) {
            Ok(dropped) => {
                assert!(dropped.await.is_err());
                return Ok(whole_pool.await.map(drop)?);
            }
            Err(stream) => a = *stream,
        }
    }
}
