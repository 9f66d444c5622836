//! Turns what a user asked for into libfabric operations, refusing what cannot work.

use std::sync::Arc;
use std::time::Duration;

use fabric_sys as sys;
use smallvec::SmallVec;

use super::{CompletionLevel, PartAt};
use crate::discovery::{Capabilities, EndpointKind, Ordering, Provider};
use crate::domain::Shared;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Access, Direction, Memory, Part, RemoteRegion, Span, Staging};
use crate::reactor::{AtomicForm, AtomicKind, EndpointId, Plan, Step, Verb};

pub(crate) enum Action {
    /// One message, made of all the buffers.
    Send,
    /// The buffers one after another, from or to the start of the range.
    Rma(Direction, RemoteRegion),
    /// Each buffer with a range of its own.
    Batch(Vec<(Direction, RemoteRegion)>),
    /// One buffer, laid out as `Verb::Atomic` says.
    Atomic(AtomicKind, RemoteRegion),
}

#[derive(Default)]
pub(super) struct Options {
    pub(super) tag: Option<u64>,
    pub(super) immediate: Option<u64>,
    pub(super) level: Option<CompletionLevel>,
    pub(super) is_fenced: bool,
    pub(super) limit: Option<Duration>,
}

impl Action {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Rma(Direction::Outgoing, _) => "write",
            Self::Rma(Direction::Incoming, _) => "read",
            Self::Batch(_) => "batch",
            Self::Atomic(..) => "atomic",
        }
    }
}

impl Options {
    #[inline]
    pub(super) fn check(&self, action: &Action, provider: &Provider) -> Result<()> {
        match (action, self.tag) {
            (Action::Send, None) => {}
            (Action::Send, Some(_)) => provider.require(Capabilities::TAGGED)?,
            (_, Some(_)) => return Err(Error::invalid("only a send can have a tag")),
            (Action::Atomic(..), None) => provider.require(Capabilities::ATOMIC)?,
            (Action::Rma(..) | Action::Batch(_), None) => provider.require(Capabilities::RMA)?,
        }
        if self.is_fenced {
            provider.require(Capabilities::FENCE)?;
        }
        if self.level == Some(CompletionLevel::Delivered)
            && provider.endpoint_kind() == EndpointKind::Datagram
        {
            let cause = "nothing tells that a datagram was delivered; use a reliable endpoint";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let Some(value) = self.immediate else {
            return Ok(());
        };
        let can_carry_it = match action {
            Action::Send => true,
            Action::Rma(direction, _) => *direction == Direction::Outgoing,
            Action::Batch(ranges) => matches!(ranges.last(), Some((Direction::Outgoing, _))),
            Action::Atomic(..) => false,
        };
        if !can_carry_it {
            return Err(Error::invalid(
                "immediate data needs a send, a write, or a batch that ends in one",
            ));
        }
        provider.check_immediate(value)
    }

    /// The step that injects a lone buffer of `len` bytes, if that is all that it takes.
    #[inline]
    pub(super) fn injection(
        &self,
        action: &Action,
        len: usize,
        provider: &Provider,
    ) -> Option<Step> {
        let verb = match action {
            Action::Send => Verb::Send { tag: self.tag },
            Action::Rma(Direction::Outgoing, remote)
                if remote.admit(len, Access::WRITE).is_ok() =>
            {
                Verb::Write {
                    address: remote.address(),
                    key: remote.key(),
                }
            }
            _ => return None,
        };
        let mut step = self.step(verb, 0);
        self.mark_first(&mut step);
        self.mark_last(&mut step);
        step.can_inject(len, provider).then_some(step)
    }

    #[inline]
    fn step(&self, verb: Verb, first_span: usize) -> Step {
        let level = match verb {
            Verb::Send { .. } => Some(self.level.unwrap_or(CompletionLevel::Injected)),
            Verb::Atomic { kind, .. } if kind.form != AtomicForm::Plain => None,
            Verb::Read { .. } => None,
            _ => Some(self.level.unwrap_or(CompletionLevel::Delivered)),
        };
        let flags = level.map_or(0, |level| match level {
            CompletionLevel::Injected => sys::FI_INJECT_COMPLETE,
            CompletionLevel::Transmitted => sys::FI_TRANSMIT_COMPLETE,
            CompletionLevel::Delivered => sys::FI_DELIVERY_COMPLETE,
        });
        Step {
            verb,
            spans: first_span..first_span,
            flags,
            data: 0,
            after_the_rest: false,
        }
    }

    #[inline]
    fn mark_first(&self, step: &mut Step) {
        if self.is_fenced {
            step.flags |= sys::FI_FENCE;
        }
    }

    #[inline]
    fn mark_last(&self, step: &mut Step) {
        if let Some(value) = self.immediate {
            step.flags |= sys::FI_REMOTE_CQ_DATA;
            step.data = value;
        }
    }
}

pub(super) struct Planner<'a> {
    shared: &'a Arc<Shared>,
    endpoint: EndpointId,
    options: &'a Options,
    staging: &'a mut Staging,
    plan: Plan,
}

/// How far a read or a write has got within its remote range.
struct Cursor<'a> {
    direction: Direction,
    remote: &'a RemoteRegion,
    offset: usize,
    /// The bytes in the plan's last step, if more may join it.
    open_step: Option<usize>,
}

impl<'a> Planner<'a> {
    #[inline]
    pub(super) fn new(
        shared: &'a Arc<Shared>,
        endpoint: EndpointId,
        options: &'a Options,
        staging: &'a mut Staging,
    ) -> Self {
        Self {
            shared,
            endpoint,
            options,
            staging,
            plan: Plan::default(),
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
                    while let Some(buffer) = part(buffers, position) {
                        parts.extend(Some(buffer.contents()).filter(|memory| memory.len() > 0));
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
                Action::Atomic(kind, remote) => {
                    let scratch =
                        part(buffers, 0).ok_or_else(|| Error::invalid("there are no operands"))?;
                    self.atomic(*kind, remote, scratch.room()?)
                }
            }
        }
    }

    #[inline]
    pub(super) fn finish(mut self) -> Plan {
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
        self.plan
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
            let len: usize = plan.spans[step.spans.clone()]
                .iter()
                .map(|span| span.len)
                .sum();
            matches!(step.verb, Verb::Write { key, .. } if key == last_key)
                && len <= provider.ordered_write_size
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
        self.begin_step(Verb::Send {
            tag: self.options.tag,
        });
        if provider.prefix_size > 0 || parts.len() > provider.transmit_parts {
            // SAFETY: the parts are the contents of live buffers.
            let span = unsafe {
                self.staging
                    .gather(self.shared, self.endpoint, provider.prefix_size, parts)?
            };
            self.add_span(span);
        } else if parts.is_empty() {
            self.add_span(Span::EMPTY);
        } else {
            for &memory in parts {
                // SAFETY: passed on from `lay_out`.
                let span = unsafe {
                    self.staging
                        .lend(self.shared, self.endpoint, memory, Direction::Outgoing)?
                };
                self.add_span(span);
            }
        }
        Ok(())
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
        // SAFETY: passed on from `lay_out`.
        let mut rest = unsafe {
            self.staging
                .lend(self.shared, self.endpoint, memory, cursor.direction)?
        };

        let (most_bytes, most_parts) = (
            self.shared.provider.max_message_size(),
            self.shared.provider.transmit_parts,
        );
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
                    .gather(self.shared, self.endpoint, spare, &[])?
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
                self.staging
                    .lend(self.shared, self.endpoint, scratch, Direction::Incoming)?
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
