//! The TCP sockets of a domain on the tcp provider, as `interpose` reports them.
//!
//! The provider makes every call on them from within one of ours, so *the lock* covers everything here.

mod framing;
mod keep_alive;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric_sys as sys;
use fnv::{FnvHashMap, FnvHashSet};

pub(crate) use self::framing::Direction;
use self::framing::Framing;
use super::Liveness;

thread_local! {
    /// Those of the domain whose lock this thread holds, or null.
    static CURRENT: Cell<*const Sockets> = const { Cell::new(ptr::null()) };
}

/// A domain's hold on its sockets. It is empty on other providers.
#[derive(Default)]
pub(crate) struct Tracker(Option<Rc<Sockets>>);

// SAFETY: this is the only owner, and `CURRENT` points to the sockets only under the domain's lock.
unsafe impl Send for Tracker {}

#[derive(Default)]
pub(crate) struct Sockets {
    /// Those that were accepted or connected.
    all: RefCell<FnvHashMap<RawFd, Box<Socket>>>,
    paused: RefCell<FnvHashSet<RawFd>>,
    /// When the latest attempt to connect began, for each address at which it found nobody listening.
    refusals: RefCell<FnvHashMap<(IpAddr, u16), Instant>>,
    /// The sockets that may still be using each key of a closed region.
    users: RefCell<FnvHashMap<u64, Vec<RawFd>>>,
    last_named: Cell<Option<RawFd>>,
    /// The provider has opened a socket through our hook, which shows that the hooks reach it.
    is_hooked: Cell<bool>,
    has_lost_track: Cell<bool>,
}

struct Socket {
    origin: Origin,
    framing: Framing,
    is_probed: bool,
    /// The address of its connection's `fid`, and how long the peer may be silent.
    watch: Option<(usize, Duration)>,
}

enum Origin {
    /// The listener is `None` once it has been closed.
    Accepted { listener: Option<RawFd> },
    Connected {
        attempt: Option<(SocketAddr, Instant)>,
    },
}

impl Tracker {
    /// `sees_all` says that every call on a socket is reported.
    pub(crate) fn new(sees_all: bool) -> Self {
        let sockets = Sockets::default();
        // With these settings, the provider moves its bytes through io_uring.
        let is_bypassed = ["FI_TCP_IO_URING", "FI_NET_IO_URING"]
            .iter()
            .any(|name| std::env::var_os(name).is_some());
        sockets.has_lost_track.set(!sees_all || is_bypassed);
        Self(Some(Rc::new(sockets)))
    }

    /// Has this thread's calls reported here, until [`leave`](Self::leave).
    ///
    /// # Safety
    ///
    /// The thread must hold the domain's lock until then.
    #[inline]
    pub(crate) unsafe fn enter(&self) {
        CURRENT.replace(self.0.as_ref().map_or(ptr::null(), Rc::as_ptr));
    }

    #[inline]
    pub(crate) fn leave() {
        CURRENT.replace(ptr::null());
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&Sockets> {
        self.0.as_deref()
    }

    /// The sockets, if all that has ever happened on them is known.
    pub(crate) fn complete(&self) -> Option<&Sockets> {
        (self.get()).filter(|sockets| sockets.is_hooked.get() && !sockets.has_lost_track.get())
    }
}

/// What `interpose` calls.
impl Sockets {
    #[inline]
    pub(crate) fn with_current<T>(work: impl FnOnce(&Self) -> T) -> Option<T> {
        // SAFETY: it is set only while this thread holds the lock of a domain, which owns the sockets.
        unsafe { CURRENT.get().as_ref() }.map(work)
    }

    pub(crate) fn opened(&self) {
        self.is_hooked.set(true);
    }

    pub(crate) fn lose_track(&self) {
        self.has_lost_track.set(true);
    }

    pub(crate) fn accepted(&self, fd: RawFd, listener: RawFd) {
        let listener = Some(listener);
        self.add(fd, Origin::Accepted { listener });
        keep_alive::probe_seldom(borrow(&fd));
    }

    pub(crate) fn connecting(&self, fd: RawFd, peer: Option<SocketAddr>) {
        let attempt = peer.map(|peer| (peer, Instant::now()));
        self.add(fd, Origin::Connected { attempt });
    }

    pub(crate) fn refused(&self, fd: RawFd) {
        /// A transfer that waits asks within milliseconds, and else tries to connect again.
        const MOST_KEPT: usize = 1024;
        let mut refusals = self.refusals.borrow_mut();
        if refusals.len() == MOST_KEPT {
            refusals.clear();
        }
        if let Some(Origin::Connected { attempt }) =
            self.all.borrow().get(&fd).map(|one| &one.origin)
        {
            refusals.extend(attempt.map(|(peer, begun)| ((peer.ip(), peer.port()), begun)));
        }
    }

    pub(crate) fn named(&self, fd: RawFd) {
        self.last_named.set(Some(fd));
    }

    /// See [`Framing::feed`].
    #[inline]
    pub(crate) fn moved(
        &self,
        fd: RawFd,
        direction: Direction,
        len: usize,
        copy: impl Fn(usize, &mut [u8]),
    ) {
        let mut all = self.all.borrow_mut();
        let Some(socket) = all.get_mut(&fd) else {
            return;
        };
        // Not sooner, because libfabric 2 turns the probes off at the end of its handshake.
        if !socket.is_probed && socket.framing.is_established() {
            socket.is_probed = true;
            keep_alive::probe_seldom(borrow(&fd));
        }
        socket.framing.feed(direction, len, copy);
    }

    #[inline]
    pub(crate) fn is_paused(&self, fd: RawFd) -> bool {
        let paused = self.paused.borrow();
        !paused.is_empty() && paused.contains(&fd)
    }

    pub(crate) fn closing(&self, fd: RawFd) {
        self.paused.borrow_mut().remove(&fd);
        let mut all = self.all.borrow_mut();
        if all.remove(&fd).is_none()
            && rustix::net::sockopt::socket_acceptconn(borrow(&fd)) == Ok(true)
        {
            for socket in all.values_mut() {
                if let Origin::Accepted { listener } = &mut socket.origin {
                    listener.take_if(|listener| *listener == fd);
                }
            }
        }
    }

    fn add(&self, fd: RawFd, origin: Origin) {
        let socket = Socket {
            origin,
            framing: Framing::default(),
            is_probed: false,
            watch: None,
        };
        self.all.borrow_mut().insert(fd, Box::new(socket));
    }
}

/// What the reactor asks.
impl Sockets {
    /// Whether some peer's read or write with the key of a closed region may be under way. None can begin,
    /// so only the first call looks at every socket.
    pub(crate) fn may_use(&self, key: u64) -> bool {
        let (all, mut users) = (self.all.borrow(), self.users.borrow_mut());
        let mut left = (users.remove(&key)).unwrap_or_else(|| all.keys().copied().collect());
        left.retain(|fd| all.get(fd).is_some_and(|one| one.framing.may_use(key)));
        let is_used = !left.is_empty();
        users.extend(is_used.then_some((key, left)));
        is_used
    }

    /// The socket of one of the provider's connections, which shows when it is asked for its address.
    ///
    /// # Safety
    ///
    /// The lock, and the connection must be open.
    pub(crate) unsafe fn of_connection(&self, connection: *mut sys::fid_ep) -> Option<RawFd> {
        let mut address = [0_u64; 16];
        let mut len = size_of_val(&address);
        self.last_named.set(None);
        // SAFETY: the caller's promise, and `len` is the buffer's size.
        unsafe { sys::fi_getname(connection.cast(), address.as_mut_ptr().cast(), &raw mut len) };
        (self.last_named.take()).filter(|fd| self.all.borrow().contains_key(fd))
    }

    /// Keeps the provider from reading the socket, so that TCP holds the sender back; or lets it again.
    pub(crate) fn set_paused(&self, fd: RawFd, is_paused: bool) {
        let mut paused = self.paused.borrow_mut();
        match is_paused {
            true => paused.insert(fd),
            false => paused.remove(&fd),
        };
    }

    pub(crate) fn has_paused(&self) -> bool {
        !self.paused.borrow().is_empty()
    }

    pub(crate) fn was_refused(&self, peer: SocketAddr, since: Instant) -> bool {
        let refusals = self.refusals.borrow();
        (refusals.get(&(peer.ip(), peer.port()))).is_some_and(|&begun| begun >= since)
    }

    /// Has `connection` count as cut off once its peer has been silent for `limit`.
    pub(crate) fn watch(&self, fd: RawFd, connection: usize, limit: Duration) {
        if let Some(socket) = self.all.borrow_mut().get_mut(&fd) {
            (socket.is_probed, socket.watch) = (true, Some((connection, limit)));
            keep_alive::probe_within(borrow(&fd), limit);
        }
    }

    pub(crate) fn liveness(&self, fd: RawFd, connection: usize) -> Liveness {
        // The provider may have closed the socket, and another connection may have its number.
        match self.all.borrow().get(&fd).and_then(|socket| socket.watch) {
            Some((watched, limit)) if watched == connection => {
                keep_alive::time_left(borrow(&fd), limit)
                    .map_or(Liveness::CutOff, Liveness::AskAgainIn)
            }
            _ => Liveness::Unknown,
        }
    }

    /// Hangs up on the clients that had yet to send their request when their listener was closed.
    ///
    /// # Safety
    ///
    /// The provider's only record of those sockets must be in an epoll set, or in an event queue that has
    /// been closed. It then never closes them itself.
    pub(crate) unsafe fn hang_up_on_orphans(&self) {
        self.all.borrow_mut().retain(|fd, socket| {
            let is_orphan = matches!(socket.origin, Origin::Accepted { listener: None })
                && socket.framing.is_silent();
            if is_orphan {
                // SAFETY: the caller's promise. A shutdown would make the socket readable, and the provider
                // would then follow a pointer to the closed listener.
                unsafe { rustix::io::close(*fd) };
            }
            !is_orphan
        });
    }
}

fn borrow(fd: &RawFd) -> BorrowedFd<'_> {
    // SAFETY: a descriptor is given here only while the provider has it open, and is never -1.
    unsafe { BorrowedFd::borrow_raw(*fd) }
}
