//! Each part of the reactor on a real provider, with no thread, no lock and no future.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::cq::{Completion, Read};
use super::*;
use crate::base::error::ErrorKind;
use crate::base::ids::EndpointId;
use crate::mem::{Filter, Span};
use crate::provider::{Capabilities, EndpointKind, Offer, Selection};

const DEADLINE: Duration = Duration::from_secs(20);

/// A reactor with one endpoint, which is its own peer.
struct Loopback {
    reactor: Reactor,
    to: Destination,
    // After the reactor, so that they outlive its receives.
    buffers: Box<[u8; 8]>,
}

impl Loopback {
    fn open() -> Self {
        let selection = Selection {
            provider: Some("tcp;ofi_rxm".into()),
            address: Some(Ipv4Addr::LOCALHOST.into()),
            kind: Some(EndpointKind::Reliable),
            capabilities: Some(Capabilities::MSG),
            ..Selection::default()
        };
        let Offer { provider, info } = selection.choose().unwrap();
        let mut reactor = Reactor::open(Arc::new(provider), &info, 0).unwrap();
        let mut setup = EndpointSetup {
            receives: ReceiveBuffers::caller_posted(),
            buffers: Vec::new(),
            counters: Vec::new(),
            linger: DEADLINE,
            keep_alive: DEADLINE,
        };
        let opened = reactor.open_endpoint(&info, &mut setup, &Opening::Connectionless);
        let endpoint = opened.unwrap();
        let address = reactor.core.cm[endpoint].address().unwrap();
        let peer = reactor.insert_peer(endpoint, &address).unwrap();
        Self {
            reactor,
            to: Destination {
                is_bulk: false,
                endpoint,
                peer,
            },
            buffers: Box::default(),
        }
    }

    /// Starts a send that holds up all later ones, until it is [released](Self::release).
    fn gated_send(&mut self, byte: &'static u8) -> GateId {
        let id = self.submit(byte, Some(PostGate::new()), None);
        self.reactor.tx.gate_of(id).unwrap()
    }

    fn release(&mut self, gate: GateId) {
        (self.reactor.tx).remove_gate(&mut self.reactor.core, gate, Ok(()));
    }

    fn send(&mut self, byte: &'static u8, limit: Option<Duration>) -> usize {
        self.submit(byte, None, limit)
    }

    fn submit(
        &mut self,
        byte: &'static u8,
        gate: Option<Box<PostGate>>,
        limit: Option<Duration>,
    ) -> usize {
        let mut plan = Plan {
            gate,
            ..Plan::default()
        };
        plan.steps.push(Step {
            spans: 0..1,
            ..Step::PLAIN_SEND
        });
        (plan.spans).push(Span::new(std::ptr::from_ref(byte).cast_mut(), 1));
        let Reactor { tx, core, .. } = &mut self.reactor;
        // SAFETY: the byte is static, and a send only reads it.
        unsafe { tx.submit(core, self.to, plan, limit) }.unwrap()
    }

    /// Starts a receive into one of the `buffers`.
    fn receive(&mut self, position: usize) -> usize {
        let span = Span::new(&raw mut self.buffers[position], 1);
        let Reactor { rx, core, .. } = &mut self.reactor;
        // SAFETY: the tests read the byte only once the receive has finished.
        unsafe { rx.start(core, self.to.endpoint, Filter::untagged(), Some(span)) }.unwrap()
    }

    fn until<T>(&mut self, mut check: impl FnMut(&mut Reactor) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = check(&mut self.reactor) {
                return value;
            }
            assert!(start.elapsed() < DEADLINE);
            self.reactor.progress();
            self.reactor.maintain(Instant::now());
        }
    }

    fn finish_receive(&mut self, id: usize) {
        let outcome = self.until(|reactor| reactor.rx.check(id, None));
        assert!(matches!(outcome, Outcome::Finished(Ok(Match::Message(_)))));
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        self.reactor.stop();
    }
}

#[test]
fn cq_gives_a_connectionless_endpoint_a_queue_of_its_own() {
    let mut loopback = Loopback::open();
    let (core, id) = (&mut loopback.reactor.core, EndpointId(9));
    let domain = &core.roots.as_ref().unwrap().domain;
    let queue = core.cq.reserve(id, domain, &core.provider).unwrap();
    assert!(core.cq.owner(queue) == Some(id) && core.cq.active().len() == 2);
    let read = core.cq.read(queue, &mut core.workarounds);
    assert!(matches!(read, Read::Entries(0)));
    core.cq.release(queue);
    assert_eq!(core.cq.active(), [core.cm[loopback.to.endpoint].queue()]);
}

#[test]
fn cm_never_takes_a_removed_peer_for_its_successor() {
    let mut loopback = Loopback::open();
    let (core, Destination { endpoint, peer, .. }) = (&mut loopback.reactor.core, loopback.to);
    let address = core.cm[endpoint].address().unwrap();
    let again = (core.cm).insert_peer(endpoint, &address, &mut core.workarounds);
    assert_eq!(again.unwrap(), (peer, false));

    loopback.reactor.remove_peer(loopback.to).unwrap();
    let successor = loopback.reactor.insert_peer(endpoint, &address).unwrap();
    let peers = loopback.reactor.core.cm[endpoint].peers();
    assert!(peers.get(peer).is_err() && peers.get(successor).is_ok());
}

#[test]
fn tx_withdraws_a_queued_transfer_and_keeps_the_order_of_the_rest() {
    let mut loopback = Loopback::open();
    let gate = loopback.gated_send(&1);
    let [second, _] = [&2, &3].map(|byte| loopback.send(byte, None));
    let Reactor { tx, core, .. } = &mut loopback.reactor;
    tx.abandon(core, second, Box::new(()));
    loopback.release(gate);
    for position in 0..2 {
        let receive = loopback.receive(position);
        loopback.finish_receive(receive);
    }
    assert_eq!(loopback.buffers[..2], [1, 3]);
}

#[test]
fn tx_times_out_only_the_transfer_whose_limit_has_passed() {
    const MINUTE: Duration = Duration::from_secs(60);
    let mut loopback = Loopback::open();
    let gate = loopback.gated_send(&0);
    let [patient, hasty] = [9, 1].map(|minutes| loopback.send(&0, Some(MINUTE * minutes)));
    let reactor = &mut loopback.reactor;
    reactor.maintain(Instant::now() + MINUTE * 2);
    let Some(Outcome::Finished(Err(error))) = reactor.tx.check(hasty, None) else {
        panic!("it has not failed");
    };
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    loopback.release(gate);
    let outcome = loopback.until(|reactor| reactor.tx.check(patient, None));
    assert!(matches!(outcome, Outcome::Finished(Ok(()))));
}

#[test]
fn rx_hands_a_message_to_its_receive_and_wakes_no_other() {
    let mut loopback = Loopback::open();
    let [first, second] = [0, 1].map(|position| {
        let id = loopback.receive(position);
        let Reactor { rx, core, .. } = &mut loopback.reactor;
        let ticket = core.waiters.park(Waker::noop(), true);
        assert!(rx.check(id, Some(ticket)).is_none());
        (rx.handoff(id), ticket)
    });
    loopback.send(&7, None);
    let envelope = loopback.until(|_| first.0.take(first.1));
    assert!(envelope.size == 1 && loopback.buffers[0] == 7);
    assert!(second.0.take(second.1).is_none());
    assert_eq!(loopback.reactor.core.waiters.deferred.len(), 1);
}

/// The first receive's message is owed to the second, which is dropped while it is being recalled.
#[test]
fn rx_passes_a_message_on_through_two_dropped_receives() {
    let mut loopback = Loopback::open();
    let [first, second, third] = [0, 1, 2].map(|position| loopback.receive(position));
    loopback.send(&7, None);
    loopback.until(|reactor| reactor.rx.check_size(first, None));
    for id in [first, second] {
        let Reactor { rx, core, .. } = &mut loopback.reactor;
        rx.abandon(core, id, Box::new(()));
    }
    loopback.finish_receive(third);
    assert_eq!(loopback.buffers[2], 7);
}

#[test]
fn immediate_data_arrives_though_its_entry_names_no_operation() {
    let reactor = &mut Loopback::open().reactor;
    let counted = reactor.arrivals.reserve(42).unwrap();
    let entry = Completion {
        flags: fabric_sys::FI_REMOTE_CQ_DATA,
        data: 42,
        code: 0,
        ..Completion::VANISHED
    };
    reactor.dispatch(std::ptr::dangling_mut(), &entry);
    assert_eq!(reactor.arrivals.count(counted), 1);
}
