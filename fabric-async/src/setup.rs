//! What the builders of listeners, connections and endpoints have in common.

use std::net::{IpAddr, SocketAddr};

use fabric_rt::internal::{self, Annotate, EndpointSettings};
use fabric_rt::{Domain, EndpointKind, Error, ErrorKind, Provider, Result};
use tracing::Instrument;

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
    Domain(Domain),
}

/// A domain that is worth trying, and may have yet to be opened.
enum Candidate {
    Given(Domain),
    Shared(Box<Provider>),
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
        let mut outcome = Err(Error::new(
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
        let name = match self {
            Self::Domain(domain) => return Ok(vec![Candidate::Given(domain.clone())]),
            Self::Provider(name) => Some(name.clone()),
            Self::Anywhere => None,
        };
        let providers =
            internal::unblock(move || internal::candidates(name.as_deref(), kind, local)).await??;
        Ok(providers
            .into_iter()
            .map(Box::new)
            .map(Candidate::Shared)
            .collect())
    }
}

impl Candidate {
    async fn open(self) -> Result<Domain> {
        match self {
            Self::Given(domain) => Ok(domain),
            Self::Shared(provider) => {
                internal::unblock(move || internal::default_domain(&provider)).await?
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
        /// Uses this domain, rather than one that is opened on demand and shared.
        pub fn domain(mut self, domain: &$crate::Domain) -> Self {
            self.setup.place = $crate::setup::Place::Domain(domain.clone());
            self
        }

        /// Uses the shared domain of this provider. The default is RDMA hardware if it has the address,
        /// and else tcp. This and [`domain`](Self::domain) replace each other.
        pub fn provider(mut self, name: impl Into<String>) -> Self {
            self.setup.place = $crate::setup::Place::Provider(name.into());
            self
        }

        /// Sets where messages go, and with that the largest message and the cost in memory.
        pub fn receives(mut self, receives: $crate::Receives) -> Self {
            self.setup.settings.receives = receives;
            self
        }

        /// Sets the largest untagged message that peers can receive. A larger send fails with
        /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge), since the peer would lose it.
        ///
        /// By default, peers are taken to receive what this side's own [`receives`](Self::receives) do, and
        /// at least 64 KiB. With the caller's own buffers there is then no limit.
        pub fn max_send_size(mut self, bytes: usize) -> Self {
            self.setup.settings.max_send_size = Some(bytes);
            self
        }

        /// Sets the time limit, 30 s by default, of reads, writes, atomics, sends without a connection,
        /// and an orderly close, which the end of the process waits for.
        pub fn timeout(mut self, limit: std::time::Duration) -> Self {
            self.setup.settings.time_limit = limit;
            self
        }

        /// Has `counter` count these events. It needs the counter's [`domain`](Self::domain), and each
        /// event can have only one counter.
        pub fn count(mut self, events: $crate::CounterEvents, counter: &$crate::Counter) -> Self {
            self.setup.settings.counters.push((counter.clone(), events));
            self
        }
    };
}

pub(crate) use setup_methods;
