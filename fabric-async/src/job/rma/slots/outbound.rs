//! The end that writes.

use std::sync::Arc;

use super::Terms;
use super::flow::{self, Sending, Shape};
use crate::device::DeviceRegion;
use crate::job::Group;
use crate::job::rma::lend::Outgoing;
use crate::job::rma::pairing::{Offer, Pairing, unless};
use crate::job::rma::rail::Rail;
use crate::{Immediate, Peer, RemoteRegion, Result};

pub(crate) struct Outbound {
    pairing: Pairing,
    buffers: Outgoing,
    shape: Shape,
    paths: Vec<Path>,
    credits: Arc<Immediate>,
    credits_taken: u64,
    turn: Sending,
    /// The receiver's [`Terms::pair`].
    pub(crate) peers_pair: Option<u64>,
}

/// The receiver's slots, on one rail.
struct Path {
    peer: Peer,
    slots: RemoteRegion,
    first_immediate: u64,
}

impl Outbound {
    pub(crate) async fn open(
        group: &Group,
        rank: usize,
        rails: &[Arc<Rail>],
        terms: Terms,
        buffers: Outgoing,
    ) -> Result<Self> {
        let bell = rails[0].doorbell().await?;
        let rma_addresses = rails
            .iter()
            .map(|rail| rail.rma_address(bell.word.remote(), &bell.rung));
        let offer = Offer {
            terms: terms.encode(),
            rma_addresses: rma_addresses.collect(),
        };
        let calling = Pairing::call(group, rank, terms.subject, offer, bell.clone());
        let (mut pairing, offer) = calling.await?;
        let peers_pair = terms.agree(&offer, rank)?;
        let paths =
            rails
                .iter()
                .zip(offer.rma_addresses(rails.len())?)
                .map(|(rail, rma_address)| {
                    Ok(Path {
                        peer: rail.reach(rma_address)?,
                        slots: rma_address
                            .region
                            .slice(..terms.shape.offset(terms.shape.slots))?,
                        first_immediate: rma_address.immediate.into(),
                    })
                });
        let paths: Vec<_> = paths.collect::<Result<_>>()?;
        pairing.report_signals(paths.iter().map(|path| &path.peer))?;
        Ok(Self {
            paths,
            pairing,
            buffers,
            shape: terms.shape,
            credits: bell.rung,
            credits_taken: 0,
            turn: Sending::new(&terms.shape),
            peers_pair,
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.pairing.rank()
    }

    /// See [`Sending::is_in_step`].
    #[inline]
    pub(crate) fn is_in_step(&self, opposite_released: u64) -> bool {
        self.turn.is_in_step(opposite_released)
    }

    /// Whether [`await_buffer`](Self::await_buffer) would end at once, which costs less to ask.
    #[inline]
    pub(crate) fn has_buffer(&self) -> bool {
        self.buffers.is_idle(self.next_buffer())
    }

    /// Waits until the receiver has released the next message's slot.
    #[inline]
    pub(crate) async fn await_credit(&mut self) -> Result<()> {
        if !self.turn.has_credit() {
            if !self.credits.try_wait(1) {
                // The credit for a write that has failed never comes.
                let credit = unless(self.credits.wait(1), || self.buffers.failed());
                self.pairing
                    .expect(self.credits_taken, async { credit.await? })
                    .await?;
            }
            self.credits_taken += 1;
            self.turn.add_credit(&self.shape);
        }
        Ok(())
    }

    /// Waits until the next message's buffer is free.
    #[inline]
    pub(crate) async fn await_buffer(&mut self) -> Result<()> {
        self.settle(self.next_buffer()).await
    }

    /// Waits until all buffers are free.
    pub(crate) async fn flush(&mut self) -> Result<()> {
        for buffer in 0..self.buffers.buffers() {
            self.settle(buffer).await?;
        }
        Ok(())
    }

    /// Tells the receiver that no more is to come.
    pub(crate) async fn close(&mut self) -> Result<()> {
        self.flush().await?;
        self.pairing.say_goodbye(self.turn.sent()).await
    }

    /// The next message's buffer, with its header.
    #[inline]
    pub(crate) fn buffer(&mut self) -> Result<&mut [u8]> {
        self.buffers.lend(self.next_buffer())
    }

    pub(crate) fn device_buffer(&self) -> Result<DeviceRegion> {
        self.buffers.on_device(self.next_buffer())
    }

    /// Starts to write the next message. The caller must have a credit for it, or be in step.
    #[inline]
    pub(crate) fn write(&mut self, len: usize) -> Result<()> {
        self.pairing.check()?;
        let (buffer, slot) = (self.next_buffer(), self.shape.slot_of(self.turn.sent()));
        for (rail, path) in self.paths[..self.shape.stripes(len)].iter().enumerate() {
            let to = path.slots.slice(self.shape.offset(slot)..)?;
            let immediate = path.first_immediate + slot as u64;
            (self.buffers).write((buffer, len), (rail, &path.peer), (to, immediate))?;
        }
        self.turn.advance();
        self.pairing.count_signal();
        Ok(())
    }

    #[inline]
    fn next_buffer(&self) -> usize {
        flow::place_of(self.turn.sent(), self.buffers.buffers())
    }

    #[inline]
    async fn settle(&mut self, buffer: usize) -> Result<()> {
        if self.buffers.is_idle(buffer) {
            return Ok(());
        }
        self.pairing.finish(self.buffers.settle(buffer)).await
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.pairing.end_after(self.buffers.retire());
    }
}
