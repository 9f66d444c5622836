//! A rail's writing half: replies and control messages first, and then chunks.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio::io::AsyncWriteExt;

use super::{Rail, Sent};
use crate::net::OwnedWriteHalf;
use crate::transfer::lease::OpenChunk;
use crate::transfer::pool::{Registration, Role};
use crate::transfer::shared::State;
use crate::transfer::wire::{Chunk, Frame};
use crate::transfer::write::Attempt;
use crate::transfer::{Pages, Pool, broke_protocol, metrics};
use crate::{Capabilities, EndpointKind, Result, Revocation};

/// Below these lengths, copying costs less than the operations that it saves. An operation on tcp is several system calls.
const SHORTEST_LENT_RUN: usize = 2 << 10;
const SHORTEST_LENT_RUN_ON_TCP: usize = 16 << 10;
const SHORTEST_LENT_CHUNK: usize = 16 << 10;

enum Next {
    /// The frames are in the buffer. With the chunks that they answer, and the control messages that they complete.
    Frames(Vec<OpenChunk>, u64),
    Chunk(u64, Attempt),
}

/// A chunk that is ready to go.
struct Prepared {
    attempt: Attempt,
    /// The copy of a chunk that is on a device.
    staged: Option<Pages>,
    /// `None` if it is to be packed.
    registration: Option<Arc<Registration>>,
}

impl Rail {
    pub(super) async fn send(&self, writer: &mut OwnedWriteHalf) -> io::Result<Infallible> {
        let revocation = self.revocation();
        loop {
            let mut out = Vec::new();
            self.is_writing.store(false, Ordering::Relaxed);
            let next = self
                .shared
                .state
                .until(|state| self.next(state, &mut out))
                .await;
            self.is_writing.store(true, Ordering::Relaxed);
            match next {
                Next::Frames(_answered, written) => {
                    writer.write_all(&out).await?;
                    writer.flush().await?;
                    if written > 0 {
                        (self.shared.state).update(|state| {
                            state.control.written = state.control.written.max(written)
                        });
                    }
                }
                Next::Chunk(id, attempt) => {
                    let job = Arc::clone(&attempt.job);
                    match self.prepare(attempt, revocation).await {
                        Ok(prepared) => self.send_chunk(writer, id, prepared).await?,
                        Err(error) => {
                            self.shared.abort(&job, error.clone());
                            let _ = self.accept_reply(id, Err(error));
                        }
                    }
                }
            }
        }
    }

    pub(super) fn accept_reply(&self, chunk: u64, outcome: Result<()>) -> Result<()> {
        let sent = self.update(|rail| {
            let sent = rail.sent.remove(&chunk)?;
            rail.window.answered(
                sent.attempt.bytes.len(),
                outcome.is_ok().then(|| sent.at.elapsed()),
            );
            rail.status.bytes_sent += outcome
                .as_ref()
                .map_or(0, |()| sent.attempt.bytes.len() as u64);
            Some(sent)
        });
        let Sent { attempt, lent, .. } =
            sent.ok_or_else(|| broke_protocol("it answered a chunk that was not sent"))?;
        drop(lent.map(|lent| lent.prove()));
        match outcome {
            Ok(()) => {
                metrics::count_bytes("sent", attempt.bytes.len());
                attempt.job.landed(attempt.bytes.len());
            }
            Err(error) => _ = attempt.job.fail(error),
        }
        Ok(())
    }

    fn next(&self, state: &mut State, out: &mut Vec<u8>) -> Option<Next> {
        let is_first = state
            .rails
            .first_key_value()
            .is_some_and(|(&first, _)| first == self.id);
        let written = if is_first {
            state.control.transmit(out)
        } else {
            0
        };
        let (rail, mut answered) = (state.rails.get_mut(&self.id)?, Vec::new());
        rail.unanswered -= rail.replies.len();
        for (chunk, outcome) in rail.replies.drain(..) {
            Frame::Reply {
                chunk,
                outcome: outcome.map(|open| answered.extend(open)),
            }
            .encode(out);
        }
        if !out.is_empty() {
            return Some(Next::Frames(
                answered,
                if written > state.control.written {
                    written
                } else {
                    0
                },
            ));
        }
        let attempt = state.schedule.pop(rail.window.room()?)?;
        let id = self.shared.next_id();
        rail.window.sent(attempt.bytes.len());
        rail.sent.insert(
            id,
            Sent {
                attempt: attempt.clone(),
                at: Instant::now(),
                lent: None,
            },
        );
        Some(Next::Chunk(id, attempt))
    }

    /// What it takes to be sure that this rail's peer reads nothing more, or `None` if the rail lends nothing.
    pub(super) fn revocation(&self) -> Option<Revocation> {
        let provider = self.site.link.transport().provider()?;
        provider
            .capabilities()
            .contains(Capabilities::RMA)
            .then_some(())?;
        let revocation = self.site.link.peer().ok()?.domain().revocation();
        let lends = match revocation {
            Revocation::Immediate => true,
            // A shared endpoint keeps its connection to a frozen peer, though the rail has ended.
            Revocation::AfterTransfers => provider.endpoint_kind() == EndpointKind::Connected,
            // Software gains little from it, and shm reports a refused read as done.
            _ => provider.is_hardware(),
        };
        lends.then_some(revocation)
    }

    async fn prepare(&self, attempt: Attempt, revocation: Option<Revocation>) -> Result<Prepared> {
        let (pool, len) = (attempt.pages().pool().clone(), attempt.bytes.len());
        // The destination's pages may be scattered, however ours lie.
        let lends = revocation.is_some_and(|revocation| {
            let shortest = match revocation {
                Revocation::Immediate => SHORTEST_LENT_RUN,
                Revocation::AfterTransfers => SHORTEST_LENT_RUN_ON_TCP,
                _ if pool.lends_without_revocation() => SHORTEST_LENT_RUN,
                _ => usize::MAX,
            };
            pool.page_size() >= shortest && (len >= SHORTEST_LENT_CHUNK || pool.is_on_device())
        });
        let register = async |pool: &Pool| {
            if lends {
                pool.register(&self.site, Role::Source).await
            } else {
                Ok(None)
            }
        };
        let registration = register(&pool).await?;
        if registration.is_some() || !pool.is_on_device() {
            return Ok(Prepared {
                attempt,
                staged: None,
                registration,
            });
        }
        let page = pool.staging_page(&self.site, Role::Source).await?;
        let runs = attempt
            .pages()
            .runs(attempt.pages().whole(), attempt.bytes.clone());
        let (page, attempt) = pool.copy_staged(Role::Source, runs, page, attempt).await?;
        Ok(Prepared {
            attempt,
            registration: register(page.pool()).await?,
            staged: Some(page),
        })
    }

    async fn send_chunk(
        &self,
        writer: &mut OwnedWriteHalf,
        id: u64,
        prepared: Prepared,
    ) -> io::Result<()> {
        let Prepared {
            attempt,
            staged,
            registration,
        } = prepared;
        let mut chunk = Chunk {
            id,
            transfer: attempt.job.id,
            to: attempt.job.to,
            bytes: attempt.bytes.clone(),
            lent: None,
        };
        let (pages, bytes): (&Pages, Range<usize>) = match &staged {
            Some(page) => (page, 0..chunk.bytes.len()),
            None => (attempt.pages(), chunk.bytes.clone()),
        };
        let mut header = Vec::new();
        if let Some(registration) = registration {
            chunk.lent = Some((registration.remote(), pages.runs(pages.whole(), bytes)));
            Frame::Chunk(chunk).encode(&mut header);
            let lent = registration.keep((attempt, staged));
            // A peer that has answered it already has broken the protocol, and gets no key.
            if self
                .update(|rail| rail.sent.get_mut(&id).map(|sent| sent.lent = Some(lent)))
                .is_some()
            {
                writer.write_all(&header).await?;
            }
        } else {
            Frame::Chunk(chunk).encode(&mut header);
            let mut slices = Vec::from_iter(
                [&header[..]]
                    .into_iter()
                    .chain(pages.slices(bytes))
                    .map(IoSlice::new),
            );
            let mut rest = &mut slices[..];
            while !rest.is_empty() {
                let written = writer.write_vectored(rest).await?;
                IoSlice::advance_slices(&mut rest, written);
            }
        }
        writer.flush().await
    }
}
