//! An endpoint with a domain of its own.
//!
//! Memory and contexts are leaked, and objects stay open unless a test closes them. So every
//! pointer in these tests is valid, which is what "nothing is freed" means at an `unsafe`.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null_mut};

use fabric_sys::*;

pub(crate) const LOCAL: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
pub(crate) const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
pub(crate) const PREFIX: usize = 40;
/// Each node's address vector holds just the other node.
pub(crate) const PEER: fi_addr_t = 0;

pub(crate) struct Hints<'a> {
    pub(crate) info: &'a mut fi_info,
    pub(crate) tx: &'a mut fi_tx_attr,
    pub(crate) ep: &'a mut fi_ep_attr,
    pub(crate) mr_mode: &'a mut c_int,
    pub(crate) cq_data_size: &'a mut usize,
}

/// The offers on loopback, for hints that allow every demand until `edit` changes them.
pub(crate) fn offers(provider: Option<&CStr>, edit: impl FnOnce(Hints<'_>)) -> Vec<*mut fi_info> {
    let library = load().unwrap();
    // SAFETY: the hints come from the library, with all attributes; the offers are never freed.
    unsafe {
        let hints = &mut *(library.fi_dupinfo)(ptr::null());
        let domain = hints.domain_attr;
        hints.mode = FI_CONTEXT2 | FI_MSG_PREFIX;
        (*domain).mr_mode =
            (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
                as c_int;
        (*hints.fabric_attr).prov_name =
            provider.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
        edit(Hints {
            tx: &mut *hints.tx_attr,
            ep: &mut *hints.ep_attr,
            mr_mode: &mut (*domain).mr_mode,
            cq_data_size: &mut (*domain).cq_data_size,
            info: hints,
        });
        let (version, mut next) = (library.api_version(), null_mut());
        let status = (library.fi_getinfo)(
            version,
            c"127.0.0.1".as_ptr(),
            ptr::null(),
            FI_SOURCE,
            hints,
            &mut next,
        );
        (library.fi_freeinfo)(hints);
        assert_eq!(status, if next.is_null() { error(FI_ENODATA) } else { 0 });
        let present = |info: *mut fi_info| (!info.is_null()).then_some(info);
        std::iter::successors(present(next), |&info| present((*info).next)).collect()
    }
}

pub(crate) fn error(code: u32) -> c_int {
    -(code as c_int)
}

pub(crate) fn context() -> *mut c_void {
    Box::into_raw(Box::<fi_context2>::default()).cast()
}

pub(crate) fn close<T>(object: *mut T) -> c_int {
    // SAFETY: the tests pass only open objects, and do not use one again once this gave 0.
    unsafe { fi_close(object.cast()) }
}

#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) start: *mut c_void,
    pub(crate) len: usize,
    pub(crate) desc: *mut c_void,
    pub(crate) region: *mut fid_mr,
    /// What a peer names it by.
    pub(crate) addr: u64,
}

impl Memory {
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self {
            start: self.start.wrapping_byte_add(offset),
            len,
            addr: self.addr + offset as u64,
            ..self
        }
    }

    pub(crate) fn key(self) -> u64 {
        // SAFETY: nothing is freed.
        unsafe { (*self.region).key }
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        // SAFETY: nothing is freed, and the provider writes only during calls on this thread.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len).to_vec() }
    }

    pub(crate) fn fill(self, byte: u8) -> Self {
        // SAFETY: as in `bytes`.
        unsafe { self.start.write_bytes(byte, self.len) };
        self
    }

    pub(crate) fn iov(self) -> libc::iovec {
        libc::iovec {
            iov_base: self.start,
            iov_len: self.len,
        }
    }
}

pub(crate) struct Node {
    pub(crate) info: *mut fi_info,
    pub(crate) fabric: *mut fid_fabric,
    pub(crate) domain: *mut fid_domain,
    pub(crate) av: *mut fid_av,
    pub(crate) cq: *mut fid_cq,
    pub(crate) ep: *mut fid_ep,
    /// What `poll` has read, failures included.
    pub(crate) entries: Vec<fi_cq_err_entry>,
}

impl Node {
    pub(crate) fn open(provider: &CStr, kind: fi_ep_type) -> Self {
        let info = offers(Some(provider), |hints| hints.ep.type_ = kind)[0];
        let (mut fabric, mut domain, mut av, mut cq) =
            (null_mut(), null_mut(), null_mut(), null_mut());
        let mut av_attr = fi_av_attr {
            type_: FI_AV_TABLE,
            ..Default::default()
        };
        let mut cq_attr = fi_cq_attr {
            format: FI_CQ_FORMAT_TAGGED,
            ..Default::default()
        };
        // SAFETY: each object is opened before it is used.
        unsafe {
            assert_eq!(
                (load().unwrap().fi_fabric)((*info).fabric_attr, &mut fabric, null_mut()),
                0
            );
            assert_eq!(fi_domain(fabric, info, &mut domain, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut av_attr, &mut av, null_mut()), 0);
            assert_eq!(fi_cq_open(domain, &mut cq_attr, &mut cq, null_mut()), 0);
        }
        let mut node = Self {
            info,
            fabric,
            domain,
            av,
            cq,
            ep: null_mut(),
            entries: Vec::new(),
        };
        node.ep = node.endpoint(null_mut());
        node
    }

    /// Opens another endpoint, whose writes `counter` counts unless it is null.
    pub(crate) fn endpoint(&self, counter: *mut fid_cntr) -> *mut fid_ep {
        let mut ep = null_mut();
        // SAFETY: nothing is freed.
        unsafe {
            assert_eq!(fi_endpoint(self.domain, self.info, &mut ep, null_mut()), 0);
            assert_eq!(fi_bind(ep.cast(), self.av.cast(), 0), 0);
            assert_eq!(fi_bind(ep.cast(), self.cq.cast(), FI_TRANSMIT | FI_RECV), 0);
            let (mut events, mut attr) = (null_mut(), fi_eq_attr::default());
            assert_eq!(
                fi_eq_open(self.fabric, &mut attr, &mut events, null_mut()),
                0
            );
            assert_eq!(fi_bind(ep.cast(), events.cast(), 0), 0);
            // The layer only notes that there is one.
            assert_eq!(fi_close(events.cast()), 0);
            for name in [FI_OPT_CUDA_API_PERMITTED, FI_OPT_SHARED_MEMORY_PERMITTED] {
                assert_eq!(
                    fi_setopt(
                        ep,
                        FI_OPT_ENDPOINT as c_int,
                        name as c_int,
                        ptr::from_ref(&false).cast(),
                        1
                    ),
                    0
                );
            }
            if !counter.is_null() {
                assert_eq!(fi_bind(ep.cast(), counter.cast(), FI_WRITE), 0);
            }
            if (*self.info).caps & FI_MULTI_RECV != 0 {
                // From 2.x on, rxm ignores this once the endpoint is enabled.
                let (level, name) = (FI_OPT_ENDPOINT as c_int, FI_OPT_MIN_MULTI_RECV as c_int);
                let least = ptr::from_ref(&64_usize).cast();
                assert_eq!(fi_setopt(ep, level, name, least, size_of::<usize>()), 0);
            }
            assert_eq!(fi_enable(ep.cast()), 0);
        }
        ep
    }

    fn meet(&self, other: &Self) {
        let (mut name, mut len, mut peer) = ([0_u64; 16], 128, FI_ADDR_NOTAVAIL);
        // SAFETY: nothing is freed, and the name has that length.
        unsafe {
            assert_eq!(fi_getname(other.ep, name.as_mut_ptr().cast(), &mut len), 0);
            assert_eq!(
                fi_av_insert(self.av, name.as_ptr().cast(), 1, &mut peer, 0, null_mut()),
                1
            );
        }
        assert_eq!(peer, PEER);
    }

    /// Registers `len` zeros.
    pub(crate) fn memory(&self, len: usize, access: u64) -> Memory {
        let start = vec![0_u64; len.div_ceil(8)]
            .leak()
            .as_mut_ptr()
            .cast::<c_void>();
        let (iov, mut region) = (
            libc::iovec {
                iov_base: start,
                iov_len: len,
            },
            null_mut(),
        );
        let mut attr = fi_mr_attr {
            iov_count: 1,
            access,
            ..Default::default()
        };
        attr.__bindgen_anon_1.mr_iov = &iov;
        // SAFETY: nothing is freed.
        unsafe {
            assert_eq!(fi_mr_regattr(self.domain, &attr, 0, &mut region), 0);
            let virtual_addresses =
                (*(*self.info).domain_attr).mr_mode as u32 & FI_MR_VIRT_ADDR != 0;
            let addr = if virtual_addresses {
                start.addr() as u64
            } else {
                0
            };
            Memory {
                start,
                len,
                desc: (*region).mem_desc,
                region,
                addr,
            }
        }
    }

    /// Registers `len` zeros that the peer can reach.
    pub(crate) fn exposed(&self, len: usize) -> Memory {
        let memory = self.memory(len, REMOTE);
        if memory.key() == FI_KEY_NOTAVAIL {
            enable(memory, self.ep);
        }
        memory
    }

    pub(crate) fn send(&self, from: Memory, context: *mut c_void) -> isize {
        // SAFETY: nothing is freed.
        unsafe { fi_send(self.ep, from.start, from.len, from.desc, PEER, context) }
    }

    pub(crate) fn recv(&self, into: Memory, context: *mut c_void) -> isize {
        // SAFETY: nothing is freed.
        unsafe {
            fi_recv(
                self.ep,
                into.start,
                into.len,
                into.desc,
                FI_ADDR_UNSPEC,
                context,
            )
        }
    }

    pub(crate) fn write(&self, mut from: Memory, to: Memory, data: u64, flags: u64) -> isize {
        let msg = fi_msg_rma {
            msg_iov: &from.iov(),
            desc: &mut from.desc,
            iov_count: 1,
            addr: PEER,
            rma_iov: &fi_rma_iov {
                addr: to.addr,
                len: from.len,
                key: to.key(),
            },
            rma_iov_count: 1,
            context: context(),
            data,
        };
        // SAFETY: nothing is freed.
        unsafe { fi_writemsg(self.ep, &msg, flags | FI_COMPLETION) }
    }

    pub(crate) fn write_data(&self, from: Memory, to: Memory, data: u64) -> isize {
        let (start, key) = (from.iov().iov_base, to.key());
        // SAFETY: nothing is freed.
        unsafe {
            fi_writedata(
                self.ep,
                start,
                from.len,
                from.desc,
                data,
                PEER,
                to.addr,
                key,
                context(),
            )
        }
    }

    pub(crate) fn poll(&mut self) {
        let mut entry = fi_cq_err_entry::default();
        // SAFETY: nothing is freed, and an error entry starts like a tagged one.
        let count = unsafe {
            match fi_cq_read(self.cq, (&raw mut entry).cast(), 1) {
                count if count == error(FI_EAVAIL) as isize => {
                    fi_cq_readerr(self.cq, &mut entry, 0)
                }
                count => count,
            }
        };
        match count {
            1 => self.entries.push(entry),
            _ => assert_eq!(count, error(FI_EAGAIN) as isize),
        }
    }
}

pub(crate) fn enable(memory: Memory, ep: *mut fid_ep) {
    // SAFETY: nothing is freed.
    unsafe {
        assert_eq!(fi_bind(memory.region.cast(), ep.cast(), 0), 0);
        assert_eq!(memory.key(), FI_KEY_NOTAVAIL);
        assert_eq!(fi_enable(memory.region.cast()), 0);
    }
}

pub(crate) struct Pair {
    pub(crate) a: Node,
    pub(crate) b: Node,
}

impl Pair {
    pub(crate) fn open(provider: &CStr, kind: fi_ep_type) -> Self {
        let (a, b) = (Node::open(provider, kind), Node::open(provider, kind));
        a.meet(&b);
        b.meet(&a);
        Self { a, b }
    }

    pub(crate) fn until(&mut self, mut done: impl FnMut(&Node, &Node) -> bool) {
        while !done(&self.a, &self.b) {
            self.a.poll();
            self.b.poll();
        }
    }

    /// Retries a post on `a` until it is accepted.
    pub(crate) fn post(&mut self, post: impl Fn(&Node) -> isize) {
        self.until(|a, _| match post(a) {
            0 => true,
            status if status == error(FI_EAGAIN) as isize => false,
            status => panic!("the post gave {status}"),
        });
    }

    /// Posts on `a`, and takes the next entry there.
    pub(crate) fn run(&mut self, post: impl Fn(&Node) -> isize) -> fi_cq_err_entry {
        self.post(post);
        self.until(|a, _| !a.entries.is_empty());
        self.a.entries.remove(0)
    }
}
