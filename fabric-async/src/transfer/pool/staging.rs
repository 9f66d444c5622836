//! Carries chunks of a pool on a device through pinned host memory, where a rail cannot reach the device.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{Memory, Pages, Pool, Role, Site};
use crate::transfer::window::{MAX_CHUNK_LEN, MAX_CHUNKS};
use crate::{Error, ErrorKind, Result, background};

impl Pool {
    /// One page of pinned memory that takes any chunk. A rail has one for each chunk that it may have in flight.
    pub(in crate::transfer) async fn staging_page(&self, site: &Site, role: Role) -> Result<Pages> {
        let memory = Arc::clone(&self.0.memory);
        let builder = Self::builder(MAX_CHUNK_LEN, MAX_CHUNKS)
            .obtain(move |len| Memory::zeroed(len, Some(&memory)));
        let slot = self.slot(site, site.own_scope(), role);
        let staging = slot.staging.get_or_try_init(|| builder.build()).await?;
        staging.allocate(1).await
    }

    /// Copies `runs` of a source to the start of `page`, or for a destination from there.
    ///
    /// `pages` must hold those runs. A copy cannot be stopped, so both are kept until it ends, even if this is dropped.
    pub(in crate::transfer) async fn copy_staged<T: Send + 'static>(
        &self,
        role: Role,
        runs: Vec<Range<usize>>,
        mut page: Pages,
        pages: T,
    ) -> Result<(Pages, T)> {
        let (memory, (sender, receiver)) = (Arc::clone(&self.0.memory), oneshot::channel());
        let copy = async move {
            let (memory, mut rest) = (
                memory.device().expect("only devices are staged"),
                page.page_mut(0, 0)?,
            );
            let copies = Vec::from_iter(runs.into_iter().map(|run| {
                let host = rest
                    .split_off_mut(..run.len())
                    .expect("a chunk fits")
                    .as_mut_ptr();
                let address = memory.address() + run.start as u64;
                // SAFETY: the page is pinned and ours alone. This task keeps it and the runs until all copies have
                // ended, and the library's runtime never drops a task.
                unsafe {
                    match role {
                        Role::Source => memory.device().download(address, host, run.len()),
                        Role::Destination => memory.device().upload(host, address, run.len()),
                    }
                }
            }));
            join_all(copies).await.into_iter().collect::<Result<()>>()?;
            Ok((page, pages))
        };
        background::detach(async { _ = sender.send(copy.await) })?;
        receiver
            .await
            .map_err(|_| Error::new(ErrorKind::Other, "a copy of the device panicked"))?
    }
}
