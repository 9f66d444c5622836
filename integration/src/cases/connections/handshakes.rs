//! Requests, their answers, and the data that goes with both.

use std::time::Instant;

use fabric_async::{Connection, ConnectionBuilder, ErrorKind, Listener, Request, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::super::pattern;
use super::support::*;
use crate::harness::{Outcome, Row, cases, connected, tcp};

cases! {
    connected => [
        data_goes_with_the_request_and_the_acceptance,
        data_goes_with_a_rejection,
        dropping_a_request_rejects_it,
        data_over_the_limit_is_refused,
        requests_may_be_answered_in_any_order,
        an_unanswered_request_times_out,
    ],
    tcp => [a_server_of_another_protocol_fails_the_connect],
}

fn data_limit(row: Row) -> usize {
    if row.provider == "verbs" { 55 } else { 256 }
}

/// What the client gets, and what `answer` gives.
async fn handshake<T>(
    listener: &Listener,
    client: &ConnectionBuilder,
    answer: impl FnOnce(Request) -> T,
) -> Result<(Result<Connection>, T)> {
    let answering = async { listener.request().await.map(answer) };
    let (made, answered) = tokio::join!(client.connect(listener.local_addr()), answering);
    Ok((made, answered?))
}

async fn data_goes_with_the_request_and_the_acceptance(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    for len in [0, 1, data_limit(row)] {
        let (question, answer) = (pattern(1, len), pattern(2, len));
        let client = client.clone().handshake_data(&*question);
        let (a, b) = handshake(&listener, &client, |request| {
            assert_eq!(request.handshake_data(), question);
            request.accept_with(&answer)
        })
        .await?;
        let (a, b) = (a?, b?);
        assert_eq!(
            (a.handshake_data(), b.handshake_data()),
            (&*answer, &*question)
        );
        exchange(&a, &b).await?;
    }
    Ok(())
}

async fn data_goes_with_a_rejection(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let call = call_on(format_args!("connect to {}", listener.local_addr()), row);
    for reason in ["busy".to_owned(), "x".repeat(data_limit(row))] {
        let reject = |request: Request| request.reject(reason.as_bytes());
        let (made, rejected) = handshake(&listener, &client, reject).await?;
        rejected?;
        let error = assert_fails(
            made,
            ErrorKind::ConnectionRefused,
            &[&call, &"rejected", &reason],
        );
        assert_eq!(error.rejection_data(), Some(reason.as_bytes()));
    }
    Ok(())
}

async fn dropping_a_request_rejects_it(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (made, ()) = handshake(&listener, &client, drop).await?;
    let error = assert_fails(made, ErrorKind::ConnectionRefused, &[]);
    assert_eq!(error.rejection_data(), None);
    Ok(())
}

async fn data_over_the_limit_is_refused(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (excess, limit) = (
        vec![1; data_limit(row) + 1],
        format!("limit of {}", data_limit(row)),
    );
    let wordy = client.clone().handshake_data(&*excess);
    let made = wordy.connect(listener.local_addr()).await;
    assert_fails(
        made,
        ErrorKind::MessageTooLarge,
        &[&"connect", &row.provider, &limit],
    );

    for call in ["accept", "reject"] {
        let (made, answered) = handshake(&listener, &client, |request| match call {
            "accept" => request.accept_with(&excess).map(drop),
            _ => request.reject(&excess),
        })
        .await?;
        assert_fails(
            answered,
            ErrorKind::MessageTooLarge,
            &[&call, &row.provider, &limit],
        );
        assert_fails(made, ErrorKind::ConnectionRefused, &[]);
    }
    Ok(())
}

async fn requests_may_be_answered_in_any_order(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (early, held) = unanswered(&listener, &client).await?;
    let (a, b) = connect_pair(&listener, &client).await?;
    exchange(&a, &b).await?;
    // A request keeps its listener open.
    drop(listener);
    let accepted = held.accept()?;
    exchange(&early.await?, &accepted).await
}

async fn an_unanswered_request_times_out(row: Row) -> Outcome {
    let (listener, client) = service(row).await?;
    let (address, start) = (listener.local_addr(), Instant::now());
    let made = client.connect_timeout(BRIEF).connect(address).await;
    assert!(start.elapsed() >= BRIEF);
    let call = call_on(format_args!("connect to {address}"), row);
    assert_fails(
        made,
        ErrorKind::TimedOut,
        &[&call, &"within 50ms", &"needs a `Listener`"],
    );
    Ok(())
}

async fn a_server_of_another_protocol_fails_the_connect(row: Row) -> Outcome {
    let (server, domain) = (TcpListener::bind(row.any_port()).await?, row.domain()?);
    let (address, client) = (server.local_addr()?, Connection::builder().domain(&domain));
    for banner in ["", "220 this is a mail server, and it has a lot to say\r\n"] {
        let serving = async { server.accept().await?.0.write_all(banner.as_bytes()).await };
        let (made, served) = tokio::join!(client.connect(address), serving);
        served?;
        let error = made.expect_err("nobody accepted");
        assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
        let call = call_on(format_args!("connect to {address}"), row);
        assert!(error.to_string().starts_with(&call), "{error}");
    }
    Ok(())
}
