//! Makes a buffer fit for a provider that cannot take it as it is.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::EndpointId;
use crate::mem::{Buffer, Direction, Memory, Place, Pool, Span};
use crate::runtime::{Registration, Shared};

/// Above this size, registering a buffer in place costs less than copying it.
const COPY_LIMIT: usize = 1 << 20;

/// The copies and registrations that one operation made, kept for as long as its buffers (rule 1).
#[derive(Default)]
pub(crate) struct Staging(Option<Box<Staged>>);

#[derive(Default)]
struct Staged {
    // Declared first, so that they close before a stand-in goes back to the pool.
    registrations: Vec<Registration>,
    stand_ins: SmallVec<[StandIn; 1]>,
}

/// A pooled buffer that the provider uses in place of the caller's.
struct StandIn {
    buffer: Buffer,
    /// Where incoming data belongs.
    home: Option<Span>,
}

impl Staging {
    /// Gives a span that the endpoint can use for `memory`: the memory itself wherever possible.
    ///
    /// # Safety
    ///
    /// `memory` must be valid for `direction`, and unless it moves with its value, stay so until
    /// `self` is dropped.
    #[inline]
    pub(crate) unsafe fn lend(
        &mut self,
        shared: &Arc<Shared>,
        endpoint: EndpointId,
        memory: Memory,
        direction: Direction,
    ) -> Result<Span> {
        if memory.place() == Place::Direct {
            return Ok(memory.on_own_domain());
        }
        if memory.place() != Place::InValue {
            if !shared.provider.demands(fabric_sys::FI_MR_LOCAL) || memory.len() == 0 {
                return Ok(memory.bare());
            }
            if let Some(registered) = memory.on_domain(shared.id) {
                return Ok(registered);
            }
            if memory.place() == Place::Mirror {
                // SAFETY: passed on from the caller.
                return unsafe { self.register(shared, endpoint, memory.bare(), direction) };
            }
            // A device cannot pin everything, read-only pages for one; a copy always works.
            if memory.len() > COPY_LIMIT
                // SAFETY: passed on from the caller.
                && let Ok(span) = unsafe { self.register(shared, endpoint, memory.bare(), direction) }
            {
                return Ok(span);
            }
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match direction {
                Direction::Outgoing => self.gather(shared, endpoint, 0, &[memory]),
                Direction::Incoming => self.stand_in_for(shared, endpoint, 0, memory),
            }
        }
    }

    /// Copies `parts` into one span, after `prefix` bytes that belong to the provider.
    ///
    /// # Safety
    ///
    /// The parts must be valid for reading.
    pub(crate) unsafe fn gather(
        &mut self,
        shared: &Arc<Shared>,
        endpoint: EndpointId,
        prefix: usize,
        parts: &[Memory],
    ) -> Result<Span> {
        parts.iter().try_for_each(can_copy)?;
        let len = parts
            .iter()
            .map(Memory::len)
            .fold(prefix, usize::saturating_add);
        let span = self.add_stand_in(shared, endpoint, len, None)?;
        let mut offset = prefix;
        for part in parts {
            // SAFETY: the part is valid, and the stand-in is ours and not yet lent.
            unsafe { span.part(offset, part.len()).copy_from(part.bare()) };
            offset += part.len();
        }
        Ok(span)
    }

    /// Gives a span with room for `prefix` bytes and then what belongs in `home`.
    ///
    /// # Safety
    ///
    /// `home` must stay valid for writing until `self` is dropped.
    pub(crate) unsafe fn stand_in_for(
        &mut self,
        shared: &Arc<Shared>,
        endpoint: EndpointId,
        prefix: usize,
        home: Memory,
    ) -> Result<Span> {
        can_copy(&home)?;
        self.add_stand_in(shared, endpoint, prefix + home.len(), Some(home.bare()))
    }

    /// Copies the first `len` bytes that came into each stand-in to where they belong.
    ///
    /// # Safety
    ///
    /// The provider must be done, and the caller's buffers not yet handed back.
    #[inline]
    pub(crate) unsafe fn copy_home(&self, len: usize) {
        for StandIn { buffer, home } in self.0.iter().flat_map(|staged| &staged.stand_ins) {
            if let Some(home) = home {
                let prefix = buffer.capacity() - home.len;
                // SAFETY: the home is still valid, and nobody else has either side (rule 1).
                unsafe { home.copy_from(buffer.span().part(prefix, len)) };
            }
        }
    }

    fn add_stand_in(
        &mut self,
        shared: &Arc<Shared>,
        endpoint: EndpointId,
        len: usize,
        home: Option<Span>,
    ) -> Result<Span> {
        let buffer = Pool::take_unlimited(shared, len)?;
        let span = buffer.span();
        self.0
            .get_or_insert_default()
            .stand_ins
            .push(StandIn { buffer, home });
        if span.descriptor.is_null() && len > 0 && shared.provider.demands(fabric_sys::FI_MR_LOCAL)
        {
            // SAFETY: `self` owns the buffer, and drops the registration first.
            return unsafe { self.register(shared, endpoint, span, Direction::Incoming) };
        }
        Ok(span)
    }

    unsafe fn register(
        &mut self,
        shared: &Arc<Shared>,
        endpoint: EndpointId,
        span: Span,
        direction: Direction,
    ) -> Result<Span> {
        let access = match direction {
            Direction::Outgoing => Registration::AS_SOURCE,
            Direction::Incoming => Registration::AS_EITHER,
        };
        // SAFETY: the caller keeps the span valid until `self` is dropped.
        let registration =
            unsafe { Registration::new(shared, (span, None), access, Some(endpoint))? };
        let descriptor = registration.binding().descriptor;
        self.0
            .get_or_insert_default()
            .registrations
            .push(registration);
        Ok(Span { descriptor, ..span })
    }
}

/// The host cannot reach a device, and a mirror has yet to be filled.
fn can_copy(memory: &Memory) -> Result<()> {
    if matches!(memory.place(), Place::Host | Place::InValue) {
        return Ok(());
    }
    let cause = "the provider needs this message copied into one buffer, which device memory cannot \
                 be; use fewer parts, and a reliable endpoint";
    Err(Error::new(ErrorKind::Unsupported, cause))
}
