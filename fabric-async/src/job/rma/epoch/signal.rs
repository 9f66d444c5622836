//! The ways in which a ready or a close travels.
//!
//! Each end has a number, which is an immediate value of its domain and so unique there. It gives the
//! end's tag. Mixed with the pairing's session it is the end's *mailbox*, which each message names. No
//! outsider can guess that, and no later end has the same.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::{Close, Ready};
use crate::job::Group;
use crate::job::rma::lend;
use crate::job::rma::pairing::RmaAddress;
use crate::job::rma::rail::Rail;
use crate::job::tags::Protocol;
use crate::{
    AtomicOp, CompletionLevel, Error, ErrorKind, Filter, Immediate, Peer, PostedReceive, Region,
    RemoteRegion, Result, Transfer,
};

/// A message has its receiver's mailbox, and a count of puts.
const MESSAGE_LEN: usize = 2 * size_of::<u64>();

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Means {
    Plain,
    Tagged,
    Atomic,
    Immediate,
}

/// The end that signals, and on an origin also puts.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) peer: Peer,
    pub(super) region: RemoteRegion,
    pub(super) number: u32,
    tag: u64,
    mailbox: u64,
}

/// The end that is signalled.
pub(super) struct Listener {
    rail: Arc<Rail>,
    pub(super) immediate: Arc<Immediate>,
    tag: u64,
    mailbox: u64,
    posted: Option<PostedReceive<Vec<u8>>>,
    /// The buffer of the last tagged message.
    spare: Vec<u8>,
}

/// A transfer that has started. It is kept until it is over, since dropping it could withdraw it.
pub(super) enum Started {
    Signal(Transfer<Vec<u8>>),
    Prepared(Transfer<Region>),
    Other(Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>),
    Over(Result<()>),
}

impl From<Ready> for Means {
    fn from(ready: Ready) -> Self {
        match ready {
            Ready::Am => Self::Plain,
            Ready::Tag => Self::Tagged,
            Ready::Atomic => Self::Atomic,
        }
    }
}

impl From<Close> for Means {
    fn from(close: Close) -> Self {
        match close {
            Close::Am => Self::Plain,
            Close::Tag => Self::Tagged,
            Close::CqData => Self::Immediate,
        }
    }
}

impl Caller {
    pub(super) fn new(
        group: &Group,
        session: u64,
        rail: &Rail,
        rma_address: &RmaAddress,
    ) -> Result<Self> {
        Ok(Self {
            peer: rail.reach(rma_address)?,
            region: rma_address.region,
            number: rma_address.immediate,
            tag: tag(group, rma_address.immediate.into()),
            mailbox: session ^ u64::from(rma_address.immediate),
        })
    }

    /// Only messages carry `count`, or can be fenced.
    #[inline]
    pub(super) fn signal(&self, means: Means, count: u64, is_fenced: bool) -> Started {
        let send = || {
            let message = [self.mailbox, count].map(u64::to_le_bytes).concat();
            match self.peer.send(message) {
                // A fence holds earlier transfers only to its own level.
                send if is_fenced => send.fence().completion(CompletionLevel::Delivered),
                send => send,
            }
        };
        let transfer = match means {
            Means::Plain => send(),
            Means::Tagged => send().tag(self.tag),
            Means::Immediate if self.inject_immediate() => return Started::Over(Ok(())),
            Means::Immediate => {
                lend::signal(&self.peer, Vec::new(), self.region, self.number.into())
            }
            Means::Atomic => return self.add_one(),
        };
        Started::Signal(transfer.start())
    }

    /// A failure is left for the long way to meet.
    #[inline]
    fn inject_immediate(&self) -> bool {
        lend::inject_signal(&self.peer, &[], self.region, self.number.into()).unwrap_or(false)
    }

    fn add_one(&self) -> Started {
        let word = self.peer.atomic::<u64>(self.region);
        let mut add = Box::pin(async move { word.apply(AtomicOp::Sum, 1).await });
        // The first poll posts it.
        match add.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => Started::Over(result),
            Poll::Pending => Started::Other(add),
        }
    }
}

impl Listener {
    pub(super) fn new(
        group: &Group,
        session: u64,
        rail: &Arc<Rail>,
        immediate: Arc<Immediate>,
    ) -> Self {
        let mailbox = session ^ immediate.value();
        rail.mailboxes.open(mailbox);
        Self {
            mailbox,
            rail: Arc::clone(rail),
            tag: tag(group, immediate.value()),
            immediate,
            posted: None,
            spare: Vec::new(),
        }
    }

    /// Posts the receive for the next signal, if that takes one and it is not yet posted.
    #[inline]
    pub(super) fn expect(&mut self, means: Means) {
        if means == Means::Tagged && self.posted.is_none() {
            let mut buffer = std::mem::take(&mut self.spare);
            buffer.clear();
            buffer.reserve_exact(MESSAGE_LEN);
            let filter = Filter::tag(self.tag);
            self.posted = Some(self.rail.endpoint().recv_matching(buffer, filter));
        }
    }

    /// Waits for a message or an immediate value, and gives its count. It is cancel safe.
    #[inline]
    pub(super) async fn recv(&mut self, means: Means) -> Result<u64> {
        self.expect(means);
        while let Some(posted) = &mut self.posted {
            let received = posted.await;
            self.posted = None;
            self.spare = received?.ok_or_else(endpoint_closed)?.into_buffer();
            match decode(&self.spare) {
                Some((mailbox, count)) if mailbox == self.mailbox => return Ok(count),
                // It was for an earlier end that had this number.
                _ => self.expect(means),
            }
        }
        match means {
            Means::Plain => {
                self.rail
                    .mailboxes
                    .recv(self.rail.endpoint(), self.mailbox)
                    .await
            }
            _ => self.immediate.wait(1).await.map(|()| 0),
        }
    }

    /// Gives what takes the receive back. Merely dropped, it would keep its message for the next one.
    pub(super) fn retire(&mut self) -> impl Future<Output = ()> + Send + Sync + use<> {
        let posted = self.posted.take();
        async move {
            if let Some(posted) = posted {
                drop(posted.cancel().await);
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.rail.mailboxes.close(self.mailbox);
    }
}

impl Started {
    pub(super) fn other(transfer: Transfer<impl crate::Source>) -> Self {
        Self::Other(Box::pin(async { Ok(transfer.await.map(drop)?) }))
    }

    /// Waits until it is over. It is cancel safe, and gives a failure again when called again.
    #[inline]
    pub(super) async fn finish(&mut self) -> Result<()> {
        let result = match self {
            Self::Signal(transfer) => transfer.await.map(drop).map_err(Error::from),
            Self::Prepared(transfer) => transfer.await.map(drop).map_err(Error::from),
            Self::Other(transfer) => transfer.await,
            Self::Over(result) => return result.clone(),
        };
        *self = Self::Over(result.clone());
        result
    }
}

/// Gives a message's mailbox and its count.
pub(super) fn decode(message: &[u8]) -> Option<(u64, u64)> {
    let (&[mailbox, count], []) = message.as_chunks() else {
        return None;
    };
    Some((u64::from_le_bytes(mailbox), u64::from_le_bytes(count)))
}

pub(super) fn endpoint_closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was shut down")
}

fn tag(group: &Group, number: u64) -> u64 {
    group.shared().tag(Protocol::Epoch, number)
}
