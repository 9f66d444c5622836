//! The model: what the library may say, given what the provider was given and what befell it.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fabric_async::ErrorKind;
use fabric_test_faults::{Fault, Transmit};

use super::operation::{Ending, Kind, Operation, State, Value};
use super::play::{MESSAGE, Play, payload};
use super::script::{ANY_TAG, Side, Verb};
use crate::harness::Outcome;

impl Operation {
    /// The tag of a send.
    pub(super) fn tag(&self) -> Option<u64> {
        match self.kind {
            Kind::Transfer(Verb::Send { tag, .. }) => tag,
            _ => None,
        }
    }

    /// Whether this is a receive that may take the message of `send`.
    pub(super) fn accepts(&self, send: &Self) -> bool {
        let fits = |wanted| wanted == send.tag() || wanted == Some(ANY_TAG) && send.tag().is_some();
        self.side != send.side && self.receives().is_some_and(fits)
    }

    /// The label of the message that it received.
    pub(super) fn message(&self) -> Option<u64> {
        match &self.ending().filter(|_| self.receives().is_some())?.result {
            Ok(Value::Bytes { bytes, .. }) => Some(u64::from_le_bytes(*bytes.first_chunk()?)),
            _ => None,
        }
    }
}

impl Play<'_> {
    /// What reached the injector of this operation.
    pub(super) fn posts_of(&self, operation: &Operation) -> Vec<Transmit> {
        let is_own = |post: &&Transmit| {
            post.label
                .is_some_and(|label| operation.labels.contains(&label))
        };
        let injector = &self.parties[operation.side].injector;
        injector.journal(|journal| journal.transmits.iter().filter(is_own).copied().collect())
    }

    /// The label of each message that was received, with its receive.
    pub(super) fn messages(&self) -> impl Iterator<Item = (u64, &Operation)> {
        (self.operations.iter()).filter_map(|receive| Some((receive.message()?, receive)))
    }

    /// Where a peer may touch a buffer after its endpoint has closed, only a completion frees it.
    pub(super) fn must_leak(&self, operation: &Operation) -> bool {
        let is_lent = |post: &Transmit| post.is_outstanding && !post.is_injected;
        matches!(self.row.provider, "shm" | "efa") && self.posts_of(operation).iter().any(is_lent)
    }

    /// Checks an operation at the moment at which it ends.
    pub(super) fn check_ending(&self, operation: &Operation) -> Outcome {
        let (Some(ending), Some(started)) = (operation.ending(), operation.started) else {
            bail!("it has not ended");
        };
        let posts = self.posts_of(operation);
        let value = match &ending.result {
            Ok(value) => value,
            Err(error) => {
                let weather = self.script.weather;
                let is_explained = match (error.kind(), operation.kind) {
                    (ErrorKind::WouldBlock, _) => operation.is_detached && posts.is_empty(),
                    (ErrorKind::TimedOut, Kind::Transfer(_)) if !ending.was_disrupted => {
                        ending.at - started >= weather.time_limit()
                    }
                    (_, Kind::Shutdown) => weather.is_impatient() || self.has_had_errors(),
                    (ErrorKind::InvalidInput | ErrorKind::MessageTooLarge, _) => false,
                    // An end's own close waits for its transfers, up to the time limit.
                    (ErrorKind::ConnectionLost, Kind::Transfer(_)) => {
                        self.is_ending(1 - operation.side) || self.has_had_errors()
                    }
                    // A message that is cut off loses the connection, whatever the provider's code.
                    (ErrorKind::Other, Kind::Recv | Kind::RecvInto(_)) => {
                        let injector = &self.parties[operation.side].injector;
                        injector.journal(|journal| journal.refused_receives > 0)
                    }
                    _ => ending.was_disrupted || posts.iter().any(has_failed),
                };
                ensure!(is_explained, "nothing explains this");
                return Ok(());
            }
        };
        match (operation.kind, value) {
            (Kind::Transfer(_), _) if operation.is_detached => {}
            (Kind::Transfer(verb), _) => {
                ensure!(
                    posts.len() == operation.labels.len(),
                    "it was posted as {posts:x?}"
                );
                let is_over = |post: &Transmit| {
                    post.has_succeeded && !post.is_outstanding && !has_failed(post)
                };
                let is_copied =
                    |post: &Transmit| post.is_injected && post.fault != Some(Fault::Refused);
                ensure!(
                    posts.iter().all(|post| is_over(post) || is_copied(post)),
                    "that is not true of {posts:x?}"
                );
                self.check_memory(operation, verb, &posts)?;
                if let Value::Bytes { bytes, .. } = value {
                    ensure!(
                        *bytes == payload(operation.labels[0], verb.len()),
                        "it read something else"
                    );
                }
            }
            (Kind::Recv | Kind::RecvInto(_), Value::Nothing) => {
                ensure!(
                    operation.is_cancelled || ending.was_disrupted,
                    "the stream has not ended"
                );
            }
            (Kind::Recv | Kind::RecvInto(_), Value::Bytes { tag, bytes }) => {
                let label = operation.message().context("the message is too short")?;
                let send = self.send_of(label).context("nobody sent that")?;
                let is_whole = matches!(send.kind, Kind::Transfer(Verb::Send { tag: sent, len })
                    if sent == *tag && *bytes == payload(label, len));
                ensure!(
                    is_whole,
                    "{} bytes with tag {tag:?} are not those of {send}",
                    bytes.len()
                );
                ensure!(operation.accepts(send), "it took the message of {send}");
            }
            (Kind::Peek(wanted), &Value::Size(size)) => {
                let is_it = |send: &Operation| {
                    let is_alike = matches!(send.kind, Kind::Transfer(Verb::Send { tag, len })
                        if (tag, len) == (Some(wanted), size));
                    is_alike && send.side != operation.side && send.started.is_some()
                };
                ensure!(
                    self.operations.iter().any(is_it),
                    "nobody sent {size} bytes"
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks the whole of a script, once both domains have stopped.
    pub(super) fn judge(&self) -> Outcome {
        for side in [0, 1] {
            let breaches =
                (self.parties[side].injector).journal(|journal| journal.breaches.clone());
            ensure!(breaches.is_empty(), "on end {side}, {breaches:?}");
            self.check_order_of_posts(side)?;
        }
        for operation in &self.operations {
            if let Kind::Transfer(verb) = operation.kind {
                (self.check_transfer(operation, verb)).with_context(|| operation.to_string())?;
            }
        }
        self.check_order_of_messages()
    }

    fn check_transfer(&self, transfer: &Operation, verb: Verb) -> Outcome {
        let posts = self.posts_of(transfer);
        ensure!(
            transfer.started.is_some() || posts.is_empty(),
            "it was never started, yet posted"
        );
        let labels: Vec<_> = posts.iter().filter_map(|post| post.label).collect();
        ensure!(
            transfer.labels.starts_with(&labels),
            "it was posted as {labels:x?}"
        );
        self.check_memory(transfer, verb, &posts)?;
        let has_leaked = transfer.buffers.iter().all(|buffer| !buffer.is_released());
        ensure!(
            has_leaked || !self.must_leak(transfer),
            "a peer could still touch its buffer"
        );

        let Some(close) = self
            .first_shutdown(transfer.side)
            .filter(|close| close.has_succeeded())
        else {
            return Ok(());
        };
        let is_whole = labels == transfer.labels;
        match &transfer.state {
            // Nobody else is left to tell of a failure.
            State::Ended(Ending { result: Ok(_), .. }) => {
                ensure!(
                    is_whole && !posts.iter().any(has_failed),
                    "{close} says nothing of {posts:x?}"
                );
            }
            State::Dropped(at) => {
                let took = transfer
                    .started
                    .map_or(Duration::ZERO, |started| *at - started);
                // Its future may have been dropped with the news of a failure.
                let may_have_failed = posts
                    .iter()
                    .any(|post| has_failed(post) || !post.has_succeeded)
                    || took >= self.script.weather.time_limit();
                ensure!(
                    is_whole || labels.is_empty() || may_have_failed,
                    "only {labels:x?} went"
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// What succeeded has had its effect on the target, once, and what was not posted has had none.
    fn check_memory(&self, transfer: &Operation, verb: Verb, posts: &[Transmit]) -> Outcome {
        for (&label, &offset) in transfer.labels.iter().zip(&transfer.offsets) {
            let post = posts
                .iter()
                .find(|post| post.label == Some(label) && post.is_posted);
            let mut expected = payload(label, verb.len());
            match (verb, post) {
                (_, Some(post)) if !post.has_succeeded => continue,
                (Verb::Write { .. }, None) => expected.fill(0),
                (Verb::FetchAdd, Some(_)) => {
                    let before: u64 = bytemuck::pod_read_unaligned(&expected);
                    expected = (before + 1).to_ne_bytes().into();
                }
                _ => {}
            }
            let mut found = vec![0; verb.len()];
            (self.parties[1 - transfer.side].region).copy_to(offset, &mut found)?;
            ensure!(found == expected, "the target has other bytes at {label:x}");
        }
        Ok(())
    }

    pub(super) fn send_of(&self, label: u64) -> Option<&Operation> {
        let send = self.operations.get(usize::try_from(label ^ MESSAGE).ok()?);
        send.filter(|send| send.labels == [label])
    }

    fn first_shutdown(&self, side: Side) -> Option<&Operation> {
        (self.operations.iter())
            .find(|close| close.side == side && matches!(close.kind, Kind::Shutdown))
    }

    fn has_had_errors(&self) -> bool {
        self.parties.iter().any(|party| {
            (party.injector).journal(|journal| {
                journal.refused_receives > 0
                    || !journal.cut_off.is_empty()
                    || journal.transmits.iter().any(has_failed)
            })
        })
    }
}

fn has_failed(post: &Transmit) -> bool {
    post.fault.is_some_and(Fault::is_error)
}
