//! A client of the key-value store that torchrun keeps at `MASTER_PORT`, through which rank 0 tells the others its own port.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, as of version 2.2 and later.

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

/// The joins that have succeeded, on which all ranks agree.
static JOINS: AtomicU32 = AtomicU32::new(0);

/// The entry for one join. It outlasts a restart of the workers, so a port that is read from it may be an old one.
pub(super) struct TorchStore {
    stream: TcpStream,
    key: String,
}

impl TorchStore {
    pub(super) async fn connect(address: &str) -> Result<Self> {
        let key = format!("/fabric-async/port/{}", JOINS.load(Ordering::Relaxed));
        let mut stream = host_port::connect(&host_port::resolve(address).await?).await?;
        stream.set_nodelay(true)?;
        stream
            .write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())
            .await?;
        Ok(Self { stream, key })
    }

    pub(super) async fn set_port(&mut self, port: u16) -> Result<()> {
        let mut request = vec![SET];
        put_string(&mut request, &self.key);
        put_string(&mut request, &port.to_string());
        self.stream.write_all(&request).await?;
        // The store does not answer that, and might drop it with the connection.
        self.port().await.map(drop)
    }

    /// Waits until some rank 0 has set it.
    pub(super) async fn port(&mut self) -> Result<u16> {
        let (mut wait, mut get) = (vec![WAIT], vec![GET]);
        wait.put_u64_ne(1);
        put_string(&mut wait, &self.key);
        put_string(&mut get, &self.key);
        self.stream.write_all(&wait).await?;
        self.stream.read_u8().await?;
        self.stream.write_all(&get).await?;
        let text = crate::framing::read_frame::<8>(&mut self.stream, 5).await?;
        String::from_utf8_lossy(&text)
            .parse()
            .map_err(|_| wire::malformed("its entry is no port"))
    }
}

pub(super) fn note_joined() {
    JOINS.fetch_add(1, Ordering::Relaxed);
}

fn put_string(request: &mut Vec<u8>, text: &str) {
    request.put_u64_ne(text.len() as u64);
    request.put_slice(text.as_bytes());
}
