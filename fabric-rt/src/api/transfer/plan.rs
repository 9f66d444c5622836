//! Turns what a user asked for into libfabric operations.

use std::sync::{Arc, PoisonError};

use fabric_sys as sys;
use smallvec::SmallVec;

use super::staging_task::StagingPlan;
use super::{Action, Options, PartAt};
use crate::api::device::DeviceRegion;
use crate::api::memory::{Access, Part, RemoteRegion, Staging};
use crate::api::{EndpointHandle, Peer};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::{Direction, Memory, Place, Span};
use crate::provider::Ordering;
use crate::reactor::{AtomicForm, AtomicKind, BULK_STEP, Plan, PostGate, Step, Verb};
use crate::runtime::Shared;

/// A staged transfer takes as long as its slower leg, and one chunk of the other.
const CHUNKS: usize = 16;
/// Below the lower size, a copy costs more to start than to do.
const CHUNK_SIZES: (usize, usize) = (256 << 10, 4 << 20);

pub(super) struct Planner<'a> {
    endpoint: &'a EndpointHandle,
    shared: &'a Arc<Shared>,
    options: &'a mut Options,
    staging: &'a mut Staging,
    plan: Plan,
    staging_plan: Option<Box<StagingPlan>>,
    /// The most bytes in one read or write.
    largest_step: usize,
}

/// How far a read or a write has got within its remote range.
struct Cursor<'a> {
    direction: Direction,
    remote: &'a RemoteRegion,
    offset: usize,
    /// The bytes in this range's last step, if it has one. `usize::MAX` lets no more join it.
    open_step: Option<usize>,
}

impl<'a> Planner<'a> {
    #[inline]
    pub(super) fn new(peer: &'a Peer, options: &'a mut Options, staging: &'a mut Staging) -> Self {
        let largest = peer.shared().provider.max_message_size();
        Self {
            endpoint: peer.endpoint(),
            shared: peer.shared(),
            largest_step: match peer.destination().is_bulk {
                true => largest.min(BULK_STEP),
                false => largest,
            },
            options,
            staging,
            plan: Plan::default(),
            staging_plan: None,
        }
    }

    /// # Safety
    ///
    /// The buffers must stay alive and untouched until the staging is dropped.
    #[inline]
    pub(super) unsafe fn lay_out<B>(
        &mut self,
        action: &Action,
        buffers: &mut B,
        part: PartAt<B>,
    ) -> Result<()> {
        let mut position = 0;
        // SAFETY: passed on from the caller.
        unsafe {
            match action {
                Action::Send => {
                    let mut parts = SmallVec::<[Memory; 4]>::new();
                    let is_lone = part(buffers, 1).is_none();
                    while let Some(buffer) = part(buffers, position) {
                        let mut memory = buffer.contents();
                        if memory.place() == Place::Device {
                            let range;
                            (memory, range) = self.locate(buffer, Direction::Outgoing, is_lone)?;
                            if memory.place() == Place::Mirror {
                                self.staging_plan().add_copy(0, range, Direction::Outgoing);
                            }
                        }
                        parts.extend(Some(memory).filter(|memory| memory.len() > 0));
                        position += 1;
                    }
                    self.message(&parts)
                }
                Action::Rma(direction, remote) => {
                    let mut cursor = Cursor::new(*direction, remote);
                    while let Some(buffer) = part(buffers, position) {
                        self.extend(&mut cursor, buffer)?;
                        position += 1;
                    }
                    self.end_range(&cursor, true)
                }
                Action::Batch(ranges) => {
                    ranges
                        .iter()
                        .enumerate()
                        .try_for_each(|(position, (direction, remote))| {
                            let mut cursor = Cursor::new(*direction, remote);
                            part(buffers, position)
                                .map_or(Ok(()), |buffer| self.extend(&mut cursor, buffer))?;
                            self.end_range(&cursor, position + 1 == ranges.len())
                        })
                }
                Action::Flush => {
                    self.begin_step(Verb::Flush);
                    Ok(())
                }
                Action::Atomic(kind, remote) => {
                    let scratch =
                        part(buffers, 0).ok_or_else(|| Error::invalid("there are no operands"))?;
                    self.atomic(*kind, remote, scratch.room()?)
                }
            }
        }
    }

    #[inline]
    pub(super) fn finish(mut self) -> (Plan, Option<Box<StagingPlan>>) {
        if let Some(condition) = self.options.condition.take() {
            let condition = condition
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner);
            self.staging_plan().conditions.push(condition);
        }
        self.plan.gate = self.staging_plan.is_some().then(PostGate::new);
        let is_ordered = self.options.immediate.is_none() || self.lands_in_order();
        if let Some(first) = self.plan.steps.first_mut() {
            self.options.mark_first(first);
        }
        if let Some((last, earlier)) = self.plan.steps.split_last_mut() {
            self.options.mark_last(last);
            // Only a last step can be empty.
            if self.shared.provider.quirks.hangs_on_empty_delivery
                && last.flags & sys::FI_DELIVERY_COMPLETE != 0
                && (self.plan.spans[last.spans.clone()].iter()).all(|span| span.len == 0)
            {
                last.flags ^= sys::FI_DELIVERY_COMPLETE | sys::FI_TRANSMIT_COMPLETE;
            }
            if !is_ordered {
                last.after_the_rest = true;
                for write in earlier
                    .iter_mut()
                    .filter(|step| matches!(step.verb, Verb::Write { .. }))
                {
                    write.flags = write.flags & sys::FI_FENCE | sys::FI_DELIVERY_COMPLETE;
                }
            }
        }
        let parts = self.shared.provider.remote_parts;
        // A staging plan counts steps.
        if self.options.is_coalesced && parts > 1 && self.staging_plan.is_none() {
            // The immediate value relies on the order of writes, which holds only up to a size.
            let largest = match self.options.immediate.is_some() && is_ordered {
                true => self
                    .largest_step
                    .min(self.shared.provider.ordered_write_size),
                false => self.largest_step,
            };
            self.plan.coalesce(parts, largest);
        }
        if self.shared.provider.quirks.delivers_sends_early
            && let [send] = &self.plan.steps[..]
            && matches!(send.verb, Verb::Send { .. })
            && send.flags & sys::FI_DELIVERY_COMPLETE != 0
        {
            self.plan.steps.push(Step::FLUSH);
        }
        (self.plan, self.staging_plan)
    }

    /// Whether the landing of the last step proves that of all the others. With several keys it does
    /// not, since an earlier write could fail alone.
    fn lands_in_order(&self) -> bool {
        let (provider, plan) = (&self.shared.provider, &self.plan);
        let Some(&Step {
            verb: Verb::Write { key: last_key, .. },
            ..
        }) = plan.steps.last()
        else {
            return true;
        };
        let is_ordered = |step: &Step| {
            matches!(step.verb, Verb::Write { key, .. } if key == last_key)
                && plan.len_of(step) <= provider.ordered_write_size
        };
        provider.ordering().contains(Ordering::WRITE_AFTER_WRITE)
            && plan.steps.iter().all(is_ordered)
    }

    unsafe fn message(&mut self, parts: &[Memory]) -> Result<()> {
        let provider = &self.shared.provider;
        let len = parts.iter().map(Memory::len).fold(0, usize::saturating_add);
        if len > provider.max_message_size() {
            let cause = format!(
                "{len} bytes exceed the provider's limit of {}",
                provider.max_message_size()
            );
            return Err(Error::new(ErrorKind::MessageTooLarge, cause));
        }
        if self.options.tag.is_none() {
            self.endpoint.check_send_size(len)?;
        }
        self.begin_step(Verb::Send {
            tag: self.options.tag,
        });
        if provider.prefix_size > 0 || parts.len() > provider.transmit_parts {
            // SAFETY: the parts are the contents of live buffers.
            let span = unsafe {
                self.staging
                    .gather(self.shared, self.endpoint.id(), provider.prefix_size, parts)?
            };
            self.add_span(span);
        } else if parts.is_empty() {
            self.add_span(Span::EMPTY);
        } else {
            for &memory in parts {
                // SAFETY: passed on from `lay_out`.
                let span = unsafe {
                    self.staging.lend(
                        self.shared,
                        self.endpoint.id(),
                        memory,
                        Direction::Outgoing,
                    )?
                };
                self.add_span(span);
                self.keep_from_injecting(memory);
            }
        }
        Ok(())
    }

    /// Finds what the provider is to be given for a buffer on a device, and notes its kernels. Only an
    /// operation's `lone` buffer can go direct, since providers take all its parts to be in one place.
    #[cold]
    fn locate(
        &mut self,
        buffer: &mut dyn Part,
        direction: Direction,
        is_lone: bool,
    ) -> Result<(Memory, DeviceRegion)> {
        let found = buffer.device_range(direction, self.options.condition.is_some());
        let (range, kernels) = found.ok_or_else(|| Error::invalid("it is on no device"))?;
        if let Some(kernels) = kernels {
            self.staging_plan().conditions.push(kernels);
        }
        let memory = match range.direct_at(self.endpoint).filter(|_| is_lone) {
            Some(direct) => direct,
            None => range.mirrored()?,
        };
        Ok((memory, range))
    }

    /// Adds `len` bytes on a device to a read or a write, in steps of their own.
    #[cold]
    unsafe fn extend_from_device(
        &mut self,
        cursor: &mut Cursor<'_>,
        buffer: &mut dyn Part,
        len: usize,
    ) -> Result<()> {
        let (memory, range) = self.locate(buffer, cursor.direction, true)?;
        // SAFETY: passed on from `lay_out`; the buffer keeps its range alive on either path.
        let span = unsafe {
            self.staging.lend(
                self.shared,
                self.endpoint.id(),
                memory.truncated(len),
                cursor.direction,
            )?
        };
        let is_staged = memory.place() == Place::Mirror;
        let mut chunk = self.largest_step;
        if is_staged && !self.options.is_unchunked {
            chunk = chunk.min(
                (len / CHUNKS)
                    .next_power_of_two()
                    .clamp(CHUNK_SIZES.0, CHUNK_SIZES.1),
            );
        }
        for offset in (0..len).step_by(chunk) {
            let piece = span.part(offset, chunk);
            if is_staged {
                let step = self.plan.steps.len();
                (self.staging_plan()).add_copy(
                    step,
                    range.part(offset, piece.len),
                    cursor.direction,
                );
            }
            self.begin_step(cursor.verb());
            self.add_span(piece);
            self.keep_from_injecting(memory);
            cursor.offset += piece.len;
            cursor.open_step = Some(usize::MAX);
        }
        Ok(())
    }

    /// An inject takes no descriptor, so the provider would read the device's address on the host.
    #[inline]
    fn keep_from_injecting(&mut self, memory: Memory) {
        if memory.place() == Place::Direct
            && let Some(step) = self.plan.steps.last_mut()
        {
            step.flags |= sys::FI_COMPLETION;
        }
    }

    fn staging_plan(&mut self) -> &mut StagingPlan {
        self.staging_plan.get_or_insert_default()
    }

    /// Adds a buffer to a read or a write, splitting it where the provider's limits demand.
    #[inline]
    unsafe fn extend(&mut self, cursor: &mut Cursor<'_>, buffer: &mut dyn Part) -> Result<()> {
        let memory = match cursor.direction {
            Direction::Outgoing => buffer.contents(),
            Direction::Incoming => {
                // Initialised beforehand, because shm can report a read that moved nothing as done.
                let wanted = cursor.remote.len() - cursor.offset;
                buffer.set_length(wanted);
                buffer.room()?.truncated(wanted)
            }
        };
        cursor
            .remote
            .admit(cursor.offset.saturating_add(memory.len()), cursor.access())?;
        if memory.place() == Place::Device {
            // SAFETY: passed on from `lay_out`.
            return unsafe { self.extend_from_device(cursor, buffer, memory.len()) };
        }
        // SAFETY: passed on from `lay_out`.
        let mut rest = unsafe {
            self.staging
                .lend(self.shared, self.endpoint.id(), memory, cursor.direction)?
        };

        let provider = &self.shared.provider;
        let most_bytes = self.largest_step;
        let most_parts = match provider.quirks.needs_writedata && self.options.immediate.is_some() {
            true => 1,
            false => provider.transmit_parts,
        };
        while rest.len > 0 {
            let has_parts_left = self
                .plan
                .steps
                .last()
                .is_some_and(|step| step.spans.len() < most_parts);
            let filled = cursor
                .open_step
                .filter(|&filled| filled < most_bytes && has_parts_left);
            let filled = filled.unwrap_or_else(|| {
                self.begin_step(cursor.verb());
                0
            });
            let piece = rest.part(0, most_bytes - filled);
            self.add_span(piece);
            rest = rest.part(piece.len, usize::MAX);
            cursor.offset += piece.len;
            cursor.open_step = Some(filled + piece.len);
        }
        Ok(())
    }

    #[inline]
    fn end_range(&mut self, cursor: &Cursor<'_>, is_last: bool) -> Result<()> {
        cursor.remote.admit(0, cursor.access())?;
        let (room, wanted) = (cursor.offset, cursor.remote.len());
        if cursor.direction == Direction::Incoming && room < wanted {
            let cause =
                format!("a capacity of {room} bytes cannot take the remote range of {wanted}");
            return Err(Error::invalid(cause));
        }
        // Moving nothing needs no operation, unless it is there to carry something else.
        let carries_something = self.options.immediate.is_some() || self.options.is_fenced;
        if is_last
            && carries_something
            && cursor.open_step.is_none()
            && cursor.direction == Direction::Outgoing
        {
            // rxm follows the descriptor even of no bytes, so they come from a registered buffer.
            let spare = usize::from(self.shared.provider.demands(sys::FI_MR_LOCAL));
            // SAFETY: there are no parts.
            let span = unsafe {
                self.staging
                    .gather(self.shared, self.endpoint.id(), spare, &[])?
            };
            self.begin_step(cursor.verb());
            self.add_span(span.part(0, 0));
        }
        Ok(())
    }

    #[inline]
    unsafe fn atomic(
        &mut self,
        mut kind: AtomicKind,
        remote: &RemoteRegion,
        scratch: Memory,
    ) -> Result<()> {
        let size = kind
            .element_size()
            .ok_or_else(|| Error::invalid("libfabric has no such atomic"))?;
        let count = scratch.len() / 3 / size;
        let access = match kind.form {
            AtomicForm::Plain => Access::WRITE,
            _ if kind.op == sys::FI_ATOMIC_READ => Access::READ,
            _ => Access::READ_WRITE,
        };
        remote.admit(count * size, access)?;
        if kind.form == AtomicForm::Plain && !self.shared.provider.quirks.delivers_plain_atomics {
            if !remote.access().contains(Access::READ) {
                let cause = "this provider's atomics are sound only on regions that also grant read \
                             access; tcp;ofi_rxm needs none";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            kind.form = AtomicForm::Fetching;
        }
        if !remote.is_aligned_to(size) {
            return Err(Error::invalid(format!(
                "the remote address is not aligned to {size} bytes"
            )));
        }
        if count > 0 {
            // SAFETY: passed on from `lay_out`.
            let span = unsafe {
                self.staging.lend(
                    self.shared,
                    self.endpoint.id(),
                    scratch,
                    Direction::Incoming,
                )?
            };
            if span.start != scratch.bare().start {
                // SAFETY: both are ours and not yet posted. A stand-in needs the operands too.
                unsafe { span.copy_from(scratch.bare()) };
            }
            self.begin_step(Verb::Atomic {
                address: remote.address(),
                key: remote.key(),
                kind,
                count,
            });
            self.add_span(span.part(0, 3 * count * size));
        }
        Ok(())
    }

    #[inline]
    fn begin_step(&mut self, verb: Verb) {
        self.plan
            .steps
            .push(self.options.step(verb, self.plan.spans.len()));
    }

    #[inline]
    fn add_span(&mut self, span: Span) {
        self.plan.spans.push(span);
        if let Some(step) = self.plan.steps.last_mut() {
            step.spans.end += 1;
        }
    }
}

impl<'a> Cursor<'a> {
    fn new(direction: Direction, remote: &'a RemoteRegion) -> Self {
        Self {
            direction,
            remote,
            offset: 0,
            open_step: None,
        }
    }

    fn access(&self) -> Access {
        match self.direction {
            Direction::Outgoing => Access::WRITE,
            Direction::Incoming => Access::READ,
        }
    }

    fn verb(&self) -> Verb {
        let (address, key) = (
            self.remote.address() + self.offset as u64,
            self.remote.key(),
        );
        match self.direction {
            Direction::Outgoing => Verb::Write { address, key },
            Direction::Incoming => Verb::Read { address, key },
        }
    }
}
