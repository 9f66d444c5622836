//! The processor time of each small operation, the provider's share included.
//!
//! One task on the domain's thread plays both ends over local, so nothing waits for another core.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::Criterion;
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Access, Domain, Endpoint, EndpointKind, Filter, Peer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MESSAGE: [u8; 64] = [7; 64];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let builder = Domain::builder().provider("local");
    let domain = builder.endpoint_kind(EndpointKind::Reliable).build()?;
    let mut criterion = Criterion::default().configure_from_args();
    let mut bench = Bench {
        criterion: &mut criterion,
        domain: &domain,
    };
    bench.add("buffer", buffer);
    bench.add("send and recv", send_and_recv);
    bench.add("tagged send and receive", tagged);
    bench.add("write", write);
    bench.add("fetch_add", fetch_add);
    bench.add("stream write and read", stream);
    criterion.final_summary();
    Ok(())
}

struct Bench<'a> {
    criterion: &'a mut Criterion,
    domain: &'a Domain,
}

impl Bench<'_> {
    /// `run` does its operation so many times, and says how long that took.
    fn add<F>(&mut self, name: &str, run: fn(Domain, u64) -> F)
    where
        F: Future<Output = Result<Duration>> + Send + 'static,
    {
        let domain = self.domain;
        self.criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let outcome = domain.block_on(domain.spawn(run(domain.clone(), count)));
                outcome.expect("it does not panic").expect(name)
            });
        });
    }
}

/// An endpoint, and the way to it from another that has been there before.
async fn pair(domain: &Domain) -> Result<(Peer, Endpoint)> {
    let builder = Endpoint::builder().domain(domain);
    let (near, far) = (builder.open().await?, builder.open().await?);
    let peer = near.insert(far.address())?;
    far.insert(near.address())?;
    peer.send_slice(&MESSAGE).await?;
    far.recv().await?;
    Ok((peer, far))
}

async fn buffer(domain: Domain, count: u64) -> Result<Duration> {
    let start = Instant::now();
    for _ in 0..count {
        black_box(domain.try_buffer(MESSAGE.len())?);
    }
    Ok(start.elapsed())
}

async fn send_and_recv(domain: Domain, count: u64) -> Result<Duration> {
    let ((peer, far), start) = (pair(&domain).await?, Instant::now());
    for _ in 0..count {
        peer.send_slice(&MESSAGE).await?;
        black_box(far.recv().await?);
    }
    Ok(start.elapsed())
}

async fn tagged(domain: Domain, count: u64) -> Result<Duration> {
    let ((peer, far), start) = (pair(&domain).await?, Instant::now());
    let (mut outgoing, mut incoming) = (MESSAGE.to_vec(), MESSAGE.to_vec());
    for _ in 0..count {
        let receive = far.recv_matching(incoming, Filter::tag(1));
        outgoing = peer.send(outgoing).tag(1).await?;
        incoming = receive.await?.ok_or("the endpoint closed")?.into_buffer();
    }
    Ok(start.elapsed())
}

async fn write(domain: Domain, count: u64) -> Result<Duration> {
    let (peer, far) = pair(&domain).await?;
    let region = far.register(MESSAGE.len(), Access::READ_WRITE).await?;
    let (remote, mut source, start) = (region.remote(), MESSAGE.to_vec(), Instant::now());
    for _ in 0..count {
        source = peer.write(source, remote).await?;
    }
    Ok(start.elapsed())
}

async fn fetch_add(domain: Domain, count: u64) -> Result<Duration> {
    let (peer, far) = pair(&domain).await?;
    let region = far.register(size_of::<u64>(), Access::READ_WRITE).await?;
    let (counter, start) = (peer.atomic::<u64>(region.remote()), Instant::now());
    for _ in 0..count {
        black_box(counter.fetch_add(1).await?);
    }
    Ok(start.elapsed())
}

async fn stream(domain: Domain, count: u64) -> Result<Duration> {
    let listener = FabricListener::builder()
        .domain(&domain)
        .bind("127.0.0.1:0")
        .await?;
    let client = FabricStream::builder().domain(&domain);
    let connecting = client.connect(listener.local_addr()?);
    let (mut near, (mut far, _)) = tokio::try_join!(connecting, listener.accept())?;
    let (mut incoming, start) = (MESSAGE, Instant::now());
    for _ in 0..count {
        near.write_all(&MESSAGE).await?;
        far.read_exact(&mut incoming).await?;
    }
    Ok(start.elapsed())
}
