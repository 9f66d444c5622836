//! The application's receives: posting, searching and cancelling.

use std::rc::Rc;

use super::{Domain, MAX_RECEIVES};
use crate::completion::{Context, Event};
use crate::error::{Error, Result};
use crate::matching::{Origin, Receive, Unexpected};
use crate::span::Span;

/// What a peek does with the message that it finds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    Leave,
    Claim,
    Discard,
}

impl Domain {
    #[inline(always)]
    pub(crate) fn receive(&mut self, endpoint: usize, receive: Receive) -> Result {
        let own = &mut self.endpoints[endpoint];
        Error::AGAIN.unless(own.inbox.posted_len() < MAX_RECEIVES)?;
        if own.inbox.has_unexpected(&receive.filter) {
            return self.receive_unexpected(endpoint, receive);
        }
        own.inbox.post(receive);
        Ok(())
    }

    #[inline(never)]
    fn receive_unexpected(&mut self, endpoint: usize, mut receive: Receive) -> Result {
        self.completions
            .check_room(self.endpoints[endpoint].bindings.receive)?;
        loop {
            let inbox = &mut self.endpoints[endpoint].inbox;
            let Some(message) = inbox.take_unexpected(&receive.filter) else {
                inbox.post(receive);
                return Ok(());
            };
            match receive.cut(message.envelope.len, inbox.min_multi_receive) {
                Some(part) => self.deliver(endpoint, message, part, false),
                None => {
                    self.deliver(endpoint, message, receive, false);
                    return Ok(());
                }
            }
        }
    }

    /// Reports the first unexpected message that `search` would receive, or that there is none.
    pub(crate) fn peek(&mut self, endpoint: usize, search: Receive, then: Search) {
        // A few batches, since a peek is the only way in which the application learns of such a message.
        for _ in 0..256 {
            if self.endpoints[endpoint]
                .inbox
                .peek(&search.filter)
                .is_some()
                || !self.progress()
            {
                break;
            }
        }
        let (host, context) = (self.host(endpoint), search.report.context);
        let Some(message) = host.inbox.peek(&search.filter) else {
            host.completions
                .push(host.bindings.receive, search.fail(Error::NO_MESSAGE));
            return self.disarm();
        };
        let completion = message.envelope.completion(context, &message.origin);
        host.completions.push(host.bindings.receive, completion);
        if then != Search::Leave
            && let Some(message) = host.inbox.take_unexpected(&search.filter)
        {
            match then {
                Search::Claim => host.inbox.claim(context, message),
                _ => self.deliver(endpoint, message, search, true),
            }
        }
        self.disarm();
    }

    /// Receives or discards the message that a peek with the same context has claimed.
    pub(crate) fn receive_claimed(
        &mut self,
        endpoint: usize,
        receive: Receive,
        discards: bool,
    ) -> Result {
        let (host, context) = (self.host(endpoint), receive.report.context);
        let message = host.inbox.take_claimed(context)?;
        if discards {
            let completion = message.envelope.completion(context, &message.origin);
            host.completions.push(host.bindings.receive, completion);
        }
        self.deliver(endpoint, message, receive, discards);
        Ok(())
    }

    /// Cancels a receive that has no whole message yet, or a transfer of which nothing has been sent.
    pub(crate) fn cancel(&mut self, endpoint: usize, context: Context) {
        let inbox = &mut self.endpoints[endpoint].inbox;
        let receive = inbox.cancel(context).or_else(|| {
            inbox.may_keep_released().then_some(())?;
            let mut own = (self.links.iter_mut()).filter(|(_, link)| link.endpoint == endpoint);
            own.find_map(|(_, link)| link.cancel_granted(context))
        });
        if let Some(receive) = receive {
            let (host, completion) = (self.host(endpoint), receive.fail(Error::CANCELLED));
            host.completions.push(host.bindings.receive, completion);
            return self.disarm();
        }
        let mut host = self.endpoints[endpoint].host(&mut self.completions, &self.regions);
        let cancelled = (self.links.iter_mut()).find_map(|(id, link)| {
            (link.endpoint == endpoint && link.cancel(&mut host, context)).then_some(id)
        });
        if let Some(id) = cancelled {
            self.activate(id);
        }
    }

    /// Delivers the origin's unexpected messages that match now that it has a source, or is no longer busy.
    pub(super) fn match_again(&mut self, endpoint: usize, origin: &Rc<Origin>) {
        while let Some((message, receive)) = self.endpoints[endpoint].inbox.take_pair(origin) {
            self.deliver(endpoint, message, receive, false);
        }
    }

    fn deliver(
        &mut self,
        endpoint: usize,
        mut message: Unexpected,
        receive: Receive,
        is_discarded: bool,
    ) {
        self.disarm();
        let (mut host, id) = (self.host(endpoint), message.origin.link.get());
        match (message.bytes.take(), id) {
            (Some(mut bytes), _) => {
                if !is_discarded {
                    Span::of(&mut bytes).scatter(&receive.spans, 0);
                    host.finish(receive, &message.origin, &message.envelope);
                }
                host.inbox.recycle(bytes);
                id.inspect(|&id| self.links[id].release_unexpected(&message));
            }
            (None, Some(id)) => {
                self.links[id].grant(message.label, message.envelope, receive, is_discarded)
            }
            // It was claimed, and then its sender went.
            (None, None) if !is_discarded => {
                let completion = receive.fail(Error::RESET);
                (host.completions).report(host.bindings, Event::Receive, true, completion);
            }
            (None, None) => {}
        }
        if let Some(id) = id {
            let (link, mut host) = self.link(id);
            let has_output = link.has_output();
            if has_output && !link.has_hung_up {
                link.write_batch(&mut host);
            }
            link.channel.notify();
            if has_output {
                self.activate(id);
            }
        }
    }
}
