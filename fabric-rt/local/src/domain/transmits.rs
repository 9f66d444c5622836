//! The application's sends, reads, writes and atomics.

use fabric_sys::fi_addr_t;

use super::Domain;
use crate::error::{Error, Result};
use crate::link::{MAX_INJECT, Operation, Options, Verb};
use crate::span::{Span, total_len};

impl Domain {
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        (endpoint, peer): (usize, fi_addr_t),
        tag: Option<u64>,
        spans: &[Span<'static>],
        options: Options,
    ) -> Result {
        let (id, len) = (self.route(endpoint, peer)?, total_len(spans));
        Error::TOO_LARGE.unless(!options.is_injected || len <= MAX_INJECT)?;
        let (link, mut host) = self.link(id);
        if options.report.wants_entry {
            host.completions.check_room(host.bindings.transmit)?;
        }
        if !link.try_send(&mut host, tag, spans, len, &options) {
            return self.post(id, Operation::new(Verb::Send { tag }, spans, len, options));
        }
        if options.report.wants_entry {
            self.disarm();
        }
        Ok(())
    }

    /// Sends an untagged message if it can go into the ring at once.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        (endpoint, peer): (usize, fi_addr_t),
        spans: &[Span<'_>],
        options: &Options,
    ) -> bool {
        self.route(endpoint, peer).is_ok_and(|id| {
            let (link, mut host) = self.link(id);
            link.try_send(&mut host, None, spans, total_len(spans), options)
        })
    }

    /// Starts a read, a write or an atomic on `len` bytes of the peer's.
    #[inline]
    pub(crate) fn access(
        &mut self,
        (endpoint, peer): (usize, fi_addr_t),
        verb: Verb,
        (spans, len): (&[Span<'static>], usize),
        options: Options,
    ) -> Result {
        let id = self.route(endpoint, peer)?;
        Error::TOO_LARGE.unless(!options.is_injected || len <= MAX_INJECT)?;
        (self.completions).check_room(self.endpoints[endpoint].bindings.transmit)?;
        self.post(id, Operation::new(verb, spans, len, options))
    }

    #[inline(never)]
    fn post(&mut self, id: usize, operation: Operation) -> Result {
        let (link, mut host) = self.link(id);
        let posted = link.post(&mut host, operation);
        // A reply or room is about to come, and polling finds it sooner than the doorbell would.
        self.activate(id);
        posted
    }
}
