//! What streams report to the `metrics` crate. Without that feature, all of this does nothing.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::time::Duration;

/// Why a stream did not get the first transport that its client could have offered.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fallback {
    /// The handshake came through a proxy.
    Proxy,
    /// Both sides have the provider, and it did not connect.
    Unreachable,
    /// That happened a short while ago.
    Remembered,
    /// The server lacks the provider, or does not allow it.
    Declined,
}

/// What a stream has done since it was opened.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) bytes_written: u64,
    pub(super) bytes_read: u64,
    pub(super) credit_wait: Duration,
}

/// Counts a stream as open while it lives.
pub(super) struct OpenStream {
    #[cfg(feature = "metrics")]
    handles: (::metrics::Gauge, [::metrics::Counter; 3]),
    reported: Totals,
}

#[cfg(feature = "metrics")]
fn describe() {
    use ::metrics::{Unit, describe_counter, describe_gauge};
    static DESCRIBE: std::sync::Once = std::sync::Once::new();
    DESCRIBE.call_once(|| {
        describe_gauge!("fabric_streams_open", "Streams that are open.");
        describe_counter!(
            "fabric_stream_fallbacks_total",
            "Streams that did not get their best transport."
        );
        describe_counter!(
            "fabric_stream_handshake_failures_total",
            "Handshakes that gave no stream."
        );
        describe_counter!(
            "fabric_stream_keep_alive_failures_total",
            "Streams whose peer fell silent."
        );
        describe_counter!(
            "fabric_stream_written_bytes_total",
            Unit::Bytes,
            "Bytes written to streams."
        );
        describe_counter!(
            "fabric_stream_read_bytes_total",
            Unit::Bytes,
            "Bytes read from streams."
        );
        describe_counter!(
            "fabric_stream_credit_wait_microseconds_total",
            Unit::Microseconds,
            "Time for which writers had filled their peers' windows."
        );
    });
}

pub(super) fn count_fallback(reason: Fallback) {
    #[cfg(feature = "metrics")]
    ::metrics::counter!("fabric_stream_fallbacks_total", "reason" => format!("{reason:?}").to_lowercase())
        .increment(1);
}

pub(super) fn count_failed_handshake(side: &'static str) {
    #[cfg(feature = "metrics")]
    {
        describe();
        ::metrics::counter!("fabric_stream_handshake_failures_total", "side" => side).increment(1);
    }
}

pub(super) fn count_keep_alive_failure() {
    #[cfg(feature = "metrics")]
    ::metrics::counter!("fabric_stream_keep_alive_failures_total").increment(1);
}

impl OpenStream {
    pub(super) fn new(transport: impl std::fmt::Display) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            handles: {
                describe();
                let labels = [("transport", transport.to_string())];
                let open = ::metrics::gauge!("fabric_streams_open", &labels);
                open.increment(1);
                let names = [
                    "fabric_stream_written_bytes_total",
                    "fabric_stream_read_bytes_total",
                    "fabric_stream_credit_wait_microseconds_total",
                ];
                (open, names.map(|name| ::metrics::counter!(name, &labels)))
            },
            reported: Totals::default(),
        }
    }

    /// For a plain stream, whose every read and write is a system call anyway.
    pub(super) fn count_written(&self, len: usize) {
        #[cfg(feature = "metrics")]
        self.handles.1[0].increment(len as u64);
    }

    pub(super) fn count_read(&self, len: usize) {
        #[cfg(feature = "metrics")]
        self.handles.1[1].increment(len as u64);
    }

    /// Other streams report now and then, so that no counter is shared on the path of a message.
    pub(super) fn report(&mut self, totals: Totals) {
        let before = std::mem::replace(&mut self.reported, totals);
        #[cfg(feature = "metrics")]
        {
            let [written, read, waited] = &self.handles.1;
            written.increment(totals.bytes_written - before.bytes_written);
            read.increment(totals.bytes_read - before.bytes_read);
            waited.increment(
                (totals.credit_wait.as_micros() - before.credit_wait.as_micros()) as u64,
            );
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        #[cfg(feature = "metrics")]
        self.handles.0.decrement(1);
    }
}
