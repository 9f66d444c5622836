//! The model: what the library may say, given what the provider was given and what befell it.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fabric_async::ErrorKind;
use fabric_test_faults::{Fault, Transmit};

use super::operation::{Ending, Kind, Operation, State, Value};
use super::play::{MESSAGE, Play, payload};
use super::script::{Side, Verb};
use crate::harness::{Outcome, connectionless};

/// A message that takes longer than this to reach a connectionless pool may be overtaken.
const STRAGGLER_LIMIT: Duration = Duration::from_secs(1);

impl Operation {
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
                let is_meant = send.side != operation.side && operation.receives() == Some(*tag);
                ensure!(is_meant, "it took the message of {send}");
            }
            (Kind::Shutdown | Kind::StopDomain, _) => {}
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

    /// Transfers are posted in the order in which they started.
    fn check_order_of_posts(&self, side: Side) -> Outcome {
        let own = self
            .operations
            .iter()
            .filter(|operation| operation.side == side);
        let owners: HashMap<_, _> = own
            .flat_map(|operation| {
                operation
                    .labels
                    .iter()
                    .map(move |&label| (label, operation))
            })
            .collect();
        let posts = (self.parties[side].injector).journal(|journal| journal.transmits.clone());
        let posted = posts.iter().filter_map(|post| post.label).map(|label| {
            let owner = owners.get(&label);
            owner.with_context(|| format!("end {side} posted {label:x}, which nobody asked for"))
        });
        for pair in posted.collect::<anyhow::Result<Vec<_>>>()?.windows(2) {
            ensure!(
                pair[0].started <= pair[1].started,
                "{} overtook {}",
                pair[0],
                pair[1]
            );
        }
        Ok(())
    }

    /// Each message comes once. Those of one tag go to the receives in the order in which those were
    /// made or, from a pool, in which they ended.
    fn check_order_of_messages(&self) -> Outcome {
        let mut messages: Vec<_> = self.messages().collect();
        let place = |receive: &Operation| match receive.kind {
            Kind::Recv => receive.ending().map(|ending| ending.at),
            _ => receive.started,
        };
        messages.sort_by_key(|(_, receive)| place(receive));
        let (mut seen, mut latest) = (HashMap::new(), HashMap::new());
        for (label, receive) in messages {
            let send = self.send_of(label).context("nobody sent that")?;
            ensure!(seen.insert(label, receive).is_none(), "{send} came twice");
            let Some(before) = latest.insert((receive.side, receive.receives()), send) else {
                continue;
            };
            let took = place(receive)
                .zip(send.started)
                .map(|(end, start)| end.saturating_duration_since(start));
            let may_be_late = match receive.kind {
                Kind::Recv => connectionless(&self.row) && took >= Some(STRAGGLER_LIMIT),
                _ => self.may_pass_on(receive),
            };
            ensure!(
                before.started < send.started || may_be_late,
                "{send} came after {before}"
            );
        }
        Ok(())
    }

    /// Whether a receive like this lost its place after a younger one was posted, which then rightly
    /// keeps the later message.
    fn may_pass_on(&self, receive: &Operation) -> bool {
        let is_alike = |other: &&Operation| {
            (other.side, other.receives()) == (receive.side, receive.receives())
        };
        let alike: Vec<_> = self.operations.iter().filter(is_alike).collect();
        let is_overtaken = |(place, old): (usize, &&Operation)| {
            let State::Dropped(at) = old.state else {
                return false;
            };
            let is_kept =
                |young: &&Operation| young.started < Some(at) && young.message().is_some();
            alike[place + 1..].iter().any(is_kept)
        };
        let injector = &self.parties[receive.side].injector;
        alike.iter().enumerate().any(is_overtaken)
            || injector.journal(|journal| !journal.cut_off.is_empty())
    }

    fn send_of(&self, label: u64) -> Option<&Operation> {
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
                !journal.cut_off.is_empty() || journal.transmits.iter().any(has_failed)
            })
        })
    }
}

fn has_failed(post: &Transmit) -> bool {
    post.fault.is_some_and(Fault::is_error)
}
