//! Halos, rings and epochs: two ranks that write into each other's memory.

pub(super) mod epoch;
pub(super) mod halo;
mod lend;
pub(super) mod pairing;
pub(super) mod rail;
pub(super) mod ring;
mod slots;
