//! Two ends that can reach each other, connected or not.

use std::time::Duration;

use anyhow::Context;
use fabric_async::{
    Access, Connection, Counter, CounterEvents, Domain, Endpoint, Envelope, Filter, Listener,
    Message, Messages, Peer, PostedReceive, ReceiveBuffers, Registrable, Result, Target,
};

use super::{Row, connected};

/// How one end is opened.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) domain: Domain,
    pub(crate) receives: ReceiveBuffers,
    pub(crate) max_send_size: Option<usize>,
    pub(crate) timeout: Duration,
    pub(crate) counters: Vec<(CounterEvents, Counter)>,
}

/// One end, with the other as its `peer`.
#[derive(Clone)]
pub(crate) struct End {
    pub(crate) peer: Peer,
    own: Own,
}

#[derive(Clone)]
enum Own {
    Connection(Connection),
    Endpoint(Endpoint),
}

macro_rules! configure {
    ($builder:expr, $link:expr) => {{
        let builder = $builder
            .domain(&$link.domain)
            .receive_buffers($link.receives)
            .timeout($link.timeout);
        let builder = ($link.max_send_size.iter())
            .fold(builder, |builder, most| builder.max_send_size(*most));
        ($link.counters.iter()).fold(builder, |builder, (events, counter)| {
            builder.count(*events, counter)
        })
    }};
}

macro_rules! on_either {
    ($end:expr, |$own:ident| $body:expr) => {
        match &$end.own {
            Own::Connection($own) => $body,
            Own::Endpoint($own) => $body,
        }
    };
}

impl Link {
    /// The default settings, except that a send may be of any size, since ends often differ in their receives.
    pub(crate) fn on(domain: Domain) -> Self {
        Self {
            domain,
            receives: ReceiveBuffers::default(),
            max_send_size: Some(usize::MAX),
            timeout: Duration::from_secs(30),
            counters: Vec::new(),
        }
    }

    pub(crate) async fn listen(&self, row: Row) -> Result<Listener> {
        configure!(Listener::builder(), self)
            .bind(row.any_port())
            .await
    }

    pub(crate) async fn connect(&self, address: impl fabric_async::HostPort) -> Result<Connection> {
        configure!(Connection::builder(), self)
            .connect(address)
            .await
    }

    pub(crate) async fn endpoint(&self) -> Result<Endpoint> {
        configure!(Endpoint::builder(), self).open().await
    }
}

impl Row {
    /// Two ends with the default settings, on a domain each.
    pub(crate) async fn pair(self) -> Result<(End, End)> {
        self.pair_with(|_| {}).await
    }

    /// Two ends, with `adjust` applied to both.
    pub(crate) async fn pair_with(self, adjust: impl Fn(&mut Link)) -> Result<(End, End)> {
        let mut links = [Link::on(self.domain()?), Link::on(self.domain()?)];
        links.iter_mut().for_each(adjust);
        self.join(&links[0], &links[1]).await
    }

    /// Where there is a connection, `a` makes it and `b` accepts it.
    pub(crate) async fn join(self, a: &Link, b: &Link) -> Result<(End, End)> {
        if connected(&self) {
            let listener = b.listen(self).await?;
            let (a, (b, _)) =
                tokio::try_join!(a.connect(listener.local_addr()), listener.accept())?;
            return Ok((End::of_connection(a), End::of_connection(b)));
        }
        let (a, b) = (a.endpoint().await?, b.endpoint().await?);
        Ok((
            End::of_endpoint(&a, b.address())?,
            End::of_endpoint(&b, a.address())?,
        ))
    }
}

impl End {
    pub(crate) fn of_connection(connection: Connection) -> Self {
        Self {
            peer: connection.peer().clone(),
            own: Own::Connection(connection),
        }
    }

    pub(crate) fn of_endpoint(endpoint: &Endpoint, peer: &fabric_async::Address) -> Result<Self> {
        Ok(Self {
            peer: endpoint.insert(peer)?,
            own: Own::Endpoint(endpoint.clone()),
        })
    }

    pub(crate) fn connection(&self) -> &Connection {
        match &self.own {
            Own::Connection(connection) => connection,
            Own::Endpoint(_) => panic!("this row has no connections"),
        }
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        match &self.own {
            Own::Endpoint(endpoint) => endpoint,
            Own::Connection(_) => panic!("this row has only connections"),
        }
    }

    pub(crate) fn domain(&self) -> &Domain {
        self.peer.domain()
    }

    pub(crate) async fn recv(&self) -> Result<Option<Message>> {
        on_either!(self, |own| own.recv().await)
    }

    pub(crate) fn messages(&self) -> Messages {
        on_either!(self, |own| own.messages())
    }

    /// The next message, where the end of the stream would be a failure.
    pub(crate) async fn message(&self) -> anyhow::Result<Message> {
        self.recv().await?.context("the stream ended")
    }

    pub(crate) fn recv_matching<B: Target>(&self, buffer: B, filter: Filter) -> PostedReceive<B> {
        on_either!(self, |own| own.recv_matching(buffer, filter))
    }

    pub(crate) async fn peek(&self, filter: Filter) -> Result<Option<Envelope>> {
        on_either!(self, |own| own.peek(filter).await)
    }

    pub(crate) async fn register<M: Registrable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<M::Registered> {
        on_either!(self, |own| own.register(memory, access).await)
    }

    pub(crate) async fn shutdown(&self) -> Result<()> {
        on_either!(self, |own| own.shutdown().await)
    }
}
