//! loom models of the ring and of the sleep protocol, which `make test-loom` runs.
//!
//! loom lets a load see every store that the memory model allows, so these hold on weakly ordered processors.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use crate::ring::{LINE, Layout, Reader, Writer};
use crate::shared::Words;
use crate::wake::{self, Doorbell, Interest};

/// Two records, so that the third waits for room and reuses the first one's bytes.
const CAPACITY: usize = 2 * LINE;
const LAYOUT: Layout = Layout {
    consumed: 0,
    start: LINE,
    key: 0x5a00,
};
const INTEREST: Interest = Interest(8);

struct Memory {
    words: Vec<AtomicU64>,
    /// The payload of each line. loom fails if two accesses to one are not ordered.
    payloads: Vec<UnsafeCell<u32>>,
}

impl Memory {
    fn new(len: usize) -> Arc<Self> {
        Arc::new(Self {
            words: (0..len / 8).map(|_| AtomicU64::new(0)).collect(),
            payloads: (0..len / LINE).map(|_| UnsafeCell::new(0)).collect(),
        })
    }
}

impl Words for Arc<Memory> {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[offset / 8].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[offset / 8].store(value, order);
    }

    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.words[offset / 8].swap(value, order)
    }

    fn fetch_or(&self, offset: usize, value: u64, order: Ordering) {
        self.words[offset / 8].fetch_or(value, order);
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

fn try_write(writer: &mut Writer<CAPACITY>, memory: &Arc<Memory>, number: u32) -> Option<()> {
    let slot = writer.reserve(memory, 8)?;
    // SAFETY: loom checks the access.
    memory.payloads[slot.body / LINE].with_mut(|payload| unsafe { *payload = number });
    writer.commit(memory, slot, number);
    Some(())
}

fn try_read(reader: &mut Reader<CAPACITY>, memory: &Arc<Memory>) -> Option<u32> {
    let (label, slot) = reader.peek(memory, 8).unwrap()?;
    // SAFETY: loom checks the access.
    let payload = memory.payloads[slot.body / LINE].with(|payload| unsafe { *payload });
    assert_eq!((payload, slot.len), (label, 8));
    reader.advance(memory, slot);
    Some(label)
}

#[test]
fn records_arrive_whole_and_in_order_round_the_ring() {
    loom::model(|| {
        let memory = Memory::new(LINE + CAPACITY);
        let theirs = Arc::clone(&memory);
        let writing = thread::spawn(move || {
            let mut writer = Writer::new(LAYOUT);
            (1..=3).for_each(|number| spin(|| try_write(&mut writer, &theirs, number)));
        });
        let mut reader = Reader::new(LAYOUT);
        assert_eq!(
            [(); 3].map(|()| spin(|| try_read(&mut reader, &memory))),
            [1, 2, 3]
        );
        writing.join().unwrap();
    });
}

/// A domain parks its link and goes to sleep, as the peer makes `news` with `act`. Either `has_work` shows
/// that, or the peer writes to the socket.
fn check_sleep(
    memory: &Arc<Memory>,
    news: u64,
    act: impl FnOnce(&Arc<Memory>) + 'static,
    mut has_work: impl FnMut() -> bool,
) {
    let page = Memory::new(LINE);
    let (theirs, doorbell) = (Arc::clone(memory), Doorbell(Arc::clone(&page)));
    let peer = thread::spawn(move || {
        act(&theirs);
        INTEREST.take(&theirs, news) && doorbell.ring(3)
    });
    let doorbell = Doorbell(page);
    INTEREST.set(memory, news);
    let is_awake = has_work()
        || !doorbell.sleep() && {
            assert!(doorbell.take_rung() == 1 << 3 && INTEREST.was_taken(memory));
            assert!(has_work(), "the doorbell came before its news");
            true
        };
    let writes_to_socket = peer.join().unwrap();
    assert!(is_awake || writes_to_socket, "it sleeps for ever");
}

#[test]
fn a_reader_never_sleeps_through_a_record() {
    loom::model(|| {
        let (memory, reader) = (
            Memory::new(LINE + CAPACITY),
            Reader::<CAPACITY>::new(LAYOUT),
        );
        let write = |memory: &_| try_write(&mut Writer::new(LAYOUT), memory, 1).unwrap();
        check_sleep(&memory, wake::RECORD, write, || reader.has_record(&memory));
    });
}

#[test]
fn a_writer_never_sleeps_through_room() {
    loom::model(|| {
        let (memory, mut writer) = (Memory::new(LINE + CAPACITY), Writer::new(LAYOUT));
        (1..=2).for_each(|number| try_write(&mut writer, &memory, number).unwrap());
        let read = |memory: &_| _ = try_read(&mut Reader::new(LAYOUT), memory).unwrap();
        check_sleep(&memory, wake::ROOM, read, || {
            try_write(&mut writer, &memory, 3).is_some()
        });
    });
}
