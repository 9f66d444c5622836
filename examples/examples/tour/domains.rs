//! Providers, domains, and tasks on a domain's thread.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::rc::Rc;

use anyhow::Result;
use fabric_async::{Capabilities, Connection, Domain, EndpointKind, Listener, Policy};

pub(crate) async fn list_providers() -> Result<()> {
    // ANCHOR: list_providers
    let providers = fabric_async::providers()?;
    for provider in &providers {
        println!("{provider}: {}", provider.capabilities());
    }
    assert!(providers.iter().any(|provider| provider.name() == "tcp"));
    // ANCHOR_END: list_providers
    Ok(())
}

pub(crate) async fn choose_provider() -> Result<()> {
    // ANCHOR: choose_provider
    // By name, on a domain that is shared with all who name the same.
    let tcp = Listener::builder().provider("tcp");
    let listener = tcp.bind("127.0.0.1:0").await?;
    assert_eq!(listener.domain().provider().name(), "tcp");

    // By what it must be able to do, on a domain of one's own.
    let needs = Capabilities::TAGGED | Capabilities::ATOMIC;
    let domain = Domain::builder()
        .endpoint_kind(EndpointKind::Reliable)
        .capabilities(needs)
        .address(Ipv4Addr::LOCALHOST)
        .policy(Policy::Sleeping)
        .build()?;
    assert!(domain.provider().capabilities().contains(needs));
    // ANCHOR_END: choose_provider
    Ok(())
}

pub(crate) async fn tasks() -> Result<()> {
    // ANCHOR: tasks
    let builder = Domain::builder().address(Ipv4Addr::LOCALHOST);
    let domain = builder.thread_name("network").build()?;
    let builder = Listener::builder().domain(&domain);
    let listener = builder.bind("127.0.0.1:0").await?;
    let address = listener.local_addr();

    // The task runs on the thread that reads the completions, so nothing has to wake it.
    let server = domain.spawn(async move {
        assert_eq!(std::thread::current().name(), Some("network"));
        let (connection, _peer) = listener.accept().await?;
        connection.recv().await
    });

    let client = Connection::connect(address).await?;
    client.send("hello").await?;
    assert_eq!(server.await??.unwrap(), "hello");
    domain.shutdown().await;
    // ANCHOR_END: tasks
    Ok(())
}

pub(crate) async fn local_tasks() -> Result<()> {
    let domain = Domain::builder().address(Ipv4Addr::LOCALHOST).build()?;
    // ANCHOR: local_tasks
    // The closure runs on the domain's thread, so its future need not be `Send`.
    let task = domain.spawn_with(|| async {
        let total = Rc::new(Cell::new(40));
        let shared = Rc::clone(&total);
        let helper = fabric_async::spawn_local(async move { shared.set(shared.get() + 2) });
        helper.await.map(|()| total.get())
    });
    assert_eq!(task.await??, 42);
    // ANCHOR_END: local_tasks
    Ok(())
}

pub(crate) async fn metrics() -> Result<()> {
    let (client, _server) = crate::connections::pair(Default::default()).await?;
    client.send("hello").await?;
    // ANCHOR: metrics
    assert!(client.domain().metrics().bytes_sent() >= 5);

    // Prometheus's text format.
    for domain in fabric_async::metrics() {
        let id = domain.domain_id();
        for metric in domain.iter() {
            let (name, value) = (metric.name(), metric.value());
            println!(r#"fabric_{name}{{domain="{id}"}} {value}"#);
        }
    }
    // ANCHOR_END: metrics
    Ok(())
}
