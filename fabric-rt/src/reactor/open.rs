//! Opens listeners and endpoints, and adds and removes peers.

use std::time::Duration;

use fabric_sys as sys;

use super::{Destination, Opening, Reactor, ReceiveBuffers};
use crate::base::address::Address;
use crate::base::error::{Result, domain_stopped};
use crate::base::fid::Fid;
use crate::base::ids::EndpointId;
use crate::mem::{Buffer, PeerId};
use crate::provider::{Info, Workarounds};

pub(crate) struct EndpointSetup {
    pub(crate) receives: ReceiveBuffers,
    /// The pool's buffers. They are taken only on success, so that none is dropped under the lock.
    pub(crate) buffers: Vec<Buffer>,
    /// Counters, each with the `fi_ep_bind` flags of what it counts.
    pub(crate) counters: Vec<(usize, u64)>,
    /// How long an orderly close may take.
    pub(crate) linger: Duration,
    /// How long a connection's peer may be cut off.
    pub(crate) keep_alive: Duration,
}

impl Reactor {
    pub(crate) fn listen(&mut self, info: Info, backlog: usize) -> Result<(usize, Address)> {
        let core = &mut self.core;
        let roots =
            (core.roots.as_ref().filter(|_| !core.is_stopping)).ok_or_else(domain_stopped)?;
        let (id, address) = core.cm.listen(&roots.fabric, info, backlog)?;
        core.workarounds.note_listening(&address);
        core.waiters.activity.replan();
        Ok((id, address))
    }

    pub(crate) fn open_endpoint(
        &mut self,
        info: &Info,
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        let fid = self.core.roots()?.create_endpoint(info)?;
        self.start_endpoint(fid, setup, opening)
    }

    /// Fails if the provider must call CUDA to move a GPU's memory.
    pub(crate) fn check_avoids_cuda(&self, info: &Info) -> Result<()> {
        let endpoint = self.core.roots()?.create_endpoint(info)?;
        endpoint.set_option(sys::FI_OPT_CUDA_API_PERMITTED, false)
    }

    pub(crate) fn accept(
        &mut self,
        (listener, request): (usize, usize),
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        let roots = self.core.roots.as_ref().ok_or_else(domain_stopped)?;
        let fid =
            (self.core.cm).take_request(listener, request, |info| roots.create_endpoint(info))?;
        let id = self.start_endpoint(fid, setup, opening)?;
        // On tcp this sends the answer and opens the connection, which saves a change of threads.
        self.read_endpoint_events();
        Ok(id)
    }

    /// Adds a peer, or finds the one that already has this address.
    pub(crate) fn insert_peer(&mut self, id: EndpointId, address: &Address) -> Result<PeerId> {
        let core = &mut self.core;
        let (peer, is_new) = core.cm.insert_peer(id, address, &mut core.workarounds)?;
        if is_new {
            self.tx.add_peer(id.peer(peer.index));
        }
        Ok(peer)
    }

    /// Refuses new operations on the peer. It leaves the address vector when the old ones are over.
    pub(crate) fn remove_peer(&mut self, to: Destination) -> Result<()> {
        let core = &mut self.core;
        core.cm.remove_peer(to.endpoint, to.peer)?;
        match core.cm[to.endpoint].takes_transfers() {
            Ok(()) => self.tx.close_peer(core, to.key()),
            Err(_) => self.tx.wake_senders(core, to.key()),
        }
        core.cm.release_peer(to.key(), &core.workarounds);
        core.waiters.activity.touch();
        Ok(())
    }

    fn start_endpoint(
        &mut self,
        fid: Fid<sys::fid_ep>,
        setup: &mut EndpointSetup,
        opening: &Opening<'_>,
    ) -> Result<EndpointId> {
        let (core, mut counters) = (&mut self.core, Vec::new());
        let domain = &core.roots.as_ref().ok_or_else(domain_stopped)?.domain;
        let id = core.cm.next_id();
        let queue = core.cq.reserve(id, domain, &core.provider)?;
        let bind = |fid: &Fid<sys::fid_ep>| {
            fid.bind(core.cq.fid(queue), sys::FI_TRANSMIT | sys::FI_RECV)?;
            counters = (self.counters).bind(domain, &core.provider, fid, &setup.counters)?;
            Workarounds::configure(&core.provider, fid)?;
            setup.receives.configure(fid, &core.provider)
        };
        let settings = (opening, setup.linger, setup.keep_alive);
        let told = (&mut core.workarounds, &mut core.waiters);
        let opened = core.cm.open((domain, fid, queue), bind, settings, told);
        opened.inspect_err(|_| core.cq.release(queue))?;

        self.tx.add_endpoint(core, id, !counters.is_empty());
        self.counters.add_endpoint(id, counters);
        (self.rx).add_endpoint(core, id, setup.receives, std::mem::take(&mut setup.buffers));
        Ok(id)
    }
}
