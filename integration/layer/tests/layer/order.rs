//! What is reordered, and what is not.

use std::ffi::CStr;
use std::ptr::null_mut;

use fabric_sys::*;

use crate::node::*;
use crate::{passes, passes_with_seed};

/// Fewer than the layer holds at most, so that the seed alone decides.
const COUNT: usize = 48;

/// A connected pair with `COUNT` bytes of ones on `a`, and as many exposed zeros on `b`.
fn connected(provider: &CStr) -> (Pair, Memory, Memory) {
    let mut pair = Pair::open(provider, FI_EP_RDM);
    let (from, to) = (pair.a.memory(COUNT, LOCAL), pair.b.exposed(COUNT));
    assert_eq!(
        pair.run(|a| a.write(from, to, 0, FI_DELIVERY_COMPLETE)).err,
        0
    );
    (pair, from.fill(1), to)
}

/// The order in which numbered writes reach the target.
fn arrivals(provider: &CStr) -> Vec<u64> {
    let (mut pair, from, to) = connected(provider);
    for i in 0..COUNT {
        let (from, to) = (from.part(i, 1), to.part(i, 1));
        assert_eq!(pair.a.write_data(from, to, i as u64), 0);
    }
    pair.until(|a, b| a.entries.len() == COUNT && b.entries.len() == COUNT);
    assert_eq!(to.bytes(), [1; COUNT]);
    pair.b.entries.iter().map(|entry| entry.data).collect()
}

#[test]
fn efa_reorders_writes_and_cxi_does_not() {
    passes(|| {
        assert!(!arrivals(c"efa").is_sorted());
        assert!(arrivals(c"cxi").is_sorted());
    });
}

#[test]
fn the_seed_decides_the_order() {
    let order = |seed| passes_with_seed(seed, || eprintln!("{:?}", arrivals(c"efa")));
    if let Some(first) = order(1) {
        assert_eq!(order(1).unwrap(), first);
        assert_ne!(order(2).unwrap(), first);
    }
}

/// Whether a send that follows each write's completion ever arrives before that write.
fn send_overtakes(flags: u64) -> bool {
    let (mut pair, from, to) = connected(c"efa");
    let (note, inbox) = (pair.a.memory(1, LOCAL), pair.b.memory(1, LOCAL));
    let mut overtaken = false;
    for i in 0..COUNT {
        assert_eq!(pair.b.recv(inbox, context()), 0);
        assert_eq!(
            pair.run(|a| a.write(from.part(i, 1), to.part(i, 1), 0, flags))
                .err,
            0
        );
        // The buffer is ours again, so this must not be what lands.
        from.part(i, 1).fill(2);
        assert_eq!(pair.a.send(note, context()), 0);
        while pair.b.entries.len() == i {
            pair.b.poll();
        }
        overtaken |= to.bytes()[i] == 0;
        pair.until(|a, _| !a.entries.is_empty() && to.bytes()[i] != 0);
        pair.a.entries.clear();
    }
    assert_eq!(to.bytes(), [1; COUNT]);
    overtaken
}

#[test]
fn only_delivery_complete_proves_that_a_write_landed() {
    passes(|| {
        assert!(send_overtakes(0));
        assert!(!send_overtakes(FI_DELIVERY_COMPLETE));
    });
}

#[test]
fn completions_are_out_of_order_and_messages_are_not() {
    passes(|| {
        for (provider, receives_in_order) in [(c"efa", true), (c"cxi", false)] {
            let (mut pair, from, _) = connected(provider);
            let into = pair.b.memory(COUNT, LOCAL);
            // In one array, so that addresses give the order of posting.
            let contexts = vec![fi_context2::default(); 2 * COUNT].leak().as_mut_ptr();
            for i in 0..COUNT {
                let [send, recv] = [i, COUNT + i].map(|i| contexts.wrapping_add(i).cast());
                assert_eq!(pair.b.recv(into.part(i, 1), recv), 0);
                assert_eq!(pair.a.send(from.part(i, 1).fill(i as u8), send), 0);
            }
            pair.until(|a, b| a.entries.len() == COUNT && b.entries.len() == COUNT);
            assert_eq!(into.bytes(), from.bytes());
            assert!(!pair.a.entries.is_sorted_by_key(|entry| entry.op_context));
            assert_eq!(
                pair.b.entries.is_sorted_by_key(|entry| entry.op_context),
                receives_in_order
            );
        }
    });
}

fn inject_writes(pair: &Pair, from: Memory, to: Memory) {
    for i in 0..COUNT as u64 {
        // SAFETY: nothing is freed.
        let status =
            unsafe { fi_inject_write(pair.a.ep, from.start, 1, PEER, to.addr + i, to.key()) };
        assert_eq!(status, 0);
    }
}

#[test]
fn closing_or_removing_the_peer_sends_off_held_writes() {
    passes(|| {
        // SAFETY: nothing is freed.
        let remove = |a: &Node| unsafe { fi_av_remove(a.av, &mut { PEER }, 1, 0) };
        for leave in [|a: &Node| close(a.ep), remove] {
            let (mut pair, from, to) = connected(c"efa");
            inject_writes(&pair, from, to);
            assert_eq!(leave(&pair.a), 0);
            while to.bytes() != [1; COUNT] {
                pair.b.poll();
            }
        }
    });
}

#[test]
fn reading_a_counter_releases_held_writes() {
    passes(|| {
        let (mut pair, from, to) = connected(c"efa");
        let (mut attr, mut counter) = (fi_cntr_attr::default(), null_mut());
        // SAFETY: nothing is freed.
        let status = unsafe { fi_cntr_open(pair.a.domain, &mut attr, &mut counter, null_mut()) };
        assert_eq!(status, 0);
        pair.a.ep = pair.a.endpoint(counter);
        assert_eq!(
            pair.run(|a| a.write(from, to, 0, FI_DELIVERY_COMPLETE)).err,
            0
        );
        inject_writes(&pair, from, to);
        // SAFETY: nothing is freed.
        while unsafe { fi_cntr_read(counter) } != 1 + COUNT as u64 {
            pair.b.poll();
        }
    });
}
