//! The limit within one host: a ring in shared memory each way, with no library, no check and no sleep.
//!
//! Each message is copied in and out, in records that start with their position. Each side has one buffer.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::Side;
use crate::case::{BLANK, Case, PAYLOAD, Role};
use crate::meter::{Meter, Samples};

const CAPACITY: usize = 1 << 20;
const RECORD: usize = 32 << 10;
const STAMP: usize = size_of::<u64>();
/// The reader's position has a page to itself. The last record of a lap runs on behind the ring.
const HEADER: usize = 4096;
const RING_LEN: usize = HEADER + CAPACITY + 2 * RECORD;

/// One side's use of one ring, which stays mapped until the process ends.
struct Ring {
    start: *mut u8,
    position: u64,
    /// For a writer: the position up to which the ring was last known to be free.
    free_until: u64,
}

impl Ring {
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is mapped and aligned, and both sides use it only atomically until its record is read.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).cast()) }
    }

    fn offset(&self) -> usize {
        HEADER + self.position as usize % CAPACITY
    }

    fn advance(&mut self, len: usize) {
        let lap_end = (self.position + 1).next_multiple_of(CAPACITY as u64);
        self.position = lap_end.min(self.position + (STAMP + len).next_multiple_of(64) as u64);
    }

    fn send(&mut self, message: &[u8]) {
        for part in message.chunks(RECORD) {
            while self.position + 2 * RECORD as u64 > self.free_until {
                self.free_until = self.word(0).load(Ordering::Acquire) + CAPACITY as u64;
            }
            // SAFETY: the record is within the mapping, and the reader has finished with its bytes.
            unsafe {
                (self.start.add(self.offset() + STAMP))
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            (self.word(self.offset())).store(self.position + 1, Ordering::Release);
            self.advance(part.len());
        }
    }

    fn receive(&mut self, message: &mut [u8]) {
        for part in message.chunks_mut(RECORD) {
            // No payload of the benchmark's looks like a stamp.
            while self.word(self.offset()).load(Ordering::Acquire) != self.position + 1 {}
            // SAFETY: the record is within the mapping, and the writer has finished it.
            unsafe {
                (self.start.add(self.offset() + STAMP))
                    .copy_to_nonoverlapping(part.as_mut_ptr(), part.len())
            };
            self.advance(part.len());
            self.word(0).store(self.position, Ordering::Release);
        }
    }
}

pub(super) fn run(case: &Case, side: &Side) -> Result<Samples> {
    let file = if side.role == Role::Initiator {
        let file = File::from(memfd_create("ring", MemfdFlags::CLOEXEC)?);
        file.set_len(2 * RING_LEN as u64)?;
        side.control.send(&(std::process::id(), file.as_raw_fd()))?;
        file
    } else {
        let (process, fd): (u32, i32) = side.control.recv()?;
        let path = format!("/proc/{process}/fd/{fd}");
        let is_ours =
            std::fs::read_link(&path).is_ok_and(|name| name.as_os_str() == "/memfd:ring (deleted)");
        ensure!(is_ours, "--via ring needs both sides on one host");
        (File::options().read(true).write(true).open(path)).context("cannot share the ring")?
    };
    ensure!(
        file.metadata()?.len() == 2 * RING_LEN as u64,
        "the ring has the wrong size"
    );
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses a free range.
    let start = unsafe {
        mmap(
            ptr::null_mut(),
            2 * RING_LEN,
            rights,
            MapFlags::SHARED,
            &file,
            0,
        )?
    };
    let is_target = side.role == Role::Target;
    let [mut outgoing, mut incoming] = [is_target, !is_target].map(|is_second| Ring {
        start: start
            .cast::<u8>()
            .wrapping_add(usize::from(is_second) * RING_LEN),
        position: 0,
        free_until: 0,
    });

    let ((sends, send_size), (receives, receive_size)) = case.traffic(side.role);
    let (message, mut buffer) = (vec![PAYLOAD; send_size], vec![BLANK; receive_size]);
    let mut meter = Meter::new(case, side.role);
    side.control.barrier()?;
    for rounds in case.phases() {
        meter.start();
        for _ in 0..rounds {
            if is_target {
                (0..receives).for_each(|_| incoming.receive(&mut buffer));
            }
            (0..sends).for_each(|_| outgoing.send(&message));
            if !is_target {
                incoming.receive(&mut buffer);
                meter.lap();
            }
        }
    }
    let samples = meter.finish("a ring in shared memory");
    ensure!(
        buffer.iter().all(|&byte| byte == PAYLOAD),
        "the data did not arrive"
    );
    side.control.barrier()?;
    Ok(samples)
}
