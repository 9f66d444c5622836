//! A [`Device`] in host memory, whose copies and kernels the case can delay and break.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use fabric_async::device::{Device, DeviceMemory, DeviceRegion, Interface, Work};
use fabric_async::transfer::Pages;
use fabric_async::{Error, ErrorKind, Result};
use tokio::sync::{oneshot, watch};

/// Following a device's address faults. The test layer knows this bit too.
const DEVICE_BIT: u64 = 1 << 55;

#[derive(Clone)]
pub(in crate::cases) struct HostDevice(Arc<State>);

struct State {
    interface: Interface,
    /// How many copies have been started.
    started: watch::Sender<usize>,
    /// Copies with a lower number than this may run.
    allowed: watch::Sender<usize>,
    failing: AtomicUsize,
    running: AtomicUsize,
    is_busy: watch::Sender<bool>,
    /// By address, the ends of the allocations and of the pinned ranges.
    live: watch::Sender<BTreeMap<u64, u64>>,
    breaches: Mutex<Vec<String>>,
}

/// Takes a range off the list of live ones.
struct Live<T>(
    Arc<State>,
    u64,
    #[allow(dead_code, reason = "held to be dropped")] T,
);

impl HostDevice {
    pub(in crate::cases) fn new(interface: Interface) -> Self {
        Self(Arc::new(State {
            interface,
            started: watch::Sender::new(0),
            allowed: watch::Sender::new(usize::MAX),
            failing: AtomicUsize::new(usize::MAX),
            running: AtomicUsize::new(0),
            is_busy: watch::Sender::new(false),
            live: watch::Sender::default(),
            breaches: Mutex::default(),
        }))
    }

    pub(in crate::cases) fn holding(&self, bytes: &[u8]) -> DeviceMemory {
        let mut bytes = bytes.to_vec();
        let address = bytes.as_mut_ptr().expose_provenance() as u64 | DEVICE_BIT;
        let len = bytes.len();
        // SAFETY: the owner has the only handle to the bytes, which this device reaches at that address.
        unsafe { DeviceMemory::new(self.clone(), address, len, self.keep(address, len, bytes)) }
    }

    /// What a kernel would see.
    pub(in crate::cases) fn read(&self, region: &DeviceRegion) -> Vec<u8> {
        let mut bytes = vec![0; region.len()];
        // SAFETY: the region is alive, and the cases read only what is at rest.
        unsafe { ptr::copy(on_host(region.address()), bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    /// What a kernel would do.
    pub(in crate::cases) fn write(&self, region: &DeviceRegion, bytes: &[u8]) {
        assert!(bytes.len() <= region.len());
        // SAFETY: the region is alive, and the cases write only what is at rest.
        unsafe { ptr::copy(bytes.as_ptr(), on_host(region.address()), bytes.len()) };
    }

    /// What a kernel would see of a page.
    pub(in crate::cases) fn read_page(
        &self,
        pages: &Pages,
        layer: usize,
        page: usize,
    ) -> Result<Vec<u8>> {
        let (start, len) = (
            on_host(pages.address(layer, page)?),
            pages.pool().page_size(),
        );
        // SAFETY: the page is alive, and the cases read only what is at rest.
        Ok(unsafe { std::slice::from_raw_parts(start, len) }.to_vec())
    }

    /// Begins or ends a kernel.
    pub(in crate::cases) fn set_busy(&self, is_busy: bool) {
        self.0.is_busy.send_replace(is_busy);
    }

    pub(in crate::cases) fn copies(&self) -> usize {
        *self.0.started.borrow()
    }

    pub(in crate::cases) fn copies_running(&self) -> usize {
        self.0.running.load(SeqCst)
    }

    pub(in crate::cases) async fn until_copies(&self, count: usize) {
        let _ = self
            .0
            .started
            .subscribe()
            .wait_for(|&started| started >= count)
            .await;
    }

    /// Lets `count` more copies run, and holds those after them.
    pub(in crate::cases) fn hold_copies_after(&self, count: usize) {
        self.0.allowed.send_replace(self.copies() + count);
    }

    pub(in crate::cases) fn release_copies(&self) {
        self.0.allowed.send_replace(usize::MAX);
    }

    pub(in crate::cases) fn fail_copy_after(&self, count: usize) {
        self.0.failing.store(self.copies() + count, SeqCst);
    }

    pub(in crate::cases) fn live_ranges(&self) -> usize {
        self.0.live.borrow().len()
    }

    /// Waits until all is freed and unpinned, and checks that no copy came too late.
    pub(in crate::cases) async fn until_empty(&self) {
        let _ = self.0.live.subscribe().wait_for(BTreeMap::is_empty).await;
        assert_eq!(*self.0.breaches.lock().unwrap(), [""; 0]);
        assert_eq!(self.copies_running(), 0);
    }

    fn keep<T>(&self, start: u64, len: usize, owner: T) -> Live<T> {
        (self.0.live).send_modify(|live| _ = live.insert(start, start + len as u64));
        Live(Arc::clone(&self.0), start, owner)
    }

    /// Each has a thread, so they end in any order.
    fn copy(&self, from: u64, to: u64, len: usize) -> Work {
        let (state, mut number) = (Arc::clone(&self.0), 0);
        state.running.fetch_add(1, SeqCst);
        (state.started).send_modify(|started| (number, *started) = (*started, *started + 1));
        let (sender, receiver) = oneshot::channel();
        std::thread::spawn(move || {
            let mut allowed = state.allowed.subscribe();
            drop(futures::executor::block_on(
                allowed.wait_for(|&allowed| number < allowed),
            ));
            let result = state.copy_now(number, [from, to], len);
            state.running.fetch_sub(1, SeqCst);
            sender.send(result)
        });
        Box::pin(async { receiver.await.expect("the thread answers") })
    }
}

impl State {
    fn copy_now(&self, number: usize, [from, to]: [u64; 2], len: usize) -> Result<()> {
        let live = self.live.borrow();
        let is_live = |start| {
            (live.range(..=start).next_back()).is_some_and(|(_, &end)| start + len as u64 <= end)
        };
        if !is_live(from) || !is_live(to) {
            let breach = format!("copy {number} touches memory that is not allocated or pinned");
            self.breaches.lock().unwrap().push(breach.clone());
            return Err(Error::new(ErrorKind::InvalidInput, breach));
        }
        if number == self.failing.load(SeqCst) {
            return Err(Error::new(ErrorKind::Other, "the device has faulted"));
        }
        // SAFETY: both ranges are live, and stay so while the list is borrowed.
        unsafe { ptr::copy(on_host(from), on_host(to), len) };
        Ok(())
    }
}

// SAFETY: a copy's work ends after its thread has finished copying.
unsafe impl Device for HostDevice {
    fn interface(&self) -> Option<Interface> {
        Some(self.0.interface)
    }

    fn kernels(&self) -> Option<Work> {
        let mut is_busy = self.0.is_busy.subscribe();
        let was_busy = *is_busy.borrow();
        was_busy.then(|| -> Work {
            Box::pin(async move {
                let _ = is_busy.changed().await;
                Ok(())
            })
        })
    }

    fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        Ok(self.holding(&vec![0; len]))
    }

    fn dma_buf(&self, address: u64, _: usize) -> Option<(OwnedFd, u64)> {
        Some((File::open("/dev/null").ok()?.into(), address % 4096))
    }

    unsafe fn pin(&self, start: *mut u8, len: usize) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(self.keep(
            start.expose_provenance() as u64,
            len,
            (),
        )))
    }

    unsafe fn download(&self, from: u64, to: *mut u8, len: usize) -> Work {
        self.copy(from, to.expose_provenance() as u64, len)
    }

    unsafe fn upload(&self, from: *const u8, to: u64, len: usize) -> Work {
        self.copy(from.expose_provenance() as u64, to, len)
    }
}

impl<T> Drop for Live<T> {
    fn drop(&mut self) {
        self.0.live.send_modify(|live| _ = live.remove(&self.1));
    }
}

fn on_host(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut((address & !DEVICE_BIT) as usize)
}
