//! The event queues, which tell of connections coming and going.

use std::os::fd::RawFd;
use std::{ptr, slice};

use fabric_sys as sys;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fid::Fid;

/// Events read from one queue at a time. It bounds how long a storm of them holds the lock.
pub(in crate::reactor) const EVENT_BATCH: usize = 256;
/// Room for an entry and for more handshake data than any provider allows, in words.
const BUFFER_WORDS: usize = 128;

pub(super) struct EventQueue {
    pub(super) fid: Fid<sys::fid_eq>,
    pub(super) fd: Option<RawFd>,
}

/// An entry. Endpoints are named by the address of their `fid`.
pub(super) enum Event {
    Request {
        info: *mut sys::fi_info,
        data: Vec<u8>,
    },
    Connected {
        endpoint: usize,
        data: Vec<u8>,
    },
    Shutdown {
        endpoint: usize,
    },
    Failed {
        endpoint: usize,
        error: Error,
    },
    Other,
}

impl EventQueue {
    pub(super) fn open(fabric: &Fid<sys::fid_fabric>) -> Result<Self> {
        let open = |wait_obj| {
            let mut attributes = sys::fi_eq_attr {
                wait_obj,
                ..Default::default()
            };
            // SAFETY: the lock; the call writes a queue that we then own.
            unsafe {
                Fid::open("fi_eq_open", |out| {
                    sys::fi_eq_open(fabric.as_ptr(), &raw mut attributes, out, ptr::null_mut())
                })
            }
        };
        match open(sys::FI_WAIT_FD) {
            Ok(fid) => Ok(Self {
                fd: fid.wait_fd(),
                fid,
            }),
            Err(error) if error.kind() == ErrorKind::Exhausted => Err(error),
            Err(_) => open(sys::FI_WAIT_NONE).map(|fid| Self { fid, fd: None }),
        }
    }

    pub(super) fn read(&self) -> Option<Event> {
        let (mut kind, mut buffer) = (0, [0_u64; BUFFER_WORDS]);
        let (start, size) = (buffer.as_mut_ptr(), size_of_val(&buffer));
        // SAFETY: the lock; the buffer has `size` bytes. tcp takes a stale `EAGAIN` in `errno` to
        // mean that a client which hung up has more to say, and would then spin on its socket.
        let returned = unsafe {
            *libc::__errno_location() = 0;
            sys::fi_eq_read(self.fid.as_ptr(), &raw mut kind, start.cast(), size, 0)
        };
        if returned == -(sys::FI_EAVAIL as isize) {
            return self.read_error();
        }
        let len = usize::try_from(returned).ok()?.min(size);
        // SAFETY: the buffer is aligned, initialised and larger than an entry.
        let entry = unsafe { start.cast::<sys::fi_eq_cm_entry>().read() };
        let bytes = buffer.map(u64::to_ne_bytes);
        let data = bytes
            .as_flattened()
            .get(size_of_val(&entry)..len)
            .unwrap_or_default()
            .to_vec();
        let endpoint = entry.fid.addr();
        Some(match kind {
            sys::FI_CONNREQ => Event::Request {
                info: entry.info,
                data,
            },
            sys::FI_CONNECTED => Event::Connected { endpoint, data },
            sys::FI_SHUTDOWN => Event::Shutdown { endpoint },
            _ => Event::Other,
        })
    }

    fn read_error(&self) -> Option<Event> {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the lock. Given no buffer, the provider points at its own.
        if unsafe { sys::fi_eq_readerr(self.fid.as_ptr(), &raw mut entry, 0) } < 0 {
            return None;
        }
        let mut error = Error::of_entry(entry.err);
        if error.kind() == ErrorKind::ConnectionRefused
            && !entry.err_data.is_null()
            && entry.err_data_size > 0
        {
            // SAFETY: the provider keeps that data until the queue is next read.
            let data =
                unsafe { slice::from_raw_parts(entry.err_data.cast::<u8>(), entry.err_data_size) };
            let hint = format!("the listener rejected it with \"{}\"", data.escape_ascii());
            error = error.with_hint(&hint).with_rejection_data(data.to_vec());
        }
        Some(Event::Failed {
            endpoint: entry.fid.addr(),
            error,
        })
    }
}
