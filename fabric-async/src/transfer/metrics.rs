//! What paged transfers report to the `metrics` crate. Without that feature, all of this does nothing.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

pub(super) fn count_bytes(direction: &'static str, len: usize) {
    #[cfg(feature = "metrics")]
    ::metrics::counter!("fabric_transfer_bytes_total", "direction" => direction)
        .increment(len as u64);
}

pub(super) fn count_cancel() {
    #[cfg(feature = "metrics")]
    ::metrics::counter!("fabric_transfer_cancels_total").increment(1);
}

pub(super) fn count_rail_failure() {
    #[cfg(feature = "metrics")]
    ::metrics::counter!("fabric_transfer_rail_failures_total").increment(1);
}

pub(super) fn change_quarantined_pages(change: f64) {
    #[cfg(feature = "metrics")]
    ::metrics::gauge!("fabric_transfer_quarantined_pages").increment(change);
}
