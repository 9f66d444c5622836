//! The settings that only hardware providers heed, on their imitations.

use fabric_async::device::Interface;
use fabric_async::{Capabilities, Domain, ErrorKind, Ordering};

use super::devices::host::HostDevice;
use super::memory::assert_fails;
use crate::harness::{Child, Outcome, Row, Suite, cases, reliable, roles, tcp};

cases! {
    |row| row.provider == "cxi" => [an_authorization_key_reaches_the_provider, ordering_is_asked_for_only_if_it_is_wanted],
    tcp => [a_provider_that_would_ignore_a_key_does_not_match],
    |row| row.suite == Suite::Layer && reliable(row) => [a_provider_that_must_call_cuda_gets_no_gpu_memory],
}

roles![with_a_provider_that_needs_cuda];

async fn an_authorization_key_reaches_the_provider(row: Row) -> Outcome {
    let with_service = |id: u32| {
        row.domain_builder()
            .auth_key([id.to_ne_bytes(), [7, 7, 0, 0]].concat())
    };
    fabric_async::Endpoint::builder()
        .domain(&with_service(1).build()?)
        .open()
        .await?;
    assert!(with_service(2).build().is_err());
    assert!(!format!("{:?}", with_service(1)).contains("7, 7"));
    assert_fails(
        row.domain_builder().auth_key([1]).build(),
        ErrorKind::InvalidInput,
    );
    Ok(())
}

async fn a_provider_that_would_ignore_a_key_does_not_match(row: Row) -> Outcome {
    assert_fails(
        row.domain_builder().auth_key([0; 8]).build(),
        ErrorKind::NoProvider,
    );
    Ok(())
}

async fn ordering_is_asked_for_only_if_it_is_wanted(row: Row) -> Outcome {
    let sends = Ordering::SEND_AFTER_SEND;
    assert_eq!(
        row.domain()?.provider().ordering(),
        sends | Ordering::WRITE_AFTER_WRITE
    );
    assert_eq!(
        row.domain_builder()
            .ordering(sends)
            .build()?
            .provider()
            .ordering(),
        sends
    );
    Ok(())
}

async fn a_provider_that_must_call_cuda_gets_no_gpu_memory(row: Row) -> Outcome {
    let role = "with_a_provider_that_needs_cuda";
    Child::launch(row, role, &["env", "FABRIC_LAYER_NEEDS_CUDA=1"])?
        .finish()
        .await
}

async fn with_a_provider_that_needs_cuda(row: Row) -> Outcome {
    let domain: Domain = row
        .domain_builder()
        .for_device(HostDevice::new(Interface::Cuda(0)))
        .build()?;
    // An older library has no way to ask.
    let can_ask = domain.provider().library_version() >= (2, 0);
    assert_eq!(
        domain
            .provider()
            .capabilities()
            .contains(Capabilities::HMEM),
        !can_ask
    );
    Ok(())
}
