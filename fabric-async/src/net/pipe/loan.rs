//! Memory that the peer may read, until it says that it has.

#![allow(
    unsafe_code,
    reason = "it exposes memory that the library did not allocate"
)]

use bytes::Bytes;

use crate::net::Link;
use crate::{Access, ErrorKind, ForeignMemory, Peer, Region, RemoteRegion, Result, background};

/// If it is dropped, the domain holds the bytes back until no peer can reach them.
#[derive(Debug)]
pub(crate) struct Loan {
    region: Region,
    peer: Peer,
}

impl Loan {
    pub(crate) async fn expose(link: Link, bytes: Bytes) -> Result<Self> {
        // SAFETY: `Bytes` are initialised and immutable, and stay in place while any handle lives.
        let memory = unsafe { ForeignMemory::read_only(bytes.as_ptr(), bytes.len(), bytes) };
        let (region, peer) = (
            link.register(memory, Access::READ).await?,
            link.peer()?.clone(),
        );
        Ok(Self { region, peer })
    }

    pub(crate) fn remote(&self) -> RemoteRegion {
        self.region.remote()
    }

    pub(super) fn len(&self) -> usize {
        self.region.len()
    }

    /// The peer has returned it. One that lies could still be reading, so the provider has its say too.
    pub(super) fn settle(self) {
        if let Some(region) = self.recall() {
            // SAFETY: only this peer was given the key, and it has acknowledged that its read is
            // complete (rule 2).
            unsafe { region.release() };
        }
    }

    /// Lets the bytes go once the provider shows that it is done with them. If it has no way to, this
    /// gives the region back.
    pub(super) fn recall(self) -> Option<Region> {
        let Self { region, peer } = self;
        let Some(flush) = peer.route.flush() else {
            return Some(region);
        };
        region.revoke();
        let flush = flush.start();
        // Without a runtime, the region is dropped and held back.
        let _ = background::detach(async move {
            if (flush.await.err()).is_none_or(|error| error.kind() == ErrorKind::ConnectionLost) {
                // SAFETY: only this peer was given the key, which is now void, and the provider has
                // finished with all that the peer asked for before (rule 2).
                unsafe { region.release() };
            }
        });
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{CompletionLevel, Endpoint, ErrorKind, Filter};

    /// A full provider refuses a flush just as one with no link does, while it still reads the loan.
    #[tokio::test]
    async fn a_refused_flush_is_proof_only_on_an_idle_endpoint() -> std::io::Result<()> {
        const LIMIT: Duration = Duration::from_millis(150);
        const LARGE: usize = 2 << 20;
        let case = async {
            let builder = Endpoint::builder().provider("tcp;ofi_rxm");
            let other = builder.bind("127.0.0.1:0").await?;
            let lender = builder.timeout(LIMIT).bind("127.0.0.1:0").await?;
            let peer = lender.insert(other.address())?.with_timeout(LIMIT * 100);
            let hello = peer.send("hello").completion(CompletionLevel::Delivered);
            hello.await?;
            let unread = peer.send(vec![1; LARGE]).tag(1).start();

            // It keeps the port from being anybody else's, and takes no connection.
            let socket = tokio::net::TcpSocket::new_v4()?;
            socket.bind(([127, 0, 0, 1], 0).into())?;
            let refused = lender.insert(&socket.local_addr()?.into())?;
            let flush = |limit| refused.route.flush().expect("rxm has one").timeout(limit);
            let error = flush(LIMIT * 3).await.expect_err("nothing is proved");
            assert_eq!(error.kind(), ErrorKind::TimedOut);

            other.recv_matching(vec![0; LARGE], Filter::tag(1)).await?;
            unread.await?;
            flush(LIMIT * 100).await?;
            Ok(())
        };
        tokio::time::timeout(Duration::from_secs(60), case).await?
    }
}
