//! Keeps a closed endpoint's file for the peers that have yet to open it, on shm in libfabric 1.17.
//!
//! Before its first transfer an endpoint sends the peer a connection request with its name. The peer opens
//! the file of that name when it gets round to it, and crashes if there is none.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use super::{Process, file_of};
use crate::base::address::Address;
use crate::provider::workarounds::layout::Layout;

static PEER_DATA: Layout = Layout::new(
    "smr_peer_data",
    "closing an shm endpoint just after its first send may crash the peer",
);

// The provider's `smr_region`, and its `smr_peer_data`.
const OFFSET_OF_PEERS: u64 = 96;
const OFFSET_OF_NAME: u64 = 104;
const PEERS: u64 = 256;
const NAME_LEN: usize = 256;
const PEER_LEN: usize = NAME_LEN + 16;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The file of an endpoint that closes before all its connection requests have been answered.
pub(crate) struct Unanswered {
    path: PathBuf,
    file: File,
    /// Each peer's record in it, its own file, and its process.
    peers: Vec<(u64, PathBuf, Process)>,
}

impl Unanswered {
    /// If there are any, it keeps the provider from removing the file, by taking its name out of it.
    pub(crate) fn find(own: &Address) -> Option<Self> {
        let path = file_of(own);
        let file = File::options().read(true).write(true).open(&path).ok()?;
        let word = |at| read(&file, at).map(u64::from_ne_bytes);
        let (peers_at, name_at) = PEER_DATA.verify(|| {
            let (peers_at, name_at) = (word(OFFSET_OF_PEERS)?, word(OFFSET_OF_NAME)?);
            let fits = name_at.checked_sub(peers_at)? == PEERS * PEER_LEN as u64;
            let name = read::<NAME_LEN>(&file, name_at)?;
            (fits && path.file_name()? == text_of(&name)?).then_some((peers_at, name_at))
        })?;
        let records = (0..PEERS).map(|position| peers_at + position * PEER_LEN as u64);
        let peers = Vec::from_iter(records.filter_map(|at| {
            let peer = awaited_peer(&file, at)?;
            // An endpoint of this process is found without its file.
            let is_local = (peer.to_string()).contains(&format!("/{}:", std::process::id()));
            (!is_local).then(|| (at, file_of(&peer), Process::of_shm_peer(&peer)))
        }));
        let mut unanswered = Self { path, file, peers };
        (unanswered.is_needed() && unanswered.file.write_all_at(&[0], name_at).is_ok())
            .then_some(unanswered)
    }

    /// Removes the file once it has served. If this process ends first, the file stays.
    pub(crate) fn remove_later(mut self) {
        let wait_and_remove = move || {
            let mut pause = Duration::from_millis(1);
            while self.is_needed() {
                thread::sleep(pause);
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            let _ = fs::remove_file(&self.path);
        };
        let builder = thread::Builder::new().name("fabric-shm-file".into());
        if let Err(error) = builder.spawn(wait_and_remove) {
            tracing::warn!(%error, "a closed endpoint's file stays in /dev/shm");
        }
    }

    fn is_needed(&mut self) -> bool {
        self.peers.retain_mut(|(at, path, process)| {
            awaited_peer(&self.file, *at).is_some() && path.exists() && !process.has_ended()
        });
        !self.peers.is_empty()
    }
}

/// The peer of the record at `at`, if it was sent our name and has not said what it calls us.
fn awaited_peer(file: &File, at: u64) -> Option<Address> {
    let record = read::<PEER_LEN>(file, at)?;
    let (name, rest) = record.split_at(NAME_LEN);
    let is_answered = i64::from_ne_bytes(*rest.first_chunk()?) >= 0;
    let is_sent = u32::from_ne_bytes(*rest.last_chunk()?) != 0;
    if !is_sent || is_answered {
        return None;
    }
    let name = text_of(name)?;
    let name = name.split_once("://").map_or(name, |(_, name)| name);
    format!("fi_shm://{name}").parse().ok()
}

fn read<const LEN: usize>(file: &File, at: u64) -> Option<[u8; LEN]> {
    let mut bytes = [0; LEN];
    file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
}

fn text_of(bytes: &[u8]) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(bytes)
        .ok()?
        .to_str()
        .ok()
}
