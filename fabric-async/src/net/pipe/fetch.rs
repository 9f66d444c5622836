//! Reads the memory that the peer has lent.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::carrier::may_lose_frames;
use super::machine::Side;
use super::{Medium, Pipe, State, broke_protocol};
use crate::{Error, ErrorKind, Peer, RemoteRegion, Result, Target, background};

/// The pauses before a read is tried again, after another transfer made the provider drop the link. A
/// read that has a wrong key itself fails in the same way, so the list must end.
const RETRY_MILLISECONDS: [u64; 8] = [1, 2, 5, 10, 20, 50, 100, 200];
/// How many windows of a closing peer's loans are kept for the program. By default that is 4 MiB, which
/// is the most that Linux buffers for a closed TCP socket.
const PREFETCHED_WINDOWS: usize = 4;

pub(super) type Fetch = Pin<Box<dyn Future<Output = Result<Bytes>> + Send + Sync>>;

impl Pipe {
    pub(super) async fn fetch(self: Arc<Self>, remote: RemoteRegion) -> Result<Bytes> {
        self.read_with_retries(remote).await
    }

    /// Reads the loans of a peer that has closed, so that it need not wait for our program. Never returns.
    pub(super) async fn prefetch(&self) {
        loop {
            let remote = self.until(State::claim_recalled_loan).await;
            let fetched = self.read_with_retries(remote).await.and_then(|message| {
                self.update(|state| {
                    state.machine.news[Side::Reader as usize] = true;
                    state
                        .return_loan()
                        .map(|()| state.prefetched.push_back(message))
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
        let read = peer.read(buffer, remote);
        // Under the lock, so that no read follows the frame that tells the peer that we have stopped.
        let read = self.update(|state| state.machine.check_borrowing().map(|()| read.start()))?;
        Ok(read.await?)
    }
}

impl State {
    /// For the reader: the next loan's bytes if they are here, or else the turn to fetch them. `None`
    /// while the background task is doing so.
    pub(super) fn claim_loan(&mut self) -> Option<Result<Option<Bytes>>> {
        if let Some(message) = self.prefetched.pop_front() {
            self.machine.news[Side::Task as usize] = true;
            return Some(Ok(Some(message)));
        }
        if let Err(error) = self.machine.check_borrowing() {
            return Some(Err(error));
        }
        (!std::mem::replace(&mut self.is_fetching, true)).then_some(Ok(None))
    }

    /// Ends the turn that a claim gave.
    pub(super) fn return_loan(&mut self) -> Result<()> {
        self.is_fetching = false;
        self.machine.return_loan()
    }

    fn claim_recalled_loan(&mut self) -> Option<RemoteRegion> {
        let remote = self.machine.recalled_loan()?;
        let kept: usize = self.prefetched.iter().map(Bytes::len).sum();
        let room = self
            .machine
            .flow
            .window()
            .saturating_mul(PREFETCHED_WINDOWS)
            - kept;
        (remote.len() <= room && !std::mem::replace(&mut self.is_fetching, true)).then_some(remote)
    }
}
