//! Messages that go straight between a ring and the application, with no posted receive and no completion.

use fabric_sys::fi_addr_t;

use super::Domain;
use super::progress::PATIENCE;
use crate::completion::Event;
use crate::span::Span;

/// What a look for a message has found.
#[derive(Debug)]
pub enum Found<T> {
    /// A message, which was taken.
    Message(T),
    /// Nothing has happened in the domain.
    Nothing,
    /// Something else has, for which the application must read its completion queues.
    Work,
}

impl Domain {
    /// Offers `accept` the endpoint's next untagged message, if that is all that the domain has to do.
    #[inline(always)]
    pub(crate) fn take_message<T>(
        &mut self,
        endpoint: usize,
        accept: impl FnOnce(fi_addr_t, Span<'_>) -> Option<T>,
    ) -> Found<T> {
        if self.poller.doorbell.is_rung() {
            return Found::Work;
        }
        let (mut busy, active) = (None, self.active.len());
        for &id in &self.active {
            let link = &mut self.links[id];
            if !link.has_work() {
                link.idleness = link.idleness.saturating_add(active);
                if link.idleness >= PATIENCE && active > 1 {
                    return Found::Work;
                }
            } else if busy.replace(id).is_some() {
                return Found::Work;
            }
        }
        if self.poller.is_look_due(busy.is_some()) {
            self.look();
            return Found::Work;
        }
        let Some(id) = busy else {
            return Found::Nothing;
        };
        let link = &mut self.links[id];
        let taken = (link.endpoint == endpoint).then(|| link.take_message(accept));
        taken.flatten().map_or(Found::Work, Found::Message)
    }

    /// Whether [`take_message`](Self::take_message) would overtake nothing, and hide nothing from a counter.
    /// That stays so until the application's next other call.
    #[inline(always)]
    pub(crate) fn may_take_messages(&self, endpoint: usize) -> bool {
        let own = &self.endpoints[endpoint];
        !own.inbox.has_untagged()
            && own.bindings.counters[Event::Receive as usize].is_none()
            && (self.completions.queues.iter()).all(|(_, queue)| queue.entries.is_empty())
    }

    /// Takes the application's word that nobody sleeps on the wait descriptor, which saves signalling it.
    pub(crate) fn note_awake(&mut self) {
        self.poller.wake();
    }

    pub(crate) fn parts_served(&self) -> u64 {
        self.completions.parts_served
    }
}
