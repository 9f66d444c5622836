//! What keeps the faults of single providers from the rest of the library.

pub(crate) mod interpose;
pub(crate) mod layout;
pub(crate) mod rxm;
pub(crate) mod shm;
pub(crate) mod tcp;
