//! The hot path: posting operations and reading their completions.

use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};
use fabric_sys::*;

use super::endpoint::Endpoint;
use super::memory::{Buffers, Remote};
use super::object::{AGAIN, failure};
use crate::case::{BLANK, Case, Op, Role, TAG, WINDOW};

/// An endpoint with its receives posted.
///
/// Operations are named by their `slot` in the window. A slot is free again after [`Link::wait`].
#[derive(Debug)]
pub(super) struct Link {
    pub(super) endpoint: Endpoint,
    tagged: bool,
    inject_size: usize,
    receives: Buffers,
    /// One for each slot of the window, then one for each receive.
    contexts: *mut fi_context2,
    /// Receives to post again.
    spent: Vec<usize>,
    /// Operations whose completions have yet to be read.
    in_flight: usize,
    /// Messages that have come and that no `wait` has counted.
    arrived: usize,
    bytes_received: u64,
    /// Writes with immediate data that have landed and were not waited for.
    landed: usize,
}

impl Link {
    pub(super) fn new(mut endpoint: Endpoint, case: &Case, role: Role) -> Result<Self> {
        let (depth, size) = case.receive_buffers(role);
        let contexts = vec![fi_context2::default(); WINDOW + depth];
        let mut link = Self {
            tagged: case.op == Op::Tagged,
            inject_size: endpoint.info.inject_size(),
            receives: endpoint.local(depth, size, BLANK)?,
            endpoint,
            contexts: contexts.leak().as_mut_ptr(),
            spent: (0..depth).collect(),
            in_flight: 0,
            arrived: 0,
            bytes_received: 0,
            landed: 0,
        };
        link.post_unmatched(case.setting.posted_tags)?;
        link.post_receives()?;
        Ok(link)
    }

    fn post_unmatched(&mut self, count: usize) -> Result<()> {
        let byte = self.endpoint.local(1, 1, BLANK)?;
        for (tag, context) in (TAG + 1..).zip(vec![fi_context2::default(); count].leak()) {
            let (data, context) = (byte.slot(0), (&raw mut *context).cast());
            // SAFETY: rules 1 to 3, and nothing is ever written to the byte.
            self.post("posting a receive", |ep| unsafe {
                fi_trecv(
                    ep,
                    data,
                    1,
                    byte.descriptor,
                    FI_ADDR_UNSPEC,
                    tag,
                    0,
                    context,
                )
            })?;
        }
        Ok(())
    }

    /// Whether the provider copies this many bytes at once, so that one buffer serves every slot.
    #[inline]
    pub(super) fn injects(&self, size: usize) -> bool {
        size <= self.inject_size
    }

    #[inline]
    pub(super) fn send(&mut self, from: &Buffers, slot: usize) -> Result<()> {
        let (peer, size, tagged) = (self.endpoint.peer, from.size, self.tagged);
        if self.injects(size) {
            let data = from.slot(0);
            // SAFETY: rules 1 and 2, and the size is within the limit.
            return self.post("injecting", |ep| unsafe {
                match tagged {
                    true => fi_tinject(ep, data, size, peer, TAG),
                    false => fi_inject(ep, data, size, peer),
                }
            });
        }
        let (data, context) = (from.slot(slot), self.begin(slot));
        // SAFETY: rules 1 to 3.
        self.post("sending", |ep| unsafe {
            match tagged {
                true => fi_tsend(ep, data, size, from.descriptor, peer, TAG, context),
                false => fi_send(ep, data, size, from.descriptor, peer, context),
            }
        })
    }

    /// `fi_inject_write` gives no completion, so it cannot tell when the data was delivered.
    #[inline]
    pub(super) fn write(&mut self, from: &Buffers, slot: usize, to: &Remote) -> Result<()> {
        let (source, inject) = match self.injects(from.size) {
            true => (0, FI_INJECT),
            false => (slot, 0),
        };
        let mut descriptor = from.descriptor;
        let local = iovec {
            iov_base: from.slot(source),
            iov_len: from.size,
        };
        let remote = fi_rma_iov {
            addr: to.slot(slot),
            len: from.size,
            key: to.key,
        };
        let message = fi_msg_rma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.endpoint.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: self.begin(slot),
            data: 0,
        };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | inject;
        // SAFETY: rules 1 to 3, and what the message points to outlives the call.
        self.post("writing", |ep| unsafe { fi_writemsg(ep, &message, flags) })
    }

    /// Writes into the peer's `buffer` with immediate data. It completes once the source is free.
    #[inline]
    pub(super) fn write_with_data(
        &mut self,
        from: &Buffers,
        to: &Remote,
        buffer: usize,
    ) -> Result<()> {
        let (peer, data, size) = (self.endpoint.peer, from.slot(0), from.size);
        let (address, key, value) = (to.slot(buffer), to.key, buffer as u64);
        if self.injects(size) {
            // SAFETY: rules 1 and 2, and the size is within the limit.
            return self.post("injecting", |ep| unsafe {
                fi_inject_writedata(ep, data, size, value, peer, address, key)
            });
        }
        let mut descriptor = from.descriptor;
        let local = iovec {
            iov_base: data,
            iov_len: size,
        };
        let remote = fi_rma_iov {
            addr: address,
            len: size,
            key,
        };
        let message = fi_msg_rma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: self.begin(0),
            data: value,
        };
        let flags = FI_COMPLETION | FI_INJECT_COMPLETE | FI_REMOTE_CQ_DATA;
        // SAFETY: rules 1 to 3, and what the message points to outlives the call.
        self.post("writing", |ep| unsafe { fi_writemsg(ep, &message, flags) })
    }

    /// Spins until every operation has completed and one more write of the peer's has landed.
    #[inline]
    pub(super) fn wait_for_write(&mut self) -> Result<()> {
        while self.landed == 0 || self.in_flight > 0 {
            self.post_receives()?;
            self.poll()?;
        }
        self.landed -= 1;
        Ok(())
    }

    #[inline]
    pub(super) fn read(&mut self, to: &Buffers, slot: usize, from: &Remote) -> Result<()> {
        let (peer, context) = (self.endpoint.peer, self.begin(slot));
        let (data, address, key) = (to.slot(slot), from.slot(slot), from.key);
        // SAFETY: rules 1 to 3.
        self.post("reading", |ep| unsafe {
            fi_read(
                ep,
                data,
                to.size,
                to.descriptor,
                peer,
                address,
                key,
                context,
            )
        })
    }

    /// Adds the `u64` in `operand` to the one at `counter`, and fetches the old value.
    #[inline]
    pub(super) fn fetch_add(
        &mut self,
        operand: &Buffers,
        results: &Buffers,
        slot: usize,
        counter: &Remote,
    ) -> Result<()> {
        let element = |addr| fi_ioc { addr, count: 1 };
        let (local, mut result) = (element(operand.slot(0)), element(results.slot(slot)));
        let (mut descriptor, mut result_desc) = (operand.descriptor, results.descriptor);
        let remote = fi_rma_ioc {
            addr: counter.slot(0),
            count: 1,
            key: counter.key,
        };
        let message = fi_msg_atomic {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.endpoint.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            datatype: FI_UINT64,
            op: FI_SUM,
            context: self.begin(slot),
            data: 0,
        };
        // SAFETY: rules 1 to 3, and what the message points to outlives the call.
        self.post("fetch-add", |ep| unsafe {
            fi_fetch_atomicmsg(
                ep,
                &message,
                &mut result,
                &mut result_desc,
                1,
                FI_COMPLETION,
            )
        })
    }

    /// Spins until every operation has completed and `messages` more have come.
    ///
    /// The last receives are posted again by the next wait, so that the answer leaves first.
    #[inline]
    pub(super) fn wait(&mut self, messages: usize) -> Result<()> {
        while self.arrived < messages || self.in_flight > 0 {
            self.post_receives()?;
            self.poll()?;
        }
        self.arrived -= messages;
        Ok(())
    }

    /// Reads the queue once.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<()> {
        self.endpoint.cq.read(|context, flags, len| {
            // The context of a peer's write means nothing.
            let has_landed = flags & FI_REMOTE_WRITE != 0;
            if has_landed || context == 0 {
                return self.landed += usize::from(has_landed);
            }
            let index = (context - self.contexts.addr()) / size_of::<fi_context2>();
            if let Some(receive) = index.checked_sub(WINDOW) {
                self.spent.push(receive);
                self.arrived += 1;
                self.bytes_received += len as u64;
            } else {
                self.in_flight -= 1;
            }
        })
    }

    /// Checks the total length of the messages received.
    pub(super) fn expect_bytes(&self, expected: u64) -> Result<()> {
        let got = self.bytes_received;
        ensure!(got == expected, "received {got} bytes of {expected}");
        Ok(())
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        while let Some(slot) = self.spent.pop() {
            let (size, descriptor) = (self.receives.size, self.receives.descriptor);
            let (data, tagged) = (self.receives.slot(slot), self.tagged);
            let context = self.contexts.wrapping_add(WINDOW + slot).cast();
            // SAFETY: rules 1 to 3.
            self.post("posting a receive", |ep| unsafe {
                match tagged {
                    true => fi_trecv(ep, data, size, descriptor, FI_ADDR_UNSPEC, TAG, 0, context),
                    false => fi_recv(ep, data, size, descriptor, FI_ADDR_UNSPEC, context),
                }
            })?;
        }
        Ok(())
    }

    /// Counts an operation as in flight, and gives its context.
    #[inline]
    fn begin(&mut self, slot: usize) -> *mut c_void {
        assert!(slot < WINDOW);
        self.in_flight += 1;
        self.contexts.wrapping_add(slot).cast()
    }

    /// Repeats `call`, making progress in between, until the provider has room.
    #[inline]
    fn post(&mut self, what: &str, mut call: impl FnMut(*mut fid_ep) -> isize) -> Result<()> {
        loop {
            match call(self.endpoint.ep.ptr()) {
                0 => return Ok(()),
                AGAIN => self.poll()?,
                code => return Err(failure(what, code as c_int)),
            }
        }
    }
}
