//! What a second core adds to the streams of one process, with and without a domain of its own.
//!
//! Each thread plays both ends of one stream, so the threads can delay each other only through what they share.

use std::net::Ipv4Addr;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use fabric_async::net::{FabricListener, FabricStream};
use fabric_async::{Domain, EndpointKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{self, Runtime};

const MESSAGE: [u8; 64] = [7; 64];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Both ends of a stream, and the runtime of the thread that uses them.
struct Pair {
    near: FabricStream,
    far: FabricStream,
    runtime: Runtime,
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    for provider in ["local", "tcp"] {
        let mut group = criterion.benchmark_group(provider);
        for (name, threads, domains) in [
            ("one thread", 1, 1),
            ("two threads on one domain", 2, 1),
            ("two threads on two domains", 2, 2),
        ] {
            let domains = (0..domains).map(|_| domain(provider));
            let domains = domains.collect::<Result<Vec<_>>>()?;
            let pairs = domains.iter().cycle().take(threads).map(Pair::open);
            let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
            group.throughput(Throughput::Elements(threads as u64));
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|count| run_together(&mut pairs, count));
            });
        }
    }
    criterion.final_summary();
    Ok(())
}

fn domain(provider: &str) -> Result<Domain> {
    let builder = Domain::builder().provider(provider);
    let builder = match provider {
        "local" => builder.endpoint_kind(EndpointKind::Reliable),
        _ => builder.address(Ipv4Addr::LOCALHOST),
    };
    Ok(builder.build()?)
}

/// The time in which every pair has moved `count` messages.
fn run_together(pairs: &mut [Pair], count: u64) -> Duration {
    let barrier = &Barrier::new(pairs.len());
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(pairs.iter_mut().map(|pair| {
            scope.spawn(move || {
                barrier.wait();
                pair.run(count).expect("the stream works")
            })
        }));
        let times = threads.into_iter().map(|thread| thread.join().unwrap());
        times.max().expect("there is a pair")
    })
}

impl Pair {
    fn open(domain: &Domain) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (near, (far, _)) = runtime.block_on(async {
            let server = FabricListener::builder().domain(domain);
            let listener = server.bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let client = FabricStream::builder().domain(domain);
            tokio::try_join!(client.connect(listener.local_addr()?), listener.accept())
        })?;
        Ok(Self { near, far, runtime })
    }

    fn run(&mut self, count: u64) -> Result<Duration> {
        self.runtime.block_on(async {
            let (mut incoming, start) = (MESSAGE, Instant::now());
            for _ in 0..count {
                self.near.write_all(&MESSAGE).await?;
                self.far.read_exact(&mut incoming).await?;
            }
            Ok(start.elapsed())
        })
    }
}
