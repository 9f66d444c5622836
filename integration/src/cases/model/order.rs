//! The model's rules of order.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::operation::{Kind, Operation, State};
use super::play::Play;
use super::script::Side;
use crate::harness::{Outcome, connectionless};

/// A message that takes longer than this to reach a connectionless pool may be overtaken.
const STRAGGLER_LIMIT: Duration = Duration::from_secs(1);

impl Play<'_> {
    /// Transfers are posted in the order in which they started.
    pub(super) fn check_order_of_posts(&self, side: Side) -> Outcome {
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
    pub(super) fn check_order_of_messages(&self) -> Outcome {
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
            let Some((before, taker)) = latest.insert((receive.side, send.tag()), (send, receive))
            else {
                continue;
            };
            let took = place(receive)
                .zip(send.started)
                .map(|(end, start)| end.saturating_duration_since(start));
            let may_be_late = match receive.kind {
                Kind::Recv => connectionless(&self.row) && took >= Some(STRAGGLER_LIMIT),
                _ => self.may_pass_on(send, taker),
            };
            ensure!(
                before.started < send.started || may_be_late,
                "{send} came after {before}"
            );
        }
        Ok(())
    }

    /// Whether a receive for this send lost its place after `younger` was made, which then rightly keeps
    /// a later message.
    fn may_pass_on(&self, send: &Operation, younger: &Operation) -> bool {
        let had_it = |old: &Operation| {
            old.accepts(send)
                && matches!(old.state, State::Dropped(at) if younger.started < Some(at))
        };
        let injector = &self.parties[younger.side].injector;
        self.operations.iter().any(had_it)
            || injector.journal(|journal| !journal.cut_off.is_empty())
    }
}
