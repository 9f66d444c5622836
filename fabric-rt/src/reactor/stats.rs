//! Snapshots of what a domain has done.

use std::sync::Arc;

use crate::provider::Provider;

/// A snapshot of what one domain has done since it was opened, and of the resources that it holds.
///
/// [`Domain::metrics`](crate::Domain::metrics) returns the snapshot of one domain, and
/// [`metrics`](crate::metrics) returns one for every domain. With the `serde` feature, a snapshot can be
/// serialised.
///
/// The counters count libfabric operations, at the moment when the provider accepts them. A write that is
/// split therefore counts several times, and the frames that streams and collectives send count too.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let builder = fabric_async::Endpoint::builder().provider("local");
/// # let (alice, bob) = (builder.open().await?, builder.open().await?);
/// alice.insert(bob.address())?.send("hello").await?;
/// bob.recv().await?;
///
/// let metrics = alice.domain().metrics();
/// assert_eq!((metrics.messages_sent(), metrics.bytes_sent()), (1, 5));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Metrics {
    domain_id: u64,
    provider: Arc<Provider>,
    stats: Stats,
}

/// One value from a [`Metrics`] snapshot, with the name, description and type that an exporter needs.
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// # let domain = fabric_async::Domain::builder().provider("local").build()?;
/// let metric = domain.metrics().iter().find(|metric| metric.name() == "bytes_sent").unwrap();
/// assert!(metric.is_counter());
/// assert_eq!(metric.value(), 0);
/// println!("# HELP {} {}", metric.name(), metric.description());
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    name: &'static str,
    description: &'static str,
    is_counter: bool,
    value: u64,
}

macro_rules! stats {
    ($($is_counter:literal => [$(#[doc = $description:literal] $name:ident,)*])*) => {
        /// They are plain numbers under the domain's lock, which is held wherever one changes.
        #[derive(Clone, Copy, Debug, Default)]
        pub(crate) struct Stats {
            $($(pub(crate) $name: u64,)*)*
        }

        impl Metrics {
            $($(
                #[doc = $description]
                pub fn $name(&self) -> u64 {
                    self.stats.$name
                }
            )*)*

            /// Returns every metric, each named after the method that returns it. Later versions may add
            /// metrics.
            pub fn iter(&self) -> impl Iterator<Item = Metric> + use<> {
                [$($(Metric {
                    name: stringify!($name),
                    description: $description.trim_ascii(),
                    is_counter: $is_counter,
                    value: self.stats.$name,
                },)*)*]
                .into_iter()
            }
        }
    };
}

stats! {
    true => [
        /// Messages sent.
        messages_sent,
        /// Bytes in the messages sent.
        bytes_sent,
        /// Messages that came to a receive.
        messages_received,
        /// Bytes in the messages received.
        bytes_received,
        /// Writes to peers' memory.
        writes,
        /// Bytes written to peers' memory.
        bytes_written,
        /// Reads of peers' memory.
        reads,
        /// Bytes read from peers' memory.
        bytes_read,
        /// Atomic operations on peers' memory.
        atomics,
        /// Times that a transfer had to be tried again, because the provider was not ready.
        retries,
        /// Transfers and receives that failed after they had begun, time-outs included.
        errors,
        /// Times that the domain's thread went to sleep for lack of work.
        sleeps,
    ]
    false => [
        /// Connections and endpoints that exist.
        endpoints,
        /// Transfers that are queued or in flight.
        pending_transfers,
        /// Bytes registered with the provider, where hardware may need a region twice.
        registered_bytes,
        /// Bytes of dropped regions and buffers that are kept, because a peer could still touch them.
        held_back_bytes,
    ]
}

impl Metrics {
    /// Returns a number that identifies the domain within this process, and is never reused. Log messages
    /// show it in the field `id`.
    pub fn domain_id(&self) -> u64 {
        self.domain_id
    }

    /// Returns the domain's provider.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(crate) fn new(domain_id: u64, provider: Arc<Provider>, stats: Stats) -> Self {
        Self {
            domain_id,
            provider,
            stats,
        }
    }
}

impl Metric {
    /// Returns the metric's name, such as `bytes_sent`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Returns one line that describes what the metric measures.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// Returns `true` for a counter, which only ever rises, and `false` for a gauge, which can also fall.
    pub fn is_counter(&self) -> bool {
        self.is_counter
    }

    /// Returns the value that the metric had when the snapshot was taken.
    pub fn value(&self) -> u64 {
        self.value
    }
}

impl Stats {
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent = self.bytes_sent.wrapping_add(len as u64);
    }

    #[inline(always)]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
    }
}
