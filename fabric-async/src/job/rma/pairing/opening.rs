//! The handshake: a call, its answer, and the caller's confirmation.

use std::fmt;
use std::time::Duration;

use crate::Annotate;

use super::notice::Notice;
use super::{Offer, Pairing, unexpected};
use crate::job::{Group, wire};
use crate::{Error, ErrorKind, Result, background};

/// How long opening waits for the other ends, unless the user says otherwise.
pub(crate) const DEFAULT_LIMIT: Duration = Duration::from_secs(60);

/// What two ends are matched by, beside their ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject {
    /// It goes on the wire.
    pub(crate) kind: &'static str,
    pub(crate) id: u64,
}

/// A call that has come. Dropping it tells the caller.
pub(crate) struct Call {
    pairing: Pairing,
    offer: Offer,
}

impl Subject {
    /// Runs the whole of an opening within `limit`.
    pub(crate) async fn open<T>(
        self,
        ranks: impl IntoIterator<Item = usize>,
        limit: Duration,
        opening: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let ranks: Vec<_> = ranks.into_iter().collect();
        let awaited = match ranks[..] {
            [rank] => format!("rank {rank}"),
            _ => format!("one of ranks {ranks:?}"),
        };
        let opened = background::within(limit, &awaited, opening).await;
        opened.during(format_args!("open {self}"))
    }
}

impl Pairing {
    /// Makes `offer` to `rank`, and gives that rank's. `keepsake` lives as long as the peer may write.
    pub(crate) async fn call(
        group: &Group,
        rank: usize,
        subject: Subject,
        offer: Offer,
        keepsake: impl Send + Sync + 'static,
    ) -> Result<(Self, Offer)> {
        let session = getrandom::u64();
        let session = session.map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
        let mut pairing = Self::new(group, rank, subject, session, true)?;
        let call = Notice::Call { session, offer }.encode();
        (group.send_setup(rank, subject.kind, subject.id, &call)).await?;
        let offer = match pairing.reply().await? {
            Some(Notice::Accept(offer)) => offer.clone(),
            Some(Notice::Refuse(error)) => {
                return Err(wire::about(format!("rank {rank} refuses"), error));
            }
            Some(_) => return Err(unexpected()),
            None => {
                let cause = format!("rank {rank} gave up opening its end");
                return Err(Error::new(ErrorKind::ConnectionRefused, cause));
            }
        };
        pairing.afterwards(async move { drop(keepsake) });
        pairing.send(&Notice::Confirm).await?;
        Ok((pairing, offer))
    }

    async fn send(&self, notice: &Notice) -> Result<()> {
        self.finish(async { Ok(self.notifier.tell(notice).await.map(drop)?) })
            .await
    }

    async fn reply(&self) -> Result<Option<&Notice>> {
        let reply = self.heard.until(|heard| heard.reply.get());
        let reply = self.group.wait_on(self.rank(), reply).await?;
        reply.as_ref().map(Option::as_ref).map_err(Error::clone)
    }
}

impl Call {
    pub(crate) async fn next(group: &Group, rank: usize, subject: Subject) -> Result<Self> {
        let message = group.recv_setup(rank, subject.kind, subject.id).await?;
        let Notice::Call { session, offer } = Notice::decode(&message)? else {
            return Err(unexpected());
        };
        let pairing = Pairing::new(group, rank, subject, session, false)?;
        Ok(Self { pairing, offer })
    }

    pub(crate) fn offer(&self) -> &Offer {
        &self.offer
    }

    pub(crate) fn session(&self) -> u64 {
        self.pairing.session()
    }

    /// Tells the caller of the error, and gives it back.
    pub(crate) fn refuse(mut self, error: Error) -> Error {
        let refusal = self
            .pairing
            .notifier
            .tell(&Notice::Refuse(error.clone()))
            .start();
        (self.pairing).end_with(async move { refusal.await.ok().map(|_| 0) });
        error
    }

    /// Gives `None` if the caller has given up, so that another call is to be awaited.
    pub(crate) async fn accept(
        mut self,
        offer: Offer,
        keepsake: impl Send + Sync + 'static,
    ) -> Result<Option<Pairing>> {
        self.pairing.afterwards(async move { drop(keepsake) });
        self.pairing.send(&Notice::Accept(offer)).await?;
        match self.pairing.reply().await? {
            Some(Notice::Confirm) => Ok(Some(self.pairing)),
            Some(_) => Err(unexpected()),
            None => Ok(None),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}
