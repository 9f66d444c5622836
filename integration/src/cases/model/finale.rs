//! The end of every script, in which each future must end and each message arrive.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::bail;
use fabric_async::Capabilities;
use fabric_test_faults::Fault;

use super::operation::{Kind, Operation};
use super::play::Play;
use super::script::{Close, Side, Step, TAGS, Verb};
use crate::harness::Outcome;

/// How long a stage may go without progress: a hundred times the short time limit, and far from the long one.
const PATIENCE: Duration = Duration::from_secs(10);
/// Some conditions wake nobody. Looking at them polls no future.
const LOOK: Duration = Duration::from_millis(1);
/// The receives that are kept posted for each tag.
const DEPTH: usize = 4;

impl Play<'_> {
    /// Counts the faults that were injected.
    pub(super) fn finish(mut self) -> anyhow::Result<usize> {
        self.poll_unstarted_and(|_| false)?;
        self.wait_for("a future did not end", |play, operation| {
            operation.is_live() && play.must_end(operation)
        })?;

        self.step(Step::Relent(0))?;
        self.step(Step::Relent(1))?;
        self.poll_unstarted_and(|operation| std::mem::take(&mut operation.is_forgotten))?;
        self.wait_for("a forgotten future did not end", |play, operation| {
            operation.is_pending() && play.must_end(operation)
        })?;
        self.wait_for(
            "an open end kept a buffer that was free",
            |play, operation| {
                matches!(operation.kind, Kind::Transfer(_))
                    && !operation.is_released()
                    && !play.is_disrupted()
                    && !play.is_silenced(operation)
            },
        )?;
        let received = |play: &Self| {
            play.messages()
                .map(|(label, _)| label)
                .collect::<HashSet<_>>()
        };
        self.wait("a message was lost", |play| {
            let received = received(play);
            let unseen =
                |send: &&Operation| !send.labels.iter().any(|label| received.contains(label));
            play.operations
                .iter()
                .filter(unseen)
                .find(|send| play.is_owed(send))
        })?;

        for side in [0, 1] {
            self.step(Step::Close(side, Close::Shutdown))?;
            self.wait_for("a close did not end all", |play, operation| {
                operation.is_pending() && operation.side == side && play.parties[side].end.is_some()
            })?;
        }
        self.step(Step::Close(0, Close::StopDomain))?;
        self.step(Step::Close(1, Close::StopDomain))?;
        self.wait_for("a stop did not end all", |_, operation| {
            operation.is_pending()
        })?;
        self.wait_for("a buffer was never released", |play, operation| {
            !operation.is_released() && !play.must_leak(operation)
        })?;
        self.judge()?;

        Ok((self.parties.iter().map(|party| {
            party.injector.journal(|journal| {
                let faults = journal
                    .transmits
                    .iter()
                    .filter_map(|transmit| transmit.fault);
                journal.refusals + journal.delays + faults.count()
            })
        }))
        .sum())
    }

    fn poll_unstarted_and(&mut self, revive: fn(&mut Operation) -> bool) -> Outcome {
        for id in 0..self.operations.len() {
            let operation = &mut self.operations[id];
            if revive(operation) || operation.is_live() && operation.started.is_none() {
                self.poll(id)?;
            }
        }
        Ok(())
    }

    fn wait_for(
        &mut self,
        failure: &str,
        is_awaited: impl Fn(&Self, &Operation) -> bool,
    ) -> Outcome {
        self.wait(failure, |play| {
            (play.operations.iter()).find(|operation| is_awaited(play, operation))
        })
    }

    /// Receives and polls until `awaited` finds no more operations.
    fn wait(&mut self, failure: &str, awaited: impl Fn(&Self) -> Option<&Operation>) -> Outcome {
        let (mut progress, mut deadline) = (self.progress(), Instant::now() + PATIENCE);
        while let Some(operation) = awaited(self) {
            if std::mem::replace(&mut progress, self.progress()) != progress {
                deadline = Instant::now() + PATIENCE;
            } else if Instant::now() > deadline {
                bail!(
                    "{failure}: {operation}, posted as {:x?}",
                    self.posts_of(operation)
                );
            }
            let mut has_received = false;
            for side in [0, 1] {
                has_received |= self.keep_receiving(side)?;
            }
            self.poll_woken(if has_received { Duration::ZERO } else { LOOK })?;
        }
        Ok(())
    }

    /// Counts the posts and the messages, of which a script has only so many.
    fn progress(&self) -> usize {
        let injectors = self.parties.iter().map(|party| &party.injector);
        let posts = injectors.map(|injector| injector.journal(|journal| journal.transmits.len()));
        posts.sum::<usize>() + self.messages().count()
    }

    /// Says whether it made a receive.
    fn keep_receiving(&mut self, side: Side) -> anyhow::Result<bool> {
        let tags = if self.row.has(Capabilities::TAGGED) {
            TAGS
        } else {
            0
        };
        let before = self.operations.len();
        for tag in (0..tags).map(Some).chain([None]) {
            let is_alike = |other: &&Operation| other.side == side && other.receives() == Some(tag);
            let alike = || self.operations.iter().filter(is_alike);
            // A refusal fails one receive. More than that is the end of the stream.
            let refusals =
                (self.parties[side].injector).journal(|journal| journal.refused_receives);
            let empty = alike().filter(|other| {
                !other.is_cancelled && other.ending().is_some() && other.message().is_none()
            });
            let live = alike().filter(|other| other.is_live()).count();
            if !self.parties[side].is_closing && empty.count() <= refusals + DEPTH {
                (live..DEPTH).try_for_each(|_| self.step(Step::Receive(side, tag)))?;
            }
        }
        Ok(self.operations.len() > before)
    }

    /// Whether it has to end though nothing more is sent or closed.
    fn must_end(&self, operation: &Operation) -> bool {
        // A receive may have matched a message whose sender is gone, and a peek may be behind it.
        match operation.kind {
            Kind::Recv | Kind::RecvInto(_) => operation.is_cancelled && !self.is_disrupted(),
            Kind::Peek(_) => !self.is_disrupted(),
            Kind::Transfer(_) | Kind::Shutdown | Kind::StopDomain => true,
        }
    }

    /// Whether the provider may keep its buffers until its endpoint closes.
    fn is_silenced(&self, operation: &Operation) -> bool {
        self.posts_of(operation).iter().any(|post| {
            post.is_outstanding && matches!(post.fault, Some(Fault::Withheld | Fault::Missing))
        })
    }

    /// sockets keeps messages after their sender's close, but drops them, and says so, if the link fails.
    fn has_given_up_messages(&self, side: Side) -> bool {
        let has_failed = |receive: &Operation| {
            let is_own = receive.side == side && receive.receives().is_some();
            is_own && receive.ending().is_some() && !receive.has_succeeded()
        };
        self.row.provider == "sockets" && self.operations.iter().any(has_failed)
    }

    /// Whether this is a send whose message must arrive.
    fn is_owed(&self, send: &Operation) -> bool {
        let Kind::Transfer(Verb::Send { .. }) = send.kind else {
            return false;
        };
        let receiver = 1 - send.side;
        let injector = &self.parties[receiver].injector;
        let has_closed_well = |close: &Operation| {
            close.side == send.side && matches!(close.kind, Kind::Shutdown) && close.has_succeeded()
        };
        let is_owed = match self.is_disrupted() {
            false => self.posts_of(send).iter().any(|post| post.is_posted),
            true => {
                send.has_succeeded()
                    && !self.is_ending(receiver)
                    && !self.has_given_up_messages(receiver)
                    && self.operations.iter().any(has_closed_well)
            }
        };
        is_owed && !injector.journal(|journal| journal.cut_off.contains(&send.labels[0]))
    }
}
