//! An exchange whose rounds run on the library's runtime, so that they go on between a rank's calls.

use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::job::bootstrap::joining::{Exchange, GAVE_UP};
use crate::job::bootstrap::rank_info;
use crate::{Error, ErrorKind, Result};

/// The joining rank's end. The task keeps the time limit.
pub(super) struct Relay {
    rank_infos: UnboundedSender<Vec<u8>>,
    outcomes: UnboundedReceiver<Result<Vec<Vec<u8>>>>,
}

/// The task's end.
pub(super) struct Rounds {
    /// This rank's info for each round. It ends when the rank gives up.
    pub(super) rank_infos: UnboundedReceiver<Vec<u8>>,
    pub(super) outcomes: UnboundedSender<Result<Vec<Vec<u8>>>>,
}

pub(super) fn pair() -> (Relay, Rounds) {
    let (rank_info_sender, rank_infos) = mpsc::unbounded_channel();
    let (outcomes, outcome_receiver) = mpsc::unbounded_channel();
    let relay = Relay {
        rank_infos: rank_info_sender,
        outcomes: outcome_receiver,
    };
    (
        relay,
        Rounds {
            rank_infos,
            outcomes,
        },
    )
}

impl Rounds {
    /// This rank's info for the next round. If it has given up, that is the news, since a launcher would not tell the others.
    pub(super) async fn next_or_giving_up(&mut self) -> Vec<u8> {
        let gave_up = || rank_info::failure(&Error::new(ErrorKind::ConnectionLost, GAVE_UP));
        self.rank_infos.recv().await.unwrap_or_else(gave_up)
    }
}

impl Relay {
    /// Gives up any further rounds, and waits until the task has ended.
    pub(super) async fn close(mut self) {
        drop(self.rank_infos);
        while self.outcomes.recv().await.is_some() {}
    }
}

impl Exchange for Relay {
    async fn all_gather(&mut self, own: Vec<u8>, _: Duration) -> Result<Vec<Vec<u8>>> {
        // A task that has ended has left its reason.
        let _ = self.rank_infos.send(own);
        let over = || Err(Error::new(ErrorKind::Closed, "the exchange is over"));
        self.outcomes.recv().await.unwrap_or_else(over)
    }
}
