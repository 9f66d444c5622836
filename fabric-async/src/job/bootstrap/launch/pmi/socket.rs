//! The socket to the launcher.

use std::io::{self, BufRead, BufReader};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{SendFlags, send};
use tokio::io::{AsyncWrite, Interest};
use tokio::net::UnixStream;

use crate::{Error, ErrorKind, Result};

/// How long a process that is exiting waits for the launcher's last word.
const FAREWELL_LIMIT: Duration = Duration::from_secs(5);

/// Writes without raising `SIGPIPE`, which older versions of the standard library do on a Unix socket.
struct Quiet(UnixStream);

/// It takes any stream socket, since only reads and writes are made.
pub(super) fn stream(socket: &OwnedFd) -> Result<Box<dyn super::Stream>> {
    let socket = std::os::unix::net::UnixStream::from(socket.try_clone()?);
    socket.set_nonblocking(true)?;
    let reader = UnixStream::from_std(socket.try_clone()?)?;
    Ok(Box::new(tokio::io::join(
        reader,
        Quiet(UnixStream::from_std(socket)?),
    )))
}

/// Ends the conversation. It waits for the answer, or the launcher's own write would fail, and the job with it.
pub(super) fn say_farewell(socket: OwnedFd, ends_job: bool) -> io::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(FAREWELL_LIMIT))?;
    if ends_job {
        return Ok(send(&socket, b"cmd=abort exitcode=1\n", SendFlags::NOSIGNAL).map(drop)?);
    }
    send(&socket, b"cmd=finalize\n", SendFlags::NOSIGNAL)?;
    BufReader::new(socket).skip_until(b'\n').map(drop)
}

impl AsyncWrite for Quiet {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let socket = &self.0;
        loop {
            ready!(socket.poll_write_ready(cx))?;
            match socket.try_io(Interest::WRITABLE, || {
                Ok(send(socket, bytes, SendFlags::NOSIGNAL)?)
            }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Duplicates the socket that the launcher left open. The original stays open, being nobody's to close,
/// but is kept from the programs that this one starts.
pub(super) fn adopt(descriptor: RawFd) -> Result<OwnedFd> {
    let original = borrow(descriptor).ok_or_else(|| {
        let cause = format!(
            "PMI_FD is {descriptor}, which is no open socket from the launcher; a wrapper between the \
             launcher and this program must leave it open, or use `mpiexec -pmi-port`"
        );
        Error::new(ErrorKind::InvalidInput, cause)
    })?;
    fcntl_setfd(original, FdFlags::CLOEXEC).map_err(std::io::Error::from)?;
    Ok(original.try_clone_to_owned()?)
}

/// Whether the descriptor is a socket that a launcher has left open for this process.
pub(in super::super) fn is_inherited(descriptor: RawFd) -> bool {
    borrow(descriptor).is_some()
}

#[allow(unsafe_code)]
fn borrow(descriptor: RawFd) -> Option<BorrowedFd<'static>> {
    let file = std::fs::metadata(format!("/proc/self/fd/{descriptor}")).ok()?;
    // SAFETY: it was open a moment ago, and the launcher opened it for this process's PMI client to
    // use until the process ends. It is borrowed only to be marked and duplicated.
    let borrow = || unsafe { BorrowedFd::borrow_raw(descriptor) };
    let socket = file.file_type().is_socket().then(borrow)?;
    // A rank's child has the variable without the socket, and may have reused the number for its own.
    (!fcntl_getfd(socket).ok()?.contains(FdFlags::CLOEXEC)).then_some(socket)
}
