//! What a user asked of a transfer, and the refusal of what cannot work.

use std::sync::Mutex;
use std::time::Duration;

use fabric_sys as sys;

use super::CompletionLevel;
use crate::api::device::Work;
use crate::api::memory::{Access, RemoteRegion};
use crate::base::error::{Error, ErrorKind, Result};
use crate::mem::Direction;
use crate::provider::{Capabilities, EndpointKind, Provider};
use crate::reactor::{AtomicForm, AtomicKind, Step, Verb, refuse_own_immediate};

pub(crate) enum Action {
    /// One message, made of all the buffers.
    Send,
    /// The buffers one after another, from or to the start of the range.
    Rma(Direction, RemoteRegion),
    /// Each buffer with a range of its own.
    Batch(Vec<(Direction, RemoteRegion)>),
    /// One buffer, laid out as `Verb::Atomic` says.
    Atomic(AtomicKind, RemoteRegion),
    /// No buffer; see [`Verb::Flush`].
    Flush,
}

#[derive(Default)]
pub(super) struct Options {
    pub(super) tag: Option<u64>,
    pub(super) immediate: Option<u64>,
    /// The immediate value is the library's own.
    pub(super) is_own_immediate: bool,
    pub(super) level: Option<CompletionLevel>,
    pub(super) is_fenced: bool,
    pub(super) limit: Option<Duration>,
    /// The mutex only makes it `Sync`.
    pub(super) condition: Option<Box<Mutex<Work>>>,
    pub(super) is_unchunked: bool,
    pub(super) is_coalesced: bool,
}

impl Action {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Rma(Direction::Outgoing, _) => "write",
            Self::Rma(Direction::Incoming, _) => "read",
            Self::Batch(_) => "batch",
            Self::Atomic(..) => "atomic",
            Self::Flush => "flush",
        }
    }
}

impl Options {
    #[inline]
    pub(super) fn check(&self, action: &Action, provider: &Provider) -> Result<()> {
        match (action, self.tag) {
            (Action::Send, None) => {}
            (Action::Send, Some(tag)) => provider.check_tag(tag)?,
            (_, Some(_)) => return Err(Error::invalid("only a send can have a tag")),
            (Action::Flush, None) => {}
            (Action::Atomic(_, remote), None) => {
                provider.require(Capabilities::ATOMIC)?;
                provider.check_remote_address(remote.address())?;
            }
            (Action::Rma(_, remote), None) => {
                provider.require(Capabilities::RMA)?;
                provider.check_remote_address(remote.address())?;
            }
            (Action::Batch(ranges), None) => {
                provider.require(Capabilities::RMA)?;
                (ranges.iter())
                    .try_for_each(|(_, remote)| provider.check_remote_address(remote.address()))?;
            }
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
            Action::Atomic(..) | Action::Flush => false,
        };
        if !can_carry_it {
            return Err(Error::invalid(
                "immediate data needs a send, a write, or a batch that ends in one",
            ));
        }
        if !matches!(action, Action::Send) {
            if self.is_fenced && provider.quirks.needs_writedata {
                let cause = "the provider cannot fence a write that has immediate data";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            if !self.is_own_immediate {
                refuse_own_immediate(value)?;
            }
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
            _ if self.condition.is_some() => return None,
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
    pub(super) fn step(&self, verb: Verb, first_span: usize) -> Step {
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
            is_scattered: false,
        }
    }

    #[inline]
    pub(super) fn mark_first(&self, step: &mut Step) {
        if self.is_fenced {
            step.flags |= sys::FI_FENCE;
        }
    }

    #[inline]
    pub(super) fn mark_last(&self, step: &mut Step) {
        if let Some(value) = self.immediate {
            step.flags |= sys::FI_REMOTE_CQ_DATA;
            step.data = value;
        }
    }
}
