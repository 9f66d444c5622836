//! Which collective a rank has called. Its first messages say so, and the ranks must agree.

use std::fmt;

use super::reduction::{Number, Reduction};
use crate::Result;
use crate::job::wire::{self, Reader};

pub(super) const HEADER_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) kind: Kind,
    /// The bytes that each rank passes in.
    pub(super) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Barrier,
    Broadcast {
        root: usize,
    },
    AllGather,
    AllReduce {
        reduction: Reduction,
        class: u8,
        width: u8,
    },
}

impl Kind {
    pub(super) fn all_reduce<T: Number>(reduction: Reduction) -> Self {
        Self::AllReduce {
            reduction,
            class: T::CLASS,
            width: size_of::<T>() as u8,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast { .. } => "broadcast",
            Self::AllGather => "all_gather",
            Self::AllReduce { .. } => "all_reduce",
        }
    }
}

impl Call {
    pub(super) fn header(self) -> [u8; HEADER_LEN] {
        let (codes, root) = match self.kind {
            Kind::Barrier => ([0; 4], 0),
            Kind::Broadcast { root } => ([1, 0, 0, 0], root as u32),
            Kind::AllGather => ([2, 0, 0, 0], 0),
            Kind::AllReduce {
                reduction,
                class,
                width,
            } => ([3, reduction as u8, class, width], 0),
        };
        let mut header = [0; HEADER_LEN];
        header[..4].copy_from_slice(&codes);
        header[4..8].copy_from_slice(&root.to_le_bytes());
        header[8..].copy_from_slice(&(self.len as u64).to_le_bytes());
        header
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = Reader(message);
        let [code, reduction, class, width] = (reader.u32()? as u32).to_le_bytes();
        let (root, len) = (reader.u32()?, reader.u64()? as usize);
        let kind = match (code, Reduction::ALL.get(usize::from(reduction))) {
            (0, _) => Kind::Barrier,
            (1, _) => Kind::Broadcast { root },
            (2, _) => Kind::AllGather,
            (3, Some(&reduction)) if width > 0 => Kind::AllReduce {
                reduction,
                class,
                width,
            },
            _ => return Err(wire::malformed("its message is of no collective")),
        };
        Ok(Self { kind, len })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len;
        f.write_str(self.kind.name())?;
        match self.kind {
            Kind::Barrier => Ok(()),
            Kind::Broadcast { root } => write!(f, " of {len} bytes from rank {root}"),
            Kind::AllGather => write!(f, " of {len} bytes"),
            Kind::AllReduce {
                reduction,
                class,
                width,
            } => {
                let (class, width) = (char::from(class).escape_default(), usize::from(width));
                write!(
                    f,
                    " of [{class}{}; {}] by {reduction:?}",
                    8 * width,
                    len / width
                )
            }
        }
    }
}
