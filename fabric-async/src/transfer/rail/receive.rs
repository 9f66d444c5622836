//! A rail's reading half, which lands chunks in their leases.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Rail;
use crate::net::OwnedReadHalf;
use crate::transfer::lease::OpenChunk;
use crate::transfer::pool::{Registered, Registration, Role};
use crate::transfer::shared::Shared;
use crate::transfer::window::MAX_CHUNKS;
use crate::transfer::wire::{Chunk, Control, Frame};
use crate::transfer::{PagedWrite, Pages, RemoteLease, broke_protocol, metrics};
use crate::{Access, Error, ErrorKind, Peer, RemoteRegion, Result, Target};

/// How long a chunk that comes again holds its rail up, while the earlier attempt at it is still open.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// A chunk that has been admitted, and needs more than a copy from the stream.
struct Landing {
    id: u64,
    open: OpenChunk,
    from: Origin,
}

enum Origin {
    Lent(RemoteRegion, Vec<Range<usize>>),
    /// Its bytes are in this staging page.
    Staged(Pages),
}

/// Why a chunk did not land.
enum Failure {
    /// Another rail may do better.
    Rail(Error),
    /// The pool could not be registered, or its device has failed.
    Lease(Error),
}

impl Rail {
    /// Returns `Ok` if the peer ends the stream in good order.
    pub(super) async fn receive(&self, reader: &mut OwnedReadHalf) -> Result<()> {
        let (sender, mut admitted) = mpsc::unbounded_channel();
        let land = async {
            let mut landings = FuturesUnordered::new();
            loop {
                tokio::select! {
                    biased;
                    Some(landing) = admitted.recv() => landings.push(self.land(landing)),
                    Some(landed) = landings.next() => landed?,
                }
            }
        };
        tokio::select! {
            biased;
            ended = self.read_frames(reader, &sender) => ended,
            failed = land => failed,
        }
    }

    async fn read_frames(
        &self,
        reader: &mut OwnedReadHalf,
        landings: &mpsc::UnboundedSender<Landing>,
    ) -> Result<()> {
        while !reader.fill_buf().await?.is_empty() {
            let state = &self.shared.state;
            match Frame::read(reader).await? {
                Frame::Chunk(chunk) => {
                    if let Some(landing) = self.accept_chunk(reader, chunk).await? {
                        _ = landings.send(landing);
                    }
                }
                Frame::Reply { chunk, outcome } => self.accept_reply(chunk, outcome)?,
                Frame::Ack { received, consumed } => {
                    state.update(|state| state.control.accept_ack(received, consumed))?
                }
                Frame::Numbered { number, message } => {
                    match state.update(|state| state.control.accept(number, message))? {
                        Some(Control::Abort {
                            transfer,
                            to,
                            error,
                        }) => {
                            if let Ok(record) = self.shared.find_lease(&to, Access::WRITE) {
                                record.abort(transfer, to.part, error);
                            }
                        }
                        Some(Control::Read { from, to }) => {
                            match admit_read(&self.shared, from, to).await {
                                Ok(open) => self.shared.spawn(serve_read(
                                    Arc::clone(&self.shared),
                                    open,
                                    from,
                                    to,
                                )),
                                Err(error) => self.shared.tell(Control::Abort {
                                    transfer: self.shared.next_id(),
                                    to,
                                    error,
                                }),
                            }
                        }

                        Some(Control::Message(_)) | None => {}
                    }
                }
            }
        }
        Ok(())
    }

    async fn accept_chunk(
        &self,
        reader: &mut OwnedReadHalf,
        chunk: Chunk,
    ) -> Result<Option<Landing>> {
        let Chunk {
            id,
            transfer,
            to,
            bytes,
            lent,
        } = chunk;
        let unanswered = self.update(|rail| {
            rail.unanswered += 1;
            rail.unanswered
        });
        if unanswered > MAX_CHUNKS {
            return Err(broke_protocol("it has too many chunks in flight"));
        }
        let (len, is_packed) = (bytes.len(), lent.is_none());
        let admitted = match self.shared.find_lease(&to, Access::WRITE) {
            Ok(record) => timeout(LONGEST_RETRY, record.open(transfer, to.part, bytes))
                .await
                .unwrap_or_else(|_| {
                    let error = Error::new(
                        ErrorKind::TimedOut,
                        "the provider has not let go of a chunk on a rail that failed",
                    );
                    record.stop(error.clone());
                    Err(error)
                }),
            Err(_) if self.shared.has_finished(transfer) => Ok(None),
            Err(error) => Err(error),
        };
        let refusal = match (admitted, lent) {
            (Ok(Some(open)), Some((region, ranges))) => {
                return Ok(Some(Landing {
                    id,
                    open,
                    from: Origin::Lent(region, ranges),
                }));
            }
            (Ok(Some(open)), None) if !open.record.pool.is_on_device() => {
                for run in open.runs() {
                    // SAFETY: the lease had the only shares of its pages, and gives none of a layer that has bytes missing.
                    // The ledger has given these bytes to this chunk alone.
                    let bytes = unsafe { open.pages().run_mut(run) };
                    reader.read_exact(bytes).await?;
                }
                self.reply(id, Ok(Some(open)));
                return Ok(None);
            }
            (Ok(Some(open)), None) => match open
                .record
                .pool
                .staging_page(&self.site, Role::Destination)
                .await
            {
                Ok(mut page) => {
                    reader.read_exact(&mut page.page_mut(0, 0)?[..len]).await?;
                    return Ok(Some(Landing {
                        id,
                        open,
                        from: Origin::Staged(page),
                    }));
                }
                Err(error) => Err(error).inspect_err(|error| open.record.stop(error.clone())),
            },
            (refusal, _) => refusal,
        };
        if is_packed {
            tokio::io::copy_buf(&mut reader.take(len as u64), &mut tokio::io::sink()).await?;
        }
        self.reply(id, refusal);
        Ok(None)
    }

    async fn land(&self, Landing { id, open, from }: Landing) -> Result<()> {
        let record = Arc::clone(&open.record);
        match self.fill(open, from).await {
            Ok(open) => self.reply(id, Ok(Some(open))),
            Err(Failure::Lease(error)) => {
                record.stop(error.clone());
                self.reply(id, Err(error));
            }
            Err(Failure::Rail(error)) => return Err(error),
        }
        Ok(())
    }

    async fn fill(&self, open: OpenChunk, from: Origin) -> std::result::Result<OpenChunk, Failure> {
        let pool = open.record.pool.clone();
        open.record.kernels_done().await.map_err(Failure::Lease)?;
        let register = async |pages: &Pages| {
            pages
                .pool()
                .register(&self.site, Role::Destination)
                .await
                .map_err(Failure::Lease)
        };
        let page = match from {
            Origin::Staged(page) => page,
            Origin::Lent(region, ranges) => {
                if let Some(registration) = register(open.pages()).await? {
                    return self
                        .read(&registration, open.runs(), (region, ranges), open)
                        .await;
                }
                let page = pool
                    .staging_page(&self.site, Role::Destination)
                    .await
                    .map_err(Failure::Lease)?;
                let registration = register(&page).await?.expect("host memory is never staged");
                self.read(
                    &registration,
                    page.runs(page.whole(), 0..open.len()),
                    (region, ranges),
                    page,
                )
                .await?
            }
        };
        Ok(pool
            .copy_staged(Role::Destination, open.runs(), page, open)
            .await
            .map_err(Failure::Lease)?
            .1)
    }

    /// Reads what was lent into `runs`, which `pages` holds.
    async fn read<T: Send + 'static>(
        &self,
        registration: &Arc<Registration>,
        runs: Vec<Range<usize>>,
        lent: (RemoteRegion, Vec<Range<usize>>),
        pages: T,
    ) -> std::result::Result<T, Failure> {
        let peer = self.site.link.peer().map_err(Failure::Rail)?;
        let pages = registration.keep(pages);
        let read = match &registration.region {
            Registered::Host(region) => read_runs(peer, |run| region.slice(run), runs, lent).await,
            Registered::Device(region) => {
                read_runs(peer, |run| region.slice(run), runs, lent).await
            }
        };
        match read {
            Ok(()) => Ok(pages.prove()),
            // A source revokes what it has lent only as it leaves the rail, which the stream may show later.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let cause = format!("the peer has left, and taken back its pages ({error})");
                Err(Failure::Rail(Error::new(ErrorKind::ConnectionLost, cause)))
            }
            Err(error) => Err(Failure::Rail(error)),
        }
    }

    fn reply(&self, chunk: u64, mut outcome: Result<Option<OpenChunk>>) {
        let mut len = 0;
        if let Ok(Some(open)) = &mut outcome {
            (open.has_landed, len) = (true, open.len());
            metrics::count_bytes("received", len);
        }
        self.update(|rail| {
            rail.status.bytes_received += len as u64;
            rail.replies.push((chunk, outcome));
        });
    }
}

/// Both lists have the same number of bytes. A read goes as far as neither has a gap.
async fn read_runs<B: Target>(
    peer: &Peer,
    slice: impl Fn(Range<usize>) -> Result<B>,
    runs: Vec<Range<usize>>,
    (region, ranges): (RemoteRegion, Vec<Range<usize>>),
) -> Result<()> {
    let (mut batch, mut runs, mut to) = (peer.batch(), runs.into_iter(), 0..0);
    for mut from in ranges {
        while !from.is_empty() {
            if to.is_empty() {
                to = runs.next().expect("the lengths were checked");
            }
            let len = from.len().min(to.len());
            batch = batch.read(
                slice(to.start..to.start + len)?,
                region.slice(from.start..from.start + len)?,
            );
            (from.start, to.start) = (from.start + len, to.start + len);
        }
    }
    batch.build().coalesced().await?;
    Ok(())
}

/// It never waits, since no other chunk can have the same claim.
async fn admit_read(shared: &Shared, from: RemoteLease, to: RemoteLease) -> Result<OpenChunk> {
    let record = shared.find_lease(&from, Access::READ)?;
    to.check(shared.id ^ 1, Access::WRITE, from.page_size)
        .and(from.check_shape(to.layers(), to.pages()))?;
    record.claim(to.id, from.part)?;
    let open = record
        .open(to.id, from.part, 0..from.part.byte_len(from.page_size))
        .await?;
    Ok(open.expect("nothing of a new claim has landed"))
}

/// A peer's read is our write to a lease of its own. If either fails, so does the other.
async fn serve_read(shared: Arc<Shared>, open: OpenChunk, from: RemoteLease, to: RemoteLease) {
    let (record, pages) = (Arc::clone(&open.record), open.pages().select(from.part));
    tokio::select! {
        biased;
        written = PagedWrite::start(&shared, pages, to, Some(open)) => {
            written.unwrap_or_else(|error| record.stop(error));
        }
        _ = record.stopped() => {}
    }
}
