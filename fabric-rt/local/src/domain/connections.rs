//! Makes links, by connecting and by accepting, and ends them.
//!
//! Two endpoints that connect at once get two links. Each sends on the first that it knew, and reads both.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use fabric_sys::fi_addr_t;

use super::Domain;
use super::poller::Key;
use crate::error::{Error, Result};
use crate::link::{Channel, Link, Side};
use crate::matching::Origin;
use crate::name::Name;
use crate::shared::Mapping;
use crate::socket::{self, Hello};
use crate::wake::BITS;

pub(super) struct Pending {
    pub(super) socket: OwnedFd,
    pub(super) endpoint: usize,
}

impl Domain {
    /// The link on which to send to `address`, which is made if there is none.
    #[inline(always)]
    pub(super) fn route(&mut self, endpoint: usize, address: fi_addr_t) -> Result<usize> {
        let routes = &self.endpoints[endpoint].routes;
        match usize::try_from(address)
            .ok()
            .and_then(|place| routes.get(place))
        {
            Some(&Some(link)) => Ok(link),
            _ => self.find_route(endpoint, address),
        }
    }

    #[cold]
    fn find_route(&mut self, id: usize, address: fi_addr_t) -> Result<usize> {
        // The peer may have connected already, and a relay cannot be connected to.
        for connection in Vec::from_iter(self.pending.iter().map(|(connection, _)| connection)) {
            self.greet(connection);
        }
        self.accept_all(id);
        let has_starved = !self.starved.is_empty();
        // A sleeper must learn that it has to poll now.
        if has_starved {
            self.poller.disarm();
        }
        let endpoint = &self.endpoints[id];
        let vector = endpoint.vector.filter(|_| endpoint.is_enabled());
        let name = self.vectors[vector.ok_or(Error::BAD_STATE)?]
            .name(address)?
            .clone();
        // The oldest, so that a peer that is removed and inserted again keeps its order.
        let known = (endpoint.origins.iter().filter_map(Weak::upgrade))
            .filter(|origin| origin.name == name)
            .filter_map(|origin| origin.link.get())
            .find(|&link| !self.links[link].has_hung_up);
        let link = match known.map_or_else(|| self.connect(id, name), Ok) {
            // The peer may be a relay whose own connection is waiting for a descriptor.
            Err(Error::NO_PEER) if has_starved => Err(Error(libc::EMFILE)),
            link => link,
        }?;
        let (routes, place) = (&mut self.endpoints[id].routes, address as usize);
        routes.resize(routes.len().max(place + 1), None);
        routes[place] = Some(link);
        Ok(link)
    }

    fn connect(&mut self, endpoint: usize, peer: Name) -> Result<usize> {
        let socket = socket::connect(&peer)?;
        let (memory, file) = Mapping::create(Channel::MEMORY_LEN)?;
        let hello = Hello {
            bit: self.next_bit(),
            key: getrandom::u64()?,
            name: self.endpoints[endpoint].name.clone(),
        };
        hello.send(
            &socket,
            [std::os::fd::AsFd::as_fd(&file), self.poller.doorbell_file()],
        )?;
        self.poller
            .watch(&socket, Key::Link(self.links.vacant_key()))?;
        Ok(self.add_link(
            endpoint,
            peer,
            Channel::new(socket, memory, hello.key, Side::Connecting),
        ))
    }

    pub(super) fn accept_all(&mut self, endpoint: usize) {
        // The kernel's usual backlog, which bounds the loop while others go on connecting.
        for _ in 0..4096 {
            let listener = self
                .endpoints
                .get(endpoint)
                .and_then(|own| own.listener.as_ref());
            match listener.map_or(Err(Error::AGAIN), socket::accept) {
                Ok(socket) => {
                    let connection = self.pending.insert(Pending { socket, endpoint });
                    self.greet(connection);
                }
                Err(Error::AGAIN) => return,
                Err(Error::DENIED) => {}
                Err(_) => break,
            }
        }
        self.try_later(Key::Listener(endpoint));
    }

    /// Turns a pending connection into a link, if its hello has come.
    pub(super) fn greet(&mut self, id: usize) {
        let Some(Pending { socket, .. }) = self.pending.get(id) else {
            return;
        };
        let greeted = Hello::peek(socket).and_then(|(hello, [memory, doorbell])| {
            let memory = Mapping::open(memory, Channel::MEMORY_LEN)?;
            self.poller
                .watch(socket, Key::Link(self.links.vacant_key()))?;
            Ok((hello, memory, doorbell))
        });
        match greeted {
            Ok((hello, memory, doorbell)) => {
                let Pending { socket, endpoint } = self.pending.remove(id);
                Hello::welcome(&socket, self.next_bit(), self.poller.doorbell_file());
                let mut channel = Channel::new(socket, memory, hello.key, Side::Accepting);
                channel.set_doorbell(&doorbell, hello.bit);
                self.add_link(endpoint, hello.name, channel);
            }
            Err(Error::AGAIN) if self.poller.watch(socket, Key::Pending(id)).is_ok() => {}
            Err(error) if error == Error::AGAIN || error.is_exhaustion() => {
                self.try_later(Key::Pending(id))
            }
            Err(_) => self.poller.forget(&self.pending.remove(id).socket),
        }
    }

    fn try_later(&mut self, key: Key) {
        if !self.starved.contains(&key) {
            self.starved.push(key);
        }
    }

    fn next_bit(&self) -> u8 {
        (self.links.vacant_key() % BITS) as u8
    }

    fn add_link(&mut self, endpoint: usize, name: Name, channel: Channel) -> usize {
        let (own, id) = (&mut self.endpoints[endpoint], self.links.vacant_key());
        let vector = own
            .vector
            .expect("an enabled endpoint has an address vector");
        let origin = Rc::new(Origin {
            source: Cell::new(self.vectors[vector].address(&name)),
            vector: vector as u32,
            name,
            link: Cell::new(Some(id)),
            is_busy: Cell::new(false),
            is_held: Cell::new(false),
        });
        own.origins.retain(|origin| origin.strong_count() > 0);
        own.origins.push(Rc::downgrade(&origin));
        self.links.insert(Link::new(channel, origin, endpoint));
        self.active.push(id);
        self.poller.disarm();
        id
    }

    /// Reads a link's socket, which has a wake-up, a welcome or its end.
    pub(super) fn hear(&mut self, id: usize) {
        let Some(link) = self.links.get_mut(id) else {
            return;
        };
        if !link.channel.hear() {
            link.has_hung_up = true;
            self.poller.forget(&link.channel.socket);
            self.forget_route(id);
        }
        self.activate(id);
    }

    /// The caller takes it off the active list.
    #[cold]
    pub(super) fn end_link(&mut self, id: usize, error: Error) {
        self.forget_route(id);
        let link = self.links.remove(id);
        self.poller.forget(&link.channel.socket);
        let (endpoint, origin) = (link.endpoint, Rc::clone(&link.origin));
        link.fail(&mut self.host(endpoint), error);
        self.match_again(endpoint, &origin);
    }

    fn forget_route(&mut self, id: usize) {
        let link = &self.links[id];
        let routes = &mut self.endpoints[link.endpoint].routes;
        if let Some(route) = routes.get_mut(link.origin.source.get() as usize) {
            route.take_if(|route| *route == id);
        }
    }
}
