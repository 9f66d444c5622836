//! Short cuts for a Rust program that has the provider built in. Each does nothing to another provider's object.

use fabric_sys::{fi_addr_t, fid_domain, fid_ep};

use super::endpoint::EndpointObject;
use super::fabric::{self, DomainObject};
use super::messages;
use crate::completion::Report;
use crate::domain::{Domain, Found};
use crate::link::Options;
use crate::span::Span;

/// An endpoint of this provider, for as long as the application makes no other call in its domain.
pub struct Direct<'a> {
    domain: &'a mut Domain,
    endpoint: usize,
}

impl Direct<'_> {
    /// # Safety
    ///
    /// `endpoint` must be open, and this value counts as one call in its domain (rule 1).
    #[inline(always)]
    pub unsafe fn new(endpoint: *mut fid_ep) -> Option<Self> {
        // SAFETY: the caller's promise, and the table shows that the object is ours (rule 4).
        unsafe {
            ((*endpoint).msg == messages::untagged_table()).then(|| {
                let own = EndpointObject::get(endpoint);
                Self {
                    domain: own.domain.get(),
                    endpoint: own.id,
                }
            })
        }
    }

    /// Sends `parts` as one untagged message with no completion, or gives `false` if that would have to wait.
    /// It takes up to [`MAX_EAGER`](crate::MAX_EAGER) bytes.
    #[inline(always)]
    pub fn try_send(&mut self, peer: fi_addr_t, parts: [&[u8]; 2]) -> bool {
        let options = Options {
            report: Report {
                context: std::ptr::null_mut(),
                wants_entry: false,
            },
            data: None,
            ack: 0,
            is_injected: true,
            is_fenced: false,
        };
        (self.domain).try_send((self.endpoint, peer), &parts.map(Span::of_source), &options)
    }

    /// Looks up to `looks` times for an untagged message, which then needs no receive. `accept` is given its
    /// source, its address and its length, and may leave it where it is. The sender can change those bytes
    /// at any time, so they must only be copied.
    #[inline(always)]
    pub fn take_message<T>(
        &mut self,
        looks: usize,
        mut accept: impl FnMut(fi_addr_t, *const u8, usize) -> Option<T>,
    ) -> (Found<T>, usize) {
        if !self.domain.may_take_messages(self.endpoint) {
            return (Found::Work, 0);
        }
        for look in 1..=looks {
            let accept = |source, payload: Span<'_>| accept(source, payload.start(), payload.len());
            match self.domain.take_message(self.endpoint, accept) {
                Found::Nothing => {}
                found => return (found, look),
            }
        }
        (Found::Nothing, looks)
    }
}

impl std::fmt::Debug for Direct<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Direct").field(&self.endpoint).finish()
    }
}

/// Says that nobody sleeps on the domain's wait descriptor before the next `fi_trywait`.
///
/// # Safety
///
/// `domain` must be open, and this counts as a call in it (rule 1).
pub unsafe fn note_awake(domain: *mut fid_domain) {
    // SAFETY: the caller's promise, and the table shows that the object is ours (rule 4).
    unsafe {
        if (*domain).fid.ops == fabric::domain_table() {
            DomainObject::get(domain).get().note_awake();
        }
    }
}

/// A number that changes while the domain serves a peer's read, which no completion shows. It is 0 for a domain
/// of another provider.
///
/// # Safety
///
/// As for [`note_awake`].
pub unsafe fn parts_served(domain: *mut fid_domain) -> u64 {
    // SAFETY: the caller's promise, and the table shows that the object is ours (rule 4).
    unsafe {
        match (*domain).fid.ops == fabric::domain_table() {
            true => DomainObject::get(domain).get().parts_served(),
            false => 0,
        }
    }
}
