//! The contexts of posted operations: scratch space for the provider, and our way back from a
//! completion to what it completes.

use std::ffi::c_void;
use std::ptr::NonNull;

use fabric_sys::fi_context2;

use crate::base::error::Result;
use crate::base::ids::EndpointId;
use crate::base::keep_for_ever;
use crate::reactor::wire::Answer;

const FIRST_CHUNK: usize = 512;

/// What a context in flight stands for.
#[derive(Clone, Copy, Debug)]
pub(in crate::reactor) enum Operation {
    /// A step of a transfer, holding this many places in its peer's window.
    Step {
        transfer: usize,
        step: usize,
        places: u32,
    },
    /// An injected transfer that nobody awaits.
    Inject { peer: usize, places: u32 },
    /// A buffer of the endpoint's own pool.
    Pooled { slot: usize },
    /// A receive into the caller's buffer.
    Receive { receive: usize },
    /// A peek on behalf of the receive with this sequence number, or else of the pool; see `rx::drain`.
    Probe { sequence: Option<u64> },
    /// The provider never gave it back, so it is never used again.
    Leaked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::reactor) struct Context {
    index: usize,
    address: NonNull<fi_context2>,
}

/// Contexts never move, and Rust never reads them, so the provider may write to them at will.
#[derive(Default)]
pub(in crate::reactor) struct Contexts {
    /// Each as large as all before it together, so that searching them takes few steps.
    chunks: Vec<NonNull<[fi_context2]>>,
    uses: Vec<Option<(EndpointId, Operation)>>,
    free: Vec<Context>,
}

// SAFETY: the table owns its chunks, and a context is only an address within them.
unsafe impl Send for Contexts {}
// SAFETY: as above.
unsafe impl Send for Context {}

impl Context {
    pub(in crate::reactor) fn as_ptr(self) -> *mut c_void {
        self.address.as_ptr().cast()
    }
}

impl Contexts {
    /// Posts an operation by calling `post` with a new context, which is in flight if the provider accepts.
    #[inline(always)]
    pub(in crate::reactor) fn post(
        &mut self,
        endpoint: EndpointId,
        operation: Operation,
        post: impl FnOnce(Context) -> Result<Answer>,
    ) -> Result<Answer> {
        let context = self.take(endpoint, operation);
        let answer = post(context);
        if !matches!(answer, Ok(Answer::Accepted)) {
            self.give_back(context);
        }
        answer
    }

    #[inline]
    fn take(&mut self, endpoint: EndpointId, operation: Operation) -> Context {
        let context = self.free.pop().unwrap_or_else(|| self.grow());
        self.uses[context.index] = Some((endpoint, operation));
        context
    }

    #[inline]
    pub(in crate::reactor) fn give_back(&mut self, context: Context) {
        self.uses[context.index] = None;
        self.free.push(context);
    }

    /// Moves what `context` stands for to another, and never uses it again, so that nothing more is
    /// found under it.
    pub(in crate::reactor) fn retire(&mut self, context: Context) -> Option<Context> {
        let (endpoint, operation) = self.uses[context.index].take()?;
        Some(self.take(endpoint, operation))
    }

    pub(in crate::reactor) fn leak(&mut self, context: Context) {
        if let Some((_, operation)) = &mut self.uses[context.index] {
            *operation = Operation::Leaked;
        }
    }

    /// Looks up what a completion carries. Anything but one of ours in flight gives `None` (rule 5).
    #[inline(always)]
    pub(in crate::reactor) fn find(
        &self,
        pointer: *mut c_void,
    ) -> Option<(Context, EndpointId, Operation)> {
        let mut first = 0;
        for chunk in &self.chunks {
            let distance = pointer.addr().wrapping_sub(chunk.addr().get());
            let position = distance / size_of::<fi_context2>();
            if position < chunk.len() && distance % size_of::<fi_context2>() == 0 {
                let (endpoint, operation) = self.uses[first + position]?;
                let context = Context {
                    index: first + position,
                    address: NonNull::new(pointer)?.cast(),
                };
                return Some((context, endpoint, operation));
            }
            first += chunk.len();
        }
        None
    }

    /// Every context that `endpoint` has in flight.
    pub(in crate::reactor) fn held_by(&self, endpoint: EndpointId) -> Vec<(Context, Operation)> {
        let addresses = self.chunks.iter().flat_map(|chunk| addresses_in(*chunk));
        let all = addresses.zip(&self.uses).enumerate();
        all.filter_map(|(index, (address, usage))| match *usage {
            Some((_, Operation::Leaked)) | None => None,
            Some((owner, operation)) => {
                (owner == endpoint).then_some((Context { index, address }, operation))
            }
        })
        .collect()
    }

    #[cold]
    fn grow(&mut self) -> Context {
        let first = self.uses.len();
        let chunk = vec![fi_context2::default(); first.max(FIRST_CHUNK)];
        let chunk = NonNull::from(Box::leak(chunk.into_boxed_slice()));
        self.chunks.push(chunk);
        self.uses.resize(first + chunk.len(), None);
        let fresh = addresses_in(chunk).enumerate().rev();
        self.free.extend(fresh.map(|(position, address)| Context {
            index: first + position,
            address,
        }));
        self.free.pop().expect("a chunk is never empty")
    }
}

fn addresses_in(
    chunk: NonNull<[fi_context2]>,
) -> impl DoubleEndedIterator<Item = NonNull<fi_context2>> + ExactSizeIterator {
    // SAFETY: every position lies within the chunk.
    (0..chunk.len()).map(move |position| unsafe { chunk.cast::<fi_context2>().add(position) })
}

impl Drop for Contexts {
    fn drop(&mut self) {
        if self.uses.iter().any(Option::is_some) {
            return keep_for_ever(std::mem::take(&mut self.chunks));
        }
        for chunk in self.chunks.drain(..) {
            // SAFETY: it came from a box, and the provider has given every context back (rule 1).
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_only_contexts_in_flight() {
        let mut contexts = Contexts::default();
        let take = |slot| contexts.take(EndpointId(0), Operation::Pooled { slot });
        let taken: Vec<_> = (0..3 * FIRST_CHUNK).map(take).collect();
        for (expected, context) in taken.iter().enumerate() {
            let found = contexts.find(context.as_ptr()).unwrap();
            assert!(
                matches!(found, (c, _, Operation::Pooled { slot }) if c == *context && slot == expected)
            );
            assert!(
                contexts
                    .find(context.as_ptr().wrapping_byte_add(8))
                    .is_none()
            );
            contexts.give_back(*context);
            assert!(contexts.find(context.as_ptr()).is_none());
        }
        assert!(contexts.find(std::ptr::null_mut()).is_none());
    }

    #[test]
    fn a_retired_context_is_never_found_again() {
        let mut contexts = Contexts::default();
        let old = contexts.take(EndpointId(0), Operation::Pooled { slot: 7 });
        let new = contexts.retire(old).unwrap();
        let found = contexts.find(new.as_ptr());
        assert!(matches!(found, Some((_, _, Operation::Pooled { slot: 7 }))));
        contexts.give_back(new);
        let take = |slot| contexts.take(EndpointId(0), Operation::Pooled { slot });
        let taken: Vec<_> = (0..2 * FIRST_CHUNK).map(take).collect();
        assert!(contexts.find(old.as_ptr()).is_none());
        taken.into_iter().for_each(|one| contexts.give_back(one));
    }
}
