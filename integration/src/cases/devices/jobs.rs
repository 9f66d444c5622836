//! Halos and epochs in device memory.

use std::pin::pin;

use fabric_async::device::{Interface, Path};
use fabric_async::job::{Group, Halo, Origin, Window};
use fabric_async::{Access, ErrorKind};
use futures::poll;
use tokio::sync::oneshot;

use super::{CHUNK, HostDevice, reaches_devices};
use crate::cases::memory::{assert_fails, assert_same};
use crate::cases::one_sided::sample_of_protocols;
use crate::cases::pattern;
use crate::harness::{Outcome, Row, cases, grouped, join_all};

cases! {
    grouped => [
        opposite_halos_step_between_a_device_and_a_host,
        a_halo_keeps_a_message_while_it_is_copied_or_read,
        triggered_puts_reach_a_window_on_a_device,
    ],
}

/// It is cut into chunks, where that is allowed.
const LEN: usize = CHUNK + 8;

async fn two_ranks(row: Row) -> anyhow::Result<(HostDevice, [Group; 2])> {
    let device = HostDevice::new(Interface::Cuda(0));
    let builder = || {
        let domain = row.domain_builder().for_device(device.clone()).build()?;
        anyhow::Ok(Group::builder().domain(&domain))
    };
    let ranks = join_all(vec![builder()?, builder()?]).await?;
    Ok((device, ranks.try_into().expect("there are two")))
}

async fn opposite_halos_step_between_a_device_and_a_host(row: Row) -> Outcome {
    let (device, ranks) = two_ranks(row).await?;
    let builders = |rank: usize| {
        let builder = |id, len| Halo::<u8>::builder(&ranks[rank], id, len);
        [builder(0, LEN), builder(1, 8)].map(|halo| halo.send_to(1 - rank).recv_from(1 - rank))
    };
    let ([a, b], [c, d]) = (builders(0), builders(1));
    let (on_device, on_host) = tokio::try_join!(
        a.open_with_opposite_on(&b, device.clone()),
        c.open_with_opposite(&d)
    )?;
    let (mut on_device, mut on_host) = (<[_; 2]>::from(on_device), <[_; 2]>::from(on_host));
    for step in 0..5 {
        for (ours, theirs) in on_device.iter_mut().zip(&mut on_host) {
            ours.start_recv().await?;
            theirs.start_recv()?;
        }
        for ((ours, theirs), len) in on_device.iter_mut().zip(&mut on_host).zip([LEN, 8]) {
            let buffer = ours.send_buffer()?;
            assert_eq!(buffer.path() == Path::Direct, reaches_devices(&row));
            device.set_busy(true);
            ours.start_send().await?;
            assert_fails(ours.send_buffer(), ErrorKind::WouldBlock);
            device.write(&buffer, &pattern(step, len));
            device.set_busy(false);

            theirs
                .send_buffer()?
                .copy_from_slice(&pattern(step + 9, len));
            theirs.start_send().await?;
            assert_same(
                theirs.wait_recv().await?.expect("it has a sender"),
                &pattern(step, len),
            );
            let received = ours.wait_recv().await?.expect("it has a sender");
            assert_same(&device.read(&received), &pattern(step + 9, len));
            tokio::try_join!(ours.wait_send(), theirs.wait_send())?;
        }
    }
    Ok(())
}

async fn a_halo_keeps_a_message_while_it_is_copied_or_read(row: Row) -> Outcome {
    let (device, ranks) = two_ranks(row).await?;
    let sender = Halo::<u8>::builder(&ranks[0], 0, 8).send_to(1);
    let receiver = Halo::<u8>::builder(&ranks[1], 0, 8).recv_from(0);
    let (mut sender, mut receiver) =
        tokio::try_join!(sender.open(), receiver.open_on(device.clone()))?;
    for message in [1, 2] {
        sender.send_buffer()?.fill(message);
        sender.start_send().await?;
        sender.wait_send().await?;
    }
    if !reaches_devices(&row) {
        let copies = device.copies();
        device.hold_copies_after(0);
        tokio::select! {
            _ = receiver.wait_recv() => panic!("it ended before its copy"),
            () = device.until_copies(copies + 1) => device.release_copies(),
        }
    }
    let first = receiver.wait_recv().await?.expect("it has a sender");
    assert_same(&device.read(&first), &[1; 8]);

    device.set_busy(true);
    let mut second = pin!(receiver.wait_recv());
    assert!(poll!(&mut second).is_pending());
    tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;
    assert!(
        poll!(pin!(sender.start_send())).is_pending(),
        "a kernel has the slot"
    );
    device.set_busy(false);
    assert_same(
        &device.read(&second.await?.expect("it has a sender")),
        &[2; 8],
    );
    Ok(sender.start_send().await?)
}

async fn triggered_puts_reach_a_window_on_a_device(row: Row) -> Outcome {
    let (device, ranks) = two_ranks(row).await?;
    let source = device.holding(&pattern(0, LEN));
    let source = ranks[0]
        .endpoint()
        .register(source, Access::empty())
        .await?;
    for (id, protocol) in (0..).zip(sample_of_protocols(&ranks[0])) {
        let origin = Origin::<u8>::builder(&ranks[0], id, 1);
        let window = Window::<u8>::builder(&ranks[1], id, LEN + 4)
            .origins([0])
            .protocol(protocol);
        let (mut origin, mut window) =
            tokio::try_join!(origin.open(), window.open_on(device.clone()))?;
        let put = origin.prepare_from_device(source.clone(), 4)?;
        // The key is the window's own business.
        let remote = window.memory().slice(1..)?.remote();
        assert_eq!((remote.key(), remote.access()), (0, Access::empty()));
        window.memory().revoke();
        for seed in [1, 2] {
            device.write(window.memory(), &[seed as u8; 4]);
            let mut exposure = window.post().await?;
            let (trigger, triggered) = oneshot::channel::<()>();
            let mut epoch = origin.start().await?;
            epoch.put_prepared_after(&put, async { triggered.await.or(Ok(())) })?;
            let mut completed = pin!(epoch.complete());
            assert!(
                poll!(&mut completed).is_pending() && poll!(pin!(exposure.landed())).is_pending()
            );

            device.write(&source, &pattern(seed, LEN));
            drop(trigger);
            ((), window) = tokio::try_join!(completed, exposure.wait())?;
            let expected = [&[seed as u8; 4], &pattern(seed, LEN)[..]].concat();
            assert_same(&device.read(window.memory()), &expected);
        }
    }
    Ok(())
}
