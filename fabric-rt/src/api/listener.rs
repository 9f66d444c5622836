//! The handle to a passive endpoint, and a request that has come to it.

use std::net::SocketAddr;
use std::sync::Arc;

use super::endpoint::{EndpointHandle, EndpointSettings, info_for};
use crate::api::Domain;
use crate::base::error::{Error, ErrorKind, Result};
use crate::provider::explain_listen_error;
use crate::reactor::Opening;
use crate::runtime::Pace;

/// A passive endpoint. It closes when the last clone and the last [`Request`] are dropped.
#[derive(Clone, Debug)]
pub struct PassiveEndpoint(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    domain: Domain,
    id: usize,
    address: SocketAddr,
    settings: EndpointSettings,
}

/// A connection request. Dropping it unanswered rejects it.
#[derive(Debug)]
pub struct Request {
    listener: PassiveEndpoint,
    /// `None` once it is answered.
    id: Option<usize>,
    peer: SocketAddr,
    data: Vec<u8>,
}

impl PassiveEndpoint {
    /// Listens at `address`, for connections that get `settings`.
    pub fn bind(
        domain: &Domain,
        settings: &EndpointSettings,
        address: SocketAddr,
        backlog: usize,
    ) -> Result<Self> {
        let mut info = info_for(domain, true)?;
        settings.check(domain)?;
        info.set_source(&address.into())?;
        let listening = domain.shared().lock().listen(info, backlog);
        let (id, bound) =
            listening.map_err(|error| explain_listen_error(domain.provider(), address, error))?;
        let mut address = address;
        address.set_port(
            bound
                .socket_addr()
                .map_or(address.port(), |bound| bound.port()),
        );
        Ok(Self(Arc::new(Handle {
            domain: domain.clone(),
            id,
            address,
            settings: settings.clone(),
        })))
    }

    /// The domain.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// The address, with the port that was really bound.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Takes the next request.
    pub async fn request(&self) -> Result<Request> {
        let Handle { domain, id, .. } = &*self.0;
        let request = domain
            .shared()
            .until(Pace::Never, |reactor, ticket| {
                reactor
                    .core
                    .cm
                    .check_request(*id, ticket, &reactor.core.waiters)
            })
            .await?;
        let peer = request.peer.and_then(|peer| peer.socket_addr());
        Ok(Request {
            listener: self.clone(),
            id: Some(request.request),
            peer: peer.unwrap_or((std::net::Ipv4Addr::UNSPECIFIED, 0).into()),
            data: request.data,
        })
    }
}

impl Request {
    /// The passive endpoint that it came to.
    pub fn listener(&self) -> &PassiveEndpoint {
        &self.listener
    }

    /// The client's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What the client sent along.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Accepts the request. The handshake finishes in the background, and transfers wait for it.
    pub fn accept(&mut self, data: &[u8]) -> Result<EndpointHandle> {
        let Handle {
            domain,
            id,
            settings,
            ..
        } = &*self.listener.0;
        let mut setup = settings.prepare(domain)?;
        let mut reactor = domain.shared().lock();
        reactor.core.cm.check_answer(*id, data)?;
        let request = self.id.take().ok_or_else(answered)?;
        let opening = Opening::Accept {
            data,
            limit: settings.handshake_limit,
        };
        let endpoint = reactor.accept((*id, request), &mut setup, &opening);
        let endpoint = endpoint.map_err(crate::base::descriptors::explain)?;
        Ok(EndpointHandle::new(domain, &reactor, endpoint, settings))
    }

    /// Rejects the request.
    pub fn reject(&mut self, data: &[u8]) -> Result<()> {
        let Handle { domain, id, .. } = &*self.listener.0;
        let mut reactor = domain.shared().lock();
        reactor.core.cm.check_answer(*id, data)?;
        reactor
            .core
            .cm
            .reject(*id, self.id.take().ok_or_else(answered)?, data)
    }
}

fn answered() -> Error {
    Error::new(ErrorKind::Closed, "the request was already answered")
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.id.is_some() {
            // It fails only if the client or the domain is gone, which is refusal enough.
            let _ = self.reject(&[]);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let core = &mut self.domain.shared().lock().core;
        (core.cm).release_listener(self.id, &core.workarounds, &mut core.waiters);
    }
}
