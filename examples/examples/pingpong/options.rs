//! The command line, which is `fi_pingpong`'s with `--listen` added.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

/// Bounces messages between a server and a client, either of which can be libfabric's fi_pingpong.
///
/// Give both sides the same -p, -e, -m, -I, -S and -c.
#[derive(Parser)]
#[command(name = "pingpong")]
pub(crate) struct Options {
    /// The server's host. Without it, this is the server
    pub(crate) server: Option<String>,
    /// The libfabric provider, such as tcp, shm or verbs
    #[arg(short = 'p')]
    pub(crate) provider: Option<String>,
    /// The interface or device [default: the one that the control connection uses]
    #[arg(short = 'd')]
    pub(crate) domain: Option<String>,
    /// The kind of endpoint
    #[arg(short = 'e', default_value = "dgram", ignore_case = true)]
    pub(crate) endpoint: Kind,
    /// Whether messages have a tag
    #[arg(short = 'm', default_value = "msg", ignore_case = true)]
    pub(crate) mode: Mode,
    /// Round trips for each size
    #[arg(short = 'I', default_value_t = 10)]
    pub(crate) iterations: u32,
    /// One size in bytes, or "all" for 0 to 6 MiB [default: six sizes from 64 B to 1 MiB]
    #[arg(short = 'S', value_parser = parse_size)]
    size: Option<Size>,
    /// Checks every byte
    #[arg(short = 'c')]
    pub(crate) check: bool,
    /// This side's control port; 0 takes any [default: 47592 for a server, any for a client]
    #[arg(short = 'B')]
    pub(crate) local_port: Option<u16>,
    /// The server's control port
    #[arg(short = 'P', default_value_t = CONTROL_PORT)]
    pub(crate) server_port: u16,
    /// Uses IPv6
    #[arg(short = '6')]
    pub(crate) ipv6: bool,
    /// Logs what the library does, unless RUST_LOG says otherwise
    #[arg(short = 'v')]
    pub(crate) verbose: bool,
    /// Where a server waits for its client; 0.0.0.0 admits other hosts [default: loopback]
    #[arg(long, value_name = "IP", conflicts_with = "server")]
    pub(crate) listen: Option<IpAddr>,
}

pub(crate) const CONTROL_PORT: u16 = 47592;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    Msg,
    Rdm,
    Dgram,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    Msg,
    Tagged,
}

#[derive(Clone, Copy)]
enum Size {
    All,
    Only(usize),
}

impl Options {
    /// The sizes to run, given the provider's largest message. They are never exchanged, so both
    /// sides must arrive at the same list.
    pub(crate) fn sizes(&self, largest: usize) -> Result<Vec<usize>> {
        let mut sizes = match self.size {
            None => vec![64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20],
            Some(Size::All) => {
                let steps = (0..22).flat_map(|shift| [2 << shift, 3 << shift]);
                [0, 1].into_iter().chain(steps).collect()
            }
            Some(Size::Only(size)) => {
                ensure!(
                    size <= largest,
                    "the provider's largest message is {largest} bytes"
                );
                vec![size]
            }
        };
        sizes.retain(|&size| size <= largest);
        Ok(sizes)
    }
}

fn parse_size(text: &str) -> Result<Size> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Size::All);
    }
    Ok(Size::Only(text.parse()?))
}
