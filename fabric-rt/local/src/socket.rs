//! The Unix sockets: finding a peer, checking its user, and passing shared memory to it.
//!
//! The side that connects sends a [`Hello`] and starts to write records at once, so it never waits for the
//! other. That answers with one byte, the *welcome*, which brings its doorbell. Every later byte is a wake-up.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::error::{Error, Result};
use crate::name::Name;

/// The version of the hello, of the layout of shared memory and of the records. Both sides must have the same.
pub(crate) const VERSION: u8 = 1;

const MAGIC: &[u8; 8] = b"fi_local";
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// It comes with two descriptors: the link's memory, and the sender's doorbell.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// The link's bit in the sender's doorbell.
    pub(crate) bit: u8,
    /// The key of the rings' stamps.
    pub(crate) key: u64,
    pub(crate) name: Name,
}

/// What a link's socket had to say.
pub(crate) enum Heard {
    /// Wake-ups, or nothing.
    Alive,
    Welcome {
        bit: u8,
        doorbell: OwnedFd,
    },
    End,
}

impl Hello {
    const LEN: usize = 19 + Name::MAX_LEN;

    pub(crate) fn encode(&self) -> Vec<u8> {
        let name = self.name.as_bytes();
        let small = [VERSION, self.bit, name.len() as u8];
        let mut bytes = [MAGIC, &small[..], &self.key.to_le_bytes(), name].concat();
        bytes.resize(Self::LEN, 0);
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION, bit, len], rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()? else {
            return None;
        };
        let (key, name) = rest.split_first_chunk()?;
        (bytes.len() == Self::LEN).then_some(Self {
            bit,
            key: u64::from_le_bytes(*key),
            name: Name::new(name.get(..len.into())?)?,
        })
    }

    pub(crate) fn send(&self, socket: &OwnedFd, files: [BorrowedFd<'_>; 2]) -> Result {
        send(socket, &self.encode(), &files).map_err(|error| match error {
            // The user has too many descriptors on their way to peers that have yet to accept.
            Errno::TOOMANYREFS => Error::AGAIN,
            Errno::PIPE => Error::RESET,
            other => other.into(),
        })
    }

    /// Reads the hello and leaves it in the socket, so that a lack of descriptors or memory loses nothing.
    pub(crate) fn peek(socket: &OwnedFd) -> Result<(Self, [OwnedFd; 2])> {
        let mut bytes = [0; Self::LEN];
        let (len, files, is_cut) = receive(socket, &mut bytes, RecvFlags::PEEK)?;
        let hello = Self::decode(&bytes[..len]).ok_or(Error::CORRUPT)?;
        match files.try_into() {
            Ok(files) => Ok((hello, files)),
            Err(_) if is_cut => Err(Errno::MFILE.into()),
            Err(_) => Err(Error::CORRUPT),
        }
    }

    /// Takes the hello out of the socket, and answers it.
    pub(crate) fn welcome(socket: &OwnedFd, bit: u8, doorbell: BorrowedFd<'_>) {
        let _ = net::recv(socket, &mut [0; Self::LEN], RecvFlags::empty());
        // A peer that does not get it sends each wake-up through the socket.
        let _ = send(socket, &[bit], &[doorbell]);
    }
}

pub(crate) fn listen(name: &Name) -> Result<OwnedFd> {
    // Now, since accepting may take the last descriptor.
    maps_everybody();
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    net::bind(&socket, &name.socket_address()?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Gives [`Error::AGAIN`] if the peer's backlog is full.
pub(crate) fn connect(name: &Name) -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    match net::connect(&socket, &name.socket_address()?) {
        Err(Errno::CONNREFUSED) => return Err(Error::NO_PEER),
        other => other?,
    }
    Error::DENIED.unless(is_same_user(&socket))?;
    Ok(socket)
}

/// Gives [`Error::AGAIN`] if nobody waits, and [`Error::DENIED`] for another user.
pub(crate) fn accept(listener: &OwnedFd) -> Result<OwnedFd> {
    let socket = net::accept_with(listener, FLAGS)?;
    Error::DENIED.unless(is_same_user(&socket))?;
    Ok(socket)
}

pub(crate) fn wake(socket: &OwnedFd) {
    // A full socket has woken the peer already, and a broken one is reported by epoll.
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

pub(crate) fn hear(socket: &OwnedFd) -> Heard {
    let mut bytes = [0; 64];
    match receive(socket, &mut bytes, RecvFlags::empty()) {
        Ok((1.., mut files, _)) => files.pop().map_or(Heard::Alive, |doorbell| {
            let bit = bytes[0];
            Heard::Welcome { bit, doorbell }
        }),
        Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => Heard::Alive,
        Ok(_) | Err(_) => Heard::End,
    }
}

/// Ends the socket even if a forked child still has a copy of it.
pub(crate) fn shut_down(socket: &OwnedFd) {
    let _ = net::shutdown(socket, net::Shutdown::Both);
}

fn is_same_user(socket: &OwnedFd) -> bool {
    let mut peer = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // rustix's own type cannot hold the process id 0, which a peer in another PID namespace has.
    // SAFETY: the option writes a `ucred`. A failure leaves an id that no user has.
    unsafe {
        let (fd, value) = (std::os::fd::AsRawFd::as_raw_fd(socket), &raw mut peer);
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            value.cast(),
            &raw mut len,
        );
    }
    // A user namespace shows all users that it does not map under this one id.
    const OVERFLOW: u32 = 65534;
    peer.uid == rustix::process::geteuid().as_raw() && (peer.uid != OVERFLOW || maps_everybody())
}

/// Whether this user namespace maps every user. Without a free descriptor, it gives the latest answer.
fn maps_everybody() -> bool {
    static LATEST: AtomicBool = AtomicBool::new(false);
    if let Ok(map) = std::fs::read_to_string("/proc/self/uid_map") {
        let is_whole = map.split_whitespace().eq(["0", "0", "4294967295"]);
        LATEST.store(is_whole, Ordering::Relaxed);
    }
    LATEST.load(Ordering::Relaxed)
}

fn send(socket: &OwnedFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// The number of bytes, the descriptors, and whether any of those were left out.
fn receive(
    socket: impl AsFd,
    bytes: &mut [u8],
    flags: RecvFlags,
) -> rustix::io::Result<(usize, Vec<OwnedFd>, bool)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut files = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            files.extend(rights);
        }
    }
    let is_cut = message.flags.contains(ReturnFlags::CTRUNC) && files.len() < 2;
    Ok((message.bytes, files, is_cut))
}
