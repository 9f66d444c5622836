//! A connectionless endpoint that many streams share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use fabric_rt::internal;
use fnv::FnvHashMap;
use tokio::sync::watch;

use super::choice::Site;
use crate::net::proto::Header;
use crate::net::transport::Pipe;
use crate::{
    Address, Dispatcher, Endpoint, Error, ErrorKind, Message, Peer, PeerId, Provider,
    ReceiveBuffers, Result, background,
};

/// A write of 64 KiB fits one frame.
pub(super) const FRAME_SIZE: usize = Header::PADDED_LEN + (64 << 10);
const RECEIVES: usize = 64;

pub(super) struct SharedEndpoint {
    pub(super) endpoint: Endpoint,
    routes: Arc<Routes>,
    /// The streams to each peer. Where peers are limited, one stays when it has none.
    members: Mutex<HashMap<PeerId, Streams>>,
    is_on_given_domain: bool,
    is_closed: watch::Sender<bool>,
    _dispatcher: Dispatcher,
}

#[derive(Default)]
struct Streams {
    count: usize,
    /// One of them has had an answer.
    is_proven: bool,
}

/// The pipes by their tokens, or `None` once the endpoint has ended.
struct Routes(Mutex<Option<FnvHashMap<u64, Arc<Pipe>>>>);

/// Keeps a peer in the shared endpoint's address vector, and the shared endpoint open.
pub(super) struct Member {
    pub(super) shared: Arc<SharedEndpoint>,
    pub(super) peer: Peer,
}

/// Has the shared endpoint pass a pipe its frames.
pub(super) struct Route {
    routes: Arc<Routes>,
    token: u64,
}

/// The largest frame on a shared endpoint of `provider`.
pub(super) fn frame_size(provider: &Provider) -> usize {
    // Hardware pins each buffer whole.
    let most = if provider.is_hardware() {
        16 << 10
    } else {
        FRAME_SIZE
    };
    // Anything larger is fetched from its sender, which holds a receive up if that one is frozen.
    most.min(internal::eager_limit(provider).unwrap_or(most))
}

impl SharedEndpoint {
    /// The process's shared endpoint at `site`, opened if there is none that takes more streams.
    pub(super) async fn at(site: &Site) -> Result<Arc<Self>> {
        static OPEN: tokio::sync::Mutex<Vec<(Site, Weak<SharedEndpoint>)>> =
            tokio::sync::Mutex::const_new(Vec::new());
        let key = site.key();
        let mut open = OPEN.lock().await;
        open.retain(|(_, shared)| shared.strong_count() > 0);
        let at_site = open.iter().filter(|(other, _)| *other == key);
        let mut endpoints = at_site.filter_map(|(_, shared)| shared.upgrade());
        if let Some(shared) = endpoints
            .find(|shared| shared.takes_more() && shared.given_domain() == site.domain.as_ref())
        {
            return Ok(shared);
        }
        let shared = Arc::new(Self::open(site).await?);
        open.push((key, Arc::downgrade(&shared)));
        Ok(shared)
    }

    pub(super) fn admit(self: &Arc<Self>, address: &Address) -> Result<Member> {
        let _postponed = crate::process::postpone_wakes();
        let mut members = lock(&self.members);
        let peer = self.endpoint.insert(address)?;
        members.entry(peer.id()).or_default().count += 1;
        internal::leave_to_thread(peer.domain());
        let shared = Arc::clone(self);
        Ok(Member { shared, peer })
    }

    pub(super) fn route(&self, token: u64, pipe: &Arc<Pipe>) -> Result<Route> {
        let mut routes = lock(&self.routes.0);
        routes
            .as_mut()
            .ok_or_else(ended)?
            .insert(token, Arc::clone(pipe));
        let routes = Arc::clone(&self.routes);
        Ok(Route { routes, token })
    }

    /// Ends once the shared endpoint is gone, and the provider has closed its endpoint.
    pub(super) fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut is_closed = self.is_closed.subscribe();
        async move {
            if is_closed.wait_for(|is_closed| *is_closed).await.is_err() {
                std::future::pending().await
            }
        }
    }

    async fn open(site: &Site) -> Result<Self> {
        let builder = Endpoint::builder().place(site.place());
        let receives = ReceiveBuffers::pooled(site.frame_size, RECEIVES);
        // Unordered, so that a sender that dies in mid-frame holds up nobody else.
        let builder = builder.receive_buffers(receives.unordered());
        let endpoint = site.bind(|address| builder.bind(address)).await?;
        let routes = Arc::new(Routes(Mutex::new(Some(FnvHashMap::default()))));
        let (forward, address) = (Arc::clone(&routes), endpoint.address().clone());
        Ok(Self {
            _dispatcher: endpoint
                .messages()
                .dispatch(move |item| forward.pass_on(item, &address)),
            is_on_given_domain: site.domain.is_some(),
            is_closed: watch::Sender::new(false),
            endpoint,
            routes,
            members: Mutex::default(),
        })
    }

    fn given_domain(&self) -> Option<&crate::Domain> {
        self.is_on_given_domain.then(|| self.endpoint.domain())
    }

    fn takes_more(&self) -> bool {
        // Such an endpoint never forgets a peer. The rest of its room is for handshakes under way.
        let most = self.endpoint.domain().provider().max_peers();
        let is_full = most.is_some_and(|most| lock(&self.members).len() >= most * 2 / 5);
        !is_full && lock(&self.routes.0).is_some()
    }
}

impl Routes {
    #[inline]
    fn pass_on(&self, item: Option<Result<Message>>, endpoint: &Address) {
        match item {
            Some(Ok(frame)) => {
                let find = |token| lock(&self.0).as_ref()?.get(&token).cloned();
                match Header::token_of(&frame).and_then(find) {
                    Some(pipe) => pipe.receive(frame.into()),
                    None => tracing::trace!(size = frame.len(), "a frame belongs to no stream"),
                }
            }
            // Nothing shows whose it was. That stream has a gap until the frame comes again, or times out.
            Some(Err(error)) if error.kind() == ErrorKind::MessageTooLarge => {
                tracing::warn!(%endpoint, %error, "a shared endpoint dropped an oversized frame")
            }
            Some(Err(error)) => tracing::debug!(%error, "a shared endpoint lost a message"),
            None => {
                let pipes = lock(&self.0).take().unwrap_or_default();
                pipes.values().for_each(|pipe| pipe.fail(ended()));
            }
        }
    }
}

impl Drop for SharedEndpoint {
    /// A `Link` that outlives its stream must not keep the endpoint open.
    fn drop(&mut self) {
        let (endpoint, is_closed) = (self.endpoint.clone(), self.is_closed.clone());
        let _ = background::detach(async move {
            // The streams have already told their users whatever went wrong.
            let _ = endpoint.shutdown().await;
            is_closed.send_replace(true);
        });
    }
}

impl Member {
    /// A link of the built-in provider that has worked goes on working for as long as both endpoints are open.
    pub(super) fn is_proven(&self) -> bool {
        internal::is_built_in(self.peer.domain().provider())
            && lock(&self.shared.members)[&self.peer.id()].is_proven
    }

    pub(super) fn note_proven(&self) {
        (lock(&self.shared.members).entry(self.peer.id()))
            .and_modify(|streams| streams.is_proven = true);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let (id, mut members) = (self.peer.id(), lock(&self.shared.members));
        let streams = members.entry(id).or_default();
        streams.count -= 1;
        if streams.count == 0 && self.peer.domain().provider().max_peers().is_none() {
            members.remove(&id);
            // It fails only if the endpoint has ended.
            let _ = self.shared.endpoint.remove(id);
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        let pipe = lock(&self.routes.0)
            .as_mut()
            .and_then(|routes| routes.remove(&self.token));
        drop(pipe);
    }
}

fn ended() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the stream's endpoint or domain was shut down",
    )
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
