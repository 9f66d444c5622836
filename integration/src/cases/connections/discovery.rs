//! Listing providers and choosing among them.

use std::fmt::Display;

use fabric_async::{
    Capabilities, Connection, Domain, DomainBuilder, EndpointKind, ErrorKind, Listener, Provider,
    TrafficClass, providers,
};

use super::support::*;
use crate::harness::{Link, Outcome, Row, Suite, cases, connected, every_row, tcp};

cases! {
    every_row => [
        the_list_has_the_provider_with_its_capabilities_and_limits,
        names_are_taken_in_any_case_with_spaces,
        fabric_domain_interface_and_address_narrow_the_choice,
    ],
    |row| tcp(row) || row.suite != Suite::Software => [the_default_is_hardware_or_else_tcp],
    connected => [every_traffic_class_carries_messages, a_named_provider_shares_one_domain],
    tcp => [
        a_capability_chooses_a_provider_that_has_it,
        a_layer_needs_no_prefix,
        only_tested_providers_are_chosen_without_a_name,
    ],
}

fn is_of(row: Row, provider: &Provider) -> bool {
    (provider.name(), provider.endpoint_kind()) == (row.provider, row.kind)
}

async fn the_list_has_the_provider_with_its_capabilities_and_limits(row: Row) -> Outcome {
    let (all, domain) = (providers()?, row.domain()?);
    let same = |listed: &&Provider| listed.to_string() == domain.provider().to_string();
    let [listed] = all.iter().filter(same).collect::<Vec<_>>()[..] else {
        panic!("{domain:?} is not listed exactly once in {all:#?}");
    };
    assert_eq!(listed.capabilities(), row.capabilities());
    assert_eq!(listed.is_hardware(), row.suite != Suite::Software);
    assert!(listed.library_version() >= (1, 17));
    assert!(listed.max_message_size() >= 1024 && listed.inject_size() >= 64);
    assert!(listed.transmit_depth() >= 64 && listed.receive_depth() >= 64);
    Ok(())
}

async fn names_are_taken_in_any_case_with_spaces(row: Row) -> Outcome {
    let typed = format!(" {}\t", row.provider.to_uppercase().replace(';', " ; "));
    let domain = row.domain_builder().provider(typed).build()?;
    assert!(is_of(row, domain.provider()), "{domain:?}");
    Ok(())
}

async fn a_layer_needs_no_prefix(_: Row) -> Outcome {
    let domain = Domain::builder().provider("tcp;RxM").build()?;
    assert_eq!(domain.provider().name(), "tcp;ofi_rxm");
    Ok(())
}

async fn fabric_domain_interface_and_address_narrow_the_choice(row: Row) -> Outcome {
    let domain = row.domain()?;
    let own = domain.provider();
    let typed = |name: &str| format!(" {} ", name.to_uppercase());
    let any = || {
        Domain::builder()
            .provider(row.provider)
            .endpoint_kind(row.kind)
    };
    let check = |narrowed: DomainBuilder, fits: &dyn Fn(&Provider) -> bool| -> Outcome {
        let found = narrowed.providers()?;
        let has_own = found.iter().any(|one| one.to_string() == own.to_string());
        assert!(has_own && found.iter().all(fits), "{narrowed:?}: {found:?}");
        Ok(())
    };
    check(any().fabric_name(typed(own.fabric_name())), &|one| {
        one.fabric_name() == own.fabric_name()
    })?;
    check(any().domain_name(typed(own.domain_name())), &|one| {
        one.domain_name() == own.domain_name()
    })?;
    check(any().address(row.ip()), &|one| {
        one.address().is_none_or(|ip| ip == row.ip())
    })?;
    match row.suite {
        Suite::Verbs => assert!(any().interface("lo").providers()?.is_empty()),
        _ => check(any().interface(" LO "), &|one| {
            one.address().is_none_or(|ip| ip.is_loopback())
        })?,
    }
    Ok(())
}

async fn the_default_is_hardware_or_else_tcp(row: Row) -> Outcome {
    let domain = Domain::new()?;
    assert_eq!(domain.provider().to_string(), providers()?[0].to_string());
    assert_eq!(
        domain.provider().is_hardware(),
        row.suite != Suite::Software
    );

    // The imitated hardware has no connections, so those fall back.
    let expected = if row.suite == Suite::Verbs {
        "verbs"
    } else {
        "tcp"
    };
    let listener = Listener::bind(row.any_port()).await?;
    let (a, b) = connect_pair(&listener, &Connection::builder()).await?;
    assert_eq!(a.domain().provider().name(), expected);
    assert_eq!(b.domain().provider().name(), expected);
    exchange(&a, &b).await
}

async fn a_capability_chooses_a_provider_that_has_it(_: Row) -> Outcome {
    for capability in Capabilities::all() {
        let mut builder = Domain::builder().capabilities(capability);
        if capability == Capabilities::FENCE {
            assert_eq!(builder.build()?.provider().name(), "local");
            builder = builder.endpoint_kind(EndpointKind::Connected);
            assert!(builder.providers()?.is_empty());
            let words: [&dyn Display; 2] = [&"except sockets, which", &"must be named"];
            assert_fails(builder.build(), ErrorKind::NoProvider, &words);
            builder = builder.provider("sockets");
        }
        let (listed, domain) = (builder.providers()?, builder.build()?);
        for provider in listed.iter().chain([domain.provider()]) {
            assert!(provider.capabilities().contains(capability), "{provider:?}");
        }
        assert_ne!(domain.provider().endpoint_kind(), EndpointKind::Datagram);
    }
    Ok(())
}

async fn only_tested_providers_are_chosen_without_a_name(_: Row) -> Outcome {
    for provider in Domain::builder().providers()? {
        let is_tested = ["tcp", "tcp;ofi_rxm", "local", "shm", "udp"].contains(&provider.name());
        assert!(is_tested || provider.is_hardware(), "{provider}");
    }
    let reliable = Domain::builder().endpoint_kind(EndpointKind::Reliable);
    let named = reliable.provider("udp").build()?;
    assert_eq!(named.provider().name(), "udp;ofi_rxd");
    Ok(())
}

async fn every_traffic_class_carries_messages(row: Row) -> Outcome {
    use TrafficClass::*;
    let server = Link::on(row.domain()?);
    for class in [
        BestEffort,
        LowLatency,
        DedicatedAccess,
        BulkData,
        Scavenger,
        NetworkControl,
        Dscp(46),
    ] {
        let domain = row.domain_builder().traffic_class(class).build()?;
        // SAFETY: it only reads the description, which the domain keeps.
        let raw = unsafe { domain.with_raw(|raw| (*(*raw.info).tx_attr).tclass)? };
        assert_ne!(raw, 0, "{class:?} did not reach the provider");
        let (a, b) = row.join(&Link::on(domain), &server).await?;
        exchange(a.connection(), b.connection()).await?;
    }
    Ok(())
}

async fn a_named_provider_shares_one_domain(row: Row) -> Outcome {
    let typed = format!(" {} ", row.provider.to_uppercase());
    let listener = Listener::builder()
        .provider(typed)
        .bind(row.any_port())
        .await?;
    let (a, b) = connect_pair(&listener, &Connection::builder().provider(row.provider)).await?;
    assert!(is_of(row, a.domain().provider()), "{a:?}");
    assert_eq!(a.domain(), b.domain());
    exchange(&a, &b).await
}
