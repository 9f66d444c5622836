//! Asks libfabric for the provider that a case names.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::net::IpAddr;
use std::sync::OnceLock;
use std::{iter, ptr};

use anyhow::{Result, anyhow, bail};
use fabric_sys::*;

use super::object::failure;
use crate::case::{Case, EndpointKind, Op, name};

/// A process runs only one case.
static LIBRARY: OnceLock<&Library> = OnceLock::new();

/// An `fi_info` that the library allocated, with all its attributes.
#[derive(Debug)]
pub(super) struct Info(*mut fi_info);

impl Info {
    /// Finds the case's provider on the interface of `source`, to connect to `peer` if given.
    pub(super) fn find(case: &Case, source: IpAddr, peer: Option<&[u8]>) -> Result<Self> {
        let library = match &*case.provider {
            fabric_local::NAME => fabric_local::library(),
            _ => load().map_err(|error| anyhow!("{error}"))?,
        };
        LIBRARY.get_or_init(|| library);
        // The hints depend on what the name stands for: "verbs" may be "verbs;ofi_rxm".
        let Some(offer) = Self::hints(case, Some(&case.provider))?.query(None)? else {
            return Err(unavailable(case));
        };
        let offer = offer.prefer(&case.provider);
        let provider = offer.provider();
        let mut hints = Self::hints(case, Some(&provider))?;

        let has_ip = matches!(
            offer.get().addr_format,
            FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IB
        );
        if has_ip {
            hints.get_mut().addr_format = match source {
                IpAddr::V4(_) => FI_SOCKADDR_IN,
                IpAddr::V6(_) => FI_SOCKADDR_IN6,
            };
        }
        let Some(found) = hints.query(has_ip.then_some(source))? else {
            bail!("{provider} has no interface at {source}; name one with --source");
        };
        let mut found = found.prefer(&provider);
        // verbs needs this to open the endpoint, and on 1.17 drops it from hints with a source.
        if let Some(peer) = peer {
            let info = found.get_mut();
            // SAFETY: the old address is null or from `malloc`, and is replaced at once.
            unsafe { libc::free(info.dest_addr) };
            (info.dest_addr, info.dest_addrlen) = (malloc_copy(peer), peer.len());
        }
        Ok(found)
    }

    /// # Safety
    ///
    /// The library allocated `info`, and nothing else will free it.
    pub(super) unsafe fn from_raw(info: *mut fi_info) -> Self {
        assert!(!info.is_null(), "out of memory");
        Self(info)
    }

    pub(super) fn ptr(&self) -> *mut fi_info {
        self.0
    }

    pub(super) fn get(&self) -> &fi_info {
        // SAFETY: `self` owns it.
        unsafe { &*self.0 }
    }

    pub(super) fn provider(&self) -> String {
        self.entries().next().expect("a list is not empty").1
    }

    pub(super) fn mr_mode(&self) -> u32 {
        // SAFETY: the attributes are present.
        unsafe { (*self.get().domain_attr).mr_mode as u32 }
    }

    pub(super) fn inject_size(&self) -> usize {
        // SAFETY: the attributes are present.
        unsafe { (*self.get().tx_attr).inject_size }
    }

    pub(super) fn max_size(&self) -> usize {
        // SAFETY: the attributes are present.
        unsafe { (*self.get().ep_attr).max_msg_size }
    }

    fn get_mut(&mut self) -> &mut fi_info {
        // SAFETY: `self` owns it.
        unsafe { &mut *self.0 }
    }

    fn empty() -> Self {
        // SAFETY: duplicating null allocates a zeroed `fi_info` with its attributes.
        unsafe { Self::from_raw((library().fi_dupinfo)(ptr::null())) }
    }

    fn hints(case: &Case, provider: Option<&str>) -> Result<Self> {
        let mut caps = match case.op {
            Op::Send => FI_MSG,
            Op::Tagged => FI_TAGGED,
            // A message ends each phase.
            Op::Write | Op::Read => FI_MSG | FI_RMA,
            Op::Atomic => FI_MSG | FI_ATOMIC,
        };
        if provider.is_some_and(|name| name == "tcp" || name.ends_with("ofi_rxm")) {
            caps |= FI_RMA;
        }
        let mut mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        // Given virtual addresses, shm takes a short cut that checks no key.
        if provider != Some("shm") {
            mr_mode |= FI_MR_VIRT_ADDR;
        }
        let provider = provider.map(CString::new).transpose()?;

        let mut hints = Self::empty();
        let info = hints.get_mut();
        info.caps = caps;
        info.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
        // SAFETY: the attributes are present, and the name is from `malloc`, as `fi_freeinfo` needs.
        unsafe {
            (*info.ep_attr).type_ = match case.endpoint {
                EndpointKind::Msg => FI_EP_MSG,
                EndpointKind::Rdm => FI_EP_RDM,
            };
            (*info.tx_attr).msg_order = FI_ORDER_SAS;
            (*info.rx_attr).msg_order = FI_ORDER_SAS;
            (*info.domain_attr).threading = FI_THREAD_DOMAIN;
            (*info.domain_attr).mr_mode = mr_mode as c_int;
            if let Some(name) = provider {
                (*info.fabric_attr).prov_name = malloc_copy(name.as_bytes_with_nul()).cast();
            }
        }
        Ok(hints)
    }

    /// What matches these hints, if anything does.
    fn query(&self, source: Option<IpAddr>) -> Result<Option<Self>> {
        let node = source.map(|ip| CString::new(ip.to_string())).transpose()?;
        let (node, service, flags) = match &node {
            Some(node) => (node.as_ptr(), c"0".as_ptr(), FI_SOURCE),
            None => (ptr::null(), ptr::null(), 0),
        };
        let (version, mut found) = (library().api_version(), ptr::null_mut());
        // SAFETY: the strings and the hints outlive the call.
        match unsafe { (library().fi_getinfo)(version, node, service, flags, self.0, &mut found) } {
            // SAFETY: the list is the caller's to free.
            0 => Ok(Some(unsafe { Self::from_raw(found) })),
            code if code == -(FI_ENODATA as c_int) => Ok(None),
            code => Err(failure("fi_getinfo", code)),
        }
    }

    /// The first entry with exactly this provider, or else the first of all.
    fn prefer(self, provider: &str) -> Self {
        let exact = self.entries().find(|(_, name)| name == provider);
        let entry = exact.map_or(self.0, |(entry, _)| entry);
        // SAFETY: the entry is in this list, and its copy is the caller's to free.
        unsafe { Self::from_raw((library().fi_dupinfo)(entry)) }
    }

    /// The entries of the list, each with its provider's name.
    fn entries(&self) -> impl Iterator<Item = (*mut fi_info, String)> {
        // SAFETY: `self` owns every entry.
        let next = |&entry: &*mut fi_info| Some(unsafe { (*entry).next }).filter(|e| !e.is_null());
        iter::successors(Some(self.0), next).map(|entry| {
            // SAFETY: likewise, and a name is null or terminated.
            let name = unsafe {
                let name = (*(*entry).fabric_attr).prov_name;
                (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            (entry, name.unwrap_or_default())
        })
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and `self` is its only owner.
        unsafe { (library().fi_freeinfo)(self.0) }
    }
}

/// The library, once [`Info::find`] has loaded it.
pub(super) fn library() -> &'static Library {
    LIBRARY.get().expect("the library is loaded")
}

/// Says which providers could run the case.
fn unavailable(case: &Case) -> anyhow::Error {
    let mut others = BTreeSet::new();
    if let Ok(Some(found)) = Info::hints(case, None).and_then(|hints| hints.query(None)) {
        others.extend(found.entries().map(|(_, name)| name));
    }
    anyhow!(
        "there is no provider `{}` with --op {} on --endpoint {}; providers that have it: {}",
        case.provider,
        name(case.op),
        name(case.endpoint),
        others
            .into_iter()
            .reduce(|list, name| list + ", " + &name)
            .as_deref()
            .unwrap_or("none")
    )
}

fn malloc_copy(bytes: &[u8]) -> *mut c_void {
    // SAFETY: the new block is checked, and is at least as long as `bytes`.
    unsafe {
        let copy = libc::malloc(bytes.len().max(1));
        assert!(!copy.is_null(), "out of memory");
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        copy
    }
}
