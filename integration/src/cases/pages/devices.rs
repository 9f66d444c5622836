//! Pools on a device, which are staged, or on the test layer are reached directly.

use fabric_async::ErrorKind::{Other, Unsupported};
use fabric_async::device::Interface;
use fabric_async::net::{FabricListener, FabricStream};
use futures::FutureExt;

use super::*;
use crate::cases::devices::host::HostDevice;
use crate::harness::{Suite, cases, reliable};

cases! {
    reliable => [pages_go_to_a_device_and_back],
    local => [kernels_and_copies_keep_pages_out_of_use, a_copy_that_fails_fails_only_its_transfer],
}

async fn pages_go_to_a_device_and_back(row: Row) -> Outcome {
    let (device, is_direct) = (
        HostDevice::new(Interface::Cuda(0)),
        row.suite == Suite::Layer && fabric(&row),
    );
    let (a, b) = if is_direct {
        let near = || row.domain_builder().for_device(device.clone()).build();
        let listener = SessionListener::new([FabricListener::builder()
            .domain(&near()?)
            .bind(row.any_port())
            .await?])?;
        let builder = Session::builder().rail_with(
            listener.local_addr(),
            FabricStream::builder().domain(&near()?),
        );
        (builder.connect().await?, listener.accept().await?)
    } else {
        sessions(row).await?
    };
    let builder = || {
        Pool::builder(32 * KIB, 30)
            .layers(2)
            .lend_without_revocation(is_direct)
    };
    let (host, on_device) = (
        builder().build().await?,
        builder().device(device.clone()).build().await?,
    );
    let lease = b.lease(scattered(&on_device, 12, 1)?);
    a.write(&filled(scattered(&host, 12, 2)?, 1)?, lease.remote()?)
        .await?;
    let pages = lease.await?;
    assert_fails(pages.page(0, 0), Unsupported, &[&"on a device"]);
    let seen: Result<Vec<_>, _> = places(&pages)
        .map(|(layer, page)| device.read_page(&pages, layer, page))
        .collect();
    assert_same(&seen?.concat(), &pattern(1, 24 * 32 * KIB));

    let lease = a.lease(filled(host.allocate(12).await?, 2)?);
    b.write(&pages, lease.remote()?).await?;
    assert_holds(&lease.await?, 1);
    assert_eq!(device.copies() == 0, is_direct);
    drop((pages, on_device));
    if is_direct {
        // These providers keep what was exposed for as long as their endpoints.
        b.rails()[0].link.peer()?.domain().shutdown().await;
    }
    device.until_empty().await;
    Ok(())
}

async fn kernels_and_copies_keep_pages_out_of_use(row: Row) -> Outcome {
    let ((a, b), device) = (sessions(row).await?, HostDevice::new(Interface::Cuda(0)));
    let (host, pool) = (
        Pool::new(KIB, 2).await?,
        Pool::builder(KIB, 2).device(device.clone()).build().await?,
    );
    device.set_busy(true);
    let (lease, back) = (
        b.lease(pool.allocate(1).await?),
        a.lease(host.allocate(1).await?),
    );
    let _write = a.write(&host.allocate(1).await?, lease.remote()?);
    let from_device = b.write(&pool.allocate(1).await?, back.remote()?);
    assert_works(&a, &b).await?;
    assert_eq!(device.copies(), 0);
    from_device.cancel().await;

    device.hold_copies_after(0);
    device.set_busy(false);
    device.until_copies(1).await;
    let mut cancel = Box::pin(lease.cancel());
    b.close();
    a.closed().await;
    assert!((&mut cancel).now_or_never().is_none());
    assert_eq!((pool.available(), pool.quarantined()), (1, 1));
    device.release_copies();
    drop(cancel.await);
    assert_eq!((pool.available(), pool.quarantined()), (2, 0));
    Ok(())
}

async fn a_copy_that_fails_fails_only_its_transfer(row: Row) -> Outcome {
    let ((a, b), device) = (sessions(row).await?, HostDevice::new(Interface::Cuda(0)));
    let (host, on_device) = (
        Pool::new(KIB, 1).await?,
        Pool::builder(KIB, 1).device(device.clone()).build().await?,
    );
    for (from, to) in [(&host, &on_device), (&on_device, &host)] {
        device.fail_copy_after(0);
        let lease = b.lease(to.allocate(1).await?);
        assert_fails(
            a.write(&from.allocate(1).await?, lease.remote()?).await,
            Other,
            &[&"has faulted"],
        );
        assert_fails(lease.await, Other, &[&"has faulted"]);
    }
    assert_works(&a, &b).await
}
