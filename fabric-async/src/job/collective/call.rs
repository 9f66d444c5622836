//! Which collective a rank has called. Its first messages say so, and the ranks must agree.

use std::fmt;

use super::element::Element;
use super::reduction::Reduction;
use crate::Result;
use crate::job::wire::{self, Reader};

pub(super) const HEADER_LEN: usize = 16 + Element::LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::job) struct Call {
    pub(super) kind: Kind,
    /// Its position in [`Reduction::ALL`], or anything else for the user's own.
    pub(super) reduction: u8,
    /// A call that is refused moves no data, but the ranks still compare it.
    pub(super) refusal: Refusal,
    /// The root, or a digest of the shares.
    pub(super) root: u32,
    /// The elements of a reduction, or else the bytes that each rank passes in. It is 0 where ranks may differ.
    pub(super) len: usize,
    pub(super) element: Element,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    None,
    Root,
    Arguments,
}

macro_rules! kinds {
    ($($Kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Kind {
            $($Kind,)*
        }

        /// In the order of their codes on the wire.
        const KINDS: &[(Kind, &str)] = &[$((Kind::$Kind, $name),)*];
    };
}

kinds! {
    Barrier "barrier",
    Broadcast "broadcast",
    AllGather "all_gather",
    AllReduce "all_reduce",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Gather "gather",
    AllToAll "all_to_all",
    Scatter "scatter",
    UnevenGather "gather_uneven",
    UnevenAllGather "all_gather_uneven",
    UnevenAllToAll "all_to_all_uneven",
    Split "split",
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        KINDS[self as usize].1
    }
}

impl Call {
    pub(super) fn new<T>(kind: Kind, len: usize) -> Self {
        Self {
            kind,
            reduction: 0,
            refusal: Refusal::None,
            root: 0,
            len,
            element: Element::of::<T>(),
        }
    }

    pub(super) fn with_root(self, root: usize) -> Self {
        Self {
            root: u32::try_from(root).unwrap_or(u32::MAX),
            ..self
        }
    }

    pub(super) fn header(self) -> [u8; HEADER_LEN] {
        let mut header = [0; HEADER_LEN];
        header[..3].copy_from_slice(&[self.kind as u8, self.reduction, self.refusal as u8]);
        header[4..8].copy_from_slice(&self.root.to_le_bytes());
        header[8..16].copy_from_slice(&(self.len as u64).to_le_bytes());
        header[16..].copy_from_slice(&self.element.encode());
        header
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = Reader(message);
        let [kind, reduction, refusal, _] = (reader.u32()? as u32).to_le_bytes();
        let refusal = [Refusal::None, Refusal::Root, Refusal::Arguments]
            .get(usize::from(refusal))
            .copied();
        let known = KINDS.get(usize::from(kind)).zip(refusal);
        let (&(kind, _), refusal) =
            known.ok_or_else(|| wire::malformed("its message is of no collective"))?;
        let (root, len) = (reader.u32()? as u32, reader.u64()? as usize);
        Ok(Self {
            kind,
            reduction,
            refusal,
            root,
            len,
            element: Element::decode(&mut reader)?,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Kind::*;
        let Self {
            kind,
            root,
            len,
            element,
            ..
        } = *self;
        f.write_str(kind.name())?;
        let root_is = match kind {
            Broadcast | Scatter => "from",
            _ => "to",
        };
        match (self.refusal, kind) {
            (Refusal::Root, _) => return write!(f, " {root_is} rank {root}, which does not exist"),
            (Refusal::Arguments, _) => return f.write_str(" with invalid arguments"),
            (_, Barrier | Split) => {}
            (_, Broadcast | AllGather | Gather | AllToAll) => {
                write!(f, " of {len} bytes of {element}")?
            }
            (_, Scatter | UnevenGather | UnevenAllGather | UnevenAllToAll) => {
                write!(f, " of {element}")?
            }
            (_, AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan) => {
                match Reduction::ALL.get(usize::from(self.reduction)) {
                    Some(reduction) => write!(f, " of [{element}; {len}] by {reduction:?}")?,
                    None => write!(f, " of [{element}; {len}] by a function")?,
                }
            }
        }
        match kind {
            Broadcast | Reduce | Gather | Scatter | UnevenGather => {
                write!(f, " {root_is} rank {root}")
            }
            ReduceScatter => write!(f, " into shares with the digest {root:08x}"),
            _ => Ok(()),
        }
    }
}
