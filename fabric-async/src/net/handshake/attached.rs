//! A pipe that gets its frames, and how it becomes a stream.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::TcpStream;

use super::choice::Ends;
use super::settings::Settings;
use super::shared_endpoint::{Member, Route, SharedEndpoint};
use super::wire::{self, PREAMBLE_LEN, Step};
use crate::net::link::Reach;
use crate::net::metrics::OpenStream;
use crate::net::proto::{Terms, broke_protocol};
use crate::net::transport::{Pipe, Supports};
use crate::net::{FabricStream, Link};
use crate::{
    Address, Connection, Dispatcher, Domain, Error, ErrorKind, Ordering, Result, background,
};

/// How long a stream's peer and endpoint outlast it. Its last frames leave meanwhile, and a client
/// that connects again finds them open.
const AFTERLIFE: Duration = Duration::from_secs(2);
/// The largest frame on a socket.
pub(super) const SOCKET_FRAME_SIZE: usize = super::shared_endpoint::FRAME_SIZE;

pub(super) struct Attached {
    pub(super) pipe: Arc<Pipe>,
    feed: Feed,
    link_id: u64,
}

enum Feed {
    SharedEndpoint(Route, Member),
    /// A client also keeps the domain for its next stream.
    Connection(Dispatcher, Connection, Option<Arc<Domain>>),
    Socket,
}

impl Attached {
    pub(super) fn to_shared(
        shared: &Arc<SharedEndpoint>,
        peer: &Address,
        own: &Terms,
        theirs: &Terms,
    ) -> Result<Self> {
        let member = shared.admit(peer)?;
        let pipe = Pipe::over_fabric(own, theirs, member.peer.clone());
        let feed = Feed::SharedEndpoint(shared.route(own.token, &pipe)?, member);
        Ok(Self::new(pipe, feed, own, theirs))
    }

    pub(super) fn to_connection(
        connection: Connection,
        kept: Option<Arc<Domain>>,
        own: &Terms,
        theirs: &Terms,
    ) -> Self {
        let pipe = Pipe::over_fabric(own, theirs, connection.peer().clone());
        let receiver = Arc::clone(&pipe);
        let dispatcher = connection.messages().dispatch(move |item| match item {
            Some(Ok(frame)) => receiver.receive(frame.into()),
            Some(Err(error)) if error.kind() == ErrorKind::MessageTooLarge => {
                receiver.abort(broke_protocol(error))
            }
            Some(Err(error)) => receiver.fail(error),
            None => {
                let cause = "the connection ended before the peer had closed the stream; the peer is \
                             gone, or an RMA transfer had a wrong or revoked key";
                receiver.fail(Error::new(ErrorKind::ConnectionLost, cause))
            }
        });
        let feed = Feed::Connection(dispatcher, connection, kept);
        Self::new(pipe, feed, own, theirs)
    }

    pub(super) fn to_socket(socket: TcpStream, own: &Terms, theirs: &Terms) -> Result<Self> {
        let pipe = Pipe::over_socket(own, theirs, socket)?;
        Ok(Self::new(pipe, Feed::Socket, own, theirs))
    }

    /// Whether frames are known to pass between the two ends already.
    pub(super) fn is_proven(&self) -> bool {
        matches!(&self.feed, Feed::SharedEndpoint(_, member) if member.is_proven())
    }

    pub(super) fn note_proven(&self) {
        if let Feed::SharedEndpoint(_, member) = &self.feed {
            member.note_proven();
        }
    }

    fn new(pipe: Arc<Pipe>, feed: Feed, own: &Terms, theirs: &Terms) -> Self {
        Self {
            pipe,
            feed,
            // It gives away neither token.
            link_id: own.token ^ theirs.token,
        }
    }

    /// `socket` is the handshake's, which is kept only if it has a job left.
    pub(super) fn open(
        self,
        ends: Ends,
        socket: Option<TcpStream>,
        settings: &Settings,
    ) -> Result<FabricStream> {
        let (reach, needs_socket) = match &self.feed {
            Feed::SharedEndpoint(_, member) => (Reach::Fabric(member.peer.clone()), true),
            Feed::Connection(_, connection, _) => (
                Reach::Fabric(connection.peer().clone()),
                !connection.domain().provider().wakes_sleepers(),
            ),
            Feed::Socket => (Reach::Socket(self.pipe.tunnel().cloned()), false),
        };
        let link = Link::new(self.link_id, ends.local, ends.peer, reach);
        let transport = link.transport();
        tracing::debug!(%transport, local = %ends.local, peer = %ends.peer, "opened a stream");
        let release = self.feed.release(Arc::clone(&self.pipe));
        let (reader, writer) = self.pipe.start(Supports {
            socket: socket.filter(|_| needs_socket),
            linger: settings.linger,
            scope: link.scope(),
            open: OpenStream::new(transport),
            release,
        })?;
        Ok(FabricStream::over_pipe(link, reader, writer))
    }
}

/// How long a stream that has failed tries to tell its peer why. A frozen peer pins the link's memory meanwhile.
const RESET_LIMIT: Duration = Duration::from_millis(500);

impl Feed {
    async fn release(self, pipe: Arc<Pipe>) {
        match self {
            Self::SharedEndpoint(route, member) => {
                let (closed, mut member) = (member.shared.closed(), Some(member));
                // It runs only if rendezvous buffers wait for it. They are worth more than a client's quick
                // return.
                let leave = async {
                    member = None;
                    closed.await
                };
                pipe.reclaim_rendezvous(leave).await;
                drop((route, pipe));
                tokio::time::sleep(AFTERLIFE).await;
            }
            Self::Connection(dispatcher, connection, kept) => {
                pipe.reclaim_rendezvous(std::future::pending()).await;
                let failure = pipe.failure();
                drop((dispatcher, pipe));
                // The stream has already told its user whatever went wrong.
                let limit = failure.as_ref().map_or(Duration::MAX, |_| RESET_LIMIT);
                if let (Err(_), Some(error)) = (
                    tokio::time::timeout(limit, connection.shutdown()).await,
                    failure,
                ) {
                    fabric_rt::internal::abort_connection(connection.peer(), error);
                }
                if let Some(kept) = kept {
                    let _ = background::detach(tokio::time::sleep(AFTERLIFE).map(|()| drop(kept)));
                }
            }
            Self::Socket => {}
        }
    }
}

/// Makes a stream of a connection whose other end does the same. Each first sends its terms.
pub(in crate::net) async fn over_connection(
    connection: Connection,
    settings: &Settings,
) -> Result<FabricStream> {
    let frame_size = connection.receive_buffers().message_size().unwrap_or(0);
    if frame_size < Terms::LEAST_FRAME_SIZE {
        let least = Terms::LEAST_FRAME_SIZE;
        let cause = format!("the connection needs pooled receives of at least {least} bytes");
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    let provider = connection.domain().provider();
    if !provider.ordering().contains(Ordering::SEND_AFTER_SEND) {
        let cause = "a frame could overtake the terms on this provider; use FabricListener";
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    let own = settings.terms(
        frame_size
            .min(provider.max_message_size())
            .min(SOCKET_FRAME_SIZE),
    )?;
    let exchange = async {
        connection
            .send([wire::preamble(), Step::Stay(own).encode()].concat())
            .await?;
        let cause = "the connection ended during the handshake";
        (connection.recv().await?).ok_or_else(|| Error::new(ErrorKind::ConnectionLost, cause))
    };
    let hello = background::within(settings.handshake_limit, "the peer's terms", exchange).await?;
    wire::check_preamble(&hello[..hello.len().min(PREAMBLE_LEN)])?;
    let Step::Stay(theirs) = Step::decode(hello.get(PREAMBLE_LEN + 2..).unwrap_or_default())?
    else {
        return Err(wire::out_of_order());
    };
    let ends = Ends {
        local: connection.local_addr(),
        peer: connection.peer_addr(),
    };
    Attached::to_connection(connection, None, &own, &theirs).open(ends, None, settings)
}
