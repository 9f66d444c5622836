//! The workarounds for opening a domain, a listener or an endpoint, and for holding a domain's lock.

use std::net::SocketAddr;

use fabric_sys as sys;

use super::tcp::Tracker;
use super::{Workarounds, interpose, rxm, shm};
use crate::base::error::{Error, Result};
use crate::base::fid::Fid;
use crate::base::foreign::log;
use crate::base::ids::PerEndpoint;
use crate::base::{descriptors, platform};
use crate::provider::library::without_registration_cache;
use crate::provider::{Capabilities, Info, Provider};

impl Workarounds {
    /// Opens the fabric and the domain that `info` describes.
    pub(crate) fn open_domain(
        provider: &Provider,
        info: &Info,
    ) -> Result<(Self, Fid<sys::fid_fabric>, Fid<sys::fid_domain>)> {
        let quirks = provider.quirks;
        if let Some(variable) = quirks.variable {
            sys::set_default_variable(variable);
        }
        // Discovery may have loaded more providers since this was last done.
        let sees_all = !quirks.built_in && interpose::install(info.library());
        let tcp = match quirks.uses_tcp {
            true => Tracker::new(sees_all),
            false => Tracker::default(),
        };
        // SAFETY: `info` came from the library, and the call writes a fabric that we then own.
        let fabric = unsafe {
            Fid::open("fi_fabric", |out| {
                platform::open_fabric(info.library(), info.general().fabric_attr, out)
            })?
        };
        let open = |keeps_rights: bool| {
            if !keeps_rights {
                tracing::warn!(
                    "libfabric's registration cache is in use, so a key may give peers every right; set FI_MR_CACHE_MAX_COUNT=0"
                );
            }
            // SAFETY: as above, for a domain.
            unsafe {
                Fid::open("fi_domain", |out| {
                    sys::fi_domain(fabric.as_ptr(), info.as_ptr(), out, rxm::Guard::mark())
                })
            }
        };
        let domain = match quirks.cache_ignores_rights {
            true => without_registration_cache(info.library(), open)?,
            false => open(true)?,
        };
        let workarounds = Self {
            quirks,
            endpoints: PerEndpoint::default(),
            guarded: Vec::new(),
            calls: 0,
            // SAFETY: the domain is new, and has the mark.
            rxm: unsafe { rxm::Guard::new(&domain, info, provider) },
            tcp,
        };
        Ok((workarounds, fabric, domain))
    }

    /// Takes what this thread does in libfabric for this domain's, until [`unlocking`](Self::unlocking).
    ///
    /// # Safety
    ///
    /// The thread must hold the domain's lock until then.
    #[inline]
    pub(crate) unsafe fn locked(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.tcp.enter() };
    }

    #[inline]
    pub(crate) fn unlocking() {
        Tracker::leave();
    }

    /// In a forked child, lets go of the parent's sockets and locks.
    pub(crate) fn disown(&mut self) {
        Tracker::leave();
        self.tcp = Tracker::default();
        self.guarded.clear();
    }

    pub(crate) fn note_listening(&self, address: &crate::base::address::Address) {
        if self.quirks.crashes_on_foreign_clients {
            log!(warn, %address, "a client of another provider, such as tcp, can crash this listener");
        }
    }

    /// Sets the options that must precede `fi_enable`.
    pub(crate) fn configure(provider: &Provider, endpoint: &Fid<sys::fid_ep>) -> Result<()> {
        if provider.capabilities().contains(Capabilities::HMEM)
            && provider.library_version() >= (1, 18)
        {
            // A call of CUDA's can wait for a kernel, which may wait for a transfer. Providers without CUDA refuse this.
            _ = endpoint.set_option(sys::FI_OPT_CUDA_API_PERMITTED, false);
        }
        if provider.quirks.endpoints_are_files {
            shm::make_name_unique(endpoint)?;
        }
        if provider.quirks.can_avoid_shm {
            endpoint.set_option(sys::FI_OPT_SHARED_MEMORY_PERMITTED, false)?;
        }
        Ok(())
    }

    pub(crate) fn explain_enable_error(&self, error: Error) -> Error {
        match self.quirks.enable_hint {
            Some(hint) if error.code() == Some(libc::EINVAL) => error.with_hint(hint),
            _ => error,
        }
    }
}

/// Opens a connectionless endpoint by calling `open`, at `address` if the user gave one.
pub(crate) fn open_endpoint<T>(
    provider: &Provider,
    address: Option<SocketAddr>,
    open: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // shm installs handlers that unlink its files even when the program catches the signal.
    let opened = sys::preserving_signal_handlers(open);
    // Asked for a port that is taken, verbs tells rxm only that it has nothing to offer.
    let is_own_port = address.is_some_and(|address| {
        let ip = address.ip();
        address.port() != 0 && (ip.is_unspecified() || Some(ip) == provider.address())
    });
    opened.map_err(|error| match error.code() {
        Some(libc::ENODATA) if is_own_port => Error::from_code("fi_endpoint", libc::EADDRINUSE),
        _ => error,
    })
}

pub(crate) fn explain_listen_error(
    provider: &Provider,
    address: SocketAddr,
    error: Error,
) -> Error {
    let is_hidden = provider.quirks.hides_bind_errors && error.code() == Some(libc::EINVAL);
    match is_hidden.then(|| std::net::TcpListener::bind(address)) {
        Some(Err(cause)) => Error::from_io("bind", cause),
        _ => descriptors::explain(error),
    }
}
