//! A tour of the API, in short functions that check themselves. The book quotes them by their anchors.
//!
//! Everything happens in this process, on loopback.

mod connections;
mod domains;
mod endpoints;
#[cfg(feature = "cuda")]
mod gpus;
mod jobs;
mod memory;
mod one_sided;
mod services;

use std::process::ExitCode;

use anyhow::Context;

/// Awaits each function in turn, and says that it went well.
macro_rules! visit {
    ($($module:ident::{$($stop:ident),+}),+ $(,)?) => {$($(
        let name = concat!(stringify!($module), "::", stringify!($stop));
        $module::$stop().await.context(name)?;
        println!("ok {name}");
    )+)+};
}

#[tokio::main]
async fn main() -> ExitCode {
    fabric_examples::start_logging("warn");
    fabric_examples::report(tour().await)
}

async fn tour() -> anyhow::Result<()> {
    visit! {
        connections::{handshake, buffers, message_size, own_buffers, back_pressure, select},
        domains::{list_providers, choose_provider, tasks, local_tasks, metrics},
        endpoints::{connectionless, tags, cancel, datagrams},
        jobs::{join, collectives, links, own_all_gather},
        memory::{regions, write_read, immediates, count_arrivals, batch, foreign, atomics, counters},
        services::{streams, transports, rolling_upgrade, channels, tonic, http, rustls, rma},
        one_sided::{halos, epochs, prepared, rings},
    }
    #[cfg(feature = "cuda")]
    match fabric_async::cuda::Gpu::open(0) {
        Ok(_) => {
            visit! { gpus::{buffers, trigger} }
        }
        Err(error) => println!("not visiting gpus: {error}"),
    }
    Ok(())
}
