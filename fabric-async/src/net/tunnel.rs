//! Remote memory access for a stream that stays on its socket.
//!
//! Each side's reads, writes and atomics go to a [`Relay`] on the built-in provider, and the stream's frames carry
//! them to the other side's. So keys, refusals and revocation are as exact as on one host. Nothing is opened
//! until either side uses it.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use fabric_rt::internal::{self, EndpointHandle, EndpointSettings, Relay, Restriction};
use tokio::sync::Notify;

use crate::{
    Access, Address, Annotate, CancelScope, Error, Peer, ReceiveBuffers, RemoteRegion, Result,
    background,
};

#[derive(Default)]
pub(super) struct Tunnel {
    /// The user's handle, and the scope with which it fails.
    opened: OnceLock<(Peer, CancelScope)>,
    state: Mutex<State>,
    pub(super) has_opened: Notify,
}

#[derive(Default)]
struct State {
    /// It waits here for the stream's background task.
    relay: Option<Relay>,
    end: Option<Error>,
}

impl Tunnel {
    /// The other side. The first call blocks for a millisecond or so.
    pub(super) fn peer(&self) -> Result<&Peer> {
        if self.opened.get().is_none() {
            self.open().during("open RMA over a socket")?;
        }
        Ok(&self.opened.wait().0)
    }

    pub(super) fn is_open(&self) -> bool {
        self.opened.get().is_some()
    }

    /// Waits until the endpoint has taken all that a relay gave it before it was dropped.
    pub(super) async fn drained(&self) {
        if let Some((peer, _)) = self.opened.get()
            && let Ok(nowhere) = RemoteRegion::new(0, 0, 1, Access::READ)
        {
            // The link fails this only after its last record.
            let _ = peer.read(vec![0], nowhere).await;
        }
    }

    /// The near end, which only one caller gets.
    pub(super) fn take_relay(&self) -> Result<Option<Relay>> {
        self.peer()?;
        Ok(self.state().relay.take())
    }

    /// The stream is over, so the peer's transfers fail with `error`.
    pub(super) fn close(&self, error: Error) {
        let mut state = self.state();
        let _relay = state.relay.take();
        state.end = Some(error.clone());
        drop(state);
        if let Some((peer, scope)) = self.opened.get() {
            scope.fail(error);
            let _ = internal::endpoint_of(peer).remove(peer.id());
        }
    }

    fn open(&self) -> Result<()> {
        background::refuse_forked_child()?;
        let _postponed = crate::process::postpone_wakes();
        let mut state = self.state();
        if self.opened.get().is_some() {
            return Ok(());
        }
        state.end.clone().map_or(Ok(()), Err)?;
        let (endpoint, address) = endpoint()?;
        let relay = Relay::connect(&address.to_string())?;
        let peer = endpoint.insert(&relay.address().parse()?)?;
        let _ = (self.opened).set(internal::restricted(
            &internal::for_bulk(&peer),
            Restriction::Stream,
        ));
        state.relay = Some(relay);
        self.has_opened.notify_one();
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// All tunnels share one endpoint, which stays open so that a region serves later links too.
fn endpoint() -> Result<(EndpointHandle, Address)> {
    static ENDPOINT: Mutex<Option<(EndpointHandle, Address)>> = Mutex::new(None);
    let mut shared = ENDPOINT.lock().unwrap_or_else(PoisonError::into_inner);
    // A user can shut its domain down through a link.
    if let Some(open) = shared
        .as_ref()
        .filter(|(endpoint, _)| endpoint.local_address().is_ok())
    {
        return Ok(open.clone());
    }
    let settings = EndpointSettings {
        receives: ReceiveBuffers::caller_posted(),
        ..EndpointSettings::default()
    };
    let opened = EndpointHandle::open(&internal::built_in_domain()?, &settings, None)?;
    opened.0.skip_delivery_at_exit();
    Ok(shared.insert(opened).clone())
}
