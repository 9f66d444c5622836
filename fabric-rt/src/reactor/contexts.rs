//! The contexts of posted operations: scratch space for the provider, and our way back from a
//! completion to what it completes.

use std::ffi::c_void;
use std::ptr::NonNull;

use fabric_sys::fi_context2;

use super::EndpointId;
use crate::base::keep_for_ever;

const FIRST_CHUNK: usize = 512;

/// What a context in flight stands for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// A step of a transfer, holding this many places in its lane's window.
    Step {
        transfer: usize,
        step: usize,
        places: u32,
    },
    /// An injected transfer that nobody awaits.
    Inject { lane: usize, places: u32 },
    /// A buffer of the endpoint's own pool.
    Pooled { slot: usize },
    /// A receive into the caller's buffer.
    Receive { receive: usize },
    /// A peek for the receive of this turn, or else for the pool; see `leftovers`.
    Probe { turn: Option<u64> },
    /// The provider never gave it back, so it is never used again.
    Stranded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Context {
    index: usize,
    address: NonNull<fi_context2>,
}

/// Contexts never move, and Rust never reads them, so the provider may write to them at will.
#[derive(Default)]
pub(super) struct Contexts {
    /// Each as large as all before it together, so that searching them takes few steps.
    chunks: Vec<NonNull<[fi_context2]>>,
    uses: Vec<Option<(EndpointId, Purpose)>>,
    free: Vec<Context>,
}

// SAFETY: the table owns its chunks, and a context is only an address within them.
unsafe impl Send for Contexts {}
// SAFETY: as above.
unsafe impl Send for Context {}

impl Context {
    pub(super) fn as_ptr(self) -> *mut c_void {
        self.address.as_ptr().cast()
    }
}

impl Contexts {
    #[inline]
    pub(super) fn take(&mut self, endpoint: EndpointId, purpose: Purpose) -> Context {
        let context = self.free.pop().unwrap_or_else(|| self.grow());
        self.uses[context.index] = Some((endpoint, purpose));
        context
    }

    #[inline]
    pub(super) fn give_back(&mut self, context: Context) {
        self.uses[context.index] = None;
        self.free.push(context);
    }

    /// Moves what `context` stands for to another, and never uses it again, so that nothing more is
    /// found under it.
    pub(super) fn retire(&mut self, context: Context) -> Option<Context> {
        let (endpoint, purpose) = self.uses[context.index].take()?;
        Some(self.take(endpoint, purpose))
    }

    pub(super) fn strand(&mut self, context: Context) {
        if let Some((_, purpose)) = &mut self.uses[context.index] {
            *purpose = Purpose::Stranded;
        }
    }

    /// Looks up what a completion carries. Anything but one of ours in flight gives `None` (rule 5).
    #[inline(always)]
    pub(super) fn find(&self, pointer: *mut c_void) -> Option<(Context, EndpointId, Purpose)> {
        let mut first = 0;
        for chunk in &self.chunks {
            let distance = pointer.addr().wrapping_sub(chunk.addr().get());
            let position = distance / size_of::<fi_context2>();
            if position < chunk.len() && distance % size_of::<fi_context2>() == 0 {
                let (endpoint, purpose) = self.uses[first + position]?;
                let context = Context {
                    index: first + position,
                    address: NonNull::new(pointer)?.cast(),
                };
                return Some((context, endpoint, purpose));
            }
            first += chunk.len();
        }
        None
    }

    /// Every context that `endpoint` has in flight.
    pub(super) fn held_by(&self, endpoint: EndpointId) -> Vec<(Context, Purpose)> {
        let addresses = self.chunks.iter().flat_map(|chunk| addresses_in(*chunk));
        let all = addresses.zip(&self.uses).enumerate();
        all.filter_map(|(index, (address, usage))| match *usage {
            Some((_, Purpose::Stranded)) | None => None,
            Some((owner, purpose)) => {
                (owner == endpoint).then_some((Context { index, address }, purpose))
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
        let take = |slot| contexts.take(EndpointId(0), Purpose::Pooled { slot });
        let taken: Vec<_> = (0..3 * FIRST_CHUNK).map(take).collect();
        for (expected, context) in taken.iter().enumerate() {
            let found = contexts.find(context.as_ptr()).unwrap();
            assert!(
                matches!(found, (c, _, Purpose::Pooled { slot }) if c == *context && slot == expected)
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
        let old = contexts.take(EndpointId(0), Purpose::Pooled { slot: 7 });
        let new = contexts.retire(old).unwrap();
        let found = contexts.find(new.as_ptr());
        assert!(matches!(found, Some((_, _, Purpose::Pooled { slot: 7 }))));
        contexts.give_back(new);
        let take = |slot| contexts.take(EndpointId(0), Purpose::Pooled { slot });
        let taken: Vec<_> = (0..2 * FIRST_CHUNK).map(take).collect();
        assert!(contexts.find(old.as_ptr()).is_none());
        taken.into_iter().for_each(|one| contexts.give_back(one));
    }
}
