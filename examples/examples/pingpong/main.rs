//! Ping-pong with the flags and the protocol of libfabric's `fi_pingpong`, which can be the other side.
//!
//! ```text
//! pingpong -p tcp -e msg -c
//! fi_pingpong -p tcp -e msg -c 127.0.0.1
//! ```

mod control;
mod link;
mod options;
mod pattern;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fabric_async::{Buffer, CompletionLevel, PostedReceive};

use crate::control::Control;
use crate::link::Link;
use crate::options::Options;
use crate::pattern::Pattern;

/// The last message in each direction.
const FAREWELL: &[u8] = b"fin\0";
const FAREWELL_LIMIT: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    fabric_examples::start_logging(if options.verbose { "debug" } else { "warn" });
    fabric_examples::report(run(&options).await)
}

async fn run(options: &Options) -> Result<()> {
    let mut control = Control::open(options).await?;
    let domain = link::open_domain(options, control.local_ip()?)?;
    let sizes = options.sizes(domain.provider().max_message_size())?;
    let link = Link::open(&domain, &mut control, options.mode).await?;

    let room = sizes.iter().copied().fold(FAREWELL.len(), usize::max);
    let mut player = Player {
        link: &link,
        outgoing: Some(domain.buffer(room).await?),
        incoming: link.post_receive(domain.buffer(room).await?),
        patterns: options.check.then(Default::default),
    };

    println!("     bytes     #sent      #ack       MB/sec    usec/xfer");
    for size in sizes {
        control.barrier().await?;
        let (rounds, start) = (options.iterations, Instant::now());
        let rally = player.rally(size, rounds, control.is_client);
        control.watch(rally).await?;
        let micros = start.elapsed().as_secs_f64() * 1e6 / (2.0 * f64::from(rounds));
        let acked = control.settle(rounds).await?;
        if rounds > 0 {
            let speed = size as f64 / micros;
            println!("{size:>10}{rounds:>10}{acked:>10}{speed:>13.2}{micros:>13.2}");
        }
    }

    let farewell = tokio::time::timeout(FAREWELL_LIMIT, player.part());
    farewell.await.context("the peer never said farewell")??;
    Ok(link.shutdown().await?)
}

/// One side of the game. It reuses two buffers, and always has a receive posted.
struct Player<'a> {
    link: &'a Link,
    /// Absent while a send has it.
    outgoing: Option<Buffer>,
    incoming: PostedReceive<Buffer>,
    /// For what is sent and for what is received, if data is checked.
    patterns: Option<(Pattern, Pattern)>,
}

impl Player<'_> {
    async fn rally(&mut self, size: usize, rounds: u32, goes_first: bool) -> Result<()> {
        for _ in 0..rounds {
            if goes_first {
                self.send(size).await?;
                self.receive(size).await?;
            } else {
                self.receive(size).await?;
                self.send(size).await?;
            }
        }
        Ok(())
    }

    async fn send(&mut self, size: usize) -> Result<()> {
        let mut buffer = self.outgoing.take().context("an earlier send failed")?;
        buffer.set_len(size)?;
        if let Some((sent, _)) = &mut self.patterns {
            sent.fill(&mut buffer);
        }
        self.outgoing = Some(self.link.send(buffer).await?);
        Ok(())
    }

    async fn receive(&mut self, size: usize) -> Result<()> {
        let buffer = self.next_message().await?;
        let len = buffer.len();
        ensure!(len == size, "a message has {len} bytes, not {size}");
        if let Some((_, received)) = &mut self.patterns {
            received.check(&buffer)?;
        }
        self.incoming = self.link.post_receive(buffer);
        Ok(())
    }

    async fn part(mut self) -> Result<()> {
        let farewell = self.link.send(FAREWELL);
        farewell.completion(CompletionLevel::Transmitted).await?;
        let answer = self.next_message().await?;
        ensure!(*answer == *FAREWELL, "the peer's last message is wrong");
        Ok(())
    }

    async fn next_message(&mut self) -> Result<Buffer> {
        let received = (&mut self.incoming).await?;
        Ok(received.context("the peer left")?.into_buffer())
    }
}
