//! What is offered, and what is not.

use std::ffi::{CStr, c_int};
use std::ptr::{self, null_mut};

use fabric_sys::*;

use crate::node::{Hints, Node, close, error, offers};
use crate::passes;

/// The providers among the offers, without repeats.
fn providers(name: Option<&CStr>, edit: impl FnOnce(Hints<'_>)) -> Vec<&'static str> {
    // SAFETY: nothing is freed.
    let name_of = |info: *mut fi_info| unsafe { CStr::from_ptr((*(*info).fabric_attr).prov_name) };
    let mut names: Vec<_> = offers(name, edit)
        .into_iter()
        .map(|info| name_of(info).to_str().unwrap())
        .collect();
    names.retain(|&name| name != "tcp;ofi_rxm");
    names.dedup();
    names
}

#[test]
fn hints_filter_the_offers() {
    passes(|| {
        let made_up = |edit: fn(Hints<'_>)| {
            [c"efa", c"cxi"]
                .map(|name| providers(Some(name), edit))
                .concat()
        };
        assert_eq!(providers(None, |_| ()), ["tcp", "efa", "cxi"]);
        assert_eq!(providers(None, |h| h.ep.type_ = FI_EP_MSG), ["tcp"]);
        assert_eq!(providers(Some(c"tcp"), |_| ()), ["tcp"]);
        assert_eq!(providers(Some(c"shm"), |_| ()), [""; 0]);
        assert_eq!(
            made_up(|h| h.info.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE),
            ["efa", "cxi"]
        );
        assert_eq!(made_up(|h| h.tx.msg_order = FI_ORDER_SAS), ["efa", "cxi"]);
        assert_eq!(made_up(|h| h.ep.type_ = FI_EP_DGRAM), ["efa"]);
        assert_eq!(made_up(|h| *h.mr_mode &= !FI_MR_ENDPOINT as c_int), ["efa"]);
        assert_eq!(made_up(|h| *h.mr_mode &= !FI_MR_LOCAL as c_int), ["cxi"]);
        assert_eq!(made_up(|h| h.info.mode = FI_CONTEXT), ["cxi"]);
        assert_eq!(made_up(|h| h.tx.msg_order = FI_ORDER_WAW), ["cxi"]);
        assert_eq!(made_up(|h| *h.cq_data_size = 8), ["cxi"]);
        assert_eq!(made_up(|h| h.ep.max_msg_size = 9 << 20), ["cxi"]);
        assert_eq!(made_up(|h| h.tx.msg_order = FI_ORDER_SAW), [""; 0]);
        assert_eq!(made_up(|h| h.info.caps = FI_RMA | FI_FENCE), [""; 0]);
        assert_eq!(
            made_up(|h| (h.ep.type_, h.info.mode) = (FI_EP_DGRAM, FI_CONTEXT2)),
            [""; 0]
        );
    });
}

#[test]
fn null_hints_list_every_profile() {
    passes(|| {
        let (library, mut next, mut found) = (load().unwrap(), null_mut(), Vec::new());
        // SAFETY: nothing is freed.
        unsafe {
            let (node, none) = (c"127.0.0.1".as_ptr(), ptr::null());
            assert_eq!(
                (library.fi_getinfo)(
                    library.api_version(),
                    node,
                    none,
                    FI_SOURCE,
                    ptr::null(),
                    &mut next
                ),
                0
            );
            while let Some(info) = next.as_ref() {
                found.push((
                    (*info.ep_attr).protocol,
                    info.mode,
                    (*info.ep_attr).msg_prefix_size,
                ));
                next = info.next;
            }
        }
        assert!(found.contains(&(FI_PROTO_EFA, FI_CONTEXT2, 0)));
        assert!(found.contains(&(FI_PROTO_EFA, FI_CONTEXT2 | FI_MSG_PREFIX, 40)));
        assert!(found.contains(&(FI_PROTO_CXI, 0, 0)));
    });
}

#[test]
fn only_tcp_has_wait_fds_and_passive_endpoints() {
    passes(|| {
        let mut cq = fi_cq_attr {
            wait_obj: FI_WAIT_FD,
            ..Default::default()
        };
        let mut counter = fi_cntr_attr {
            wait_obj: FI_WAIT_FD,
            ..Default::default()
        };
        let none = null_mut();
        // SAFETY: nothing is used after it is closed.
        unsafe {
            for provider in [c"efa", c"cxi"] {
                let Node {
                    info,
                    fabric,
                    domain,
                    av,
                    cq: queue,
                    ep,
                    ..
                } = Node::open(provider, FI_EP_RDM);
                assert_eq!(
                    fi_cq_open(domain, &mut cq, &mut null_mut(), none),
                    error(FI_ENOSYS)
                );
                assert_eq!(
                    fi_cntr_open(domain, &mut counter, &mut null_mut(), none),
                    error(FI_ENOSYS)
                );
                assert_eq!(
                    fi_passive_ep(fabric, info, &mut null_mut(), none),
                    error(FI_ENOSYS)
                );
                assert_eq!(
                    [
                        close(ep),
                        close(av),
                        close(queue),
                        close(domain),
                        close(fabric)
                    ],
                    [0; 5]
                );
            }
            let info = offers(Some(c"tcp"), |hints| hints.ep.type_ = FI_EP_MSG)[0];
            let (mut fabric, mut domain) = (null_mut(), null_mut());
            assert_eq!(
                (load().unwrap().fi_fabric)((*info).fabric_attr, &mut fabric, none),
                0
            );
            assert_eq!(fi_domain(fabric, info, &mut domain, none), 0);
            assert_eq!(fi_cq_open(domain, &mut cq, &mut null_mut(), none), 0);
            assert_eq!(fi_passive_ep(fabric, info, &mut null_mut(), none), 0);
        }
    });
}
