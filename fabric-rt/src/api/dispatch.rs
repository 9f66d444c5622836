//! Hands an endpoint's messages to a function, from the waker of whoever found them.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use crate::api::EndpointHandle;
use crate::base::error::Result;
use crate::mem::Message;
use crate::runtime::Wait;

/// A guard that keeps a message handler installed. [`Messages::dispatch`](crate::Messages::dispatch) returns
/// it, and has an example.
///
/// It also keeps the connection or endpoint open. Dropping it removes the handler, and leaves later messages
/// for other readers. A call to the handler that has already begun runs to its end.
#[must_use = "dropping it removes the handler"]
pub struct Dispatcher(Arc<Reader>);

type Handler = dyn Fn(Option<Result<Message>>) + Send + Sync;

struct Reader {
    endpoint: EndpointHandle,
    /// Locked only under the domain's lock. `None` once the dispatcher has been dropped.
    wait: Mutex<Option<Wait>>,
    /// Wakes that have yet to be served. Whoever raises it from zero serves them all.
    wakes: AtomicUsize,
    handler: Box<Handler>,
}

impl Dispatcher {
    pub(crate) fn start(
        endpoint: EndpointHandle,
        handler: impl Fn(Option<Result<Message>>) + Send + Sync + 'static,
    ) -> Self {
        let dispatcher = Self(Arc::new(Reader {
            endpoint,
            wait: Mutex::new(Some(Wait::default())),
            wakes: AtomicUsize::new(0),
            handler: Box::new(handler),
        }));
        dispatcher.0.wake_by_ref();
        dispatcher
    }
}

impl Reader {
    #[inline]
    fn wait(&self) -> MutexGuard<'_, Option<Wait>> {
        self.wait.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hands over what is there. Says whether more can come, in which case that will wake `waker`.
    #[inline]
    fn drain(&self, waker: &Waker) -> bool {
        loop {
            let mut reactor = self.endpoint.shared().lock();
            let mut guard = self.wait();
            let Some(wait) = &mut *guard else {
                return false;
            };
            let is_readable = self.endpoint.is_readable(&mut reactor, None);
            let delivery = is_readable.then(|| self.endpoint.take_delivery(&mut reactor));
            // Enlisting now saves taking the lock again to find nothing.
            let is_drained = !self.endpoint.is_readable(&mut reactor, None);
            if is_drained {
                let enlist = |reactor: &mut _, ticket| {
                    self.endpoint.is_readable(reactor, ticket).then_some(())
                };
                let _ = wait.check_or_enlist(&mut reactor, waker, enlist);
            }
            drop(guard);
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
        if let Some(mut wait) = self.0.wait().take() {
            wait.leave(&mut reactor);
        }
        reactor.rx.note_news(self.0.endpoint.id());
    }
}

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dispatcher").field(&self.0.endpoint).finish()
    }
}
