//! One side of a run at a fixed rate.
//!
//! The loop is open: a call is sent when it is due, whether or not earlier ones have been answered, and its latency
//! counts from when it was due.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fabric_async::net::FabricStream;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::case::{PAYLOAD, Role};
use crate::meter::cpu_time;
use crate::paths::{Side, stream_builders, tcp_stream};
use crate::stats::percentile;

/// The transport that stands for Tokio's own `TcpStream`.
pub(super) const TOKIO_TCP: &str = "tokio-tcp";
const MAX_CALLS: u64 = 50_000_000;
const MAX_SIZE: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(super) transport: String,
    pub(super) calls_per_s: u32,
    pub(super) duration: Duration,
    pub(super) size: usize,
}

/// What one side saw after the warm-up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    /// The median, the 99th and the 99.9th percentile. They are zero at the target.
    pub(super) latency_ns: [u64; 3],
    /// The processor time of all threads, as a share of one core.
    pub(super) cpu_share: f64,
}

impl Plan {
    /// Calls in the warm-up, which is half as long, and then in the timed phase.
    fn phases(&self) -> [u64; 2] {
        let calls = (self.duration.as_secs_f64() * f64::from(self.calls_per_s)).ceil() as u64;
        [calls.div_ceil(2), calls]
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_CALLS).contains(&self.phases()[1]),
            "a run must have from 1 to {MAX_CALLS} calls"
        );
        ensure!(
            (1..=MAX_SIZE).contains(&self.size),
            "--size is from 1 to {MAX_SIZE} bytes here"
        );
        ensure!(
            self.calls_per_s <= 10_000_000,
            "--rate is at most ten million"
        );
        Ok(())
    }

    pub(crate) fn run(self, side: Side) -> Result<Load> {
        self.check()?;
        let runtime = tokio::runtime::Runtime::new()?;
        let measure = async move {
            match self.transport.as_str() {
                TOKIO_TCP => self.measure(&side, tcp_stream(&side).await?).await,
                _ => self.measure(&side, self.fabric_stream(&side).await?).await,
            }
        };
        runtime.block_on(runtime.spawn(measure))?
    }

    /// A stream with the default settings, but for its transport.
    async fn fabric_stream(&self, side: &Side) -> Result<FabricStream> {
        let (server, client) = stream_builders(&self.transport);
        if side.role == Role::Initiator {
            return Ok(client.connect(side.control.recv::<SocketAddr>()?).await?);
        }
        let listener = server.bind((side.source, 0)).await?;
        side.control.send(&listener.local_addr()?)?;
        Ok(listener.accept().await?.0)
    }

    async fn measure(
        &self,
        side: &Side,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<Load> {
        let (mut latencies, mut cpu_share) = (Vec::new(), 0.0);
        for calls in self.phases() {
            let (start, cpu) = (Instant::now(), cpu_time());
            match side.role {
                Role::Initiator => latencies = self.call(&mut stream, calls).await?,
                Role::Target => self.answer(&mut stream, calls).await?,
            }
            cpu_share = (cpu_time() - cpu).div_duration_f64(start.elapsed());
        }
        // Neither side closes before the other has read everything.
        stream.shutdown().await?;
        ensure!(stream.read(&mut [0]).await? == 0, "more came than was sent");
        latencies.sort_unstable();
        let latency_ns = [500, 990, 999].map(|per_mille| percentile(&latencies, per_mille));
        Ok(Load {
            latency_ns,
            cpu_share,
        })
    }

    async fn answer(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        calls: u64,
    ) -> Result<()> {
        let (mut left, mut buffer) = (calls * self.size as u64, vec![0; 64 << 10]);
        while left > 0 {
            let len = stream.read(&mut buffer).await?;
            ensure!(len > 0, "the client closed the stream");
            stream.write_all(&buffer[..len]).await?;
            left -= len as u64;
        }
        Ok(())
    }

    async fn call(&self, stream: impl AsyncRead + AsyncWrite, calls: u64) -> Result<Vec<u64>> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let (request, period) = (
            vec![PAYLOAD; self.size],
            Duration::from_secs(1) / self.calls_per_s,
        );
        let (start, timer) = (Instant::now(), Timer::start(period)?);
        let sending = async {
            let mut sent = 0;
            while sent < calls {
                for _ in 0..timer.ticks().await?.min(calls - sent) {
                    writer.write_all(&request).await?;
                    sent += 1;
                }
                writer.flush().await?;
            }
            Ok(())
        };
        let receiving = async {
            let (mut latencies, mut reply) =
                (Vec::with_capacity(calls as usize), vec![0; self.size]);
            for call in 1..=calls as u32 {
                reader.read_exact(&mut reply).await?;
                latencies.push(start.elapsed().saturating_sub(period * call).as_nanos() as u64);
                ensure!(reply == request, "a reply is damaged");
            }
            Ok(latencies)
        };
        Ok(tokio::try_join!(sending, receiving)?.1)
    }
}

/// Tokio's own timer has only whole milliseconds.
struct Timer(AsyncFd<OwnedFd>);

impl Timer {
    fn start(period: Duration) -> Result<Self> {
        let file = time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        let (it_interval, it_value) = (period.try_into()?, period.try_into()?);
        time::timerfd_settime(
            &file,
            TimerfdTimerFlags::empty(),
            &Itimerspec {
                it_interval,
                it_value,
            },
        )?;
        // SAFETY: the value owns its descriptor, and is never replaced.
        Ok(Self(
            unsafe { AsyncFd::register(file) }.map_err(std::io::Error::from)?,
        ))
    }

    /// Waits for a period to end, and says how many have since the last call.
    async fn ticks(&self) -> Result<u64> {
        loop {
            self.0.readable().await?.clear_ready();
            let mut count = [0; 8];
            if rustix::io::read(&self.0, &mut count).is_ok() {
                return Ok(u64::from_ne_bytes(count));
            }
        }
    }
}
