//! What each provider grants when a domain is opened on it.

use std::fmt;

use fabric_async::{Domain, EndpointKind, Provider};
use serde::Serialize;

use super::problems::Problem;

#[derive(Debug, Serialize)]
pub(super) struct Offering {
    name: String,
    kind: String,
    is_hardware: bool,
    /// How far this library has been tested on it.
    tested: &'static str,
    /// Its interfaces or devices, best first. The other fields are of the first.
    domains: Vec<String>,
    capabilities: Vec<&'static str>,
    ordering: Vec<&'static str>,
    max_message_size: usize,
    inject_size: usize,
    immediate_size: usize,
    wakes_sleepers: bool,
}

/// What a domain for this kind of endpoint gets, if it names no provider.
#[derive(Debug, Serialize)]
pub(super) struct Choice {
    kind: String,
    provider: String,
    domain: String,
}

/// Opens a domain for each name and kind in `listed`. That makes no endpoint, and so no traffic.
pub(super) fn open_each(listed: &[Provider]) -> Vec<Result<Offering, Problem>> {
    let mut groups: Vec<(&Provider, Vec<String>)> = Vec::new();
    for provider in listed {
        let is_alike = |best: &Provider| {
            (best.name(), best.endpoint_kind()) == (provider.name(), provider.endpoint_kind())
        };
        let domain = provider.domain_name().to_owned();
        match groups.iter_mut().find(|(best, _)| is_alike(best)) {
            Some((_, domains)) if domains.contains(&domain) => {}
            Some((_, domains)) => domains.push(domain),
            None => groups.push((provider, vec![domain])),
        }
    }
    let open = |(best, domains): (&Provider, _)| {
        let builder = Domain::builder().provider(best.name());
        match builder.endpoint_kind(best.endpoint_kind()).build() {
            Ok(domain) => Ok(Offering::new(domain.provider(), domains)),
            Err(error) => Err(Problem::cannot_open(best, &error)),
        }
    };
    groups.into_iter().map(open).collect()
}

pub(super) fn defaults() -> fabric_async::Result<Vec<Choice>> {
    use EndpointKind::{Connected, Datagram, Reliable};
    let mut choices = Vec::new();
    for kind in [Connected, Reliable, Datagram] {
        let ranked = Domain::builder().endpoint_kind(kind).providers()?;
        choices.extend(ranked.first().map(|best| Choice {
            kind: kind.to_string(),
            provider: best.name().to_owned(),
            domain: best.domain_name().to_owned(),
        }));
    }
    Ok(choices)
}

impl Offering {
    fn new(granted: &Provider, domains: Vec<String>) -> Self {
        let (capabilities, ordering) = (granted.capabilities(), granted.ordering());
        Self {
            name: granted.name().to_owned(),
            kind: granted.endpoint_kind().to_string(),
            is_hardware: granted.is_hardware(),
            tested: how_tested(granted),
            domains,
            capabilities: capabilities.iter_names().map(|(name, _)| name).collect(),
            ordering: ordering.iter_names().map(|(name, _)| name).collect(),
            max_message_size: granted.max_message_size(),
            inject_size: granted.inject_size(),
            immediate_size: granted.immediate_size(),
            wakes_sleepers: granted.wakes_sleepers(),
        }
    }
}

/// As the book's chapter on providers says.
fn how_tested(provider: &Provider) -> &'static str {
    match (provider.name(), provider.endpoint_kind()) {
        ("sockets", EndpointKind::Datagram) => "untested",
        ("tcp" | "tcp;ofi_rxm" | "local" | "shm" | "sockets" | "udp", _) => "tested",
        ("verbs", EndpointKind::Connected) | ("verbs;ofi_rxm", _) => "tested on Soft-RoCE",
        ("efa" | "cxi", _) => "tested on an imitation",
        _ => "untested",
    }
}

impl fmt::Display for Offering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hardware = if self.is_hardware { ", hardware" } else { "" };
        let domains = self.domains.join(", ");
        let (name, kind, tested) = (&self.name, &self.kind, self.tested);
        writeln!(f, "{name} ({kind}{hardware}) on {domains}: {tested}")?;
        writeln!(f, "      {}", self.capabilities.join(" "))?;
        let idle = match self.wakes_sleepers {
            true => "sleeps",
            false => "is polled",
        };
        write!(
            f,
            "      injects {} B, carries {} B of immediate data, and {idle} when idle",
            self.inject_size, self.immediate_size
        )
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:9}  {} on {}", self.kind, self.provider, self.domain)
    }
}
