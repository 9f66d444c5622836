//! The end of a session just after its last transfer or message, and that of its listener or runtime.

use fabric_async::transfer::{Pool, Session};

use super::*;
use crate::harness::cases;

cases! {
    each_carrier => [
        a_lease_that_was_read_whole_outlasts_its_reader,
        a_session_ends_in_order_though_its_runtime_ends_with_it,
    ],
    socket => [a_listener_frees_its_port_at_once, connecting_without_a_runtime_is_an_error],
}

async fn a_lease_that_was_read_whole_outlasts_its_reader(row: Row) -> Outcome {
    let pool = Pool::new(1000, 4).await?;
    let weights = filled(pool.allocate(2).await?, 3)?;
    // With shared memory, a session takes a tenth of a second to open under the sanitizer.
    let rounds = match row.provider {
        "local" | "shm" => 40,
        _ => row.repeats(300),
    };
    for _ in 0..rounds {
        let (reader, owner) = sessions(row).await?;
        let lease = owner.lease_for_reading(&weights);
        let remote = lease.remote()?;
        let lease = tokio::spawn(lease);
        let copy = reader.read(pool.allocate(2).await?, remote).await?;
        drop(reader);
        assert_holds(&copy, 3);
        lease.await??;
    }
    Ok(())
}

/// The client never reads the answer, so merely dropping its stream would reset that.
async fn a_session_ends_in_order_though_its_runtime_ends_with_it(row: Row) -> Outcome {
    let (listener, message) = (listener(row).await?, pattern(1, 8 * KIB));
    let builder = Session::builder().rail_with(listener.local_addr(), client(row)?);
    let (sent, (release, released)) = (message.clone(), std::sync::mpsc::channel::<()>());
    let main = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            let session = builder.connect().await?;
            session.send(&sent).await?;
            _ = released.recv();
            anyhow::Ok(())
        })
    });
    let server = listener.accept().await?;
    assert_eq!(server.recv().await?.unwrap_or_default(), message);
    server.send(b"it has come").await?;
    drop(release);
    main.await??;
    assert_eq!(server.recv().await?, None);
    Ok(())
}

async fn a_listener_frees_its_port_at_once(row: Row) -> Outcome {
    let address = listener(row).await?.local_addr();
    Ok(std::net::TcpListener::bind(address).map(drop)?)
}

async fn connecting_without_a_runtime_is_an_error(row: Row) -> Outcome {
    let listener = listener(row).await?;
    let builder = Session::builder().rail_with(listener.local_addr(), client(row)?);
    let outside = std::thread::spawn(move || futures::executor::block_on(builder.connect()));
    let connected = outside.join().expect("it does not panic");
    assert_fails(
        connected,
        fabric_async::ErrorKind::InvalidInput,
        &[&"Tokio"],
    );
    Ok(())
}
