//! The two halves of a plain client's socket, and when closing it gives a reset.

use std::io::{self, IoSlice};
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, tcp};

use crate::net::metrics::OpenStream;

pub(crate) struct PlainReader {
    pub(crate) socket: tcp::OwnedReadHalf,
    shared: Arc<Shared>,
}

pub(crate) struct PlainWriter {
    pub(crate) socket: tcp::OwnedWriteHalf,
    shared: Arc<Shared>,
    has_written: AtomicBool,
}

struct Shared {
    /// The reader was dropped with bytes that it had taken from the socket.
    has_abandoned: AtomicBool,
    /// A panic cannot leave a counter half changed.
    open: AssertUnwindSafe<OpenStream>,
}

/// `taken` bytes have been read from the socket already.
pub(crate) fn split(socket: TcpStream, taken: usize) -> (PlainReader, PlainWriter) {
    let (reading, writing) = socket.into_split();
    let shared = Arc::new(Shared {
        has_abandoned: AtomicBool::new(false),
        open: AssertUnwindSafe(OpenStream::new("plain")),
    });
    shared.open.count_read(taken);
    let reader = PlainReader {
        socket: reading,
        shared: Arc::clone(&shared),
    };
    let writer = PlainWriter {
        socket: writing,
        shared,
        has_written: AtomicBool::new(false),
    };
    (reader, writer)
}

pub(crate) fn reset_on_close(socket: &TcpStream, resets: bool) {
    // It fails only if the socket is no longer connected.
    let _ = rustix::net::sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

impl PlainReader {
    pub(crate) fn abandon_unread(&self) {
        self.shared.has_abandoned.store(true, Ordering::Relaxed);
    }

    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.shared.open.count_read(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }

    /// Up to `len` bytes that the kernel has. It reads only if there are any, since a reset is reported only once.
    pub(crate) fn take_arrived(&self, len: usize) -> io::Result<Vec<u8>> {
        let socket = self.socket.as_ref();
        let mut arrived = vec![0; len.min(rustix::io::ioctl_fionread(socket)? as usize)];
        if !arrived.is_empty() {
            let count = rustix::io::read(socket, &mut arrived)?;
            self.shared.open.count_read(count);
            arrived.truncate(count);
        }
        Ok(arrived)
    }

    /// Counts the bytes of a read from the socket.
    pub(crate) fn count(&self, read: io::Result<usize>) -> io::Result<usize> {
        read.inspect(|&len| self.shared.open.count_read(len))
    }
}

impl PlainWriter {
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, slices));
        Poll::Ready(self.count(written))
    }

    pub(crate) fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.count(self.socket.try_write_vectored(slices))
    }

    fn count(&self, written: io::Result<usize>) -> io::Result<usize> {
        self.has_written.store(true, Ordering::Relaxed);
        written.inspect(|&len| self.shared.open.count_written(len))
    }

    pub(crate) fn close(self, sends_end_of_file: bool) {
        // A reset discards what the kernel has yet to send, which could be the end of a reply.
        if !self.has_written.load(Ordering::Relaxed)
            && self.shared.has_abandoned.load(Ordering::Relaxed)
        {
            reset_on_close(self.socket.as_ref(), true);
        }
        if !sends_end_of_file {
            self.socket.forget();
        }
    }
}
