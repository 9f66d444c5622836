//! Keeps shm from following a pointer to an endpoint or a region that is gone.
//!
//! Each shm endpoint is a mapped file. Endpoints of one process reach each other through the owner's
//! own mapping, which closing unmaps whoever still points into it. So the mapping is made to outlive
//! the closing, until the last of those neighbours has closed too.

mod introductions;
mod lock_guard;
mod process;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use fabric_sys as sys;

pub(crate) use self::introductions::Unanswered;
pub(crate) use self::lock_guard::LockGuard;
pub(crate) use self::process::Process;
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;

/// Enough of the file to hold the fields that say where it is mapped, and how long it is.
const HEADER_LEN: usize = 256;

/// The open endpoints that have a neighbour, by file.
static OPEN: Mutex<BTreeMap<PathBuf, Entry>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Entry {
    own: Arc<Remains>,
    neighbours: Vec<Arc<Remains>>,
    /// Found ahead of the closing, when there may be no descriptor to spare.
    header: Option<Header>,
}

/// The start and length of an endpoint's mapping, once it has closed and left that to us.
#[derive(Default)]
struct Remains(OnceLock<(usize, usize)>);

/// Comes before `peer` is inserted. It must exist, or 1.17 gives its place to the next peer as well.
pub(crate) fn introduce(own: &Address, peer: &Address) -> Result<()> {
    let (own, peer) = (file_of(own), file_of(peer));
    let mut open = lock();
    if !peer.is_file() {
        let cause = "no endpoint of this name is open on this host";
        return Err(Error::new(ErrorKind::ConnectionRefused, cause));
    }
    // The provider would take a file that it cannot open for a missing one.
    crate::base::descriptors::check()?;
    let prefix = format!("/dev/shm/{}:", std::process::id());
    if own != peer && peer.to_string_lossy().starts_with(&prefix) {
        for (user, used) in [(&own, &peer), (&peer, &own)] {
            let entry = open.entry(used.clone()).or_default();
            entry.header = entry.header.take().or_else(|| Header::find(used));
            let remains = Arc::clone(&entry.own);
            open.entry(user.clone())
                .or_default()
                .neighbours
                .push(remains);
        }
    }
    Ok(())
}

/// Runs `close`, which closes the endpoint at `own` and says whether that worked.
pub(crate) fn close(own: &Address, keeps_file: bool, close: impl FnOnce() -> bool) -> bool {
    let path = file_of(own);
    let mut open = lock();
    let entry = open.remove(&path);
    let needed = entry
        .as_ref()
        .filter(|entry| Arc::strong_count(&entry.own) > 1);
    let Some((entry, header)) = needed.and_then(|entry| Some((entry, entry.header.as_ref()?)))
    else {
        return close();
    };
    // The provider unmaps as many bytes as the header says. Nobody may open it while that is none.
    if !keeps_file {
        let _ = fs::remove_file(&path);
    }
    let is_kept = header.write_len(0);
    let is_closed = close();
    header.write_len(header.len);
    if is_kept && is_closed {
        let _ = entry.own.0.set((header.start, header.len));
    }
    is_closed
}

/// Its layout differs between versions, so its fields are found by their values.
struct Header {
    file: File,
    start: usize,
    len: usize,
    offset_of_len: usize,
}

impl Header {
    fn find(path: &Path) -> Option<Self> {
        let file = File::options().read(true).write(true).open(path).ok()?;
        let len = usize::try_from(file.metadata().ok()?.len()).ok()?;
        let mut bytes = [0; HEADER_LEN];
        file.read_exact_at(&mut bytes, 0).ok()?;
        let position_of = |value: usize| {
            let mut words = bytes.chunks_exact(size_of::<usize>());
            words.position(|word| word == value.to_ne_bytes())
        };
        let maps = fs::read("/proc/self/maps").ok()?;
        let (maps, name) = (String::from_utf8_lossy(&maps), path.to_str()?);
        let start = (maps.lines().filter(|line| line.ends_with(name)))
            .filter_map(|line| usize::from_str_radix(line.split_once('-')?.0, 16).ok())
            .find(|&start| position_of(start).is_some())?;
        Some(Self {
            offset_of_len: position_of(len)? * size_of::<usize>(),
            file,
            start,
            len,
        })
    }

    fn write_len(&self, len: usize) -> bool {
        let offset = self.offset_of_len as u64;
        self.file.write_all_at(&len.to_ne_bytes(), offset).is_ok()
    }
}

impl Drop for Remains {
    fn drop(&mut self) {
        if let Some(&(start, len)) = self.0.get() {
            // SAFETY: the provider left this mapping behind, and every endpoint that knew it is closed.
            let _ = unsafe { rustix::mm::munmap(std::ptr::without_provenance_mut(start), len) };
        }
    }
}

/// Closes a region, and gives what must be kept for as long as a peer's transfer may be under way.
///
/// Closing takes the key away and frees the object, which is one flat block from `malloc`. So a copy
/// is closed in its place.
pub(crate) fn close_region(region: Fid<sys::fid_mr>) -> impl Send + Sync {
    struct Block(usize);
    impl Drop for Block {
        fn drop(&mut self) {
            // SAFETY: it came from `malloc`, and the provider has forgotten it.
            unsafe { libc::free(std::ptr::with_exposed_provenance_mut(self.0)) };
        }
    }
    let original = region.as_ptr().cast::<libc::c_void>();
    // SAFETY: the lock. The copy is as long as the original, and takes over its place as the open object.
    unsafe {
        let len = libc::malloc_usable_size(original);
        let copy = libc::malloc(len);
        if copy.is_null() {
            return None;
        }
        libc::memcpy(copy, original, len);
        std::mem::forget(region);
        // The provider's table still leads to the original if it refuses.
        (sys::fi_close(copy.cast()) == 0).then(|| Block(original.expose_provenance()))
    }
}

pub(crate) fn file_of(address: &Address) -> PathBuf {
    let text = address.to_string();
    let name = text.split_once("://").map_or(&*text, |(_, name)| name);
    format!("/dev/shm/{}", name.trim_start_matches('/')).into()
}

fn lock() -> MutexGuard<'static, BTreeMap<PathBuf, Entry>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}
