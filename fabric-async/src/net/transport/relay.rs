//! Moves records between a stream's tunnel and the relay at this end of it.

use std::convert::Infallible;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use fabric_rt::internal::{Relay, register};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Pipe, State};
use crate::Result;
use crate::net::proto::broke_protocol;
use crate::net::tunnel::Tunnel;

/// The most that is tunneled between two pauses for the thread's other streams.
const BATCH: usize = 128 << 10;

/// It outlives the stream's other work, since its end fails the link's transfers.
pub(super) struct Relaying {
    relay: Relay,
    wake_ups: AsyncFd<Arc<OwnedFd>>,
    /// What has come, and the relay has had no room for.
    input: BytesMut,
}

impl Pipe {
    pub(super) async fn run_tunnel(
        &self,
        tunnel: &Tunnel,
        relaying: &mut Option<Relaying>,
    ) -> Result<Infallible> {
        tokio::select! {
            () = tunnel.has_opened.notified() => {}
            () = self.until(|state| state.machine.has_tunnel_news(usize::MAX).then_some(())) => {}
        }
        *relaying = Relaying::start(tunnel)?;
        if let Some(relaying) = relaying {
            self.relay(relaying, false).await?;
        }
        pending().await
    }

    /// After an orderly end, lets the endpoint have all that came before it.
    pub(super) async fn drain_tunnel(
        &self,
        tunnel: &Tunnel,
        relaying: &mut Option<Relaying>,
    ) -> Result<()> {
        if relaying.is_none() && self.lock().machine.has_tunnel_news(usize::MAX) {
            *relaying = Relaying::start(tunnel)?;
        }
        if let Some(last) = relaying {
            self.relay(last, true).await?;
            *relaying = None;
            tunnel.drained().await;
        }
        Ok(())
    }

    /// It returns only if the stream `is_over`, once the relay has all that came.
    async fn relay(&self, relaying: &mut Relaying, is_over: bool) -> Result<()> {
        let Relaying {
            relay,
            wake_ups,
            input,
        } = relaying;
        let mut is_armed = false;
        loop {
            let (arrived, room, is_closing) = self.update(|State { machine, .. }| {
                let room = if is_over {
                    usize::MAX
                } else {
                    machine.tunnel_room()
                };
                (machine.read_tunnel(), room, machine.is_close_held())
            });
            input.unsplit(arrived);
            let consumed = relay
                .write(input)
                .map_err(|_| broke_protocol("it tunneled a malformed record"))?;
            input.advance(consumed);
            if is_over && input.is_empty() {
                return Ok(());
            }
            let mut output = Vec::new();
            relay.read(&mut output, room.min(BATCH))?;
            if consumed > 0 || !output.is_empty() {
                self.update(|state| state.machine.write_tunnel(&output, consumed));
                is_armed = false;
                tokio::task::coop::consume_budget().await;
            } else if is_closing && room > 0 {
                self.update(|state| state.machine.release_close());
            } else if !std::mem::replace(&mut is_armed, true) {
                relay.arm(room > 0, !input.is_empty())?;
            } else {
                if input.is_empty() {
                    *input = BytesMut::new();
                }
                let has_news = |State { machine, .. }: &mut State| {
                    (machine.has_tunnel_news(room) || machine.is_close_held() != is_closing)
                        .then_some(())
                };
                tokio::select! {
                    ready = wake_ups.readable() => ready?.clear_ready(),
                    () = self.until(has_news) => {}
                }
                is_armed = false;
            }
        }
    }
}

impl Relaying {
    fn start(tunnel: &Tunnel) -> Result<Option<Self>> {
        let Some(relay) = tunnel.take_relay()? else {
            return Ok(None);
        };
        Ok(Some(Self {
            wake_ups: register(&Arc::new(relay.wait_fd()?), Interest::READABLE)?,
            relay,
            input: BytesMut::new(),
        }))
    }
}
