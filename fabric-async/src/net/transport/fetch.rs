//! Reads the memory that the peer has lent.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::fabric::may_lose_frames;
use super::{Medium, Pipe, State};
use crate::net::proto::broke_protocol;
use crate::net::proto::machine::Side;
use crate::{Error, ErrorKind, Peer, RemoteRegion, Result, Target, background};

/// The pauses before a read is tried again, after another transfer made the provider drop the link. A
/// read that has a wrong key itself fails in the same way, so the list must end.
const RETRY_MILLISECONDS: [u64; 8] = [1, 2, 5, 10, 20, 50, 100, 200];
/// How many windows of a closing peer's rendezvous buffers are kept for the program. By default that is 4
/// MiB, which is the most that Linux buffers for a closed TCP socket.
const PREFETCHED_WINDOWS: usize = 4;

/// The read of one rendezvous buffer. It keeps its pipe, which therefore drops an unfinished one when it
/// closes.
pub(super) type Fetch = Pin<Box<dyn Future<Output = Result<Bytes>> + Send>>;

pub(super) enum Claim {
    Prefetched(Bytes),
    /// The turn to read the rendezvous buffer, with the read if that has begun.
    Turn(Option<Fetch>),
}

impl Pipe {
    pub(super) fn fetch(self: &Arc<Self>, remote: RemoteRegion) -> Fetch {
        let pipe = Arc::clone(self);
        Box::pin(async move { pipe.read_with_retries(remote).await })
    }

    /// Reads the rendezvous buffers of a peer that has closed, so that it need not wait for our program.
    /// Never returns.
    pub(super) async fn prefetch(self: &Arc<Self>) {
        loop {
            let (remote, unfinished) = self.until(State::claim_recalled_rendezvous).await;
            let fetch = unfinished.unwrap_or_else(|| self.fetch(remote));
            let fetched = fetch.await.and_then(|message| {
                self.update(|state| {
                    state.machine.news[Side::Reader as usize] = true;
                    (state.return_rendezvous())
                        .map(|()| state.prefetched.push_back(message.clone()))
                })
            });
            match fetched {
                Ok(()) => {}
                // The stream was closed meanwhile, and its last frames must still go.
                Err(_) if self.lock().machine.check_borrowing().is_err() => break,
                Err(error) => break self.abort(error),
            }
        }
        pending().await
    }

    async fn read_with_retries(&self, remote: RemoteRegion) -> Result<Bytes> {
        let Medium::Fabric { peer, .. } = &self.medium else {
            return Err(broke_protocol("it lent memory over a socket"));
        };
        let is_lost_link = |error: &Error| {
            error.kind() == ErrorKind::ConnectionLost
                && may_lose_frames(peer.domain().provider())
                && self.lock().machine.check_borrowing().is_ok()
        };
        for pause in RETRY_MILLISECONDS.map(Duration::from_millis) {
            match self.read_checked(peer, remote).await {
                Err(error) if is_lost_link(&error) => {
                    background::enter(|| tokio::time::sleep(pause))?.await
                }
                outcome => return outcome,
            }
        }
        self.read_checked(peer, remote).await
    }

    async fn read_checked(&self, peer: &Peer, remote: RemoteRegion) -> Result<Bytes> {
        // shm reports a refused read as done, which would give the peer what the buffer held before.
        let mut canary = [0; 16];
        let canary = &mut canary[..remote.len().min(16)];
        getrandom::fill(canary).map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
        let message: Bytes = match peer.domain().try_buffer(remote.len()) {
            Ok(mut buffer) => {
                buffer[..canary.len()].copy_from_slice(canary);
                self.read_into(buffer, peer, remote).await?.into()
            }
            Err(_) => {
                let mut buffer = Vec::new();
                let no_memory = |error| Error::new(ErrorKind::Exhausted, format!("{error}"));
                buffer.try_reserve_exact(remote.len()).map_err(no_memory)?;
                buffer.extend_from_slice(canary);
                self.read_into(buffer, peer, remote).await?.into()
            }
        };
        match message.starts_with(canary) {
            true => Err(broke_protocol("it lent memory that cannot be read")),
            false => Ok(message),
        }
    }

    async fn read_into<B: Target + Unpin>(
        &self,
        buffer: B,
        peer: &Peer,
        remote: RemoteRegion,
    ) -> Result<B> {
        let read = fabric_rt::internal::for_bulk(peer).read(buffer, remote);
        // Under the lock, so that no read follows the frame that tells the peer that we have stopped.
        let (read, checked) = self.update(|state| match state.machine.check_borrowing() {
            Ok(()) => (read.start(), Ok(())),
            refusal => (read, refusal),
        });
        checked?;
        Ok(read.await?)
    }
}

impl State {
    /// For the reader: the next rendezvous buffer's bytes if they are here, or else the turn to fetch them.
    /// `None` while the background task is doing so.
    pub(super) fn claim_rendezvous(&mut self) -> Option<Result<Claim>> {
        if let Some(message) = self.prefetched.pop_front() {
            self.machine.news[Side::Task as usize] = true;
            return Some(Ok(Claim::Prefetched(message)));
        }
        if let Err(error) = self.machine.check_borrowing() {
            return Some(Err(error));
        }
        (!std::mem::replace(&mut self.is_fetching, true))
            .then(|| Ok(Claim::Turn(self.unfinished.take())))
    }

    /// Ends the turn that a claim gave, and leaves the read to whoever has the next.
    pub(super) fn suspend_fetch(&mut self, fetch: Fetch) {
        (self.is_fetching, self.unfinished) = (false, Some(fetch));
        self.machine.news[Side::Task as usize] |= self.machine.recalled_rendezvous().is_some();
    }

    /// Ends that turn once the rendezvous buffer has been read.
    pub(super) fn return_rendezvous(&mut self) -> Result<()> {
        self.is_fetching = false;
        self.machine.return_rendezvous()
    }

    fn claim_recalled_rendezvous(&mut self) -> Option<(RemoteRegion, Option<Fetch>)> {
        let remote = self.machine.recalled_rendezvous()?;
        let kept: usize = self.prefetched.iter().map(Bytes::len).sum();
        let most = (self.machine.flow.window()).saturating_mul(PREFETCHED_WINDOWS);
        // A read that has begun has its memory already.
        let has_room = self.unfinished.is_some() || remote.len() <= most.saturating_sub(kept);
        (has_room && !std::mem::replace(&mut self.is_fetching, true))
            .then(|| (remote, self.unfinished.take()))
    }
}
