//! What is known of one open endpoint's links, and the holding back of a sender who has too much waiting.
//!
//! # Safety
//!
//! Every link that is named here is open and has its hook on traffic: it is added by that hook's
//! installation and removed before the link really closes.

use std::ffi::c_void;

use fabric_sys as sys;
use smallvec::SmallVec;

use super::fetches::Fetches;
use super::graves::{Graves, Landing, Packet};
use super::link;
use super::offers::Offers;
use super::queue::Entry;
use super::unexpected::Unexpected;

type Link = *mut sys::fid_ep;

pub(super) struct Ledger {
    pub(super) graves: Graves,
    pub(super) offers: Offers,
    pub(super) fetches: Fetches,
    pub(super) unexpected: Unexpected,
    /// By the id that their packets carry. An endpoint has two links with itself.
    links: Vec<SmallVec<[Link; 1]>>,
    paused: Vec<Link>,
    is_closing: bool,
}

impl Ledger {
    pub(super) fn new(rxm_registers: bool) -> Self {
        Self {
            graves: Graves::default(),
            offers: Offers::new(rxm_registers),
            fetches: Fetches::default(),
            unexpected: Unexpected::default(),
            links: Vec::new(),
            paused: Vec::new(),
            is_closing: false,
        }
    }

    /// # Safety
    ///
    /// The module's rule holds for `link` until it is removed.
    pub(super) unsafe fn add_link(&mut self, id: usize, link: Link) {
        if self.links.len() <= id {
            self.links.resize(id + 1, SmallVec::new());
        }
        self.links[id].push(link);
    }

    pub(super) fn remove_link(&mut self, id: usize, link: Link) {
        self.links[id].retain(|other| *other != link);
        self.paused.retain(|other| *other != link);
        self.unexpected.note_closed(id);
        for _ in self.fetches.abandon(link) {
            self.unexpected.remove(Some(source_of(link)));
        }
    }

    /// Looks at completions that rxm is about to handle.
    ///
    /// # Safety
    ///
    /// They are from the core's queue, and the packet of each receive buffer is at `packet_offset`.
    #[inline]
    pub(super) unsafe fn note_entries(&mut self, entries: &[Entry], packet_offset: usize) {
        for entry in entries {
            if entry.flags & (sys::FI_RECV | sys::FI_REMOTE_WRITE) == sys::FI_RECV {
                // SAFETY: the caller's promise; the buffer is rxm's, and nothing is arriving in it.
                self.note_packet(unsafe { &*Packet::at(entry.op_context, packet_offset) });
            } else if entry.flags & sys::FI_SEND != 0 {
                self.fetches.note_sent(entry.op_context);
            }
        }
    }

    #[inline]
    fn note_packet(&mut self, packet: &Packet) {
        if let Some(id) = packet.answers_atomic() {
            return self.offers.note_answer(id);
        }
        let links = (self.links.get(packet.link_id())).filter(|_| packet.begins_message());
        let Some(links @ [first, ..]) = links.map(SmallVec::as_slice) else {
            return;
        };
        let source = source_of(*first);
        self.unexpected.add(packet.link_id(), source);
        if self.unexpected.is_full(source) && !self.is_closing {
            // SAFETY: the module's rule.
            let paused = links.iter().filter(|&&link| unsafe { link::pause(link) });
            self.paused.extend(paused);
        }
    }

    /// After a refused transfer, 1.17's verbs flushes the link's receives but leaves it connected. rxm would
    /// then never make another.
    pub(super) fn end_link_of(&self, failed_context: *mut c_void, packet_offset: usize) {
        let failed = Landing {
            words: failed_context.cast(),
            packet: Packet::at(failed_context, packet_offset),
        };
        for &link in self.links.iter().flatten() {
            // SAFETY: the module's rule.
            unsafe { link::shut_down_if_its(link, failed) };
        }
    }

    pub(super) fn note_inserted(&mut self, position: sys::fi_addr_t) {
        for (id, links) in self.links.iter().enumerate() {
            if links.iter().any(|&link| source_of(link) == position) {
                self.unexpected.note_inserted(id, position);
            }
        }
        self.resume();
    }

    /// The acknowledgements that an orderly close waits for are behind what a paused sender has sent.
    pub(super) fn note_closing(&mut self) {
        self.is_closing = true;
        self.resume();
    }

    /// Lets the senders go on who are below the limit again.
    #[inline]
    pub(super) fn resume(&mut self) {
        self.paused.retain(|&link| {
            let is_full = self.unexpected.is_full(source_of(link)) && !self.is_closing;
            if !is_full {
                // SAFETY: the module's rule.
                unsafe { link::resume(link) };
            }
            is_full
        });
    }

    /// Whether a link or a waiting message names this position in the address vector.
    pub(super) fn names(&self, position: sys::fi_addr_t) -> bool {
        let mut links = self.links.iter().flatten();
        self.unexpected.of(position) > 0 || links.any(|&link| source_of(link) == position)
    }

    /// Each source that the messages of a peer may have, if an untagged one of its is being fetched.
    pub(super) fn sources_being_fetched(&self) -> Vec<sys::fi_addr_t> {
        let untagged = self.fetches.iter().filter(|fetch| !fetch.is_tagged);
        (untagged.flat_map(|fetch| [fetch.source, source_of(fetch.link)])).collect()
    }
}

#[inline]
fn source_of(link: Link) -> sys::fi_addr_t {
    // SAFETY: the module's rule.
    unsafe { link::source_of(link) }
}
