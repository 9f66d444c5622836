//! Frames over TCP, each after its length in little-endian order.
//!
//! `tokio-util`'s codec reads ahead, but a handshake hands its socket on, and a stream's frame must not keep
//! a buffer alive that it shares with others.

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{Error, ErrorKind, Result};

/// Reads a frame whose length takes `PREFIX` bytes, and no byte beyond it.
///
/// A frame above `longest` gives `InvalidData`, and the end of the connection gives `ConnectionLost`.
pub(crate) async fn read_frame<const PREFIX: usize>(
    reader: &mut (impl AsyncRead + Unpin),
    longest: usize,
) -> Result<Vec<u8>> {
    let mut prefix = [0; size_of::<usize>()];
    reader.read_exact(&mut prefix[..PREFIX]).await?;
    let len = usize::from_le_bytes(prefix);
    if len > longest {
        let cause = format!("a frame of {len} bytes exceeds the limit of {longest}");
        return Err(Error::new(ErrorKind::InvalidData, cause));
    }
    let mut frame = Vec::with_capacity(len);
    while let missing @ 1.. = len - frame.len() {
        if reader.read_buf(&mut (&mut frame).limit(missing)).await? == 0 {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
    }
    Ok(frame)
}
