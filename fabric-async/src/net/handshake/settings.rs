//! What the builders of listeners and streams have in common, and what the environment adds to it.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use fabric_rt::internal::{self, parse_duration, variable};

use super::Choice;
use crate::net::proto::Terms;
use crate::{Error, ErrorKind, Result};

const DOMAIN_COUNTS: RangeInclusive<usize> = 1..=256;

/// What the program has set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) choice: Choice,
    pub(crate) window: Option<usize>,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) linger: Option<Duration>,
    pub(crate) handshake_limit: Option<Duration>,
    pub(crate) attempt_limit: Option<Duration>,
    pub(crate) interface: Option<String>,
    pub(crate) advertised: Option<IpAddr>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) domain_count: Option<usize>,
    pub(crate) bypasses_proxies: Option<bool>,
}

/// What holds in the end.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) choice: Choice,
    window: usize,
    keep_alive: Duration,
    pub(crate) linger: Duration,
    pub(crate) handshake_limit: Duration,
    pub(crate) attempt_limit: Duration,
    pub(crate) advertised: Option<IpAddr>,
    pub(crate) bypasses_proxies: bool,
}

/// One setting that the program may have given, with the variable that stands in for it.
struct Setting<T>(Option<T>, &'static str);

impl<T: std::fmt::Debug> Setting<T> {
    /// `check` gives what is wrong with a value, whichever way it came.
    fn get_checked<E: ToString>(
        self,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
        check: impl Fn(&T) -> Option<String>,
    ) -> Result<Option<T>> {
        let checked = |value: T| check(&value).map_or(Ok(value), Err);
        match self.0 {
            Some(given) => (checked(given).map(Some))
                .map_err(|cause| Error::new(ErrorKind::InvalidInput, cause)),
            None => variable(self.1, |text| {
                checked(parse(text).map_err(|error| error.to_string())?)
            }),
        }
    }

    fn get<E: ToString>(
        self,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        self.get_checked(parse, |_| None)
    }
}

impl Options {
    /// Fills in what the program has left open, from the environment or else with the defaults.
    pub(crate) fn resolve(&self) -> Result<Settings> {
        internal::check_domain_variables()?;
        let time = |given, name, seconds| {
            let time = Setting(given, name).get(parse_duration)?;
            Result::Ok(time.unwrap_or(Duration::from_secs(seconds)))
        };
        let window =
            Setting(self.window, "FABRIC_ASYNC_WINDOW").get_checked(parse_size, |&window| {
                let is_valid =
                    u32::try_from(window).is_ok_and(|window| Terms::WINDOWS.contains(&window));
                (!is_valid)
                    .then(|| format!("a window of {window} bytes is outside {:?}", Terms::WINDOWS))
            })?;
        let keep_alive = Setting(self.keep_alive, "FABRIC_ASYNC_KEEP_ALIVE").get_checked(
            parse_duration,
            |limit| {
                (!Terms::KEEP_ALIVES.contains(limit)).then(|| {
                    format!(
                        "a keep-alive of {limit:?} is outside {:?}",
                        Terms::KEEP_ALIVES
                    )
                })
            },
        )?;
        let domain_count = Setting(self.domain_count, "FABRIC_ASYNC_DOMAINS").get_checked(
            str::parse,
            |count| {
                (!DOMAIN_COUNTS.contains(count))
                    .then(|| format!("a count of {count} domains is outside {DOMAIN_COUNTS:?}"))
            },
        )?;
        let ports = Setting(self.ports.clone(), "FABRIC_ASYNC_PORTS").get_checked(
            parse_ports,
            |ports| {
                (ports.is_empty() || *ports.start() == 0)
                    .then(|| format!("{ports:?} is no range of ports"))
            },
        )?;
        let advertised =
            Setting(self.advertised, "FABRIC_ASYNC_ADVERTISE").get_checked(parse_ip, |ip| {
                (ip.is_unspecified() || ip.is_multicast())
                    .then(|| format!("no peer could connect to {ip}"))
            })?;
        let interface = Setting(self.interface.clone(), "FABRIC_ASYNC_INTERFACE").get_checked(
            str::parse,
            |name| {
                let all = internal::LocalAddresses::interface_names();
                (!all
                    .iter()
                    .any(|other| other.eq_ignore_ascii_case(name.trim())))
                .then(|| {
                    format!(
                        "no interface {name:?} has an address; there are {}",
                        all.join(", ")
                    )
                })
            },
        )?;
        let bypasses_proxies =
            Setting(self.bypasses_proxies, "FABRIC_ASYNC_BYPASS_PROXIES").get(parse_switch)?;

        let mut choice = self.choice.clone();
        choice.take_from_environment()?;
        choice.place(
            interface,
            ports,
            domain_count.unwrap_or_else(internal::default_parallelism),
        );
        Ok(Settings {
            choice,
            window: window.unwrap_or(1 << 20),
            keep_alive: keep_alive.unwrap_or(Duration::from_secs(15)),
            linger: time(self.linger, "FABRIC_ASYNC_LINGER", 30)?,
            handshake_limit: time(self.handshake_limit, "FABRIC_ASYNC_HANDSHAKE_TIMEOUT", 10)?,
            attempt_limit: time(self.attempt_limit, "FABRIC_ASYNC_FALLBACK_TIMEOUT", 3)?,
            advertised,
            bypasses_proxies: bypasses_proxies.unwrap_or(false),
        })
    }
}

impl Settings {
    /// Our terms for a new stream.
    pub(crate) fn terms(&self, frame_size: usize) -> Result<Terms> {
        Terms::new(self.window as u32, frame_size, self.keep_alive)
    }
}

/// Kubernetes writes `64Mi` for `64MiB`, which the crate takes too.
fn parse_size(text: &str) -> std::result::Result<usize, parse_size::Error> {
    parse_size::parse_size(text).map(|size| size.try_into().unwrap_or(usize::MAX))
}

fn parse_ports(text: &str) -> std::result::Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let port = |text: &str| {
        text.trim().parse().or(Err(
            "give a port such as 7472, or a range such as 7472-7479",
        ))
    };
    Ok(port(first)?..=port(last)?)
}

fn parse_ip(text: &str) -> std::result::Result<IpAddr, &'static str> {
    (text.trim_matches(['[', ']']).parse()).or(Err("give an IP address, without a port"))
}

fn parse_switch(text: &str) -> std::result::Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("give true or false"),
    }
}

/// The methods of a builder that has an `options` field.
macro_rules! settings_methods {
    () => {
        /// Uses only the provider with this name. If that provider does not work, connecting fails instead of
        /// falling back to another transport.
        ///
        /// The peer must allow the provider too. By default, a peer allows `local`, `shm`, `tcp` and the
        /// providers for RDMA hardware.
        ///
        /// This method, [`domain`](Self::domain), [`domains`](Self::domains) and
        /// [`without_libfabric`](Self::without_libfabric) replace each other, so the last call wins. Each of
        /// them overrides `FABRIC_ASYNC_TRANSPORT`.
        pub fn provider(mut self, name: impl Into<String>) -> Self {
            self.options.choice.force_provider(name.into());
            self
        }

        /// Uses only this domain, with its provider and its polling policy. If the domain does not work,
        /// connecting fails instead of falling back to another transport.
        pub fn domain(self, domain: &$crate::Domain) -> Self {
            self.domains([domain.clone()])
        }

        /// Uses only these domains. If they do not work, connecting fails instead of falling back to another
        /// transport.
        ///
        /// New streams are assigned to the domains in turn. Pass one domain for each network card, or one for
        /// each core that should be busy with streams.
        pub fn domains(mut self, domains: impl IntoIterator<Item = $crate::Domain>) -> Self {
            self.options
                .choice
                .force_domains(domains.into_iter().collect());
            self
        }

        /// Sets how many shared domains the library uses for each provider, from 1 to 256. The default is the
        /// value of `FABRIC_ASYNC_DOMAINS`, or else one domain for every four processors, up to eight.
        ///
        /// New streams are assigned to the domains in turn, and streams on different domains share no lock.
        /// Each domain has its own memory regions and arrivals.
        pub fn domain_count(mut self, count: usize) -> Self {
            self.options.domain_count = Some(count);
            self
        }

        /// Keeps streams on the TCP connection on which the handshake ran, and does not load libfabric. Their
        /// transport is then [`Socket`](crate::net::Transport::Socket).
        pub fn without_libfabric(mut self) -> Self {
            self.options.choice.force_socket();
            self
        }

        /// Excludes the provider with this name, and any provider that is layered on it. Excluding `shm` also
        /// excludes `local`. Call this method once for each provider that you want to exclude.
        pub fn without_provider(mut self, name: impl AsRef<str>) -> Self {
            self.options.choice.exclude(name.as_ref());
            self
        }

        /// Uses only RDMA hardware, even between processes on one host. Without working hardware, binding or
        /// connecting fails instead of falling back to another transport.
        pub fn require_rdma(mut self) -> Self {
            self.options.choice.require_rdma();
            self
        }

        /// Opens the providers' endpoints on the network interface with this name, such as `eth1`. This
        /// overrides `FABRIC_ASYNC_INTERFACE`.
        ///
        /// By default, any RDMA device can be used, and the `tcp` provider uses the interface on which the
        /// handshake ran.
        pub fn interface(mut self, name: impl Into<String>) -> Self {
            self.options.interface = Some(name.into());
            self
        }

        /// Makes each provider listen on the first free port in this range, which is useful behind a
        /// firewall. This overrides `FABRIC_ASYNC_PORTS`. By default, the operating system chooses the ports.
        ///
        /// Each domain needs its own port, so the library uses no more domains than the range has ports.
        pub fn ports(mut self, ports: std::ops::RangeInclusive<u16>) -> Self {
            self.options.ports = Some(ports);
            self
        }

        /// Sets whether a stream may switch to a direct transport when a proxy carried its handshake. The
        /// default is `false`, or the value of `FABRIC_ASYNC_BYPASS_PROXIES`.
        ///
        /// By default, such a stream stays on its TCP connection, so that the proxy sees all of its data. If
        /// both sides pass `true`, the data skips everything that the proxy does, including the encryption
        /// and the access policy of a service mesh.
        pub fn bypass_proxies(mut self, bypasses: bool) -> Self {
            self.options.bypasses_proxies = Some(bypasses);
            self
        }

        /// Sets the flow-control window, which is how many bytes can be written but not yet read in each
        /// direction. A write waits while the window is full.
        ///
        /// The window must be from 4 KiB to 1 GiB. The default is 1 MiB, or the value of
        /// `FABRIC_ASYNC_WINDOW`. A stream uses the smaller of the two sides' windows, so raise it on both
        /// sides.
        pub fn window(mut self, bytes: usize) -> Self {
            self.options.window = Some(bytes);
            self
        }

        /// Sets how long a peer can be silent before the stream fails with `TimedOut`. This detects a peer
        /// that is frozen or unreachable. A peer that is only idle or busy still answers in the background.
        ///
        /// The limit must be from 100 ms to one day. The default is 15 s, or the value of
        /// `FABRIC_ASYNC_KEEP_ALIVE`.
        pub fn keep_alive(mut self, limit: std::time::Duration) -> Self {
            self.options.keep_alive = Some(limit);
            self
        }

        /// Sets how long a stream keeps delivering written bytes after it is dropped, or after its process
        /// has begun to exit. An exiting process waits for this delivery.
        ///
        /// The default is 30 s, or the value of `FABRIC_ASYNC_LINGER`.
        pub fn linger(mut self, limit: std::time::Duration) -> Self {
            self.options.linger = Some(limit);
            self
        }

        /// Sets how long to wait for each of the peer's steps in the handshake. The default is 10 s, or the
        /// value of `FABRIC_ASYNC_HANDSHAKE_TIMEOUT`.
        pub fn handshake_timeout(mut self, limit: std::time::Duration) -> Self {
            self.options.handshake_limit = Some(limit);
            self
        }
    };
}

pub(crate) use settings_methods;
