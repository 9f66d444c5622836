//! The store, as a tonic service.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytes::Bytes;
use fabric_async::net::{FabricListener, Link};
use fabric_example_proto::kv::get_reply::Value;
use fabric_example_proto::kv::store_server::{Store, StoreServer};
use fabric_example_proto::kv::{
    ConfirmReply, ConfirmRequest, DeleteReply, DeleteRequest, GetReply, GetRequest, Location,
    PutReply, PutRequest,
};
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::arena::{Arena, Extent};
use crate::{LARGEST_KEY, LARGEST_MESSAGE, LARGEST_VALUE};

/// A smaller value goes in the reply, since a read by RMA costs two more round trips.
const RMA_FROM: usize = 64 << 10;
/// About what an entry takes outside the arena, besides its key. It is charged to the arena, so that
/// the arena's size bounds the whole store.
const ENTRY_COST: usize = 128;

pub(crate) struct Service {
    arena: Arc<Arena>,
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    next_version: AtomicU64,
}

struct Entry {
    version: u64,
    value: Extent,
}

impl Service {
    pub(crate) fn new(size: usize) -> Result<Self> {
        Ok(Self {
            arena: Arena::new(size).with_context(|| format!("reserve {size} bytes"))?,
            entries: Mutex::default(),
            next_version: AtomicU64::new(0),
        })
    }

    pub(crate) async fn serve(self, listener: FabricListener) -> Result<()> {
        let service = StoreServer::new(self).max_decoding_message_size(LARGEST_MESSAGE);
        let incoming = listener.into_incoming();
        Ok(Server::builder()
            .serve_with_incoming(service, incoming)
            .await?)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Arc<Entry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The request's link, if it is the one that the client named. If not, a proxy is between or the client
/// has reconnected, and our keys and versions would mean nothing where it reads.
fn named_link<T>(request: &Request<T>, id: u64) -> Option<&Link> {
    request
        .extensions()
        .get::<Link>()
        .filter(|link| link.id() == id)
}

#[tonic::async_trait]
impl Store for Service {
    async fn put(&self, request: Request<PutRequest>) -> Result<Response<PutReply>, Status> {
        let PutRequest { key, value } = request.into_inner();
        if key.len() > LARGEST_KEY || value.len() > LARGEST_VALUE {
            return Err(Status::invalid_argument(format!(
                "a key has at most {LARGEST_KEY} bytes, and a value {LARGEST_VALUE}"
            )));
        }
        let stored = self.arena.store(&value, key.len() + ENTRY_COST);
        let entry = Entry {
            value: stored.ok_or_else(|| Status::resource_exhausted("the store is full"))?,
            version: self.next_version.fetch_add(1, Ordering::Relaxed),
        };
        self.entries().insert(key, Arc::new(entry));
        Ok(Response::new(PutReply {}))
    }

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<GetReply>, Status> {
        let GetRequest { key, link } = request.get_ref();
        let Some(entry) = self.entries().get(key).cloned() else {
            return Ok(Response::new(GetReply { value: None }));
        };
        let remote = match link.and_then(|id| named_link(&request, id)) {
            Some(link) if entry.value.bytes().len() >= RMA_FROM => {
                entry.value.remote_for(link).await
            }
            _ => None,
        };
        let value = match remote {
            Some(remote) => Value::Location(Location {
                region: Bytes::copy_from_slice(&remote.to_bytes()),
                version: entry.version,
            }),
            // A copy, so that a slow client keeps no room in the arena.
            None => Value::Inline(Bytes::copy_from_slice(entry.value.bytes())),
        };
        Ok(Response::new(GetReply { value: Some(value) }))
    }

    async fn confirm(
        &self,
        request: Request<ConfirmRequest>,
    ) -> Result<Response<ConfirmReply>, Status> {
        let ConfirmRequest { key, version, link } = request.get_ref();
        // A version never comes back. So if the key has it now, it has had it all along.
        let current = self.entries().get(key).map(|entry| entry.version);
        let unchanged = current == Some(*version) && named_link(&request, *link).is_some();
        Ok(Response::new(ConfirmReply { unchanged }))
    }

    async fn delete(
        &self,
        request: Request<DeleteRequest>,
    ) -> Result<Response<DeleteReply>, Status> {
        let existed = self.entries().remove(&request.get_ref().key).is_some();
        Ok(Response::new(DeleteReply { existed }))
    }
}
