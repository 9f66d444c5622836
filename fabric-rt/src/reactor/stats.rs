//! Snapshots of what a domain has done.

use std::sync::Arc;

use crate::provider::Provider;

/// What one domain has done since it was opened, and what it holds. From [`metrics`](crate::metrics) or
/// [`Domain::metrics`](crate::Domain::metrics).
///
/// Operations are libfabric's, counted when the provider takes them. So a write that is split counts
/// several times, and the frames of streams and collectives count too.
#[derive(Clone, Debug)]
pub struct Metrics {
    domain_id: u64,
    provider: Arc<Provider>,
    stats: Stats,
}

/// One figure of [`Metrics`], with what an exporter needs to know of it.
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

            /// Every figure, under the name of its method. Later versions may add some.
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
    /// A number that no other domain of this process has had. The log calls it `id`.
    pub fn domain_id(&self) -> u64 {
        self.domain_id
    }

    /// The domain's provider.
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
    /// Its name, such as `bytes_sent`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it measures, in a sentence.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// Whether it only ever rises. Otherwise it is a gauge.
    pub fn is_counter(&self) -> bool {
        self.is_counter
    }

    /// Its value when the snapshot was taken.
    pub fn value(&self) -> u64 {
        self.value
    }
}

impl Stats {
    #[inline(always)]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.messages_received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
    }
}
