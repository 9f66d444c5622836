//! Messages that came to receives whose handles were gone, kept for later ones (rule 3).

use std::collections::VecDeque;

use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::{Envelope, Filter, Span};

/// In the order in which their first receives were made, which is the order in which they matched.
#[derive(Default)]
pub(super) struct Requeued(VecDeque<Entry>);

/// The receive that a message came to.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) filter: Filter,
    /// Its place among the endpoint's receives, in the order in which they were made.
    pub(super) sequence: u64,
    /// That of the first receive that its message came to. A message may pass through several that are dropped.
    pub(super) matched: u64,
    /// The place, in the order of posting, of the receive that the provider gave its message to.
    pub(super) posting: u64,
}

struct Entry {
    origin: Origin,
    /// The error stands for a message that was too large.
    message: Result<(Envelope, Vec<u8>)>,
}

impl Origin {
    /// This receive has taken the message that came to `first`.
    pub(super) fn inherit(&mut self, first: Self) {
        (self.matched, self.posting) = (first.matched, first.posting);
    }
}

impl Requeued {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// No receive that was posted before this one accepts any of the messages.
    pub(super) fn first_posting(&self) -> Option<u64> {
        self.0.iter().map(|entry| entry.origin.posting).min()
    }

    /// Keeps a copy of what came into `payload`, or the news that it did not fit.
    ///
    /// # Safety
    ///
    /// The span must be valid, and hold the message.
    pub(super) unsafe fn keep(&mut self, origin: Origin, arrived: Result<Envelope>, payload: Span) {
        let message = arrived.map(|envelope| {
            let mut bytes = vec![0; envelope.size];
            // SAFETY: passed on from the caller.
            unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()).copy_from(payload) };
            (envelope, bytes)
        });
        let place = (self.0).partition_point(|other| other.origin.matched < origin.matched);
        self.0.insert(place, Entry { origin, message });
    }

    /// The position and the origin of the oldest that `filter` accepts.
    #[inline]
    pub(super) fn find(&self, filter: &Filter) -> Option<(usize, Origin)> {
        let position = self.0.iter().position(|entry| match &entry.message {
            Ok((envelope, _)) => filter.accepts(envelope),
            Err(_) => filter.overlaps(&entry.origin.filter),
        })?;
        Some((position, self.0[position].origin))
    }

    /// Moves a message into `payload`, or without one only describes it.
    ///
    /// # Safety
    ///
    /// The span must be valid for writing.
    pub(super) unsafe fn claim(
        &mut self,
        position: usize,
        payload: Option<Span>,
    ) -> Result<Envelope> {
        let described = self.0[position]
            .message
            .as_ref()
            .map(|(envelope, _)| *envelope)
            .map_err(Error::clone);
        if let Some(payload) = payload
            && let Some(Entry {
                message: Ok((_, mut bytes)),
                ..
            }) = self.0.remove(position)
        {
            if bytes.len() > payload.len {
                return Err(too_large(payload.len));
            }
            // SAFETY: passed on from the caller.
            unsafe { payload.copy_from(Span::new(bytes.as_mut_ptr(), bytes.len())) };
        }
        described
    }
}

pub(super) fn too_large(room: usize) -> Error {
    let cause = format!("a message was larger than the {room} bytes of its buffer, and is lost");
    Error::new(ErrorKind::MessageTooLarge, cause)
}
