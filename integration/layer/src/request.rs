//! One form for every transfer: what is demanded of it, and how it goes to the real provider.

use std::ffi::c_void;
use std::{ptr, slice};

use fabric_sys::*;

use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::region::is_on_device;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Send,
    Recv,
    TaggedSend,
    TaggedRecv,
    Read,
    Write,
    Atomic,
    Fetch,
    Compare,
}

#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) start: *mut c_void,
    pub(crate) len: usize,
    pub(crate) desc: *mut c_void,
}

/// Lengths are in bytes, for atomics too.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) flags: u64,
    /// An inject call, which has no context and reports only failure.
    pub(crate) silent: bool,
    pub(crate) by_writemsg: bool,
    pub(crate) context: *mut c_void,
    pub(crate) peer: fi_addr_t,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) compares: Vec<Buffer>,
    pub(crate) results: Vec<Buffer>,
    pub(crate) targets: Vec<fi_rma_iov>,
    pub(crate) data: u64,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) datatype: fi_datatype,
    pub(crate) op: fi_op,
}

impl Kind {
    pub(crate) fn receives(self) -> bool {
        matches!(self, Self::Recv | Self::TaggedRecv)
    }

    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::Atomic | Self::Fetch | Self::Compare)
    }

    /// The capability that it needs, and the access to its buffers.
    fn needs(self) -> (u64, u64) {
        match self {
            Self::Send => (FI_MSG, FI_SEND),
            Self::Recv => (FI_MSG, FI_RECV),
            Self::TaggedSend => (FI_TAGGED, FI_SEND),
            Self::TaggedRecv => (FI_TAGGED, FI_RECV),
            Self::Read => (FI_RMA, FI_READ),
            Self::Write => (FI_RMA, FI_WRITE),
            Self::Atomic | Self::Fetch | Self::Compare => (FI_ATOMIC, FI_WRITE),
        }
    }
}

impl Request {
    /// Whether any of `flags` is set.
    pub(crate) fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    pub(crate) fn check(&self, domain: &Domain, endpoint: &Endpoint) {
        let (kind, profile) = (self.kind, domain.profile);
        let (capability, access) = kind.needs();
        demand!(
            endpoint.enabled,
            "{kind:?} on an endpoint that is not enabled"
        );
        let needed = capability | self.flags & (FI_FENCE | FI_TRIGGER);
        demand!(
            needed & !endpoint.caps == 0,
            "{kind:?} needs capabilities {needed:#x}, which were not granted"
        );
        demand!(
            self.buffers.len() <= endpoint.side(kind.receives()).iov_limit
                && self.targets.len() <= endpoint.target_limit,
            "{kind:?} has more parts than iov_limit or rma_iov_limit"
        );
        demand!(
            self.buffers.first().map_or(0, |first| first.len) >= profile.prefix_size,
            "FI_MSG_PREFIX: {kind:?} has no room for a prefix of {} bytes",
            profile.prefix_size
        );

        let len = self.buffers.iter().map(|buffer| buffer.len).sum::<usize>() - profile.prefix_size;
        let inject = self.has(FI_INJECT);
        demand!(
            !inject || !(kind.receives() || kind == Kind::Read),
            "{kind:?} cannot be injected"
        );
        demand!(
            kind.receives() || len <= profile.max_msg_size,
            "{kind:?} of {len} bytes exceeds max_msg_size"
        );
        demand!(
            !inject || len <= endpoint.inject_size,
            "{kind:?} of {len} bytes exceeds inject_size"
        );
        let data_size = (u64::BITS - self.data.leading_zeros()).div_ceil(8).max(1) as usize;
        demand!(
            !self.has(FI_REMOTE_CQ_DATA) || data_size <= profile.cq_data_size,
            "{kind:?} with CQ data {:#x} exceeds cq_data_size",
            self.data
        );
        demand!(
            !self.has(FI_REMOTE_CQ_DATA) || !self.by_writemsg || profile.writemsg_has_data,
            "fi_writemsg does not take FI_REMOTE_CQ_DATA"
        );
        demand!(
            (self.tag | self.ignore) & !profile.tag_bits == 0,
            "{kind:?} has a tag or a mask wider than mem_tag_format"
        );

        let on_device = self
            .buffers
            .iter()
            .filter(|buffer| is_on_device(buffer.start))
            .count();
        demand!(
            on_device == 0 || !inject && on_device == self.buffers.len(),
            "{kind:?} injects device memory, or mixes it with the host's"
        );

        let ignored = (kind == Kind::Fetch && self.op == FI_ATOMIC_READ)
            || (kind == Kind::TaggedRecv && self.has(FI_DISCARD));
        if !inject && !ignored {
            for buffer in self.buffers.iter().chain(&self.compares) {
                domain.check_descriptor(buffer, access);
            }
        }
        for buffer in &self.results {
            domain.check_descriptor(buffer, FI_READ);
        }
    }

    /// Overwrites the prefix and leaves it out of the request.
    ///
    /// # Safety
    ///
    /// The first buffer must start with `size` writable bytes.
    pub(crate) unsafe fn consume_prefix(&mut self, size: usize) {
        if size > 0 {
            let first = &mut self.buffers[0];
            // SAFETY: the caller's contract.
            unsafe { first.start.write_bytes(0xef, size) };
            first.start = first.start.wrapping_byte_add(size);
            first.len -= size;
        }
    }

    /// Gives a receive somewhere to put the excess of a message, and returns its own size. Hardware
    /// reports truncation, whereas udp hides it and 1.17's rxm drops the link or hangs.
    pub(crate) fn add_overflow(&mut self, iov_limit: usize) -> Option<usize> {
        const LEN: usize = 64 << 20;
        // Only the real provider touches it, and nothing reads it.
        static mut AREA: [u8; LEN] = [0; LEN];
        let is_plain = self.kind.receives() && self.flags & (FI_PEEK | FI_MULTI_RECV) == 0;
        (is_plain && self.buffers.len() < iov_limit).then(|| {
            let room = self.buffers.iter().map(|buffer| buffer.len).sum();
            self.buffers.push(Buffer {
                start: (&raw mut AREA).cast(),
                len: LEN,
                desc: ptr::null_mut(),
            });
            room
        })
    }

    /// Points the request at a copy of its payload, which the caller keeps until it completes.
    ///
    /// # Safety
    ///
    /// The buffers must be readable.
    pub(crate) unsafe fn copy_payload(&mut self) -> Vec<u8> {
        let mut copy = Vec::<u8>::new();
        for buffer in self.buffers.iter().filter(|buffer| buffer.len > 0) {
            // SAFETY: the caller's contract.
            copy.extend(unsafe { slice::from_raw_parts(buffer.start.cast::<u8>(), buffer.len) });
        }
        self.buffers = vec![Buffer {
            start: copy.as_mut_ptr().cast(),
            len: copy.len(),
            desc: ptr::null_mut(),
        }];
        self.flags &= !FI_INJECT;
        copy
    }

    /// Posts to the real provider, always asking for a completion.
    ///
    /// # Safety
    ///
    /// `real` must be open, and the buffers and `context` valid until that completion.
    pub(crate) unsafe fn submit(&self, real: *mut fid_ep, context: *mut c_void) -> isize {
        let Self {
            peer: addr,
            data,
            tag,
            ignore,
            datatype,
            op,
            ..
        } = *self;
        // The post that FI_MORE promises may be one that we hold back.
        let (flags, desc) = (self.flags & !FI_MORE | FI_COMPLETION, ptr::null_mut());
        let iov = |buffer: &Buffer| libc::iovec {
            iov_base: buffer.start,
            iov_len: buffer.len,
        };
        let iov: Vec<_> = self.buffers.iter().map(iov).collect();
        let (msg_iov, iov_count) = (iov.as_ptr(), iov.len());
        let (rma_iov, rma_iov_count) = (self.targets.as_ptr(), self.targets.len());
        let plain = fi_msg {
            msg_iov,
            desc,
            iov_count,
            addr,
            context,
            data,
        };
        let tagged = fi_msg_tagged {
            msg_iov,
            desc,
            iov_count,
            addr,
            tag,
            ignore,
            context,
            data,
        };
        let rma = fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov,
            rma_iov_count,
            context,
            data,
        };
        // SAFETY: the caller's contract, and the arrays outlive the calls.
        unsafe {
            match self.kind {
                Kind::Send => fi_sendmsg(real, &plain, flags),
                Kind::Recv => fi_recvmsg(real, &plain, flags),
                Kind::TaggedSend => fi_tsendmsg(real, &tagged, flags),
                Kind::TaggedRecv => fi_trecvmsg(real, &tagged, flags),
                Kind::Read => fi_readmsg(real, &rma, flags),
                Kind::Write => fi_writemsg(real, &rma, flags),
                Kind::Atomic | Kind::Fetch | Kind::Compare => {
                    let size = element_size(datatype);
                    let ioc = |buffer: &Buffer| fi_ioc {
                        addr: buffer.start,
                        count: buffer.len / size,
                    };
                    let [operands, compares, mut results] =
                        [&self.buffers, &self.compares, &self.results]
                            .map(|buffers| buffers.iter().map(ioc).collect::<Vec<_>>());
                    let target = |t: &fi_rma_iov| fi_rma_ioc {
                        addr: t.addr,
                        count: t.len / size,
                        key: t.key,
                    };
                    let targets: Vec<_> = self.targets.iter().map(target).collect();
                    let (msg_iov, rma_iov) = (operands.as_ptr(), targets.as_ptr());
                    let msg = fi_msg_atomic {
                        msg_iov,
                        desc,
                        iov_count,
                        addr,
                        rma_iov,
                        rma_iov_count,
                        datatype,
                        op,
                        context,
                        data,
                    };
                    let (result, count) = (results.as_mut_ptr(), results.len());
                    match self.kind {
                        Kind::Atomic => fi_atomicmsg(real, &msg, flags),
                        Kind::Fetch => fi_fetch_atomicmsg(real, &msg, result, desc, count, flags),
                        _ => fi_compare_atomicmsg(
                            real,
                            &msg,
                            compares.as_ptr(),
                            desc,
                            compares.len(),
                            result,
                            desc,
                            count,
                            flags,
                        ),
                    }
                }
            }
        }
    }
}

pub(crate) fn element_size(datatype: fi_datatype) -> usize {
    match datatype {
        FI_INT8 | FI_UINT8 => 1,
        FI_INT16 | FI_UINT16 => 2,
        FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
        FI_INT64 | FI_UINT64 | FI_DOUBLE | FI_FLOAT_COMPLEX => 8,
        FI_INT128 | FI_UINT128 | FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE => 16,
        FI_LONG_DOUBLE_COMPLEX => 32,
        _ => crate::breach(format_args!(
            "an atomic has the unknown datatype {datatype}"
        )),
    }
}
