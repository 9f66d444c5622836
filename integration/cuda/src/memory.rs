//! Allocations, pinned pages, and copies between them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Mutex, RwLock};
use std::{ptr, slice};

use crate::streams::{enqueue, synchronize_all};
use crate::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Status, breach};

/// Following a device's address faults. The layer over libfabric knows this bit too.
const DEVICE_BIT: u64 = 1 << 55;
const CAPACITY: usize = 1 << 30;

/// By address, the length of each allocation and pinned range, and an allocation's bytes.
static LIVE: RwLock<BTreeMap<u64, (usize, Vec<u8>)>> = RwLock::new(BTreeMap::new());

/// As in the real driver, a free waits for every stream, and no copy can be started meanwhile.
static DRIVER: RwLock<()> = RwLock::new(());
static SYNCHRONOUS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Runs `work` on the host's addresses of ranges of `len` bytes, which nobody can free meanwhile.
pub(crate) fn with_live<T, const N: usize>(
    addresses: [u64; N],
    len: usize,
    work: impl FnOnce([*mut u8; N]) -> T,
) -> T {
    let live = LIVE.read().unwrap();
    work(addresses.map(|address| match holds(&live, address, len) {
        true => on_host(address),
        false => breach("work touched memory that is not allocated or pinned"),
    }))
}

fn holds(live: &BTreeMap<u64, (usize, Vec<u8>)>, address: u64, len: usize) -> bool {
    let below = live.range(..=address).next_back();
    len == 0 || below.is_some_and(|(start, (size, _))| (address - start) as usize + len <= *size)
}

fn is_pinned(address: u64, len: usize) -> bool {
    holds(&LIVE.read().unwrap(), address, len)
}

fn on_host(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut((address & !DEVICE_BIT) as usize)
}

fn allocate(len: usize) -> Result<u64, Status> {
    let mut live = LIVE.write().unwrap();
    let used: usize = live.values().map(|(_, bytes)| bytes.len()).sum();
    if len > CAPACITY - used {
        return Err(OUT_OF_MEMORY);
    }
    let mut bytes = vec![0xcd; len.max(1)];
    let address = bytes.as_mut_ptr().expose_provenance() as u64 | DEVICE_BIT;
    live.insert(address, (len, bytes));
    Ok(address)
}

/// For the tests: whether the allocation at `address` has been made fit for a card.
#[unsafe(no_mangle)]
extern "C" fn imitated_has_sync_memops(address: u64) -> bool {
    SYNCHRONOUS.lock().unwrap().contains(&address)
}

fn release(address: u64) -> Result<(), Status> {
    SYNCHRONOUS
        .lock()
        .unwrap()
        .retain(|&other| other != address);
    LIVE.write()
        .unwrap()
        .remove(&address)
        .map(drop)
        .ok_or(INVALID_VALUE)
}

fn copy(to: u64, from: u64, len: usize, stream: usize) -> Result<(), Status> {
    let _no_free = DRIVER.read().unwrap();
    // SAFETY: both ranges are live.
    let copy = move |[from, to]: [*mut u8; 2]| unsafe { ptr::copy(from, to, len) };
    enqueue(stream, move || with_live([from, to], len, copy));
    Ok(())
}

calls! {
    fn cuMemAlloc_v2(out: *mut u64, len: usize) {
        allocate(len).map(|address| out.write(address))
    }

    fn cuMemAllocAsync(out: *mut u64, len: usize, _: usize) {
        allocate(len).map(|address| out.write(address))
    }

    fn cuPointerSetAttribute(_: *const c_void, attribute: c_int, address: u64) {
        const SYNC_MEMOPS: c_int = 6;
        (attribute == SYNC_MEMOPS).then(|| SYNCHRONOUS.lock().unwrap().push(address)).ok_or(INVALID_VALUE)
    }

    fn cuMemFree_v2(address: u64) {
        let _no_copies = DRIVER.write().unwrap();
        synchronize_all();
        release(address)
    }

    fn cuMemFreeAsync(address: u64, stream: usize) {
        enqueue(stream, move || release(address).unwrap_or_else(|_| breach("memory was freed twice")));
        Ok(())
    }

    fn cuMemHostRegister_v2(start: u64, len: usize, _: c_uint) {
        LIVE.write().unwrap().insert(start, (len, Vec::new()));
        Ok(())
    }

    fn cuMemHostUnregister(start: u64) {
        release(start)
    }

    fn cuMemHostGetDevicePointer_v2(out: *mut u64, start: u64, _: c_uint) {
        is_pinned(start, 1).then(|| out.write(start)).ok_or(INVALID_VALUE)
    }

    fn cuMemGetHandleForAddressRange(_: *mut c_void, _: u64, _: usize, _: c_int, _: u64) {
        Err(NOT_SUPPORTED)
    }

    fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize) {
        enqueue(stream, move || with_live([address], len, |[start]| start.write_bytes(byte, len)));
        Ok(())
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy(to, from, len, stream)
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        if is_pinned(from, len) {
            return copy(to, from, len, stream);
        }
        // Pageable memory is read before the call returns.
        let bytes = slice::from_raw_parts(on_host(from), len).to_vec();
        enqueue(stream, move || with_live([to], len, |[to]| ptr::copy(bytes.as_ptr(), to, len)));
        Ok(())
    }

    fn cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) {
        const DEFAULT_STREAM: usize = 0;
        enqueue(DEFAULT_STREAM, move || with_live([from], len, |[from]| ptr::copy(from, on_host(to), len))).wait();
        Ok(())
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        if is_pinned(to, len) {
            return copy(to, from, len, stream);
        }
        // Pageable memory is written before the call returns.
        enqueue(stream, move || with_live([from], len, |[from]| ptr::copy(from, on_host(to), len))).wait();
        Ok(())
    }
}
