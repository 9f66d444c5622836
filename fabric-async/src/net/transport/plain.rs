//! The two halves of a plain client's socket, and when closing it gives a reset.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::{TcpStream, tcp};

use crate::net::metrics::OpenStream;

pub(crate) struct PlainReader {
    pub(crate) socket: tcp::OwnedReadHalf,
    has_abandoned: Arc<AtomicBool>,
}

pub(crate) struct PlainWriter {
    pub(crate) socket: tcp::OwnedWriteHalf,
    /// The reader was dropped with bytes that it had taken from the socket.
    has_abandoned: Arc<AtomicBool>,
    has_written: AtomicBool,
    _open: OpenStream,
}

pub(crate) fn split(socket: TcpStream) -> (PlainReader, PlainWriter) {
    let ((reading, writing), has_abandoned) = (socket.into_split(), Arc::default());
    let reader = PlainReader {
        socket: reading,
        has_abandoned: Arc::clone(&has_abandoned),
    };
    let writer = PlainWriter {
        socket: writing,
        has_abandoned,
        has_written: AtomicBool::new(false),
        _open: OpenStream::new("plain"),
    };
    (reader, writer)
}

pub(crate) fn reset_on_close(socket: &TcpStream, resets: bool) {
    // It fails only if the socket is no longer connected.
    let _ = rustix::net::sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

impl PlainReader {
    pub(crate) fn abandon_unread(&self) {
        self.has_abandoned.store(true, Ordering::Relaxed);
    }
}

impl PlainWriter {
    #[inline]
    pub(crate) fn for_writing(&mut self) -> Pin<&mut tcp::OwnedWriteHalf> {
        *self.has_written.get_mut() = true;
        Pin::new(&mut self.socket)
    }

    pub(crate) fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.has_written.store(true, Ordering::Relaxed);
        self.socket.try_write_vectored(slices)
    }

    pub(crate) fn close(self, sends_end_of_file: bool) {
        // A reset discards what the kernel has yet to send, which could be the end of a reply.
        if !self.has_written.load(Ordering::Relaxed) && self.has_abandoned.load(Ordering::Relaxed) {
            reset_on_close(self.socket.as_ref(), true);
        }
        if !sends_end_of_file {
            self.socket.forget();
        }
    }
}
