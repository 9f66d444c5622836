//! Which collective a rank has called. Its first messages say so, and the ranks must agree.

use std::fmt;

use bytes::BufMut;

use super::element::Element;
use super::reduction::{Number, Reduction};
use crate::Result;
use crate::job::wire::{self, Reader};

/// The longest header, which is that of a call with an [`Element`].
pub(super) const HEADER_LIMIT: usize = 16 + Element::LEN;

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
        element: Element,
    },
    /// A broadcast from a rank that does not exist. It is refused at once, and moves no data, but the
    /// ranks still compare it.
    BadBroadcast {
        root: usize,
    },
    AllGather {
        element: Element,
    },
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
            Self::Broadcast { .. } | Self::BadBroadcast { .. } => "broadcast",
            Self::AllGather { .. } => "all_gather",
            Self::AllReduce { .. } => "all_reduce",
        }
    }
}

impl Call {
    pub(super) fn put_header(self, message: &mut impl BufMut) {
        let (codes, root, element) = match self.kind {
            Kind::Barrier => ([0; 4], 0, None),
            Kind::Broadcast { root, element } => ([1, 0, 0, 0], root, Some(element)),
            Kind::AllGather { element } => ([2, 0, 0, 0], 0, Some(element)),
            Kind::AllReduce {
                reduction,
                class,
                width,
            } => ([3, reduction as u8, class, width], 0, None),
            Kind::BadBroadcast { root } => ([4, 0, 0, 0], root, None),
        };
        message.put_slice(&codes);
        message.put_u32_le(u32::try_from(root).unwrap_or(u32::MAX));
        message.put_u64_le(self.len as u64);
        if let Some(element) = element {
            message.put_slice(&element.encode());
        }
    }

    /// The length of this call's header, if `message` starts with it.
    pub(super) fn match_header(self, message: &[u8]) -> Option<usize> {
        let mut header = [0; HEADER_LIMIT];
        let mut room = &mut header[..];
        self.put_header(&mut room);
        let len = HEADER_LIMIT - room.len();
        message.starts_with(&header[..len]).then_some(len)
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let mut reader = Reader(message);
        let [code, reduction, class, width] = (reader.u32()? as u32).to_le_bytes();
        let (root, len) = (reader.u32()?, reader.u64()? as usize);
        let kind = match (code, Reduction::ALL.get(usize::from(reduction))) {
            (0, _) => Kind::Barrier,
            (1, _) => Kind::Broadcast {
                root,
                element: Element::decode(&mut reader)?,
            },
            (2, _) => Kind::AllGather {
                element: Element::decode(&mut reader)?,
            },
            (3, Some(&reduction)) if width > 0 => Kind::AllReduce {
                reduction,
                class,
                width,
            },
            (4, _) => Kind::BadBroadcast { root },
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
            Kind::Broadcast { root, element } => {
                write!(f, " of {len} bytes of {element} from rank {root}")
            }
            Kind::BadBroadcast { root } => write!(f, " from rank {root}, which does not exist"),
            Kind::AllGather { element } => write!(f, " of {len} bytes of {element}"),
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
