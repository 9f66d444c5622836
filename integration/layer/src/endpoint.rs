//! Endpoints: everything but their transfers.

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};
use std::ptr;

use fabric_sys::*;

use crate::info::Info;
use crate::object::{Id, Object, forward, header};
use crate::{error, transfer};

pub(crate) struct Endpoint {
    pub(crate) real: *mut fid_ep,
    /// The real address vector.
    pub(crate) addresses: *mut fid_av,
    pub(crate) caps: u64,
    pub(crate) inject_size: usize,
    pub(crate) target_limit: usize,
    pub(crate) tx: Side,
    pub(crate) rx: Side,
    pub(crate) enabled: bool,
    has_event_queue: bool,
    may_call_cuda: bool,
    may_use_shm: bool,
    /// How many posts were accepted.
    pub(crate) posts: u64,
    /// The peers whose latest post the real provider accepted.
    pub(crate) reached: HashSet<fi_addr_t>,
    /// The number of atomics in flight to each peer that has any.
    pub(crate) atomics: HashMap<fi_addr_t, usize>,
    /// The real context of each peek that claimed a message, by the application's context.
    pub(crate) claims: HashMap<*mut c_void, fi_context2>,
}

/// The transmitting or the receiving half of an endpoint.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) queue: Option<Id>,
    pub(crate) selective: bool,
    /// The flags of calls that take none.
    pub(crate) op_flags: u64,
    pub(crate) iov_limit: usize,
}

impl Endpoint {
    pub(crate) fn side(&self, receives: bool) -> &Side {
        if receives { &self.rx } else { &self.tx }
    }
}

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rules 1 and 2.
    let (parent, mut info) = unsafe { (Object::<fid_domain>::of(domain), Info::copy(info)) };
    let mut domain = parent.lock();
    let profile = domain.profile;
    demand!(
        info.accepts(profile),
        "fi_endpoint with an fi_info that this {} domain did not offer",
        profile.name
    );
    info.reveal(profile);
    let parts = info.parts();
    let side = |op_flags, iov_limit| Side {
        op_flags,
        iov_limit,
        ..Side::default()
    };
    let mut endpoint = Endpoint {
        real: ptr::null_mut(),
        addresses: ptr::null_mut(),
        caps: parts.info.caps,
        inject_size: parts.tx.inject_size,
        target_limit: parts.tx.rma_iov_limit,
        // Taken, because we apply the default flags ourselves.
        tx: side(std::mem::take(&mut parts.tx.op_flags), parts.tx.iov_limit),
        rx: side(std::mem::take(&mut parts.rx.op_flags), parts.rx.iov_limit),
        enabled: false,
        has_event_queue: false,
        may_call_cuda: true,
        may_use_shm: std::env::var_os("FI_EFA_ENABLE_SHM_TRANSFER")
            .is_none_or(|value| value != "0"),
        posts: 0,
        reached: HashSet::new(),
        atomics: HashMap::new(),
        claims: HashMap::new(),
    };
    // SAFETY: rule 3, and the info is the real provider's.
    let status = unsafe { fi_endpoint(domain.real, parts.info, &mut endpoint.real, context) };
    if status == 0 {
        let face = fid_ep {
            fid: header(
                FI_CLASS_EP,
                context,
                table!(fi_ops {
                    close,
                    bind,
                    control
                }),
            ),
            ops: table!(fi_ops_ep {
                cancel,
                getopt,
                setopt
            }),
            cm: table!(fi_ops_cm { getname }),
            ..transfer::tables()
        };
        let (face, id) = Object::open(face, endpoint.real, &parent.domain);
        domain.endpoints.insert(id, endpoint);
        // SAFETY: rule 1.
        unsafe { *out = face };
    }
    status
}

unsafe extern "C" fn bind(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: rules 1 to 3. The class gives the type of `other`; only event queues are not ours.
    unsafe {
        let this = Object::<fid_ep>::of(this);
        let mut domain = this.lock();
        let endpoint = domain.endpoints.get_mut(&this.id).expect("it is open");
        let class = (*other).fclass as u32;
        let real = match class {
            FI_CLASS_AV => Object::<fid_av>::of(other).real.cast(),
            FI_CLASS_CQ => Object::<fid_cq>::of(other).real.cast(),
            FI_CLASS_CNTR => Object::<fid_cntr>::of(other).real.cast(),
            // The real provider would tell it of connections, which efa does not have.
            FI_CLASS_EQ => {
                endpoint.has_event_queue = true;
                return 0;
            }
            _ => return error(FI_EINVAL),
        };
        // We need every completion, and drop those that the application did not select.
        let status = fi_bind(this.real.cast(), real, flags & !FI_SELECTIVE_COMPLETION);
        match (status, class) {
            (0, FI_CLASS_AV) => endpoint.addresses = real.cast(),
            (0, FI_CLASS_CQ) => {
                for (side, flag) in [(&mut endpoint.tx, FI_TRANSMIT), (&mut endpoint.rx, FI_RECV)] {
                    if flags & flag != 0 {
                        side.queue = Some(Object::<fid_cq>::of(other).id);
                        side.selective = flags & FI_SELECTIVE_COMPLETION != 0;
                    }
                }
            }
            _ => {}
        }
        status
    }
}

unsafe extern "C" fn control(this: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    if command != FI_ENABLE as c_int {
        return error(FI_ENOSYS);
    }
    // SAFETY: rules 2 and 3.
    unsafe {
        let this = Object::<fid_ep>::of(this);
        let mut domain = this.lock();
        let (endpoint, is_efa) = (&domain.endpoints[&this.id], domain.profile.is_efa_rdm);
        demand!(
            !is_efa || endpoint.has_event_queue,
            "with no event queue, efa aborts when a peer does not answer"
        );
        demand!(
            !is_efa || !endpoint.may_use_shm,
            "through shm, efa checks no key"
        );
        demand!(
            !domain.has_hmem || !endpoint.may_call_cuda || domain.api_version < version(1, 18),
            "a provider that may call CUDA can deadlock"
        );
        let status = fi_enable(this.real.cast());
        domain
            .endpoints
            .get_mut(&this.id)
            .expect("it is open")
            .enabled |= status == 0;
        status
    }
}

unsafe extern "C" fn close(this: *mut fid) -> c_int {
    // SAFETY: rules 1 to 3.
    unsafe {
        Object::<fid_ep>::close(this, |this, domain| {
            if domain
                .regions
                .values()
                .any(|region| region.endpoint == Some(this.id))
            {
                return error(FI_EBUSY);
            }
            domain.settle(|endpoint, _| endpoint == this.id);
            let status = fi_close(this.real.cast());
            if status == 0 {
                domain.forget(this.id);
            }
            status
        })
    }
}

unsafe extern "C" fn cancel(this: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: rules 2 and 3.
    unsafe {
        let this = Object::<fid_ep>::of(this);
        let domain = this.lock();
        // For an unknown context, give the provider's own answer to one that nothing has.
        let real = domain.flights.real_context(this.id, context);
        fi_cancel(this.real, real.unwrap_or(ptr::dangling_mut()))
    }
}

unsafe extern "C" fn getopt(
    this: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: rules 1 to 3; the options in that range are sizes.
    unsafe {
        let this = Object::<fid_ep>::of(this);
        let domain = this.lock();
        let status = fi_getopt(this.real, level, name, value, len);
        if status == 0 && (FI_OPT_MAX_MSG_SIZE..=FI_OPT_MAX_ATOMIC_SIZE).contains(&(name as u32)) {
            let size = value.cast::<usize>();
            *size = domain.profile.max_msg_size.min(*size);
        }
        status
    }
}

unsafe extern "C" fn setopt(
    this: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: rules 1 to 3, and the length is checked before the value is read.
    unsafe {
        let this = Object::<fid_ep>::of(this);
        let mut domain = this.lock();
        let endpoint = domain.endpoints.get_mut(&this.id).expect("it is open");
        let permission = match name as u32 {
            FI_OPT_CUDA_API_PERMITTED if std::env::var_os("FABRIC_LAYER_NEEDS_CUDA").is_some() => {
                return error(FI_EOPNOTSUPP);
            }
            FI_OPT_CUDA_API_PERMITTED => &mut endpoint.may_call_cuda,
            FI_OPT_SHARED_MEMORY_PERMITTED => &mut endpoint.may_use_shm,
            _ => return fi_setopt(this.real, level, name, value, len),
        };
        demand!(
            len == 1 && !endpoint.enabled,
            "a permission is a bool, and precedes fi_enable"
        );
        *permission = *value.cast::<u8>() != 0;
        0
    }
}

forward! { fid_ep:
    getname(fid, name: *mut c_void, len: *mut usize) -> c_int = fi_getname;
}
