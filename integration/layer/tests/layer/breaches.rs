//! Each demand aborts when it is broken.

use std::ptr::{self, null_mut};

use fabric_sys::*;

use crate::aborts;
use crate::node::*;

/// Defines a test whose body gets a pair, and 64 bytes registered on its first node.
macro_rules! breaches {
    ($($name:ident($provider:expr, $kind:expr, $breach:expr): $body:expr;)*) => {$(
        #[test]
        fn $name() {
            aborts($breach, || check($provider, $kind, $body));
        }
    )*};
}

fn check<T>(
    provider: &std::ffi::CStr,
    kind: fi_ep_type,
    body: impl FnOnce(&mut Pair, Memory) -> T,
) {
    let mut pair = Pair::open(provider, kind);
    let memory = pair.a.memory(64, LOCAL);
    body(&mut pair, memory);
}

breaches! {
    no_context(c"efa", FI_EP_RDM, "null or misaligned"): |p, m| p.a.recv(m, null_mut());
    context_twice(c"efa", FI_EP_RDM, "already in flight"): |p, m| {
        [context(); 2].map(|context| p.a.recv(m, context))
    };
    short_contexts(c"efa", FI_EP_RDM, "overlaps"): |p, m| {
        let contexts = vec![fi_context::default(); 3].leak().as_mut_ptr();
        [0, 1].map(|i| p.a.recv(m, contexts.wrapping_add(i).cast()))
    };
    context_changed_before_completion(c"efa", FI_EP_RDM, "changed in flight"): |p, m| {
        let context = context();
        p.post(|a| a.send(m, context));
        Memory { start: context, ..m }.part(63, 1).fill(0);
        p.until(|a, _| !a.entries.is_empty());
    };
    context_changed_before_close(c"efa", FI_EP_RDM, "changed in flight"): |p, m| {
        let context = context();
        p.a.recv(m, context);
        Memory { start: context, ..m }.part(0, 1).fill(0);
        close(p.a.ep)
    };

    no_descriptor(c"efa", FI_EP_RDM, "names no open region"): |p, m| {
        p.a.send(Memory { desc: null_mut(), ..m }, context())
    };
    closed_region(c"efa", FI_EP_RDM, "names no open region"): |p, m| {
        close(m.region);
        p.a.send(m, context())
    };
    region_of_another_domain(c"cxi", FI_EP_RDM, "names no open region"): |p, m| {
        p.b.recv(m, context())
    };
    past_the_region(c"efa", FI_EP_RDM, "outside their region"): |p, m| {
        p.a.send(m.part(1, 64), context())
    };
    missing_access(c"efa", FI_EP_RDM, "needs access"): |p, _| {
        p.a.recv(p.a.memory(8, FI_SEND), context())
    };
    unmapped_region(c"cxi", FI_EP_RDM, "not all mapped"): |p, _| {
        let page = ptr::without_provenance(4096);
        // SAFETY: nothing is freed, and the layer refuses the range without touching it.
        unsafe { fi_mr_reg(p.a.domain, page, 8, LOCAL, 0, 0, 0, &mut null_mut(), null_mut()) }
    };

    long_message(c"efa", FI_EP_RDM, "exceeds max_msg_size"): |p, _| {
        p.a.send(p.a.memory((8 << 20) + 1, LOCAL), context())
    };
    long_inject(c"cxi", FI_EP_RDM, "exceeds inject_size"): |p, _| {
        p.a.write(p.a.memory(1 << 20, LOCAL), p.b.exposed(1 << 20), 0, FI_INJECT)
    };
    wide_data(c"efa", FI_EP_RDM, "exceeds cq_data_size"): |p, m| {
        p.a.write(m, p.b.exposed(64), 1 << 32, FI_REMOTE_CQ_DATA)
    };
    data_by_writemsg(c"cxi", FI_EP_RDM, "does not take FI_REMOTE_CQ_DATA"): |p, m| {
        p.a.write(m, p.b.exposed(64), 1, FI_REMOTE_CQ_DATA)
    };
    fence(c"efa", FI_EP_RDM, "not granted"): |p, m| p.a.write(m, p.b.exposed(64), 0, FI_FENCE);
    no_prefix(c"efa", FI_EP_DGRAM, "no room for a prefix"): |p, m| {
        p.a.send(m.part(0, PREFIX - 1), context())
    };

    key_before_enable(c"cxi", FI_EP_RDM, "FI_KEY_NOTAVAIL"): |p, m| {
        p.a.write(m, p.b.memory(64, REMOTE), 0, 0)
    };
    enable_before_bind(c"cxi", FI_EP_RDM, "enabled before it is bound"): |p, _| {
        // SAFETY: nothing is freed.
        unsafe { fi_enable(p.a.memory(8, REMOTE).region.cast()) }
    };
    bind_to_another_domain(c"cxi", FI_EP_RDM, "endpoint of its domain"): |p, _| {
        enable(p.a.memory(8, REMOTE), p.b.ep)
    };
}
