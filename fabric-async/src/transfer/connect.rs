//! The client's side of a session: it connects the rails, and connects them again when they fail.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::rail::Rail;
use super::shared::Shared;
use super::wire::{HELLO_LIMIT, Hello, Token};
use super::{Session, invalid};
use crate::net::{FabricStream, FabricStreamBuilder};
use crate::{Annotate, Error, ErrorKind, Result};

/// The first and the longest pause before a rail is tried again.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A builder for a [`Session`] that has several rails, or rails with their own settings. Create it with
/// [`Session::builder`], and add from 1 to 64 rails.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// use fabric_async::net::FabricStream;
/// use fabric_async::transfer::{Session, SessionListener};
///
/// let listener = SessionListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr();
/// let on_the_socket = FabricStream::builder().without_libfabric();
/// let session = Session::builder().rail(address).rail_with(address, on_the_socket).connect().await?;
/// assert_eq!(session.rails().len(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until `connect` is awaited"]
pub struct SessionBuilder {
    rails: Vec<Dialer>,
}

#[derive(Clone, Debug)]
struct Dialer {
    address: String,
    stream: FabricStreamBuilder,
}

impl SessionBuilder {
    /// Adds a rail that connects to `address` with the default settings. The addresses of all rails must lead
    /// to the same [`SessionListener`](crate::transfer::SessionListener).
    pub fn rail(self, address: impl crate::HostPort) -> Self {
        self.rail_with(address, FabricStream::builder())
    }

    /// Adds a rail that connects to `address` with the settings in `stream`.
    ///
    /// Use this method to give the rail the domain of one network card. You can also set a shorter keep-alive
    /// time, so that the session notices a silent rail and fails over sooner.
    pub fn rail_with(mut self, address: impl crate::HostPort, stream: FabricStreamBuilder) -> Self {
        self.rails.push(Dialer {
            address: crate::host_port::text_of(address),
            stream,
        });
        self
    }

    /// Tries to connect each rail once, and returns the session if at least one rail connects.
    ///
    /// Rails that do not connect are logged, and are retried in the background. The pause between attempts
    /// grows from 250 ms to 30 s.
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](crate::ErrorKind::InvalidInput) if there are no rails or more than 64, or if
    /// a rail has an invalid address or setting.
    ///
    /// If no rail connects, returns the error of the last one. That is
    /// [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nothing listens at the address or no
    /// transport works, and [`InvalidData`](crate::ErrorKind::InvalidData) or
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the server is not a
    /// [`SessionListener`](crate::transfer::SessionListener).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes anything that it has opened.
    pub async fn connect(&self) -> Result<Session> {
        self.connect_all().await.during("connect a session")
    }

    async fn connect_all(&self) -> Result<Session> {
        if !(1..=Rail::MOST).contains(&self.rails.len()) {
            return Err(invalid(format!(
                "a session has 1 to {} rails, and not {}",
                Rail::MOST,
                self.rails.len()
            )));
        }
        tokio::runtime::Handle::try_current().map_err(|error| invalid(error.to_string()))?;
        let (mut streams, mut token) = (Vec::new(), Token::default());
        while !streams.last().is_some_and(Result::is_ok) && streams.len() < self.rails.len() {
            // An attempt that failed may have opened a session at the server.
            getrandom::fill(&mut token)
                .map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
            streams.push(self.rails[streams.len()].dial(token, true).await);
        }
        let link = streams
            .last()
            .expect("there is a rail")
            .as_ref()
            .map_err(Error::clone)?
            .link()
            .id();
        streams.extend(
            join_all(
                self.rails[streams.len()..]
                    .iter()
                    .map(|rail| rail.dial(token, false)),
            )
            .await,
        );

        let session = Session::new(Shared::new(link, true));
        let mut rails = Vec::new();
        for (dialer, stream) in self.rails.iter().zip(streams) {
            rails.push(match stream {
                Ok(stream) => Some((Rail::attach(session.shared(), &stream)?, stream)),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, address = ?dialer.address, "a rail did not connect, and will be tried again");
                    None
                }
            });
        }
        for (dialer, rail) in self.rails.iter().zip(rails) {
            session.shared().spawn(dialer.clone().keep_up(
                Arc::clone(session.shared()),
                token,
                rail,
            ));
        }
        Ok(session)
    }
}

impl Dialer {
    async fn dial(&self, token: Token, is_first: bool) -> Result<FabricStream> {
        let mut stream = self.stream.connect(&self.address).await?;
        stream
            .write_all(&Hello { token, is_first }.encode())
            .await?;
        let silent = |_| {
            Error::new(
                ErrorKind::TimedOut,
                "the server does not answer; it may be no `SessionListener`",
            )
        };
        timeout(HELLO_LIMIT, Hello::read(&mut stream))
            .await
            .map_err(silent)??;
        Ok(stream)
    }

    async fn keep_up(
        self,
        shared: Arc<Shared>,
        token: Token,
        mut connected: Option<(Rail, FabricStream)>,
    ) {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some((rail, stream)) = connected.take() {
                let start = tokio::time::Instant::now();
                rail.run(stream).await;
                if start.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            let redial = async {
                sleep(pause).await;
                let stream = self.dial(token, false).await?;
                Result::Ok((Rail::attach(&shared, &stream)?, stream))
            };
            let is_over = shared
                .state
                .until(|state| (state.has_peer_closed || state.end.is_some()).then_some(()));
            connected = tokio::select! {
                () = is_over => return,
                rail = redial => rail.inspect_err(|error| tracing::debug!(%error, "a rail did not connect")).ok(),
            };
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}
