//! Keeps shm from following a pointer to an endpoint or a region that is gone.
//!
//! Each shm endpoint is a mapped file. Endpoints of one process reach each other through the owner's
//! own mapping, which closing unmaps whoever still points into it. So the mapping is made to outlive
//! the closing, until the last of those peers has closed too.

mod conn_requests;
mod lock_guard;
mod process;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use fabric_sys as sys;

pub(crate) use self::conn_requests::Unanswered;
pub(crate) use self::lock_guard::{LockGuard, Pass};
pub(crate) use self::process::Process;
use super::interpose::DeferredFree;
use super::layout::{self, Layout};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result, check};
use crate::base::fid::Fid;

/// Enough of the file to hold the fields that say where it is mapped, and how long it is.
const HEADER_LEN: usize = 128;

static HEADER: Layout = Layout::new(
    "smr_region",
    "closing an shm endpoint may crash this process if it has another that talks to it",
);
static REGION: Layout = Layout::new(
    "ofi_mr",
    "dropping a region on shm may crash this process if a peer is using it",
);

/// The open endpoints that have a peer in this process, by file.
static OPEN: Mutex<BTreeMap<PathBuf, Entry>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Entry {
    own: Arc<KeptMapping>,
    peers: Vec<Arc<KeptMapping>>,
    /// Found ahead of the closing, when there may be no descriptor to spare.
    header: Option<Header>,
}

/// The start and length of an endpoint's mapping, once it has closed and left that to us.
#[derive(Default)]
struct KeptMapping(OnceLock<(usize, usize)>);

/// Names a new endpoint. The provider's own name is unique only as far as the process's id is, which a dead
/// process or another container may have too. Each would take the other's file for a stale one of its own.
pub(crate) fn make_name_unique(endpoint: &Fid<sys::fid_ep>) -> Result<()> {
    let random =
        getrandom::u64().map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
    let mut name = format!("fi_shm://{}:{random}\0", std::process::id()).into_bytes();
    // SAFETY: the lock; the endpoint is not yet enabled, and the call copies a string of that length.
    check("fi_setname", unsafe {
        sys::fi_setname(endpoint.as_ptr(), name.as_mut_ptr().cast(), name.len())
    })
    .map(drop)
}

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
            let mapping = Arc::clone(&entry.own);
            open.entry(user.clone()).or_default().peers.push(mapping);
        }
    }
    Ok(())
}

/// Runs `close`, which closes the endpoint at `own` and says whether that worked.
pub(crate) fn close(own: &Address, keeps_file: bool, close: impl FnOnce() -> bool) -> bool {
    let path = file_of(own);
    let mut open = lock();
    let entry = open.remove(&path);
    let needed = entry.as_ref().filter(|it| Arc::strong_count(&it.own) > 1);
    let Some((entry, header)) = needed.and_then(|it| Some((it, it.header.as_ref()?))) else {
        return close();
    };
    // The provider unmaps as many bytes as the header says. Nobody may open it while that is none.
    if !keeps_file {
        let _ = fs::remove_file(&path);
    }
    let is_kept = header.write_len(0);
    let is_closed = close();
    header.write_len(header.len);
    // SAFETY: any bytes are a number.
    let shown = || unsafe { layout::read((header.start + header.offset_of_len) as *const usize) };
    // If the provider unmapped it after all, the range is no longer ours to unmap.
    if is_kept
        && is_closed
        && HEADER
            .verify(|| shown().filter(|&len| len == header.len))
            .is_some()
    {
        let _ = entry.own.0.set((header.start, header.len));
    }
    is_closed
}

/// The start of `smr_region`. It differs between versions, so its fields are found by their values.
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
            let words = bytes.as_chunks().0.iter().enumerate();
            let mut equal = words.filter(|(_, word)| **word == value.to_ne_bytes());
            equal.next().filter(|_| equal.next().is_none())
        };
        let maps = fs::read("/proc/self/maps").ok()?;
        let (maps, name) = (String::from_utf8_lossy(&maps), path.to_str()?);
        let mut starts = (maps.lines().filter(|line| line.ends_with(name)))
            .filter_map(|line| usize::from_str_radix(line.split_once('-')?.0, 16).ok());
        let (start, (position, _)) = HEADER.verify(|| {
            (starts.find(|&start| position_of(start).is_some())).zip(position_of(len))
        })?;
        Some(Self {
            offset_of_len: position * size_of::<usize>(),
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

impl Drop for KeptMapping {
    fn drop(&mut self) {
        if let Some(&(start, len)) = self.0.get() {
            // SAFETY: the provider left this mapping behind, and every endpoint that knew it is closed.
            let _ = unsafe { libc::munmap(std::ptr::without_provenance_mut(start), len) };
        }
    }
}

/// Closes a region, and gives what must be kept for as long as a peer's transfer may be under way.
///
/// Closing takes the key away and frees the object, which such a transfer goes on reading.
pub(crate) fn close_region(region: Fid<sys::fid_mr>) -> impl Send + Sync {
    REGION.verify(|| DeferredFree::during(region.as_ptr().cast(), || drop(region)))
}

pub(crate) fn file_of(address: &Address) -> PathBuf {
    let text = address.to_string();
    let name = text.split_once("://").map_or(&*text, |(_, name)| name);
    format!("/dev/shm/{}", name.trim_start_matches('/')).into()
}

fn lock() -> MutexGuard<'static, BTreeMap<PathBuf, Entry>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}
