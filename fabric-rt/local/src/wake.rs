//! How a domain stops polling a link, and goes to sleep, without missing anything.
//!
//! A domain *parks* a quiet link by setting its [`Interest`] there. The peer that next has news for it takes
//! the interest away and sets a bit in the domain's [`Doorbell`], which is the one word that a busy domain
//! polls for all of its parked links. Only if the domain is asleep does the peer also write to the socket.
//!
//! At both steps each side stores, fences and then loads what the other stores, so one of them sees the other.
//! A peer clears nothing but the interest of its own link, so stopping it at any point delays no other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shared::Words;

/// News: a record has been written.
pub(crate) const RECORD: u64 = 1;
/// News: the reader has given room or credit back.
pub(crate) const ROOM: u64 = 2;

/// The word of a link, at this offset, in which one side says what news it wants to be told.
#[derive(Clone, Copy)]
pub(crate) struct Interest(pub(crate) usize);

/// A page that a domain shares with all of its peers.
pub(crate) struct Doorbell<M>(pub(crate) M);

pub(crate) const DOORBELL_LEN: usize = 4096;
/// Links whose numbers are equal modulo this share a bit.
pub(crate) const BITS: usize = 64;

const RUNG: usize = 0;
const ASLEEP: usize = 8;

impl Interest {
    /// The owner must then look once more for the `news`, which may have come just before.
    pub(crate) fn set(self, memory: &impl Words, news: u64) {
        memory.store(self.0, news, Relaxed);
        memory.fence();
    }

    pub(crate) fn clear(self, memory: &impl Words) {
        memory.store(self.0, 0, Relaxed);
    }

    /// For the owner of a parked link whose bit was rung.
    pub(crate) fn was_taken(self, memory: &impl Words) -> bool {
        memory.load(self.0, Relaxed) == 0
    }

    /// For the peer, after it has published `news`. Says whether it must now ring the doorbell.
    #[inline(always)]
    pub(crate) fn take(self, memory: &impl Words, news: u64) -> bool {
        memory.fence();
        memory.load(self.0, Relaxed) & news != 0 && memory.swap(self.0, 0, Relaxed) != 0
    }
}

impl<M: Words> Doorbell<M> {
    /// For a peer. Says whether it must also write to the socket.
    pub(crate) fn ring(&self, bit: u8) -> bool {
        self.0
            .fetch_or(RUNG, 1 << (usize::from(bit) % BITS), Release);
        self.0.fence();
        self.0.load(ASLEEP, Relaxed) != 0
    }

    #[inline(always)]
    pub(crate) fn is_rung(&self) -> bool {
        self.0.load(RUNG, Relaxed) != 0
    }

    /// The bits that were rung since the last call.
    #[inline(always)]
    pub(crate) fn take_rung(&self) -> u64 {
        match self.is_rung() {
            false => 0,
            true => self.0.swap(RUNG, 0, Acquire),
        }
    }

    /// Asks for writes to the sockets from now on. `false` means that a bit was rung before that.
    pub(crate) fn sleep(&self) -> bool {
        self.0.store(ASLEEP, 1, Relaxed);
        self.0.fence();
        self.0.load(RUNG, Relaxed) == 0
    }

    pub(crate) fn wake(&self) {
        self.0.store(ASLEEP, 0, Relaxed);
    }
}
