//! Regions and their handles, and memory that the user brings.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::{ptr, thread};

use fabric_async::ErrorKind::{Exhausted, InvalidInput, PermissionDenied, Unsupported};
use fabric_async::{Access, ForeignMemory, RemoteRegion};
use futures::future::try_join_all;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{PAGE, TABLE, assert_fails, assert_same, exposed, read_all};
use crate::cases::pattern;
use crate::harness::{Link, Outcome, Row, cases, rma, tcp};

cases! {
    tcp => [local_access_stays_within_the_slice],
    rma => [
        a_handle_travels_over_the_fabric_and_keeps_its_limits,
        a_domain_registers_alone_where_the_book_says,
        a_peer_knows_which_regions_it_can_reach,
        a_mapped_file_is_read_and_written_in_place,
        vectors_are_regions_in_place_and_shared_bytes_are_not,
    ],
    |row| rma(row) && row.says_yes(TABLE, "Pins") => [a_large_registration_leaves_the_caller_free],
}

async fn vectors_are_regions_in_place_and_shared_bytes_are_not(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let vector = pattern(1, 3 * PAGE);
    let start = vector.as_ptr().addr();
    let region = b.register(vector, Access::READ_WRITE).await?;
    assert_eq!(region.as_ptr().addr(), start);
    // The array is moved after the write has started.
    Box::new(a.peer.write([9; 5000], region.remote()).start()).await?;
    let expected = [&[9; 5000], &pattern(1, 3 * PAGE)[5000..]].concat();
    assert_same(&region.to_vec(), &expected);

    let bytes = bytes::Bytes::from(pattern(2, PAGE));
    let region = b.register(bytes.clone(), Access::READ).await?;
    assert_ne!(region.as_ptr().addr(), bytes.as_ptr().addr());
    let read = a.peer.read(Vec::with_capacity(PAGE), region.remote());
    assert_same(&read.await?, &bytes);
    Ok(())
}

async fn a_peer_knows_which_regions_it_can_reach(row: Row) -> Outcome {
    let (near, far) = (Link::on(row.domain()?), Link::on(row.domain()?));
    let (initiator, target) = row.join(&near, &far).await?;
    let (second_initiator, second_target) = row.join(&near, &far).await?;
    let region = target.register(PAGE, Access::READ).await?;
    region.copy_from(0, &pattern(1, PAGE))?;

    assert!(target.peer.can_reach(&region.slice(1..)?));
    assert!(!initiator.peer.can_reach(&region), "it is another domain's");
    let is_shared = second_target.peer.can_reach(&region);
    assert_eq!(is_shared, row.says_yes(TABLE, "`Domain::register`"));
    if is_shared {
        let read = read_all(&second_initiator, region.remote()).await?;
        assert_same(&read, &region.to_vec());
    }
    region.revoke();
    assert!(!target.peer.can_reach(&region));
    Ok(())
}

async fn local_access_stays_within_the_slice(row: Row) -> Outcome {
    let domain = row.domain()?;
    assert_fails(domain.register(0, Access::READ).await, InvalidInput);
    assert_fails(domain.register(usize::MAX, Access::READ).await, Exhausted);

    let whole = domain.register(64, Access::READ).await?;
    let part = whole.slice(4..)?.slice(..20)?;
    assert_eq!(part.remote(), whole.remote().slice(4..24)?);
    part.copy_from(0, b"abcd")?;
    part.atomic_u64(4)?.store(u64::MAX, Ordering::Relaxed);
    let expected = [&[0; 4][..], b"abcd", &[0xff; 8], &[0; 48]].concat();
    assert_eq!(whole.to_vec(), expected);
    let mut copy = [0; 3];
    part.copy_to(2, &mut copy)?;
    assert_eq!(&copy, b"cd\xff");

    for offset in [18, usize::MAX] {
        assert_fails(part.copy_to(offset, &mut copy), InvalidInput);
        assert_fails(part.copy_from(offset, &copy), InvalidInput);
        assert_fails(part.slice(offset..=20), InvalidInput);
    }
    for misaligned_or_outside in [0, 20] {
        assert_fails(part.atomic_u64(misaligned_or_outside), InvalidInput);
    }
    let empty = part.slice(20..)?;
    assert!(empty.is_empty() && empty.remote().is_empty() && empty.to_vec().is_empty());

    // The memory outlives the access to it, and the domain.
    whole.revoke();
    domain.shutdown().await;
    assert_eq!(whole.to_vec(), expected);
    Ok(())
}

async fn a_handle_travels_over_the_fabric_and_keeps_its_limits(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let (peer, room) = (&a.peer, || Vec::with_capacity(4));
    for access in [Access::empty(), Access::READ, Access::WRITE, Access::all()] {
        let region = b.register(12, access).await?;
        region.copy_from(0, b"....old!....")?;
        let sent = region.slice(4..8)?.remote();
        b.peer.send_slice(&sent.to_bytes()).await?;
        let remote = RemoteRegion::from_bytes(&a.message().await?)?;
        assert_eq!((remote, remote.access()), (sent, access));
        assert_eq!(remote.to_string().parse::<RemoteRegion>()?, sent);

        match peer.read(room(), remote).await {
            read if access.contains(Access::READ) => assert_eq!(read?, b"old!"),
            read => assert_fails(read, PermissionDenied),
        }
        if access.contains(Access::WRITE) {
            peer.write("new?", remote).await?;
            assert_fails(peer.write("large", remote).await, InvalidInput);
            assert_eq!(region.to_vec(), b"....new?....");
        } else {
            assert_fails(peer.write("new?", remote).await, PermissionDenied);
            assert_fails(peer.write("", remote).await, PermissionDenied);
        }
    }
    Ok(())
}

async fn a_domain_registers_alone_where_the_book_says(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    let region = b.domain().register(2, Access::WRITE).await;
    if row.says_yes(TABLE, "`Domain::register`") {
        let region = region?;
        a.peer.write("hi", region.remote()).await?;
        assert_eq!(region.to_vec(), b"hi");
    } else {
        assert_fails(region, Unsupported);
    }
    Ok(())
}

async fn a_mapped_file_is_read_and_written_in_place(row: Row) -> Outcome {
    const PAGES: usize = 16;
    let (a, b, remote) = exposed(row, PAGES * PAGE).await?;
    let (remote, data) = (&remote, pattern(1, PAGES * PAGE));
    // Devices refuse to pin the writable pages of a file on disk.
    let mut nameless = File::options();
    nameless
        .read(true)
        .write(true)
        .custom_flags(libc::O_TMPFILE);
    let file = nameless.open("/dev/shm")?;
    file.set_len(data.len() as u64)?;
    let contents = || {
        let mut bytes = vec![0; data.len()];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes)
    };

    // Every page has a read of its own in flight.
    let writable = a.register(map(&file, true)?, Access::WRITE).await?;
    remote.copy_from(0, &data)?;
    let reads = (0..PAGES).map(async |page| {
        let range = page * PAGE..(page + 1) * PAGE;
        let from = remote.slice(range.clone())?.remote();
        anyhow::Ok(a.peer.read(writable.slice(range)?, from).await?)
    });
    try_join_all(reads).await?;
    assert_same(&contents()?, &data);
    b.peer.write("peer", writable.remote()).await?;
    let data = [b"peer", &data[4..]].concat();
    assert_same(&contents()?, &data);

    let refused = a.register(map(&file, false)?, Access::WRITE).await;
    assert_fails(refused, PermissionDenied);
    let read_only = a.register(map(&file, false)?, Access::READ).await?;
    assert_same(&read_all(&b, read_only.remote()).await?, &data);
    a.peer.write(read_only.clone(), remote.remote()).await?;
    assert_same(&remote.to_vec(), &data);
    assert_fails(read_only.copy_from(0, b"x"), PermissionDenied);
    assert_fails(read_only.atomic_u64(0), PermissionDenied);
    assert_fails(
        a.peer.read(read_only, remote.remote()).await,
        PermissionDenied,
    );
    Ok(())
}

async fn a_large_registration_leaves_the_caller_free(row: Row) -> Outcome {
    let (a, _b) = row.pair().await?;
    // While another thread has the domain's lock, a registration on this one would never return.
    let ((locked, is_locked), (unlock, may_unlock)) = (mpsc::channel(), mpsc::channel::<()>());
    let domain = a.domain().clone();
    // SAFETY: the work touches nothing of libfabric's or of the library's.
    thread::spawn(move || unsafe { domain.with_raw(|_| (locked.send(()), may_unlock.recv())) });
    is_locked.recv()?;
    let mut registration = pin!(a.register(16 << 20, Access::READ_WRITE));
    assert!(futures::poll!(&mut registration).is_pending());
    drop(unlock);
    assert_eq!(registration.await?.len(), 16 << 20);
    Ok(())
}

fn map(file: &File, writable: bool) -> anyhow::Result<ForeignMemory> {
    struct Mapping(usize, usize);

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: the range is this value's, and the library has let go of it.
            let returned =
                unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.0), self.1) };
            assert_eq!(returned, 0);
        }
    }

    let len = file.metadata()?.len() as usize;
    // Before 6.2, Linux cannot pin a mapping that is both shared and read-only.
    let (protection, sharing) = match writable {
        true => (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED),
        false => (ProtFlags::READ, MapFlags::PRIVATE),
    };
    // SAFETY: the kernel chooses the address, the owner keeps it mapped, and no reference is made.
    unsafe {
        let start = mm::mmap(ptr::null_mut(), len, protection, sharing, file, 0)?;
        let owner = Mapping(start.expose_provenance(), len);
        Ok(match writable {
            true => ForeignMemory::new(start.cast(), len, owner),
            false => ForeignMemory::read_only(start.cast(), len, owner),
        })
    }
}
