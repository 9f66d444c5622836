//! Small messages between two ranks, with which the job's other protocols set themselves up.

use bytes::BufMut;

use crate::job::{Group, wire};
use crate::{Error, ErrorKind, Result};

/// The most bytes in one message.
pub(crate) const SETUP_LIMIT: usize = 4096;

impl Group {
    /// Sends `message` to the [`recv_setup`](Self::recv_setup) of rank `to` that names this rank and
    /// the same `purpose` and `id`. It waits only as [`send`](Self::send) does. Messages with one purpose
    /// and id keep their order.
    pub(crate) async fn send_setup(
        &self,
        to: usize,
        purpose: &str,
        id: u64,
        message: &[u8],
    ) -> Result<()> {
        if message.len() > SETUP_LIMIT {
            let cause = format!("a set-up message is limited to {SETUP_LIMIT} bytes");
            return Err(Error::new(ErrorKind::MessageTooLarge, cause));
        }
        self.mail().send(to, tag(purpose, id), message).await
    }

    /// Takes the next message that rank `from` sent with this `purpose` and `id`. It is cancel safe.
    pub(crate) async fn recv_setup(&self, from: usize, purpose: &str, id: u64) -> Result<Vec<u8>> {
        self.mail().recv(from, tag(purpose, id), SETUP_LIMIT).await
    }
}

/// The top bit keeps it apart from the user's tags.
pub(in crate::job) fn tag(purpose: &str, id: u64) -> u64 {
    let mut key = Vec::new();
    key.put_u64_le(id);
    wire::put_bytes(&mut key, purpose.as_bytes());
    1 << 63 | wire::digest(&key)
}
