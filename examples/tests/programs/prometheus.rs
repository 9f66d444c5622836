//! The `prometheus` example, and with it every metric of streams.

use std::time::Duration;

use fabric_async::net::{FabricListener, FabricStream};
use metrics_exporter_prometheus::PrometheusBuilder;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::process::{Process, command, example, in_time, run};

/// Scrapes until the series has a value that passes the test.
async fn await_value(url: &str, series: &str, test: impl Fn(u64) -> bool) {
    let has_value = async || {
        let page = Process::start(&mut command("curl", &format!("-sf --noproxy * {url}")))
            .succeeds()
            .await;
        let mut values = page
            .lines()
            .filter_map(|line| line.strip_prefix(series)?.trim().parse().ok());
        values.any(&test)
    };
    in_time(async { while !has_value().await {} }).await;
}

#[tokio::test]
async fn without_arguments_it_prints_the_metrics() {
    let output = run("prometheus", "").succeeds().await;
    assert!(
        output.contains("fabric_streams_open{transport=\"local\"} 2"),
        "{output}"
    );
}

/// No other test of this program has a recorder, or a plain client of its own listener.
#[tokio::test]
async fn a_plain_client_is_counted_until_both_halves_are_gone() -> anyhow::Result<()> {
    let exporter = PrometheusBuilder::new().install_recorder()?;
    let shows = |name, value| {
        (exporter.render()).contains(&format!(
            "fabric_stream{name}{{transport=\"plain\"}} {value}\n"
        ))
    };
    in_time(async {
        let builder = FabricListener::builder().plain_tcp(Duration::from_secs(3600));
        let listener = builder.bind("127.0.0.1:0").await?;
        let mut client = TcpStream::connect(listener.local_addr()?).await?;
        client.write_all(b"hello").await?;
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        reader.read_exact(&mut [0; 5]).await?;
        writer.write_all(b"hi").await?;
        drop(writer);
        assert!(shows("_read_bytes_total", 5) && shows("_written_bytes_total", 2));
        assert!(shows("s_open", 1));
        drop(reader);
        assert!(shows("s_open", 0));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn each_metric_counts_what_it_names() {
    let mut server = example("prometheus", "127.0.0.1:0 127.0.0.1:0");
    let mut server = Process::start(server.env("FABRIC_ASYNC_KEEP_ALIVE", "2s"));
    let (address, url) = (
        server.address().await,
        &server.line_after("metrics at ").await,
    );

    // Nobody reads the echo, so the server fills its window and waits.
    let mut stream = in_time(FabricStream::builder().window(4096).connect(address))
        .await
        .unwrap();
    in_time(stream.write_all(&[0; 6000])).await.unwrap();
    let local = |name| format!("fabric_stream{name}{{transport=\"local\"}}");
    await_value(url, &local("s_open"), |count| count == 1).await;
    await_value(url, &local("_read_bytes_total"), |bytes| bytes == 6000).await;
    await_value(url, &local("_written_bytes_total"), |bytes| bytes == 4096).await;
    await_value(url, &local("_credit_wait_microseconds_total"), |time| {
        time > 0
    })
    .await;
    drop(stream);
    await_value(url, &local("s_open"), |count| count == 0).await;

    let mut stranger = TcpStream::connect(address).await.unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    await_value(
        url,
        "fabric_stream_handshake_failures_total{side=\"server\"}",
        |count| count == 1,
    )
    .await;

    // A proxy that stops relaying once the stream is open.
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = FabricStream::builder().keep_alive(Duration::from_secs(3600));
    let mut connecting = std::pin::pin!(client.connect(proxy.local_addr().unwrap()));
    let mut near = tokio::select! {
        accepted = proxy.accept() => accepted.unwrap().0,
        _ = &mut connecting => unreachable!("nothing has been relayed"),
    };
    let mut far = TcpStream::connect(address).await.unwrap();
    let _stream = tokio::select! {
        stream = in_time(connecting) => stream.unwrap(),
        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => unreachable!("neither side closes"),
    };
    await_value(
        url,
        "fabric_stream_fallbacks_total{reason=\"proxy\"}",
        |count| count == 1,
    )
    .await;
    await_value(url, "fabric_stream_keep_alive_failures_total", |count| {
        count == 1
    })
    .await;
    server.stop(Signal::KILL).await;
}
