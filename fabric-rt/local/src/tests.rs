//! The provider below its C interface. The provider matrix tests it through that.

use std::sync::atomic::Ordering::Relaxed;

use crate::domain::Domain;
use crate::error::Error;
use crate::fuzzing::{self, REPORT, connect, open_domain, post_receive};
use crate::link::{Options, Verb};
use crate::record::{self, Label};
use crate::region::Target;
use crate::shared::{Mapping, Words};
use crate::span::Span;

const PLAIN: Options = Options {
    report: REPORT,
    data: None,
    ack: 0,
    is_injected: false,
    is_fenced: false,
};

fn next_result(domain: &mut Domain) -> Result<(), Error> {
    let next = (0..1000).find_map(|_| {
        let _ = domain.prepare_to_sleep();
        domain.completions.queues[0].entries.pop_front()
    });
    next.expect("nothing has completed").result
}

fn start_read(domain: &mut Domain, peer: u64) {
    let read = Verb::Read(Target { key: 0, offset: 0 });
    domain.access((0, peer), read, (&[], 0), PLAIN).unwrap();
}

#[test]
fn random_records_and_words_harm_only_their_link() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        // Half of the bytes are small, as valid keys, numbers and lengths are.
        let byte = |_| if rng.bool() { rng.u8(..) } else { rng.u8(..12) };
        fuzzing::link(&Vec::from_iter((0..12 * 30).map(byte)));
    }
}

#[test]
fn a_corrupt_ring_fails_the_operations_of_its_link() {
    let mut domain = open_domain();
    let (mut peer, address) = connect(&mut domain);
    start_read(&mut domain, address);
    assert!(peer.write(Label::new(record::MESSAGE, 0, 0), [0, 0], 0, |_| ()));
    // The head of the first record claims more bytes than any has.
    peer.memory.store(4096 + 8, 1 << 30, Relaxed);
    peer.notify();
    assert_eq!(next_result(&mut domain), Err(Error::CORRUPT));
}

#[test]
fn a_peer_that_goes_fails_its_operations_and_its_last_message_arrives() {
    let mut domain = open_domain();
    let (mut peer, address) = connect(&mut domain);
    start_read(&mut domain, address);
    assert!(peer.write(Label::new(record::MESSAGE, 0, 0), [0, 0], 0, |_| ()));
    drop(peer);
    assert_eq!(next_result(&mut domain), Err(Error::RESET));
    post_receive(&mut domain, Span::EMPTY, None);
    assert_eq!(next_result(&mut domain), Ok(()));
}

#[test]
fn a_sender_that_ignores_its_credit_loses_its_link() {
    let mut domain = open_domain();
    let (mut peer, address) = connect(&mut domain);
    start_read(&mut domain, address);
    for _ in 0..5000 {
        assert!(peer.write(Label::new(record::MESSAGE, 0, 0), [0, 0], 0, |_| ()));
    }
    peer.notify();
    (0..5000).for_each(|_| _ = domain.progress());
    assert_eq!(next_result(&mut domain), Err(Error::CORRUPT));
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let flags = rustix::fs::MemfdFlags::ALLOW_SEALING | rustix::fs::MemfdFlags::CLOEXEC;
    let unsealed = rustix::fs::memfd_create(c"unsealed", flags).unwrap();
    rustix::fs::ftruncate(&unsealed, 4096).unwrap();
    assert_eq!(Mapping::open(unsealed, 4096).err(), Some(Error::CORRUPT));
    let (_, short) = Mapping::create(4096).unwrap();
    assert_eq!(Mapping::open(short, 8192).err(), Some(Error::CORRUPT));
}
