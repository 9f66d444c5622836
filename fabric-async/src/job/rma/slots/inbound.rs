//! The end whose memory is written.

use std::sync::Arc;

use super::Terms;
use crate::device::DeviceRegion;
use crate::job::Group;
use crate::job::rma::lend::{self, Home, Incoming};
use crate::job::rma::pairing::{Call, Offer, Pairing};
use crate::job::rma::rail::Rail;
use crate::{Peer, RemoteRegion, Result};

pub(crate) struct Inbound {
    pairing: Pairing,
    slots: Incoming,
    /// `None` if an opposite channel stands in for credits.
    creditor: Option<Creditor>,
    /// The sender's [`Terms::pair`].
    pub(crate) peers_pair: Option<u64>,
}

/// Where credits go: each is a write of nothing but an immediate value.
struct Creditor {
    peer: Peer,
    word: RemoteRegion,
    immediate: u64,
}

impl Inbound {
    pub(crate) async fn open(
        group: &Group,
        rank: usize,
        rails: &[Arc<Rail>],
        home: Home<'_>,
        terms: Terms,
    ) -> Result<Self> {
        loop {
            let call = Call::next(group, rank, terms.subject).await?;
            let (slots, creditor, peers_pair) =
                match prepare(call.offer(), rank, rails, home, terms).await {
                    Ok(prepared) => prepared,
                    Err(error) => return Err(call.refuse(error)),
                };
            let rma_addresses = rails.iter().enumerate().map(|(position, rail)| {
                let (region, immediate) = slots.rma_address(position);
                rail.rma_address(region, immediate)
            });
            let offer = Offer {
                terms: terms.encode(),
                rma_addresses: rma_addresses.collect(),
            };
            if let Some(mut pairing) = call.accept(offer, slots.keepsake()).await? {
                pairing.report_signals([&creditor.peer])?;
                for rail in rails {
                    pairing.receive_on(rail.endpoint().domain());
                }
                return Ok(Self {
                    pairing,
                    slots,
                    creditor: terms.pair.is_none().then_some(creditor),
                    peers_pair,
                });
            }
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.pairing.rank()
    }

    /// Gives up the message that is held, and says how many have been given up.
    #[inline]
    pub(crate) fn release(&mut self) -> Result<u64> {
        let released = self.slots.release();
        if let Some(creditor) = &self.creditor
            && self.slots.take_credit()
            // What a sender wrote before it went can still be taken.
            && self.pairing.check().is_ok()
        {
            creditor.send(&self.pairing)?;
            self.pairing.count_signal();
        }
        Ok(released)
    }

    /// Whether the next message could be taken at once, which costs less to try.
    #[inline]
    pub(crate) fn try_take(&mut self) -> bool {
        self.slots.try_take()
    }

    /// Waits for the next message, and holds it. The last one must have been released.
    #[inline]
    pub(crate) fn take(&mut self) -> impl Future<Output = Result<()>> {
        self.pairing.expect(self.slots.taken(), self.slots.take())
    }

    #[inline]
    pub(crate) fn held(&self) -> Option<&[u8]> {
        self.slots.held()
    }

    pub(crate) fn held_on_device(&self) -> Option<DeviceRegion> {
        self.slots.held_on_device()
    }

    /// Whether the sender has ended in good order, and all that it sent was taken.
    pub(crate) fn has_ended(&self) -> bool {
        self.pairing.has_ended_after(self.slots.taken())
    }
}

async fn prepare(
    offer: &Offer,
    rank: usize,
    rails: &[Arc<Rail>],
    home: Home<'_>,
    terms: Terms,
) -> Result<(Incoming, Creditor, Option<u64>)> {
    let peers_pair = terms.agree(offer, rank)?;
    let rma_addresses = offer.rma_addresses(rails.len())?;
    // Some providers take nothing from a peer that was not inserted.
    for (rail, rma_address) in rails.iter().zip(rma_addresses) {
        rail.reach(rma_address)?;
    }
    let creditor = Creditor {
        peer: rails[0].reach(&rma_addresses[0])?,
        word: rma_addresses[0].region,
        immediate: rma_addresses[0].immediate.into(),
    };
    Ok((
        Incoming::new(rails, home, terms.shape).await?,
        creditor,
        peers_pair,
    ))
}

impl Creditor {
    /// Sends one credit, whether or not the receiver is ever polled again. A failure must not keep
    /// the receiver from what has landed; a sender that still needs the credit notices that it is overdue.
    fn send(&self, pairing: &Pairing) -> Result<()> {
        if !lend::inject_signal(&self.peer, &[], self.word, self.immediate).unwrap_or(false) {
            let queued = lend::signal(&self.peer, b"", self.word, self.immediate).start();
            pairing.detach(async move { Ok(queued.await.map(drop)?) })?;
        }
        Ok(())
    }
}
