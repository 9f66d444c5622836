//! The two halves of a plain client's socket, and when closing it gives a reset.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::{TcpStream, tcp};

pub(super) struct PlainReader {
    pub(super) socket: tcp::OwnedReadHalf,
    has_abandoned: Arc<AtomicBool>,
}

pub(super) struct PlainWriter {
    pub(super) socket: tcp::OwnedWriteHalf,
    /// The reader was dropped with bytes that it had taken from the socket.
    has_abandoned: Arc<AtomicBool>,
    has_written: bool,
}

pub(super) fn split(socket: TcpStream) -> (PlainReader, PlainWriter) {
    let ((reading, writing), has_abandoned) = (socket.into_split(), Arc::default());
    let reader = PlainReader {
        socket: reading,
        has_abandoned: Arc::clone(&has_abandoned),
    };
    let writer = PlainWriter {
        socket: writing,
        has_abandoned,
        has_written: false,
    };
    (reader, writer)
}

pub(super) fn reset_on_close(socket: &TcpStream, resets: bool) {
    // It fails only if the socket is no longer connected.
    let _ = rustix::net::sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

impl PlainReader {
    pub(super) fn abandon_unread(&self) {
        self.has_abandoned.store(true, Ordering::Relaxed);
    }
}

impl PlainWriter {
    #[inline]
    pub(super) fn for_writing(&mut self) -> Pin<&mut tcp::OwnedWriteHalf> {
        self.has_written = true;
        Pin::new(&mut self.socket)
    }

    pub(super) fn close(self, sends_end_of_file: bool) {
        // A reset discards what the kernel has yet to send, which could be the end of a reply.
        if !self.has_written && self.has_abandoned.load(Ordering::Relaxed) {
            reset_on_close(self.socket.as_ref(), true);
        }
        if !sends_end_of_file {
            self.socket.forget();
        }
    }
}
