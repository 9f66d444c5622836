//! A row of the matrix, and what the book says about it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{env, fmt};

use fabric_async::raw::sys;
use fabric_async::{Capabilities, Domain, DomainBuilder, EndpointKind};

use super::Suite;

const CAPABILITIES: &str = include_str!("../../../book/src/tables/capabilities.md");
const COLUMNS: [(&str, Capabilities); 8] = [
    ("RMA", Capabilities::RMA),
    ("Tags", Capabilities::TAGGED),
    ("Atomics", Capabilities::ATOMIC),
    ("Multi-receive", Capabilities::MULTI_RECV),
    ("Source", Capabilities::SOURCE),
    ("Directed receive", Capabilities::DIRECTED_RECV),
    ("Fence", Capabilities::FENCE),
    ("Remote counters", Capabilities::RMA_EVENT),
];

/// A provider and a kind of endpoint, on the library that this process has loaded.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) suite: Suite,
    pub(crate) provider: &'static str,
    pub(crate) kind: EndpointKind,
}

impl Row {
    /// Streams that stay on their TCP sockets. It is not in the book, and only cases of streams get it.
    pub(crate) const SOCKET: Self = Self {
        suite: Suite::Software,
        provider: "no_libfabric",
        kind: EndpointKind::Reliable,
    };
    const LOCAL: Self = Self {
        provider: "local",
        ..Self::SOCKET
    };
    /// Takes the place of loopback, in a network namespace of the tests.
    pub(crate) const IP_VARIABLE: &str = "FABRIC_TEST_IP";

    pub(crate) fn is_socket(&self) -> bool {
        self.provider == Self::SOCKET.provider
    }

    /// It does not load libfabric for the rows that need none.
    pub(super) fn named(suite: Suite, name: &str) -> Option<Self> {
        let is_it = |row: &Self| row.to_string() == name;
        ([Self::SOCKET, Self::LOCAL].into_iter().find(is_it))
            .or_else(|| Self::all(suite).into_iter().find(is_it))
    }

    pub(crate) fn all_with_socket(suite: Suite) -> impl Iterator<Item = Self> {
        let socket = (suite == Self::SOCKET.suite).then_some(Self::SOCKET);
        Self::all(suite).into_iter().chain(socket)
    }

    fn all(suite: Suite) -> Vec<Self> {
        let rows: Vec<_> = lines(CAPABILITIES)
            .map(|(row, _)| row)
            .filter(|row| row.suite == suite)
            .collect();
        assert!(!rows.is_empty(), "the book has no rows for this suite");
        rows
    }

    /// What a table of the book says in this row's line. Its first three columns are the provider, the
    /// kind, and the versions of libfabric.
    pub(crate) fn cell(&self, table: &'static str, column: &str) -> &'static str {
        let header = cells(table.lines().next().unwrap_or_default());
        let position = header.iter().position(|name| *name == column);
        let line =
            lines(table).find(|(row, _)| (row.provider, row.kind) == (self.provider, self.kind));
        match (line, position) {
            (Some((_, cells)), Some(position)) => cells[position],
            _ => panic!("the book says nothing of {column:?} on {self}"),
        }
    }

    /// Reads a cell that must be `yes` or `no`.
    pub(crate) fn says_yes(&self, table: &'static str, column: &str) -> bool {
        match self.cell(table, column) {
            "yes" => true,
            "no" => false,
            other => panic!("{column:?} on {self} is {other:?}, not yes or no"),
        }
    }

    /// What the book promises.
    pub(crate) fn capabilities(&self) -> Capabilities {
        let promised = COLUMNS
            .into_iter()
            .filter(|(column, _)| self.says_yes(CAPABILITIES, column));
        promised.fold(Capabilities::MSG, |all, (_, one)| all | one)
    }

    pub(crate) fn has(&self, capabilities: Capabilities) -> bool {
        self.capabilities().contains(capabilities)
    }

    /// What the book promises.
    pub(crate) fn immediate_size(&self) -> usize {
        self.cell(CAPABILITIES, "Immediate bytes")
            .parse()
            .expect("it is a number")
    }

    /// Loopback, or the guest's own device.
    pub(crate) fn ip(&self) -> IpAddr {
        match self.suite {
            Suite::Verbs => {
                let address =
                    env::var("SOFTROCE_ADDR").expect("this suite runs under softroce-run");
                address.parse().expect("SOFTROCE_ADDR is an IP address")
            }
            _ => env::var(Self::IP_VARIABLE).map_or(Ipv4Addr::LOCALHOST.into(), |address| {
                address.parse().expect("it is an IP address")
            }),
        }
    }

    pub(crate) fn any_port(&self) -> SocketAddr {
        (self.ip(), 0).into()
    }

    pub(crate) fn domain_builder(&self) -> DomainBuilder {
        Domain::builder()
            .provider(self.provider)
            .endpoint_kind(self.kind)
            .address(self.ip())
    }

    pub(crate) fn domain(&self) -> fabric_async::Result<Domain> {
        self.domain_builder().build()
    }

    /// A number of repetitions, cut down where each is a hundred times slower.
    pub(crate) fn repeats(&self, full: usize) -> usize {
        let is_slow = self.suite == Suite::Verbs || self.provider == "sockets";
        if is_slow { full.div_ceil(20) } else { full }
    }
}

fn cells(line: &'static str) -> Vec<&'static str> {
    line.trim()
        .trim_matches('|')
        .split('|')
        .map(str::trim)
        .collect()
}

/// The lines of a table that are about the loaded library.
fn lines(table: &'static str) -> impl Iterator<Item = (Row, Vec<&'static str>)> {
    let library = sys::load().unwrap_or_else(|error| panic!("{error}"));
    // shm was rewritten for 2.5.
    let versions: &[_] = match library.version() {
        version if version < sys::version(2, 0) => &["both", "1.17"],
        version if version < sys::version(2, 5) => &["both", "2.x", "2.0 to 2.4"],
        _ => &["both", "2.x", "from 2.5"],
    };
    let all = table.lines().skip(2).map(cells);
    all.filter(move |cells| versions.contains(&cells[2]))
        .map(|cells| {
            let provider = cells[0]
                .split('`')
                .nth(1)
                .expect("the provider is in backticks");
            let suite = match provider {
                _ if cells[0].contains("imitated") => Suite::Layer,
                _ if provider.starts_with("verbs") => Suite::Verbs,
                _ => Suite::Software,
            };
            let kinds = [
                EndpointKind::Connected,
                EndpointKind::Reliable,
                EndpointKind::Datagram,
            ];
            let kind = kinds.into_iter().find(|kind| kind.to_string() == cells[1]);
            (
                Row {
                    suite,
                    provider,
                    kind: kind.expect("the kind is known"),
                },
                cells,
            )
        })
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.provider.replace(";ofi", ""), self.kind)
    }
}
