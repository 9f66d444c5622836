//! Every wait ends when the rank at the other end is killed.

use std::future::pending;

use fabric_async::ErrorKind::ConnectionLost;
use fabric_async::job::{Group, Halo, Origin, RingBuilder, Window};

use super::{assert_fails, sample_of_protocols};
use crate::harness::{Child, Outcome, Row, cases, grouped, roles};

cases! {
    grouped => [every_wait_names_a_rank_that_was_killed],
}

roles!(one_sided_victim);

struct Ends {
    halo: Halo<u8>,
    rings: (
        fabric_async::job::RingSender,
        fabric_async::job::RingReceiver,
    ),
    epochs: Vec<(Window<u8>, Origin<u8>)>,
}

/// Opens one of everything in each direction.
async fn open_all(group: &Group) -> anyhow::Result<Ends> {
    let other = 1 - group.rank();
    let halo = Halo::builder(group, 0, 1 << 20)
        .send_to(other)
        .recv_from(other);
    let ring = RingBuilder::new(group, 0).slots(1);
    let mut ends = Ends {
        halo: halo.open().await?,
        rings: tokio::try_join!(ring.send_to(other), ring.recv_from(other))?,
        epochs: Vec::new(),
    };
    for (id, protocol) in (0..).zip(sample_of_protocols(group)) {
        let window = Window::builder(group, id, 1)
            .origins([other])
            .protocol(protocol);
        let origin = Origin::builder(group, id, other);
        ends.epochs
            .push(tokio::try_join!(window.open(), origin.open())?);
    }
    group.barrier().await?;
    Ok(ends)
}

async fn one_sided_victim(row: Row) -> Outcome {
    let swap = async |ours: Vec<u8>| {
        println!("{}", serde_json::to_string(&ours)?);
        anyhow::Ok(vec![serde_json::from_str(&Child::hear().await?)?, ours])
    };
    let group = Group::builder()
        .domain(&row.domain()?)
        .join_with(1, 2, swap)
        .await?;
    let _ends = open_all(&group).await?;
    pending().await
}

async fn every_wait_names_a_rank_that_was_killed(row: Row) -> Outcome {
    let child = tokio::sync::Mutex::new(Child::start(row, "one_sided_victim")?);
    let swap = async |ours: Vec<u8>| {
        let mut child = child.lock().await;
        child.write_line(serde_json::to_string(&ours)?).await?;
        anyhow::Ok(vec![ours, serde_json::from_str(&child.read_line().await?)?])
    };
    let group = Group::builder()
        .domain(&row.domain()?)
        .join_with(0, 2, swap)
        .await?;
    let Ends {
        mut halo,
        rings: (mut sender, mut receiver),
        epochs,
    } = open_all(&group).await?;
    sender.send(b"it fills the ring").await?;

    let dead = "rank 1";
    let halo = async {
        assert_fails(halo.wait_recv().await, ConnectionLost, dead);
        assert_fails(halo.start_send().await, ConnectionLost, dead);
    };
    let rings = async {
        let (sent, received) = tokio::join!(sender.send(b"no room"), receiver.recv());
        assert_fails(sent, ConnectionLost, dead);
        assert_fails(received, ConnectionLost, dead);
    };
    let epochs = epochs.into_iter().map(async |(window, mut origin)| {
        let (waited, started) = tokio::join!(window.post().wait(), origin.start());
        assert_fails(waited, ConnectionLost, dead);
        assert_fails(started, ConnectionLost, dead);
    });
    let opening = async {
        let opened = RingBuilder::new(&group, 1).recv_from(1).await;
        assert_fails(opened, ConnectionLost, dead);
    };
    let epochs = futures::future::join_all(epochs);
    tokio::join!(biased; halo, rings, epochs, opening, child.into_inner().kill()).4
}
