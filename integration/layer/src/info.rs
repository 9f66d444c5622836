//! Answers `fi_getinfo`, and translates an `fi_info` between a profile and its real provider.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{mem, ptr};

use fabric_sys::*;

use crate::error;
use crate::profile::{PROFILES, Profile, REACH};
use crate::real::real;

/// Lists what matches `hints`. `ask` is the real `fi_getinfo` with the other arguments bound.
///
/// # Safety
///
/// `hints` must be null or valid, and `list` writable.
pub(crate) unsafe fn offer(
    hints: *const fi_info,
    list: *mut *mut fi_info,
    ask: impl Fn(*const fi_info, *mut *mut fi_info) -> c_int,
) -> c_int {
    let mut offers = Vec::new();
    let mut failure = error(FI_ENODATA);
    // SAFETY: the caller's contract.
    let hmem = unsafe { hints.as_ref() }.map_or(0, |hints| hints.caps & FI_HMEM);
    // SAFETY: the caller's contract.
    let prefix = unsafe { hints.as_ref() }.map_or(0, |hints| hints.mode & FI_MSG_PREFIX);
    let mut search = |hints: Info, profile: Option<&Profile>| {
        let mut next = ptr::null_mut();
        let status = ask(hints.0, &mut next);
        if status != 0 && status != error(FI_ENODATA) {
            failure = status;
        }
        while !next.is_null() {
            let mut info = Info(next);
            next = mem::take(&mut info.parts().info.next);
            if let Some(profile) = profile {
                // Asking for a core provider also finds the utility providers over it.
                if info.provider().as_deref() != Some(profile.real_name) {
                    continue;
                }
                info.disguise(profile);
                info.parts().info.caps |= hmem;
                if profile.takes_any_prefix && prefix != 0 {
                    info.parts().info.mode |= prefix;
                    info.parts().ep.msg_prefix_size = 8;
                }
            }
            offers.push(info);
        }
    };
    // SAFETY: the caller's contract.
    let copy = || unsafe { Info::copy(hints) };
    let wanted = copy().provider().map(|name| name.to_ascii_lowercase());

    // tcp comes first, so that a caller who just takes the first offer is caught out.
    let tcp = wanted.as_deref().unwrap_or("tcp");
    if tcp.split(';').next() == Some("tcp") {
        let mut hints = copy();
        hints.set_provider(tcp);
        search(hints, None);
    }
    for profile in &PROFILES {
        let mut copy = copy();
        if wanted.as_ref().is_none_or(|name| name == profile.name)
            && (hints.is_null() || copy.accepts(profile))
        {
            copy.reveal(profile);
            search(copy, Some(profile));
        }
    }

    let head = offers.into_iter().rfold(ptr::null_mut(), |next, mut info| {
        info.parts().info.next = next;
        mem::ManuallyDrop::new(info).0
    });
    // SAFETY: the caller's contract.
    unsafe { *list = head };
    if head.is_null() { failure } else { 0 }
}

/// One `fi_info` of the real library's, with all five attributes.
pub(crate) struct Info(*mut fi_info);

pub(crate) struct Parts<'a> {
    pub(crate) info: &'a mut fi_info,
    pub(crate) tx: &'a mut fi_tx_attr,
    pub(crate) rx: &'a mut fi_rx_attr,
    ep: &'a mut fi_ep_attr,
    // Raw, because on 1.17 the allocation is shorter than the bindings' type.
    domain: *mut fi_domain_attr,
    fabric: &'a mut fi_fabric_attr,
}

impl Info {
    /// # Safety
    ///
    /// `info` must be null or valid.
    pub(crate) unsafe fn copy(info: *const fi_info) -> Self {
        // SAFETY: the caller's contract. Each attribute that moves keeps exactly one owner.
        unsafe {
            let (copy, blank) = (
                Self((real().dupinfo)(info)),
                Self((real().dupinfo)(ptr::null())),
            );
            assert!(!copy.0.is_null() && !blank.0.is_null(), "out of memory");
            macro_rules! fill {
                ($($attr:ident),*) => {$(
                    if (*copy.0).$attr.is_null() {
                        mem::swap(&mut (*copy.0).$attr, &mut (*blank.0).$attr);
                    }
                )*};
            }
            fill!(tx_attr, rx_attr, ep_attr, domain_attr, fabric_attr);
            copy
        }
    }

    pub(crate) fn parts(&mut self) -> Parts<'_> {
        // SAFETY: these are separate allocations, all present and all ours.
        unsafe {
            let info = &mut *self.0;
            Parts {
                tx: &mut *info.tx_attr,
                rx: &mut *info.rx_attr,
                ep: &mut *info.ep_attr,
                domain: info.domain_attr,
                fabric: &mut *info.fabric_attr,
                info,
            }
        }
    }

    /// Whether it has no authorization key, or one of cxi's with the only service that there is.
    pub(crate) fn is_authorized(&mut self) -> bool {
        const SERVICE: u32 = 1;
        let domain = self.parts().domain;
        // SAFETY: we own the attributes, every version has these fields, and the key has its size.
        unsafe {
            match (*domain).auth_key_size {
                0 => true,
                8 => (*domain).auth_key.cast::<u32>().read_unaligned() == SERVICE,
                _ => false,
            }
        }
    }

    /// Whether these hints ask nothing that the profile lacks, and allow all that it demands.
    pub(crate) fn accepts(&mut self, profile: &Profile) -> bool {
        let Parts {
            info,
            tx,
            rx,
            ep,
            domain,
            fabric,
        } = self.parts();
        // SAFETY: we own the attributes, and every version has these fields.
        let (mr_mode, cq_data_size, progress, fabric) = unsafe {
            let name = text(fabric.name);
            (
                (*domain).mr_mode,
                (*domain).cq_data_size,
                (*domain).data_progress,
                name,
            )
        };
        let allows =
            |mode| (if mode == 0 { info.mode } else { mode }) & profile.mode == profile.mode;
        [info.mode, tx.mode, rx.mode].into_iter().all(allows)
            && mr_mode as u32 & profile.mr_mode == profile.mr_mode
            && (info.caps | tx.caps | rx.caps) & !(profile.caps | REACH) == 0
            && (tx.msg_order | rx.msg_order) & !profile.order == 0
            && tx.comp_order | rx.comp_order == FI_ORDER_NONE
            && [FI_EP_UNSPEC, profile.endpoint].contains(&ep.type_)
            && [FI_PROTO_UNSPEC, profile.protocol].contains(&ep.protocol)
            && ep.max_msg_size <= profile.max_msg_size
            && ep.max_order_waw_size <= profile.max_ordered_write()
            && ep.max_order_raw_size | ep.max_order_war_size == 0
            && cq_data_size <= profile.cq_data_size
            && progress != FI_PROGRESS_AUTO
            && fabric.is_none_or(|name| {
                Profile::of_fabric(profile.name, &name).is_some_and(|(of, _)| ptr::eq(of, profile))
            })
    }

    /// Turns hints for a profile, or an offer of it, into the same for its real provider.
    pub(crate) fn reveal(&mut self, profile: &Profile) {
        self.set_provider(profile.real_name);
        self.set_demands(0, 0, profile.order & (FI_ORDER_SAS | FI_ORDER_RMA_WAW));
        let Parts {
            info,
            ep,
            domain,
            fabric,
            ..
        } = self.parts();
        if info.caps == 0 {
            info.caps = profile.caps;
        }
        info.caps &= !FI_HMEM;
        ep.type_ = profile.endpoint;
        ep.protocol = profile.real_protocol;
        ep.msg_prefix_size = 0;
        ep.mem_tag_format = 0;
        ep.max_order_waw_size = 0;
        // SAFETY: we own the attributes, every version has this field, the name is from `malloc`.
        unsafe {
            // udp refuses any other limit.
            (*domain).mr_iov_limit = 0;
            ((*domain).auth_key_size, ep.auth_key_size) = (0, 0);
            libc::free(mem::take(&mut (*domain).auth_key).cast());
            libc::free(mem::take(&mut ep.auth_key).cast());
            if let Some(name) = text(fabric.name) {
                let real = name.strip_suffix(profile.fabric_suffix).unwrap_or(&name);
                replace(&mut fabric.name, real);
            }
        }
    }

    /// Turns an offer of the real provider into one of the profile.
    fn disguise(&mut self, profile: &Profile) {
        self.set_provider(profile.name);
        self.set_demands(profile.mode, profile.mr_mode, profile.order);
        let Parts {
            info,
            tx,
            rx,
            ep,
            domain,
            fabric,
        } = self.parts();
        for caps in [&mut info.caps, &mut tx.caps, &mut rx.caps] {
            *caps &= profile.caps | REACH;
        }
        ep.protocol = profile.protocol;
        ep.max_msg_size = profile.max_msg_size;
        ep.msg_prefix_size = profile.prefix_size;
        ep.mem_tag_format &= profile.tag_bits;
        ep.max_order_raw_size = 0;
        ep.max_order_war_size = 0;
        ep.max_order_waw_size = profile.max_ordered_write();
        // SAFETY: we own the attributes, every version has these fields, the name is from `malloc`.
        unsafe {
            (*domain).cq_data_size = profile.cq_data_size;
            (*domain).data_progress = FI_PROGRESS_MANUAL;
            (*domain).mr_iov_limit = 1;
            let name = text(fabric.name).unwrap_or_default() + profile.fabric_suffix;
            replace(&mut fabric.name, &name);
        }
    }

    fn set_demands(&mut self, mode: u64, mr_mode: u32, order: u64) {
        let Parts {
            info,
            tx,
            rx,
            domain,
            fabric,
            ..
        } = self.parts();
        (info.mode, tx.mode, rx.mode) = (mode, mode, mode);
        (tx.msg_order, rx.msg_order) = (order, order);
        (tx.comp_order, rx.comp_order) = (FI_ORDER_NONE, FI_ORDER_NONE);
        // Neither side may be handed the other's open objects.
        fabric.fabric = ptr::null_mut();
        // SAFETY: we own the attributes, and every version has these fields.
        unsafe {
            (*domain).domain = ptr::null_mut();
            (*domain).mr_mode = mr_mode as c_int;
        }
    }

    fn provider(&mut self) -> Option<String> {
        // SAFETY: we own the name, which is null or a string.
        unsafe { text(self.parts().fabric.prov_name) }
    }

    fn set_provider(&mut self, name: &str) {
        // SAFETY: we own the name, which is null or from `malloc`.
        unsafe { replace(&mut self.parts().fabric.prov_name, name) }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the real library allocated it, and we are its only owner.
        unsafe { (real().freeinfo)(self.0) }
    }
}

/// # Safety
///
/// `string` must be null or a C string.
pub(crate) unsafe fn text(string: *const c_char) -> Option<String> {
    if string.is_null() {
        return None;
    }
    // SAFETY: the caller's contract.
    let string = unsafe { CStr::from_ptr(string) };
    Some(string.to_string_lossy().into_owned())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text).expect("names hold no NUL")
}

/// # Safety
///
/// `string` must be null or own memory from `malloc`.
unsafe fn replace(string: &mut *mut c_char, text: &str) {
    // SAFETY: the caller's contract.
    unsafe { libc::free(mem::replace(string, libc::strdup(c_string(text).as_ptr())).cast()) }
}
