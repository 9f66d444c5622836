//! `fi_pingpong`'s control protocol, on a plain TCP connection.
//!
//! The server sends its fabric address, and a connectionless client answers with its own. Each size
//! then opens with a barrier and closes with the client's count of replies. Text ends in a zero byte.

use std::future::pending;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use fabric_async::Address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use crate::options::{CONTROL_PORT, Options};

const LONGEST_ADDRESS: usize = 1024;
/// A count is decimal, and padded to this length with zero bytes.
const COUNT_LEN: usize = 10;
const PEER_LEFT: &str = "the peer closed the control connection";

pub(crate) struct Control {
    stream: TcpStream,
    pub(crate) is_client: bool,
}

impl Control {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let stream = match &options.server {
            Some(host) => (connect(host, options).await)
                .with_context(|| format!("connect to {host} port {}", options.server_port))?,
            None => accept(options).await?,
        };
        stream.set_nodelay(true)?;
        let is_client = options.server.is_some();
        Ok(Self { stream, is_client })
    }

    pub(crate) fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr()?.ip().to_canonical())
    }

    /// The length is big-endian, whereas the format is in the host's own byte order.
    pub(crate) async fn send_address(&mut self, address: &Address) -> Result<()> {
        let (format, bytes) = address.to_native();
        let len = u32::try_from(bytes.len())?;
        let fields: [&[u8]; 3] = [&len.to_be_bytes(), &format.to_ne_bytes(), &bytes];
        self.write(&fields.concat()).await
    }

    pub(crate) async fn recv_address(&mut self) -> Result<Address> {
        let len = u32::from_be_bytes(self.read_array().await?) as usize;
        ensure!(
            len <= LONGEST_ADDRESS,
            "the peer announced an address of {len} bytes"
        );
        let format = u32::from_ne_bytes(self.read_array().await?);
        Ok(Address::from_native(format, &self.read(len).await?)?)
    }

    pub(crate) async fn barrier(&mut self) -> Result<()> {
        if self.is_client {
            self.write(b"q\0").await?;
            self.expect(b"a\0").await
        } else {
            self.expect(b"q\0").await?;
            self.write(b"a\0").await
        }
    }

    /// The number of replies that reached the client, which on the client is `received` itself.
    pub(crate) async fn settle(&mut self, received: u32) -> Result<u32> {
        if self.is_client {
            let digits = format!("{received:\0<COUNT_LEN$}");
            self.write(digits.as_bytes()).await?;
            self.expect(b"cnt ok\0").await?;
            return Ok(received);
        }
        let digits = String::from_utf8(self.read(COUNT_LEN).await?)?;
        let count = digits.trim_end_matches('\0').parse();
        self.write(b"cnt ok\0").await?;
        count.with_context(|| format!("the client's count is {digits:?}"))
    }

    /// Runs `work`, unless the peer leaves first. A connectionless endpoint would never notice that.
    pub(crate) async fn watch<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let departure = async {
            // A peer that has sent more is merely ahead of us.
            if let Ok(1) = self.stream.peek(&mut [0]).await {
                pending().await
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = departure => bail!(PEER_LEFT),
        }
    }

    async fn expect(&mut self, expected: &[u8]) -> Result<()> {
        let found = self.read(expected.len()).await?;
        let (shown, wanted) = (found.escape_ascii(), expected.escape_ascii());
        ensure!(
            found == expected,
            "the peer sent \"{shown}\" in place of \"{wanted}\""
        );
        Ok(())
    }

    async fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.read(N).await?[..].try_into()?)
    }

    async fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.stream
            .read_exact(&mut bytes)
            .await
            .context(PEER_LEFT)?;
        Ok(bytes)
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await.context(PEER_LEFT)
    }
}

async fn accept(options: &Options) -> Result<TcpStream> {
    let ip = options.listen.unwrap_or(match options.ipv6 {
        true => Ipv6Addr::LOCALHOST.into(),
        false => Ipv4Addr::LOCALHOST.into(),
    });
    let port = options.local_port.unwrap_or(CONTROL_PORT);
    let bound = TcpListener::bind((ip, port)).await;
    let listener = bound.with_context(|| format!("listen on {ip} port {port}"))?;
    println!("listening on {}", listener.local_addr()?);
    Ok(listener.accept().await?.0)
}

async fn connect(host: &str, options: &Options) -> Result<TcpStream> {
    let server = (lookup_host((host, options.server_port)).await?)
        .find(|address| address.is_ipv6() == options.ipv6)
        .context("it has no address of the family that -6 chooses")?;
    let (socket, any) = match options.ipv6 {
        true => (TcpSocket::new_v6()?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        false => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
    };
    if let Some(port) = options.local_port {
        socket.bind((any, port).into())?;
    }
    Ok(socket.connect(server).await?)
}
