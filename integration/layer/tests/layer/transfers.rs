//! An application that meets the demands gets working transfers.

use std::ptr::null_mut;

use fabric_sys::*;

use crate::node::*;
use crate::passes;

fn on_both(test: impl Fn(Pair)) {
    passes(|| {
        [c"efa", c"cxi"]
            .into_iter()
            .for_each(|name| test(Pair::open(name, FI_EP_RDM)))
    });
}

#[test]
fn empty_and_largest_messages_arrive() {
    on_both(|mut pair| {
        let (from, into) = (
            pair.a.memory(8 << 20, FI_SEND).fill(7),
            pair.b.memory(8 << 20, FI_RECV),
        );
        let (send, recv) = (context(), context());
        for from in [
            Memory {
                desc: null_mut(),
                len: 0,
                ..from
            },
            from,
        ] {
            assert_eq!(pair.b.recv(into, recv), 0);
            assert_eq!(pair.run(|a| a.send(from, send)).op_context, send);
            pair.until(|_, b| !b.entries.is_empty());
            let entry = pair.b.entries.remove(0);
            assert_eq!(
                (entry.op_context, entry.err, entry.len),
                (recv, 0, from.len)
            );
        }
        assert!(into.bytes() == from.bytes());
    });
}

#[test]
fn datagrams_have_a_prefix_that_is_not_sent() {
    passes(|| {
        let mut pair = Pair::open(c"efa", FI_EP_DGRAM);
        let (from, into) = (
            pair.a.memory(PREFIX + 1472, LOCAL).fill(7),
            pair.b.memory(2048, LOCAL),
        );
        assert_eq!(pair.b.recv(into, context()), 0);
        assert_eq!(pair.run(|a| a.send(from, context())).err, 0);
        pair.until(|_, b| !b.entries.is_empty());
        assert_eq!(pair.b.entries[0].len, from.len);
        assert_eq!(into.part(PREFIX, 1472).bytes(), [7; 1472]);
        assert!(!from.part(0, PREFIX).bytes().contains(&7));
        assert!(!into.part(0, PREFIX).bytes().contains(&0));
    });
}

#[test]
fn reads_and_atomics_reach_the_address_named() {
    on_both(|mut pair| {
        let (local, target) = (
            pair.a.memory(24, LOCAL),
            pair.b.exposed(64).part(16, 8).fill(1),
        );
        let [operand, compare, result] = [0, 8, 16].map(|offset| local.part(offset, 8));
        let [operands, compares, results] =
            [operand.fill(2), compare.fill(5), result].map(|memory| {
                Box::into_raw(Box::new(fi_ioc {
                    addr: memory.start,
                    count: 2,
                }))
            });
        let desc = Box::into_raw(Box::new(local.desc));
        let remote = fi_rma_ioc {
            addr: target.addr,
            count: 2,
            key: target.key(),
        };
        let msg = |op| fi_msg_atomic {
            msg_iov: operands,
            desc,
            iov_count: 1,
            addr: PEER,
            rma_iov: &remote,
            rma_iov_count: 1,
            datatype: FI_UINT32,
            op,
            context: context(),
            data: 0,
        };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: nothing is freed.
        unsafe {
            pair.run(|a| fi_atomicmsg(a.ep, &msg(FI_SUM), flags));
            pair.run(|a| fi_fetch_atomicmsg(a.ep, &msg(FI_SUM), results, desc, 1, flags));
            assert_eq!(result.bytes(), [3; 8]);
            pair.run(|a| {
                fi_compare_atomicmsg(
                    a.ep,
                    &msg(FI_CSWAP),
                    compares,
                    desc,
                    1,
                    results,
                    desc,
                    1,
                    flags,
                )
            });
            assert_eq!(result.bytes(), [5; 8]);
            pair.run(|a| {
                fi_read(
                    a.ep,
                    result.start,
                    8,
                    local.desc,
                    PEER,
                    target.addr,
                    target.key(),
                    context(),
                )
            });
            assert_eq!(result.bytes(), [2; 8]);

            pair.post(|a| fi_atomicmsg(a.ep, &msg(FI_SUM), flags));
            if (*(*pair.a.info).tx_attr).msg_order & FI_ORDER_WAW != 0 {
                pair.post(|a| a.write(compare, target, 0, flags));
                pair.until(|a, _| a.entries.len() == 2);
                assert_eq!(target.bytes(), [5; 8]);
            }
        }
    });
}

#[test]
fn a_peek_claims_a_message_and_a_receive_can_be_cancelled() {
    on_both(|mut pair| {
        let (from, into, context) = (
            pair.b.memory(4, LOCAL).fill(9),
            pair.a.memory(4, LOCAL),
            context(),
        );
        let recv = |a: &Node, flags| {
            let (msg_iov, desc) = (&into.iov(), &mut { into.desc });
            let msg = fi_msg_tagged {
                msg_iov,
                desc,
                iov_count: 1,
                addr: PEER,
                tag: 5,
                ignore: 0,
                context,
                data: 0,
            };
            // SAFETY: nothing is freed.
            unsafe { fi_trecvmsg(a.ep, &msg, flags | FI_COMPLETION) }
        };
        assert_eq!(pair.run(|a| recv(a, FI_PEEK)).err, FI_ENOMSG as i32);
        // SAFETY: nothing is freed.
        pair.until(|_, b| unsafe { fi_tinject(b.ep, from.start, 4, PEER, 5) } == 0);
        while pair.run(|a| recv(a, FI_PEEK | FI_CLAIM)).err != 0 {}
        assert_eq!(pair.run(|a| recv(a, FI_CLAIM)).tag, 5);
        assert_eq!(into.bytes(), [9; 4]);

        assert_eq!(recv(&pair.a, 0), 0);
        // SAFETY: nothing is freed.
        let entry = pair.run(|a| unsafe { fi_cancel(a.ep, context) });
        assert_eq!(
            (entry.op_context, entry.err),
            (context, FI_ECANCELED as i32)
        );
        assert!(pair.b.entries.is_empty(), "an inject has no completion");
    });
}

#[test]
fn a_multi_receive_keeps_its_context_until_it_is_released() {
    passes(|| {
        let mut pair = Pair::open(c"efa", FI_EP_RDM);
        let (from, mut into, context) = (
            pair.a.memory(64, LOCAL).fill(3),
            pair.b.memory(256, LOCAL),
            context(),
        );
        let msg = fi_msg {
            msg_iov: &into.iov(),
            desc: &mut into.desc,
            iov_count: 1,
            addr: PEER,
            context,
            data: 0,
        };
        // SAFETY: nothing is freed.
        unsafe {
            for _ in 0..2 {
                assert_eq!(
                    fi_recvmsg(pair.b.ep, &msg, FI_MULTI_RECV | FI_COMPLETION),
                    0
                );
                (0..4).for_each(|_| pair.post(|a| fi_inject(a.ep, from.start, 64, PEER)));
                pair.until(|_, b| {
                    b.entries
                        .iter()
                        .any(|entry| entry.flags & FI_MULTI_RECV != 0)
                });
                assert_eq!(into.bytes(), [3; 256]);
                assert_eq!(
                    pair.b.entries.iter().map(|entry| entry.len).sum::<usize>(),
                    256
                );
                assert!(
                    pair.b
                        .entries
                        .drain(..)
                        .all(|entry| entry.op_context == context)
                );
                into.fill(0);
            }
        }
    });
}

#[test]
fn entries_outlive_their_endpoint_and_contexts_do_not() {
    passes(|| {
        // udp queues a send's completion during the post.
        let mut pair = Pair::open(c"efa", FI_EP_DGRAM);
        let (from, context) = (pair.a.memory(PREFIX, LOCAL), context());
        pair.post(|a| a.send(from, context));
        assert_eq!(close(pair.a.ep), 0);
        Memory {
            start: context,
            len: 64,
            ..from
        }
        .fill(0);
        pair.until(|a, _| !a.entries.is_empty());
        assert_eq!(pair.a.entries[0].op_context, context);
    });
}

#[test]
fn efa_takes_virtual_addresses_and_its_own_registration_flag() {
    passes(|| {
        let mut pair = Pair::open(c"efa", FI_EP_RDM);
        let (from, to) = (pair.a.memory(8, LOCAL).fill(1), pair.b.exposed(8));
        let by_offset = Memory { addr: 0, ..to };
        assert_ne!(
            pair.run(|a| a.write(from, by_offset, 0, FI_DELIVERY_COMPLETE))
                .err,
            0
        );
        assert_eq!(to.bytes(), [0; 8]);
        // SAFETY: nothing is freed.
        let status = unsafe {
            fi_mr_reg(
                pair.b.domain,
                to.start,
                8,
                REMOTE,
                0,
                0,
                1 << 60,
                &mut null_mut(),
                null_mut(),
            )
        };
        assert_eq!(status, 0);
    });
}

#[test]
fn a_cxi_region_belongs_to_one_endpoint() {
    passes(|| {
        let mut pair = Pair::open(c"cxi", FI_EP_RDM);
        let (from, to) = (pair.a.memory(8, LOCAL).fill(1), pair.b.memory(8, REMOTE));
        let other = pair.b.endpoint(null_mut());
        enable(to, other);
        assert_ne!(
            pair.run(|a| a.write(from, to, 0, FI_DELIVERY_COMPLETE)).err,
            0
        );
        assert_eq!(to.bytes(), [0; 8]);
        assert_eq!(
            [close(other), close(to.region), close(other)],
            [error(FI_EBUSY), 0, 0]
        );
    });
}
