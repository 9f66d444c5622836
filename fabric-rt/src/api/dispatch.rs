//! Hands an endpoint's messages to a function, from the waker of whoever found them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Wake, Waker};

use crate::api::EndpointHandle;
use crate::base::error::Result;
use crate::mem::Message;
use crate::reactor::WaiterId;

/// Keeps a [handler](crate::Messages::dispatch) in place, and its endpoint open. A call that is under
/// way when this is dropped runs to its end.
#[must_use = "dropping it removes the handler"]
pub struct Dispatcher(Arc<Reader>);

type Handler = dyn Fn(Option<Result<Message>>) + Send + Sync;

struct Reader {
    endpoint: EndpointHandle,
    waiter: WaiterId,
    /// Changes only under the domain's lock, together with the removal of `waiter`.
    is_removed: AtomicBool,
    /// Wakes that have yet to be served. Whoever raises it from zero serves them all.
    wakes: AtomicUsize,
    handler: Box<Handler>,
}

impl Dispatcher {
    pub(crate) fn start(
        endpoint: EndpointHandle,
        handler: impl Fn(Option<Result<Message>>) + Send + Sync + 'static,
    ) -> Self {
        let waiter = endpoint.shared().lock().waiters.insert();
        let dispatcher = Self(Arc::new(Reader {
            endpoint,
            waiter,
            is_removed: AtomicBool::new(false),
            wakes: AtomicUsize::new(0),
            handler: Box::new(handler),
        }));
        dispatcher.0.wake_by_ref();
        dispatcher
    }
}

impl Reader {
    /// Hands over what is there. Says whether more can come, in which case that will wake `waker`.
    #[inline]
    fn drain(&self, waker: &Waker) -> bool {
        let id = self.endpoint.id();
        loop {
            let mut reactor = self.endpoint.shared().lock();
            if self.is_removed.load(Ordering::Relaxed) {
                return false;
            }
            let is_readable = self.endpoint.is_readable(&mut reactor, None);
            let delivery = is_readable.then(|| reactor.take_delivery(id));
            // Enlisting now saves taking the lock again to find nothing.
            let is_drained = !self.endpoint.is_readable(&mut reactor, None);
            if is_drained {
                reactor.waiters.revoke_tickets(self.waiter);
                let ticket = reactor.waiters.ticket(self.waiter, waker);
                self.endpoint.is_readable(&mut reactor, Some(ticket));
            }
            let Some(delivery) = delivery else {
                return true;
            };
            let has_ended = delivery.is_none();
            let item = self.endpoint.unwrap_delivery(reactor, delivery).transpose();
            let owes_end = has_ended && item.is_some();
            (self.handler)(item);
            if owes_end {
                (self.handler)(None);
            }
            if has_ended || is_drained {
                return !has_ended;
            }
        }
    }
}

impl Wake for Reader {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.wakes.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let (waker, mut served) = (Waker::from(Arc::clone(self)), 1);
        // After the end, the count stays above zero for good.
        while served > 0 && self.drain(&waker) {
            served = self.wakes.fetch_sub(served, Ordering::AcqRel) - served;
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let mut reactor = self.0.endpoint.shared().lock();
        self.0.is_removed.store(true, Ordering::Relaxed);
        reactor.waiters.remove(self.0.waiter);
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dispatcher").field(&self.0.endpoint).finish()
    }
}
