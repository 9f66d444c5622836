//! Halos, epochs and rings.

use fabric_async::job::{Halo, Landing, Origin, Protocol, Ready, Ring, Window};
use fabric_async::{Access, Domain, EndpointKind, Result};

use crate::jobs::on_three_ranks;

pub(crate) async fn halos() -> Result<()> {
    on_three_ranks(async |group| {
        // ANCHOR: halos
        // The ranks form a line, so each end lacks a neighbour.
        let rank = group.rank();
        let left = rank.checked_sub(1);
        let right = Some(rank + 1).filter(|&right| right < group.size());
        // Each halo has an id that its ranks agree on, and a number of elements.
        let rightward = Halo::builder(group, 0, 100).send_to(right).recv_from(left);
        let leftward = Halo::builder(group, 1, 100).send_to(left).recv_from(right);
        let (mut rightward, mut leftward) = rightward.open_with_opposite(&leftward).await?;

        for step in 0..10 {
            rightward.start_recv()?;
            leftward.start_recv()?;
            for halo in [&mut rightward, &mut leftward] {
                halo.send_buffer()?.fill([rank, step]);
                halo.start_send().await?;
            }
            // Compute the interior here, while the writes travel.
            let from_left = rightward.wait_recv().await?;
            let from_right = leftward.wait_recv().await?;
            assert_eq!(from_left.map(|edge| edge[0]), left.map(|left| [left, step]));
            assert_eq!(from_right.is_some(), right.is_some());
            rightward.wait_send().await?;
            leftward.wait_send().await?;
        }
        // ANCHOR_END: halos
        Ok(())
    })
    .await
}

pub(crate) async fn epochs() -> Result<()> {
    on_three_ranks(async |group| {
        // ANCHOR: epochs
        if group.rank() == 0 {
            let builder = Window::<u64>::builder(group, 0, 3).origins([1, 2]);
            let mut window = builder.open().await?;
            window[0] = 7;
            let exposure = window.post();
            let window = exposure.wait().await?;
            assert_eq!(*window, [7, 10, 20]);
        } else {
            let mut origin = Origin::<u64>::builder(group, 0, 0).open().await?;
            let mut epoch = origin.start().await?;
            epoch.put_slice(&[10 * group.rank() as u64], group.rank())?;
            epoch.complete().await?;
        }
        // ANCHOR_END: epochs
        Ok(())
    })
    .await
}

pub(crate) async fn prepared() -> Result<()> {
    on_three_ranks(async |group| {
        let (right, left) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        // ANCHOR: prepared
        // Each epoch has exactly one put, so it needs no close.
        let protocol = Protocol::without_close(Ready::Tag, Landing::CqData, 1)?;
        let window = Window::<u8>::builder(group, 0, 4096)
            .origins([left])
            .protocol(protocol);
        let origin = Origin::<u8>::builder(group, 0, right);
        let (mut window, mut origin) = tokio::try_join!(window.open(), origin.open())?;

        let source = group.endpoint().register(4096, Access::empty()).await?;
        let put = origin.prepare(source.clone(), 0)?;
        for step in 0..10 {
            source.copy_from(0, &[step; 4096])?;
            let exposure = window.post();
            let mut epoch = origin.start().await?;
            epoch.put_prepared(&put)?;
            epoch.complete().await?;
            window = exposure.wait().await?;
            assert_eq!(*window, [step; 4096]);
        }
        // ANCHOR_END: prepared
        Ok(())
    })
    .await
}

pub(crate) async fn rings() -> Result<()> {
    on_three_ranks(async |group| {
        let local = Domain::builder()
            .provider("local")
            .endpoint_kind(EndpointKind::Reliable);
        let (first, second) = (local.build()?, local.build()?);
        // ANCHOR: rings
        let ring = Ring::builder(group, 0).slots(4).slot_size(1 << 20);
        // Leave this out to use the group's domain alone.
        let ring = ring.domains([&first, &second]);
        if group.rank() == 0 {
            let mut sender = ring.send_to(1).await?;
            sender.send(b"small").await?;
            sender.send_with(1 << 20, |slot| slot.fill(9)).await?;
            sender.close().await?;
        } else if group.rank() == 1 {
            let mut receiver = ring.recv_from(0).await?;
            let mut lengths = Vec::new();
            while let Some(message) = receiver.recv().await? {
                lengths.push(message.len());
            }
            assert_eq!(lengths, [5, 1 << 20]);
        }
        // ANCHOR_END: rings
        Ok(())
    })
    .await
}
