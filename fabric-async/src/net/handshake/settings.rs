//! What the builders of listeners and streams have in common.

use std::time::Duration;

use super::Choice;
use crate::net::proto::Terms;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) choice: Choice,
    pub(crate) window: usize,
    pub(crate) keep_alive: Duration,
    pub(crate) linger: Duration,
    pub(crate) handshake_limit: Duration,
    pub(crate) attempt_limit: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            choice: Choice::default(),
            window: 1 << 20,
            keep_alive: Duration::from_secs(15),
            linger: Duration::from_secs(30),
            handshake_limit: Duration::from_secs(10),
            attempt_limit: Duration::from_secs(3),
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        let (window, keep_alive) = (self.window, self.keep_alive);
        let cause = if !u32::try_from(window).is_ok_and(|window| Terms::WINDOWS.contains(&window)) {
            format!("a window of {window} bytes is outside {:?}", Terms::WINDOWS)
        } else if !Terms::KEEP_ALIVES.contains(&keep_alive) {
            format!(
                "a keep-alive of {keep_alive:?} is outside {:?}",
                Terms::KEEP_ALIVES
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, cause))
    }

    /// Our terms for a new stream.
    pub(crate) fn terms(&self, frame_size: usize) -> Result<Terms> {
        self.check()?;
        Terms::new(self.window as u32, frame_size, self.keep_alive)
    }
}

/// The methods of a builder that has a `settings` field.
macro_rules! settings_methods {
    () => {
        /// Uses only this provider, and fails rather than fall back. The peer must allow it: by
        /// default it allows local, shm, RDMA hardware and tcp.
        ///
        /// This, [`domain`](Self::domain) and [`without_libfabric`](Self::without_libfabric) replace
        /// each other.
        pub fn provider(mut self, name: impl Into<String>) -> Self {
            self.settings.choice.force_provider(name.into());
            self
        }

        /// Uses only this domain, with its provider and its policy, and fails rather than fall back.
        pub fn domain(mut self, domain: &$crate::Domain) -> Self {
            self.settings.choice.force_domain(domain.clone());
            self
        }

        /// Stays on the TCP socket, and does not load libfabric.
        pub fn without_libfabric(mut self) -> Self {
            self.settings.choice.force_socket();
            self
        }

        /// Rules out a provider, and those that are layered on it. Ruling out `shm` rules out `local` too.
        pub fn without_provider(mut self, name: impl AsRef<str>) -> Self {
            self.settings.choice.exclude(name.as_ref());
            self
        }

        /// Uses only RDMA hardware, even within one host, and fails rather than fall back.
        pub fn require_rdma(mut self) -> Self {
            self.settings.choice.require_rdma();
            self
        }

        /// Sets how many bytes may be written and not yet read, in each direction: 1 MiB by default,
        /// and from 4 KiB to 1 GiB. The smaller of the two sides' settings holds.
        pub fn window(mut self, bytes: usize) -> Self {
            self.settings.window = bytes;
            self
        }

        /// Sets the time within which a frozen or cut-off peer becomes an error: 15 s by default, and
        /// from 100 ms to a day. A peer that is only idle or busy answers in the background.
        pub fn keep_alive(mut self, limit: std::time::Duration) -> Self {
            self.settings.keep_alive = limit;
            self
        }

        /// Sets how long a stream goes on delivering what was written after it is dropped, or after its
        /// process has begun to exit: 30 s by default. The exit waits for it.
        pub fn linger(mut self, limit: std::time::Duration) -> Self {
            self.settings.linger = limit;
            self
        }

        /// Sets how long to wait for each of the peer's steps in the handshake, 10 s by default.
        pub fn handshake_timeout(mut self, limit: std::time::Duration) -> Self {
            self.settings.handshake_limit = limit;
            self
        }
    };
}

pub(crate) use settings_methods;
