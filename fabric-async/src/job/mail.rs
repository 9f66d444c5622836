//! The user's messages from one rank to another.

use std::future::poll_fn;
use std::sync::Arc;

use bytemuck::Pod;
use fabric_rt::driver::Annotate;

use super::Group;
use super::group::Shared;
use super::health::{Alarm, Awaited, NO_LIMIT};
use super::tags::Protocol;
use crate::{Error, ErrorKind, Filter, Result, Transfer};

impl Group {
    /// Sends a copy of `data` to the [`recv`](Self::recv) of rank `to` that names this rank and `tag`.
    ///
    /// It does not wait for that call, so all ranks may send first, unless 256 transfers to that rank
    /// are in flight. Messages with one tag keep their order. On some providers a large one holds up
    /// later transfers until it is received, so do not put a collective between the two calls.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// let group = fabric_async::job::Group::join().await?;
    /// let (rank, size) = (group.rank(), group.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    ///
    /// let mut theirs = [0.0; 2];
    /// group.send(next, 0, &[rank as f64, 0.5]).await?;
    /// group.recv(previous, 0, &mut theirs).await?;
    /// assert_eq!(theirs, [previous as f64, 0.5]);
    /// # group.leave().await }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there is no such rank,
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) above the provider's largest message, and those of
    /// [`wait_on`](Self::wait_on). A message that fails later fails the group.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was sent.
    pub async fn send<T: Pod>(&self, to: usize, tag: u16, data: &[T]) -> Result<()> {
        let sent = self.send_bytes(to, tag, bytemuck::cast_slice(data)).await;
        sent.during(format_args!("send to rank {to}"))
    }

    /// Receives the next message that rank `from` [sent](Self::send) with `tag`, into the start of
    /// `into`. It gives the number of elements.
    ///
    /// # Errors
    ///
    /// Those of [`wait_on`](Self::wait_on). The message is lost with
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) if it does not fit, and with
    /// [`InvalidData`](ErrorKind::InvalidData) if it is no whole number of elements.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the next call gets the message.
    pub async fn recv<T: Pod>(&self, from: usize, tag: u16, into: &mut [T]) -> Result<usize> {
        let received = async {
            let bytes = self.recv_bytes(from, tag, size_of_val(into)).await?;
            let (len, width) = (bytes.len(), size_of::<T>().max(1));
            if len % width != 0 {
                let cause = format!("{len} bytes are no whole number of elements of {width}");
                return Err(Error::new(ErrorKind::InvalidData, cause));
            }
            bytemuck::cast_slice_mut(into)[..len].copy_from_slice(&bytes);
            Ok(len / width)
        };
        (received.await).during(format_args!("receive from rank {from}"))
    }

    async fn send_bytes(&self, to: usize, tag: u16, bytes: &[u8]) -> Result<()> {
        self.check()?;
        let shared = self.shared();
        let peer = shared.peer(to)?.clone().with_timeout(NO_LIMIT);
        if let Err(error) = self.wait_on(to, peer.ready()).await? {
            return Err(shared.blame(to, error).await);
        }
        let send = peer
            .send(bytes.to_vec())
            .tag(full_tag(shared, self.rank(), tag));
        let mut send = send.timeout(NO_LIMIT);
        match send.try_finish() {
            Some(Ok(_)) => {}
            Some(Err(error)) if error.kind() == ErrorKind::MessageTooLarge => {
                return Err(error.into());
            }
            Some(Err(error)) => return Err(shared.blame(to, error.into()).await),
            None => {
                let sending = see_off(Arc::clone(shared), to, Promised(Some(send)));
                drop(self.domain().spawn(sending));
            }
        }
        Ok(())
    }

    async fn recv_bytes(&self, from: usize, tag: u16, room: usize) -> Result<Vec<u8>> {
        self.shared().check_rank(from)?;
        // tcp reads nothing past a stranger's message that has no receive. A failure shows in the wait.
        _ = self.shared().peer(from);
        let filter = Filter::tag(full_tag(self.shared(), from, tag));
        let receive = (self.shared().endpoint).recv_matching(Vec::with_capacity(room), filter);
        let closed = || Error::new(ErrorKind::Closed, "the group's endpoint was shut down");
        let received = self.wait_on(from, receive).await?;
        let too_large = || {
            let cause = format!("its message was larger than the {room} bytes given, and is lost");
            Error::new(ErrorKind::MessageTooLarge, cause)
        };
        match received {
            Ok(Some(message)) if message.buffer().len() > room => Err(too_large()),
            Err(error) if error.kind() == ErrorKind::MessageTooLarge => Err(too_large()),
            received => Ok(received?.ok_or_else(closed)?.into_buffer()),
        }
    }
}

/// A send that its caller was told would go. Dropping it leaves it to the endpoint's close, where
/// dropping the transfer could withdraw it.
struct Promised(Option<Transfer<Vec<u8>>>);

impl Drop for Promised {
    fn drop(&mut self) {
        _ = self.0.take().map(Transfer::try_detach);
    }
}

/// Follows a send that its caller has left, so that its failure is the group's.
async fn see_off(shared: Arc<Shared>, to: usize, mut promised: Promised) {
    let Some(send) = &mut promised.0 else { return };
    let mut alarm = Alarm::default();
    let awaited = Awaited {
        rank: Some(to),
        collective: None,
    };
    let sent = tokio::select! {
        biased;
        sent = send => sent.map(drop),
        failure = poll_fn(|cx| alarm.poll(&shared.health, awaited, cx)) => match failure.kind() {
            ErrorKind::Closed => return,
            _ => Ok(()),
        },
    };
    // It is over, or nobody wants it any more.
    promised.0 = None;
    if let Err(error) = sent {
        shared.blame(to, error.into()).await;
    }
}

/// Ranks take at most 20 bits.
fn full_tag(shared: &Shared, sender: usize, tag: u16) -> u64 {
    shared.tag(
        Protocol::Mail,
        (sender as u64) << u16::BITS | u64::from(tag),
    )
}
