//! Small messages between two ranks, with which the job's other protocols set themselves up.

use bytes::BufMut;

use super::Group;
use super::health::NO_LIMIT;
use super::tags::Protocol;
use super::wire;
use crate::{Error, ErrorKind, Filter, Result};

/// The most bytes in one message.
pub(super) const SETUP_LIMIT: usize = 4096;

impl Group {
    /// Sends `message` to the [`recv_setup`](Self::recv_setup) of rank `to` that names this rank and
    /// the same `purpose` and `id`. It does not wait for that call, so the protocol must bound how
    /// many are unread. Messages with one key keep their order.
    pub(super) async fn send_setup(
        &self,
        to: usize,
        purpose: &str,
        id: u64,
        message: &[u8],
    ) -> Result<()> {
        self.shared().check_rank(to)?;
        if message.len() > SETUP_LIMIT {
            let cause = format!("a set-up message is limited to {SETUP_LIMIT} bytes");
            return Err(Error::new(ErrorKind::MessageTooLarge, cause));
        }
        let key = key(self.rank(), purpose, id);
        let sent = async {
            let send = self.shared().peer(to)?.send([&key, message].concat());
            send.tag(tag(self, &key)).timeout(NO_LIMIT).await?;
            Ok(())
        };
        match self.wait_on(to, sent).await? {
            Ok(()) => Ok(()),
            Err(error) => Err(self.shared().blame(to, error).await),
        }
    }

    /// Takes the next message that rank `from` sent with this `purpose` and `id`. It is cancel safe.
    pub(super) async fn recv_setup(&self, from: usize, purpose: &str, id: u64) -> Result<Vec<u8>> {
        // tcp reads nothing past a stranger's message that has no receive. A failure shows in the wait.
        _ = self.shared().peer(from);
        let key = key(from, purpose, id);
        let buffer = Vec::with_capacity(key.len() + SETUP_LIMIT);
        let receive = (self.shared().endpoint).recv_matching(buffer, Filter::tag(tag(self, &key)));
        let closed = || Error::new(ErrorKind::Closed, "the group's endpoint was shut down");
        let received = self.wait_on(from, receive).await??.ok_or_else(closed)?;
        let message = received.buffer().strip_prefix(&key[..]);
        let stray = || wire::malformed(format!("a stray message has the tag of {purpose} {id}"));
        message.map(<[u8]>::to_vec).ok_or_else(stray)
    }
}

fn key(from: usize, purpose: &str, id: u64) -> Vec<u8> {
    let mut key = Vec::new();
    key.put_u32_le(from as u32);
    key.put_u64_le(id);
    wire::put_bytes(&mut key, purpose.as_bytes());
    key
}

/// A key is wider than a tag, so the message repeats it.
fn tag(group: &Group, key: &[u8]) -> u64 {
    group.shared().tag(Protocol::Setup, wire::digest(key))
}
