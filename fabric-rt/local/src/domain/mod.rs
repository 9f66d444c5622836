//! A domain, with all that is open in it. Objects are known by their numbers.
//!
//! Links belong to the domain as a whole, which polls the few that are active. So a quiet peer or endpoint
//! costs a poll nothing.

mod addresses;
mod connections;
mod direct;
mod poller;
mod progress;
mod receives;
mod transmits;

use std::os::fd::OwnedFd;

use slab::Slab;

pub(crate) use self::addresses::AddressVector;
use self::connections::Pending;
pub use self::direct::Found;
use self::poller::{Key, Poller};
pub(crate) use self::receives::Search;
use crate::completion::{Bindings, Completions};
use crate::error::{Error, Result};
use crate::link::{Host, Link};
use crate::matching::Inbox;
use crate::name::Name;
use crate::region::Regions;
use crate::socket;

/// The most receives that an endpoint can have posted.
pub(crate) const MAX_RECEIVES: usize = 64 * 1024;

pub(crate) struct Domain {
    pub(crate) endpoints: Slab<Endpoint>,
    pub(crate) vectors: Slab<AddressVector>,
    pub(crate) completions: Completions,
    pub(crate) regions: Regions,
    links: Slab<Link>,
    /// The links that are polled.
    active: Vec<usize>,
    /// Connections whose hello has yet to be taken.
    pending: Slab<Pending>,
    /// Listeners and pending connections that must be tried again, since descriptors or memory had run out.
    starved: Vec<Key>,
    poller: Poller,
}

pub(crate) struct Endpoint {
    pub(crate) name: Name,
    pub(crate) bindings: Bindings,
    pub(crate) vector: Option<usize>,
    pub(crate) inbox: Inbox,
    /// It is there once the endpoint is enabled.
    listener: Option<OwnedFd>,
    /// The link on which each peer is sent to, by its place in the address vector.
    routes: Vec<Option<usize>>,
    /// Every origin that a link or an unexpected message still has.
    origins: Vec<std::rc::Weak<crate::matching::Origin>>,
}

impl Domain {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            endpoints: Slab::new(),
            vectors: Slab::new(),
            completions: Completions::default(),
            regions: Regions::default(),
            links: Slab::new(),
            active: Vec::new(),
            pending: Slab::new(),
            starved: Vec::new(),
            poller: Poller::new()?,
        })
    }

    pub(crate) fn open_endpoint(&mut self, name: Name) -> usize {
        self.endpoints.insert(Endpoint {
            name,
            bindings: Bindings::default(),
            vector: None,
            inbox: Inbox::default(),
            listener: None,
            routes: Vec::new(),
            origins: Vec::new(),
        })
    }

    pub(crate) fn enable(&mut self, id: usize) -> Result {
        let endpoint = &mut self.endpoints[id];
        Error(fabric_sys::FI_ENOAV as i32).unless(endpoint.vector.is_some())?;
        if !endpoint.is_enabled() {
            let listener = socket::listen(&endpoint.name)?;
            self.poller.watch(&listener, Key::Listener(id))?;
            endpoint.listener = Some(listener);
        }
        Ok(())
    }

    /// Its operations end without completions. What is in the rings still reaches the peers.
    pub(crate) fn close_endpoint(&mut self, id: usize) {
        if let Some(listener) = self.endpoints.remove(id).listener {
            self.poller.forget(&listener);
            socket::shut_down(&listener);
        }
        self.active.retain(|&link| self.links[link].endpoint != id);
        self.links.retain(|_, link| {
            link.endpoint != id || {
                self.poller.forget(&link.channel.socket);
                false
            }
        });
        self.pending.retain(|_, connection| {
            connection.endpoint != id || {
                self.poller.forget(&connection.socket);
                socket::shut_down(&connection.socket);
                false
            }
        });
    }

    #[inline(always)]
    fn link(&mut self, id: usize) -> (&mut Link, Host<'_>) {
        let link = &mut self.links[id];
        let endpoint = &mut self.endpoints[link.endpoint];
        (link, endpoint.host(&mut self.completions, &self.regions))
    }

    #[inline(always)]
    fn host(&mut self, endpoint: usize) -> Host<'_> {
        self.endpoints[endpoint].host(&mut self.completions, &self.regions)
    }
}

impl Endpoint {
    #[inline(always)]
    pub(crate) fn is_enabled(&self) -> bool {
        self.listener.is_some()
    }

    #[inline(always)]
    fn host<'a>(&'a mut self, completions: &'a mut Completions, regions: &'a Regions) -> Host<'a> {
        Host {
            bindings: &self.bindings,
            inbox: &mut self.inbox,
            completions,
            regions,
        }
    }
}
