//! Fails the transfers of a [scope](crate::internal::CancelScope).

use std::num::NonZeroU64;

use super::Reactor;
use crate::base::error::Error;

impl Reactor {
    /// What is not yet posted never will be, whether or not anybody awaits it.
    #[cold]
    pub(crate) fn fail_transfers_of(&mut self, scope: NonZeroU64, error: &Error) {
        let unfinished = (self.transfers.iter())
            .filter(|(_, transfer)| transfer.plan.scope == Some(scope) && transfer.is_counted)
            .map(|(id, transfer)| (id, transfer.endpoint, transfer.lane));
        let unfinished = Vec::from_iter(unfinished);
        // None may be posted in the place of an earlier one.
        for &(id, ..) in &unfinished {
            self.give_up(id, error.clone());
        }
        for (_, endpoint, lane) in unfinished {
            self.pump(endpoint, lane);
        }
    }
}
