//! Notices a peer that is cut off, from TCP's own probes and acknowledgements.
//!
//! The kernel probes an idle link, and we decide when to give up. Its own verdict would reach us as an
//! orderly close. And `TCP_USER_TIMEOUT` would also end a link whose reader is merely slow.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::net::sockopt;

/// The most unanswered probes that the kernel can be told to bear.
const MOST_PROBES: u32 = 127;

/// For a link that nobody watches, so that a host that has vanished does not keep a descriptor for ever.
/// The kernel gives up after about 20 minutes, by when the peer has given up on whatever it had sent.
pub(super) fn probe_seldom(socket: BorrowedFd<'_>) {
    probe(socket, Duration::from_secs(120), 9);
}

pub(super) fn probe_within(socket: BorrowedFd<'_>, limit: Duration) {
    probe(socket, (limit / 4).max(Duration::from_secs(1)), MOST_PROBES);
}

/// These fail only on a socket that is already broken.
fn probe(socket: BorrowedFd<'_>, interval: Duration, count: u32) {
    let interval = Duration::from_secs(interval.as_secs());
    let _ = sockopt::set_tcp_keepidle(socket, interval);
    let _ = sockopt::set_tcp_keepintvl(socket, interval);
    let _ = sockopt::set_tcp_keepcnt(socket, count);
    let _ = sockopt::set_socket_keepalive(socket, true);
}

/// How soon to look again, or `None` if the peer has been silent for `limit`.
pub(super) fn time_left(socket: BorrowedFd<'_>, limit: Duration) -> Option<Duration> {
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and all zeros is a valid `tcp_info`.
    let info = unsafe {
        let (fd, value) = (socket.as_raw_fd(), info.as_mut_ptr().cast());
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len);
        info.assume_init()
    };
    let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    let silence = Duration::from_millis(silence.into());
    // A stalled reader is probed ever more seldom, so silence alone proves nothing.
    let is_unanswered = info.tcpi_probes.max(info.tcpi_retransmits) >= 2;
    (silence < limit || !is_unanswered).then(|| limit.saturating_sub(silence).max(limit / 8))
}
