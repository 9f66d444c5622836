//! A client of the key-value store that torchrun keeps at `MASTER_PORT`, through which rank 0 tells the others where it listens.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, as of version 2.2 and later.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::job::wire;
use crate::{Result, host_port};

const VALIDATE: u8 = 0;
const MAGIC: u32 = 0x3C85_F7CE;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
/// More than an IPv6 address with its port.
const LONGEST_ENTRY: usize = 64;

/// The joins that have succeeded, on which all ranks agree.
static JOINS: AtomicU32 = AtomicU32::new(0);

/// The entry for one join. It outlasts a restart of the workers, so what is read from it may be old.
pub(super) struct TorchStore {
    stream: TcpStream,
    key: String,
    /// The store's host, as this rank was told it.
    host: String,
}

impl TorchStore {
    pub(super) async fn connect(address: &str) -> Result<Self> {
        let key = format!("/fabric-async/rendezvous/{}", JOINS.load(Ordering::Relaxed));
        let mut stream = host_port::connect(&host_port::resolve(address).await?).await?;
        stream.set_nodelay(true)?;
        stream
            .write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())
            .await?;
        let host = address.rsplit_once(':').map_or("", |(host, _)| host).into();
        Ok(Self { stream, key, host })
    }

    /// This rank's address, and the store's.
    pub(super) fn ends(&self) -> Result<(IpAddr, IpAddr)> {
        Ok((
            self.stream.local_addr()?.ip(),
            self.stream.peer_addr()?.ip(),
        ))
    }

    /// Tells the others that rank 0 listens at `port`. They know its host only if the store is there too, which
    /// PyTorch 2.4 and 2.5 do not ensure.
    pub(super) async fn publish(&mut self, port: u16) -> Result<()> {
        let (own, store) = self.ends()?;
        let entry = match own == store || store.is_loopback() {
            true => port.to_string(),
            false => SocketAddr::new(own, port).to_string(),
        };
        let mut request = vec![SET];
        put_string(&mut request, &self.key);
        put_string(&mut request, &entry);
        self.stream.write_all(&request).await?;
        // The store does not answer that, and might drop it with the connection.
        self.rendezvous().await.map(drop)
    }

    /// Waits until some rank 0 has published its `HOST:PORT`.
    pub(super) async fn rendezvous(&mut self) -> Result<String> {
        let (mut wait, mut get) = (vec![WAIT], vec![GET]);
        wait.put_u64_ne(1);
        put_string(&mut wait, &self.key);
        put_string(&mut get, &self.key);
        self.stream.write_all(&wait).await?;
        self.stream.read_u8().await?;
        self.stream.write_all(&get).await?;
        let entry = crate::framing::read_frame::<8>(&mut self.stream, LONGEST_ENTRY).await?;
        let entry = String::from_utf8_lossy(&entry);
        match (entry.parse::<u16>(), entry.parse::<SocketAddr>()) {
            (Ok(port), _) => Ok(format!("{}:{port}", self.host)),
            (_, Ok(address)) => Ok(address.to_string()),
            _ => Err(wire::malformed("its entry is no port or address")),
        }
    }
}

pub(super) fn note_joined() {
    JOINS.fetch_add(1, Ordering::Relaxed);
}

fn put_string(request: &mut Vec<u8>, text: &str) {
    request.put_u64_ne(text.len() as u64);
    request.put_slice(text.as_bytes());
}
