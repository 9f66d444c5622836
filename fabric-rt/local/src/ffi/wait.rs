//! Sleeping on completion queues and counters.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use fabric_sys::*;
use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io;

use super::counter::CounterObject;
use super::object::Shared;
use super::queue::QueueObject;
use super::{array, code};
use crate::domain::Domain;
use crate::error::{Error, Result};

/// A blocking call polls this often before it sleeps, which takes about as long as waking would.
const SPINS: usize = 512;
/// It sleeps for no longer while the wait descriptor cannot be relied on.
const NAP: Duration = Duration::from_millis(1);

/// The wait object of a queue or a counter.
pub(super) enum Waiter {
    None,
    /// The application waits only within our calls. `fi_cq_signal` writes to the `eventfd`.
    Hidden(OwnedFd),
    /// The same, with its own copy of the domain's descriptor, so that one epoll set can have several.
    Descriptor(OwnedFd, OwnedFd),
}

impl Waiter {
    pub(super) fn new(domain: &Domain, kind: fi_wait_obj) -> Result<Self> {
        let signal = || event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(match kind {
            FI_WAIT_NONE => Self::None,
            FI_WAIT_YIELD => Self::Hidden(signal()?),
            FI_WAIT_UNSPEC | FI_WAIT_FD => {
                Self::Descriptor(signal()?, io::fcntl_dupfd_cloexec(domain.wait_fd(), 3)?)
            }
            _ => return Err(Error::NOT_IMPLEMENTED),
        })
    }

    fn signal_file(&self) -> Result<&OwnedFd> {
        match self {
            Self::None => Err(Error::NOT_IMPLEMENTED),
            Self::Hidden(signal) | Self::Descriptor(signal, _) => Ok(signal),
        }
    }

    /// Ends a blocking call. It is the one thing that another thread may do meanwhile.
    pub(super) fn signal(&self) -> Result {
        Ok(io::write(self.signal_file()?, &1_u64.to_ne_bytes()).map(drop)?)
    }

    /// # Safety
    ///
    /// As for `fi_control`.
    pub(super) unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: each command writes this type.
        unsafe {
            match (command as u32, self) {
                (FI_GETWAIT, Self::Descriptor(_, file)) => {
                    argument.cast::<c_int>().write(file.as_raw_fd())
                }
                (FI_GETWAITOBJ, Self::Descriptor(..)) => {
                    argument.cast::<fi_wait_obj>().write(FI_WAIT_FD)
                }
                (FI_GETWAITOBJ, Self::Hidden(_)) => {
                    argument.cast::<fi_wait_obj>().write(FI_WAIT_YIELD)
                }
                (FI_GETWAIT | FI_GETWAITOBJ, _) => return -libc::ENODATA,
                _ => return code(Err(Error::NOT_IMPLEMENTED)),
            }
        }
        0
    }

    /// Makes progress until `is_ready`, and says whether that came before a signal and the time limit.
    pub(super) fn block(
        &self,
        domain: &mut Domain,
        milliseconds: c_int,
        is_ready: impl Fn(&Domain) -> bool,
    ) -> Result<bool> {
        let signal = self.signal_file()?;
        let limit = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        let deadline = limit.map(|limit| Instant::now() + limit);
        loop {
            for _ in 0..SPINS {
                if is_ready(domain) {
                    return Ok(true);
                }
                domain.progress();
            }
            let prepared = domain.prepare_to_sleep();
            if is_ready(domain) {
                return Ok(true);
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let sleep = match prepared {
                Ok(()) => left,
                Err(Error::AGAIN) => Some(Duration::ZERO),
                Err(_) => Some(left.map_or(NAP, |left| left.min(NAP))),
            };
            let sleep = sleep.and_then(|sleep| Timespec::try_from(sleep).ok());
            let mut files = [signal.as_fd(), domain.wait_fd()]
                .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            let _ = event::poll(&mut files, sleep.as_ref());
            let is_signalled =
                !files[0].revents().is_empty() && io::read(signal, &mut [0; 8]).is_ok();
            if is_signalled || left.is_some_and(|left| left.is_zero()) {
                return Ok(false);
            }
        }
    }
}

pub(super) unsafe extern "C" fn try_wait(
    _: *mut fid_fabric,
    objects: *mut *mut fid,
    count: c_int,
) -> c_int {
    let prepare = |domain: &Shared, has_news: &dyn Fn(&Domain) -> bool| {
        // SAFETY: rule 1.
        let domain = unsafe { domain.get() };
        Error::AGAIN.unless(!has_news(domain))?;
        let prepared = domain.prepare_to_sleep();
        Error::AGAIN.unless(!has_news(domain)).and(prepared)
    };
    // SAFETY: rule 1, and an object's class tells its type.
    let prepare_one = |&object: &*mut fid| unsafe {
        match (*object).fclass as u32 {
            FI_CLASS_CQ => {
                let queue = QueueObject::get(object);
                prepare(&queue.domain, &|domain| queue.has_entries(domain))
            }
            FI_CLASS_CNTR => {
                let counter = CounterObject::get(object);
                prepare(&counter.domain, &|domain| counter.has_moved(domain))
            }
            _ => Err(Error::INVALID),
        }
    };
    // SAFETY: rule 1.
    let objects = unsafe { array(objects, count.max(0) as usize) };
    // Preparing one of a domain's objects can bring news for an earlier one.
    let rounds = if objects.len() > 1 { 2 } else { 1 };
    code((0..rounds).try_for_each(|_| objects.iter().try_for_each(prepare_one)))
}
