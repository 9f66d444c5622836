//! libfabric's own calls, mixed with ours.

use std::ptr;

use fabric_async::raw::sys;
use fabric_async::{Access, ErrorKind, RemoteRegion};

use super::{TABLE, assert_fails, exposed, read_all};
use crate::harness::{Outcome, Row, cases, rma};

cases! {
    rma => [a_raw_write_arrives_like_ours],
    |row| rma(row) && row.says_yes(TABLE, "`Domain::register`") => [a_raw_region_is_read_like_ours],
}

async fn a_raw_write_arrives_like_ours(row: Row) -> Outcome {
    let (a, b, region) = exposed(row, 3).await?;
    let (address, key) = (region.remote().address(), region.remote().key());
    let inject = || {
        let bytes = b"raw".as_ptr().cast();
        // SAFETY: the link is established, and an injection has no context and keeps no buffer.
        unsafe {
            a.peer.with_raw(|raw| {
                sys::fi_inject_writedata(raw.endpoint, bytes, 3, 9, raw.address, address, key)
            })
        }
    };
    while inject()? == -(sys::FI_EAGAIN as isize) {
        tokio::task::yield_now().await;
    }
    assert_eq!(b.domain().arrivals().recv().await?, 9);
    assert_eq!(region.to_vec(), b"raw");

    a.shutdown().await?;
    assert_fails(inject(), ErrorKind::Closed);
    Ok(())
}

async fn a_raw_region_is_read_like_ours(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let bytes = b"raw".to_vec();
    let (start, mut region) = (bytes.as_ptr().cast(), ptr::null_mut());
    crate::harness::forget(bytes);
    // SAFETY: the bytes are never freed, and the region is closed below, before the domain.
    let (key, mr_mode) = unsafe {
        b.domain().with_raw(|raw| {
            let (access, out, none) = (sys::FI_REMOTE_READ, &raw mut region, ptr::null_mut());
            assert_eq!(
                sys::fi_mr_reg(raw.domain, start, 3, access, 0, 1, 0, out, none),
                0
            );
            ((*region).key, (*(*raw.info).domain_attr).mr_mode as u32)
        })?
    };
    let is_virtual = mr_mode & sys::FI_MR_VIRT_ADDR != 0;
    let address = if is_virtual { start.addr() as u64 } else { 0 };
    let remote = RemoteRegion::new(key, address, 3, Access::READ)?;
    assert_eq!(read_all(&a, remote).await?, b"raw");

    // SAFETY: the region is ours, and open.
    let closed = unsafe { b.domain().with_raw(|_| sys::fi_close(region.cast()))? };
    assert_eq!(closed, 0);
    b.domain().shutdown().await;
    // SAFETY: the work does nothing.
    assert_fails(unsafe { b.domain().with_raw(drop) }, ErrorKind::Closed);
    Ok(())
}
