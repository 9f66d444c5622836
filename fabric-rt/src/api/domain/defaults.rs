//! The domains that are opened on demand, for users who name none, and shared by all of them.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{Domain, DomainBuilder, Handle};
use crate::base::environment::{parse_duration, variable};
use crate::base::error::Result;
use crate::provider::{EndpointKind, LocalAddresses, Ordering, Provider, Selection};
use crate::runtime::Policy;

/// The providers to try for traffic from `local`, best first and each once. It blocks.
///
/// # Errors
///
/// Fails if there is none.
pub fn candidates(name: Option<&str>, kind: EndpointKind, local: IpAddr) -> Result<Vec<Provider>> {
    let mut selection = Selection {
        provider: name.map(str::to_owned),
        kind: Some(kind),
        ..Selection::default()
    };
    // Each connect comes here, and the routing table can be long, so only a wildcard reads it.
    let addresses = local.is_unspecified().then(LocalAddresses::read);
    let unranked = LocalAddresses::default();
    let offers = selection.offers_ranked_by(addresses.as_ref().unwrap_or(&unranked))?;
    let mut providers: Vec<_> = offers.into_iter().map(|offer| offer.provider).collect();
    // A device serves its own addresses only, whereas a software domain can be given any.
    let is_local = |address: IpAddr| {
        address == local || local.is_unspecified() && address.is_ipv4() == local.is_ipv4()
    };
    providers.retain(|provider| !provider.is_hardware() || provider.address().is_none_or(is_local));

    // A wildcard prefers its own family, but not at the price of an address that fewer peers reach.
    let misfit = |provider: &Provider| match (provider.address(), &addresses) {
        (Some(own), Some(all)) => Ok((Some(all.scope_of(own)), own.is_ipv4() != local.is_ipv4())),
        (Some(own), None) => Ok((None, own != local)),
        // It sorts last. verbs also offers each device under an InfiniBand address.
        (None, _) => Err(()),
    };
    let mut chosen: Vec<Provider> = Vec::new();
    for provider in providers {
        match chosen
            .iter_mut()
            .find(|other| other.name() == provider.name())
        {
            Some(other) if misfit(&provider) < misfit(other) => *other = provider,
            Some(_) => {}
            None => chosen.push(provider),
        }
    }
    // Falling back from hardware is worth it; trying every software provider in turn is not.
    if let Some(first_software) = chosen.iter().position(|provider| !provider.is_hardware()) {
        chosen.truncate(first_software + 1);
    }
    if chosen.is_empty() {
        selection.address = Some(local).filter(|ip| !ip.is_unspecified());
        return Err(selection.nothing_matches());
    }
    Ok(chosen)
}

/// The shared domain on one of the [`candidates`], opened if nobody has it. Streams spread over several, by their
/// `index`, and all else has the first. It blocks.
///
/// # Errors
///
/// Fails if the domain cannot be opened.
pub fn default_domain(provider: &Provider, index: usize) -> Result<Domain> {
    static OPEN: Mutex<Vec<(usize, Weak<Handle>)>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|(_, handle)| handle.strong_count() > 0);
    let fits = |handle: &Arc<Handle>| {
        *handle.shared.provider == *provider && !handle.shared.tasks.is_stopping()
    };
    let alike = open.iter().filter(|(other, _)| *other == index);
    if let Some(handle) = alike.filter_map(|(_, handle)| handle.upgrade()).find(fits) {
        return Ok(Domain(handle));
    }
    let mut builder = DomainBuilder::default();
    // It may outlive the runtime of whoever happened to need it first.
    builder.thread.avoid_callers_runtime = true;
    // Streams need no more, and a larger write with immediate data is ordered by other means.
    builder.selection.ordering = provider
        .quirks
        .orders_at_a_cost
        .then_some(Ordering::SEND_AFTER_SEND);
    let domain = builder.open(builder.selection.negotiate(provider)?)?;
    open.push((index, Arc::downgrade(&domain.0)));
    Ok(domain)
}

/// A new domain on the built-in provider, even if `FI_PROVIDER` rules that out as a way to reach peers.
///
/// # Errors
///
/// Fails if the domain cannot be opened.
pub fn built_in_domain() -> Result<Domain> {
    let mut builder = DomainBuilder::default().provider(fabric_local::NAME);
    builder.thread.avoid_callers_runtime = true;
    builder.selection.ignores_environment = true;
    builder.build()
}

/// Checks the variables that a shared domain will read when it is opened.
///
/// # Errors
///
/// Names the variable that has a bad value.
pub fn check_domain_variables() -> Result<()> {
    variable("FABRIC_ASYNC_SPIN", str::parse::<Policy>)?;
    variable("FABRIC_ASYNC_SPIN_WINDOW", parse_duration).map(drop)
}
