//! What the builders of listeners, connections and endpoints have in common.

use std::net::{IpAddr, SocketAddr};

use fabric_rt::internal::{self, EndpointSettings};
use fabric_rt::{Domain, EndpointKind, Error, ErrorKind, Provider, Result};
use tracing::Instrument;

use crate::Annotate;
use crate::host_port;

#[derive(Clone, Debug, Default)]
pub(crate) struct Setup {
    pub(crate) place: Place,
    pub(crate) settings: EndpointSettings,
}

/// Which domain to use.
#[derive(Clone, Debug, Default)]
pub(crate) enum Place {
    /// A shared one, on the best provider.
    #[default]
    Anywhere,
    /// A shared one, on this provider.
    Provider(String),
    /// The same, and one of several by its index.
    Spread(String, usize),
    Domain(Domain),
}

/// A domain that is worth trying, and may have yet to be opened.
enum Candidate {
    Given(Domain),
    Shared(Box<Provider>, usize),
}

impl Place {
    /// Runs `attempt` for each address of `text` on each domain that could serve it, until one works
    /// or fails for good. `local_end` gives the local IP address that would be involved.
    pub(crate) async fn try_each<T, F: Future<Output = Result<T>>>(
        &self,
        text: &str,
        kind: EndpointKind,
        local_end: fn(SocketAddr) -> Result<IpAddr>,
        attempt: impl Fn(Domain, IpAddr, SocketAddr) -> F,
    ) -> Result<T> {
        let mut outcome: Result<T> = Err(Error::new(
            ErrorKind::AddrNotAvailable,
            "there is no address to try",
        ));
        for address in host_port::resolve(text).await? {
            let candidates = async {
                let local = local_end(address)?;
                Ok::<_, Error>((local, self.candidates(kind, local).await?))
            };
            let (local, candidates) = match candidates.await {
                Ok(found) => found,
                // A refusal comes from the host itself, and so says more than an address without a route.
                Err(_)
                    if outcome
                        .as_ref()
                        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) =>
                {
                    continue;
                }
                Err(error) => {
                    outcome = Err(error);
                    continue;
                }
            };
            for candidate in candidates {
                outcome = match candidate.open().await {
                    Ok(domain) => {
                        let provider = domain.provider();
                        let span =
                            tracing::debug_span!("open", %address, provider = provider.name());
                        let attempt = attempt(domain.clone(), local, address);
                        attempt.instrument(span).await.on(provider)
                    }
                    Err(error) => Err(error),
                };
                match &outcome {
                    Err(error) if !is_final(error) => {
                        tracing::debug!(%address, %error, "an attempt failed")
                    }
                    _ => return outcome,
                }
            }
        }
        outcome
    }

    async fn candidates(&self, kind: EndpointKind, local: IpAddr) -> Result<Vec<Candidate>> {
        let (name, index) = match self {
            Self::Domain(domain) => return Ok(vec![Candidate::Given(domain.clone())]),
            Self::Provider(name) => (Some(name.clone()), 0),
            Self::Spread(name, index) => (Some(name.clone()), *index),
            Self::Anywhere => (None, 0),
        };
        let providers =
            internal::unblock(move || internal::candidates(name.as_deref(), kind, local)).await??;
        Ok(providers
            .into_iter()
            .map(|provider| Candidate::Shared(Box::new(provider), index))
            .collect())
    }
}

impl Candidate {
    async fn open(self) -> Result<Domain> {
        match self {
            Self::Given(domain) => Ok(domain),
            Self::Shared(provider, index) => {
                internal::unblock(move || internal::default_domain(&provider, index)).await?
            }
        }
    }
}

/// Whether trying elsewhere would only hide the error: somebody else has the port, or said no.
fn is_final(error: &Error) -> bool {
    error.kind() == ErrorKind::AddrInUse || error.rejection_data().is_some()
}

/// The methods of a builder that has a `setup` field.
macro_rules! setup_methods {
    () => {
        pub(crate) fn place(mut self, place: $crate::setup::Place) -> Self {
            self.setup.place = place;
            self
        }

        /// Uses this domain. By default, the library opens a domain on demand and shares it within the
        /// process.
        ///
        /// This replaces an earlier call to [`provider`](Self::provider).
        pub fn domain(mut self, domain: &$crate::Domain) -> Self {
            self.setup.place = $crate::setup::Place::Domain(domain.clone());
            self
        }

        /// Uses the process's shared domain on the provider with this name, such as `tcp` or `verbs`.
        ///
        /// By default, the library uses RDMA hardware if the hardware has the local address, and tcp
        /// otherwise. This replaces an earlier call to [`domain`](Self::domain).
        pub fn provider(mut self, name: impl Into<String>) -> Self {
            self.setup.place = $crate::setup::Place::Provider(name.into());
            self
        }

        /// Sets the buffers into which untagged messages are received. They determine the largest message
        /// that this side can receive, and how much memory it uses.
        ///
        /// The default is a pool of 16 buffers of 64 KiB each.
        pub fn receive_buffers(mut self, receives: $crate::ReceiveBuffers) -> Self {
            self.setup.settings.receives = receives;
            self
        }

        /// Sets the size of the largest untagged message that peers can receive. A larger send fails with
        /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge), because the peer would lose the message.
        ///
        /// By default, the library assumes that peers have the same
        /// [`receive_buffers`](Self::receive_buffers) as this side, and that they can receive at least 64
        /// KiB. If this side posts its own buffers, there is no limit by default.
        pub fn max_send_size(mut self, bytes: usize) -> Self {
            self.setup.settings.max_send_size = Some(bytes);
            self
        }

        /// Sets the time limit for reads, writes, atomics, connectionless sends and an orderly shutdown. The
        /// default is 30 s.
        ///
        /// A process that exits first shuts its connections and endpoints down, so this also limits how long
        /// the exit can wait.
        pub fn timeout(mut self, limit: std::time::Duration) -> Self {
            self.setup.settings.time_limit = limit;
            self
        }

        /// Makes `counter` count these events.
        ///
        /// You must also pass the domain that opened the counter to [`domain`](Self::domain). Each kind of
        /// event can have only one counter. [`Domain::counter`](crate::Domain::counter) has an example.
        #[doc(alias = "fi_ep_bind")]
        pub fn count(mut self, events: $crate::CounterEvents, counter: &$crate::Counter) -> Self {
            self.setup.settings.counters.push((counter.clone(), events));
            self
        }
    };
}

pub(crate) use setup_methods;
