//! Notices that the fabric has lost a message of a collective or of [`Group::send`](crate::job::Group::send).
//!
//! A provider can drop what it has taken when a link breaks, and then connect again with no error. So a
//! rank that has sent something says so afterwards, in a frame that takes the same link. If that arrives
//! and the message does not, it is lost. Silence proves nothing, since a rank may be computing.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::Duration;

use super::mail::{Gap, Mail};
use crate::job::collective::Position;
use crate::{Domain, Error, ErrorKind};

/// The ticks in the time limit, for which a message must stay missing.
const TICKS: u32 = 4;
/// A loaded host can delay a message that is only overtaken.
const SHORTEST_TICK: Duration = Duration::from_millis(250);
/// Each reads a batch of completions, and together they empty a queue of the usual size.
const CATCH_UP_ROUNDS: usize = 64;

/// Something that its sender says it has sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Missing {
    Mail(Gap),
    Step(Position),
}

/// Runs until the group fails or is gone.
pub(crate) async fn detect(mail: Weak<Mail>, limit: Duration) {
    let mut ages = BTreeMap::new();
    loop {
        tokio::time::sleep(SHORTEST_TICK.max(limit / TICKS)).await;
        let Some(mail) = mail
            .upgrade()
            .filter(|mail| mail.shared.health.check().is_ok())
        else {
            return;
        };
        let (shared, collectives) = (&mail.shared, &mail.shared.collectives);
        if !ages.is_empty() {
            catch_up(shared.endpoint.domain());
        }
        mail.report_progress(collectives.position(), &shared.collective_receivers());

        let gaps = (mail.gaps().into_iter()).map(|(rank, gap)| (rank, Missing::Mail(gap)));
        let steps = (collectives.awaited().into_iter())
            .filter(|&(rank, step)| mail.has_sent(rank, step))
            .map(|(rank, step)| (rank, Missing::Step(step)));
        let aged = |missing| (missing, ages.get(&missing).map_or(0, |age| age + 1));
        ages = gaps.chain(steps).map(aged).collect();
        if let Some(((rank, _), _)) = ages.iter().find(|(_, age)| **age >= TICKS) {
            let cause = format!(
                "a message from rank {rank} to rank {} was lost; their link may have been broken, \
                 for example by a read or write with a wrong key",
                shared.rank
            );
            shared.fail(Error::new(ErrorKind::ConnectionLost, cause));
        }
    }
}

/// Makes progress in place of the domain's thread, which may be computing. What waits unread in its queues
/// is not lost.
pub(crate) fn catch_up(domain: &Domain) {
    let mut assist = domain.assist();
    (0..CATCH_UP_ROUNDS).for_each(|_| assist.turn());
}
