//! What halos and rings have in common: slots in the receiver's memory that the sender writes in turn.

pub(crate) mod flow;
mod inbound;
mod outbound;

use std::sync::Arc;

use self::flow::Shape;
pub(crate) use self::inbound::Inbound;
pub(crate) use self::outbound::Outbound;
use super::pairing::{Offer, Subject};
use super::rail::Rail;
use crate::job::Group;
use crate::{Domain, Error, ErrorKind, Result};

/// What one end is opened with.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) subject: Subject,
    pub(crate) shape: Shape,
    pub(crate) element_size: usize,
    /// If an opposite channel stands in for credits: a number that this process gives to no other pair.
    pub(crate) pair: Option<u64>,
}

impl Terms {
    const NAMES: [&str; 4] = ["bytes in an element", "bytes in a slot", "slots", "domains"];

    fn encode(&self) -> Vec<u64> {
        let Shape {
            capacity,
            slots,
            rails,
            ..
        } = self.shape;
        let sizes = [self.element_size, capacity, slots, rails].map(|size| size as u64);
        [&sizes[..], &[self.pair.map_or(0, |pair| pair + 1)]].concat()
    }

    /// Refuses an offer that differs, and gives the peer's `pair`.
    fn agree(&self, offer: &Offer, rank: usize) -> Result<Option<u64>> {
        let [theirs @ .., pair] = offer.terms::<5>()?;
        let differs = |cause| Err(Error::new(ErrorKind::InvalidInput, cause));
        for (name, (theirs, ours)) in Self::NAMES
            .iter()
            .zip(theirs.into_iter().zip(self.encode()))
        {
            if theirs != ours {
                return differs(format!(
                    "rank {rank} has {theirs} {name}, and its peer {ours}"
                ));
            }
        }
        if self.pair.is_some() != (pair != 0) {
            return differs("only one of its ends has an opposite".to_owned());
        }
        Ok(pair.checked_sub(1))
    }
}

/// A rail on each domain.
pub(crate) async fn rails(group: &Group, domains: &[Domain]) -> Result<Vec<Arc<Rail>>> {
    let mut rails = Vec::new();
    for domain in domains {
        rails.push(Rail::on(group, domain).await?);
        if domain.provider().immediate_size() < size_of::<u32>() {
            let cause =
                "the provider has too little immediate data; local, tcp and verbs have enough";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
    }
    Ok(rails)
}
