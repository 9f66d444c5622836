//! An owned `fi_info`, always allocated by the library, whose structures may be longer than ours.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::{PoisonError, RwLock};
use std::{iter, mem, slice};

use fabric_sys::{self as sys, Library};

use super::PciAddress;
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result, check};

/// Held for reading while inside `fi_getinfo`.
static DISCOVERY: RwLock<()> = RwLock::new(());

/// Keeps every thread out of `fi_getinfo` for good, if none is inside. For the end of the process.
pub(crate) fn hold_off_discovery() -> bool {
    DISCOVERY.try_write().map(mem::forget).is_ok()
}

/// One `fi_info` with all five of its attribute structures.
pub(crate) struct Info {
    raw: NonNull<sys::fi_info>,
    library: &'static Library,
}

// SAFETY: an `fi_info` is plain heap data, changed only through `&mut self`.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($field:ident, $get:ident, $get_mut:ident: $Type:ty;)*) => {$(
        pub(crate) fn $get(&self) -> &$Type {
            // SAFETY: `adopt` saw that the structure is there, and `self` owns it.
            unsafe { &*self.general().$field }
        }

        #[allow(dead_code, reason = "not every structure is written to")]
        pub(super) fn $get_mut(&mut self) -> &mut $Type {
            // SAFETY: as above.
            unsafe { &mut *self.general().$field }
        }
    )*};
}

impl Info {
    /// Empty hints. The first call loads the library.
    pub(super) fn hints(provider: Option<&str>) -> Result<Self> {
        let library = crate::provider::library::of(provider)?;
        // SAFETY: a null argument asks for a new, empty structure.
        unsafe { Self::adopt(library, (library.fi_dupinfo)(ptr::null())) }
    }

    /// Takes over a structure that the library handed out with a connection request.
    ///
    /// # Safety
    ///
    /// `raw` must be null or an `fi_info` from the library that nothing else will free.
    pub(crate) unsafe fn adopt_sibling(&self, raw: *mut sys::fi_info) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::adopt(self.library, raw) }
    }

    unsafe fn adopt(library: &'static Library, raw: *mut sys::fi_info) -> Result<Self> {
        let missing = || Error::new(ErrorKind::Exhausted, "libfabric gave no whole fi_info");
        let raw = NonNull::new(raw).ok_or_else(missing)?;
        let info = Self { raw, library };
        let fields = info.general();
        let incomplete = fields.tx_attr.is_null()
            || fields.rx_attr.is_null()
            || fields.ep_attr.is_null()
            || fields.domain_attr.is_null()
            || fields.fabric_attr.is_null();
        if incomplete { Err(missing()) } else { Ok(info) }
    }

    pub(crate) fn duplicate(&self) -> Result<Self> {
        // SAFETY: the source is valid, and the copy is ours.
        unsafe { Self::adopt(self.library, (self.library.fi_dupinfo)(self.as_ptr())) }
    }

    /// Asks the library what matches these hints.
    pub(super) fn query(&self) -> Result<Vec<Self>> {
        let library = self.library;
        let mut next = ptr::null_mut();
        let _inside = DISCOVERY.read().unwrap_or_else(PoisonError::into_inner);
        // The first call loads the providers that are libraries of their own.
        let returned = sys::preserving_signal_handlers(|| {
            let (version, none) = (library.api_version(), ptr::null());
            // SAFETY: the hints are valid, and the version is no newer than our layouts.
            unsafe { (library.fi_getinfo)(version, none, none, 0, self.as_ptr(), &raw mut next) }
        });
        if returned == -(sys::FI_ENODATA as i32) {
            return Ok(Vec::new());
        }
        check("fi_getinfo", returned)?;
        let entries = iter::from_fn(|| {
            let entry = NonNull::new(next)?.as_ptr();
            // SAFETY: the list is ours, and an entry cut from it can be freed alone.
            unsafe {
                next = mem::replace(&mut (*entry).next, ptr::null_mut());
                Some(Self::adopt(library, entry))
            }
        });
        Ok(entries.flatten().collect())
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.library
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::fi_info {
        self.raw.as_ptr()
    }

    pub(crate) fn general(&self) -> &sys::fi_info {
        // SAFETY: `self` owns the structure.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn general_mut(&mut self) -> &mut sys::fi_info {
        // SAFETY: `self` owns the structure.
        unsafe { self.raw.as_mut() }
    }

    pub(super) fn pci_address(&self) -> Option<PciAddress> {
        // SAFETY: each pointer is null or to a structure that `self` owns, and the type names the field.
        let pci = unsafe {
            let bus = self.general().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == sys::FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        Some(PciAddress::new(
            pci.domain_id.into(),
            pci.bus_id,
            pci.device_id,
            pci.function_id,
        ))
    }

    attributes! {
        tx_attr, transmit, transmit_mut: sys::fi_tx_attr;
        rx_attr, receive, receive_mut: sys::fi_rx_attr;
        ep_attr, endpoint, endpoint_mut: sys::fi_ep_attr;
        fabric_attr, fabric, fabric_mut: sys::fi_fabric_attr;
    }

    /// The domain attributes, copied field by field: 1.17's structure is shorter than ours, so a
    /// reference to it would dangle.
    pub(super) fn domain(&self) -> DomainAttributes {
        let domain = self.general().domain_attr;
        // SAFETY: the structure is there, and 1.17 has these fields.
        unsafe {
            DomainAttributes {
                name: text((*domain).name),
                mr_mode: (*domain).mr_mode as u32,
                key_size: (*domain).mr_key_size,
                cq_data_size: (*domain).cq_data_size,
            }
        }
    }

    pub(super) fn ask_of_domain(
        &mut self,
        mr_mode: u32,
        progress: sys::fi_progress,
        immediate_size: usize,
    ) {
        let domain = self.general().domain_attr;
        // SAFETY: the structure is there, and 1.17 has these fields.
        unsafe {
            (*domain).threading = sys::FI_THREAD_DOMAIN;
            (*domain).mr_mode = mr_mode as i32;
            (*domain).data_progress = progress;
            (*domain).cq_data_size = immediate_size;
        }
    }

    /// psm2 reads only the endpoint's key, and cxi chooses its service by the domain's.
    pub(super) fn set_auth_key(&mut self, key: &[u8]) -> Result<()> {
        let (domain, endpoint) = (self.general().domain_attr, self.general().ep_attr);
        // SAFETY: both structures are there, 1.17 has these fields, and each key is null or from `malloc`.
        unsafe {
            replace_with_copy((&raw mut (*domain).auth_key).cast(), key)?;
            (*domain).auth_key_size = key.len();
            replace_with_copy((&raw mut (*endpoint).auth_key).cast(), key)?;
            (*endpoint).auth_key_size = key.len();
        }
        Ok(())
    }

    pub(super) fn provider_name(&self) -> String {
        // SAFETY: the field is null or a C string that `self` owns.
        unsafe { text(self.fabric().prov_name) }
    }

    pub(super) fn fabric_name(&self) -> String {
        // SAFETY: the field is null or a C string that `self` owns.
        unsafe { text(self.fabric().name) }
    }

    pub(super) fn set_provider_name(&mut self, name: &str) -> Result<()> {
        let field = ptr::from_mut(&mut self.fabric_mut().prov_name).cast();
        // SAFETY: the field is null or from `malloc`.
        unsafe { replace_with_copy(field, &[name.as_bytes(), &[0]].concat()) }
    }

    pub(crate) fn source(&self) -> Option<Address> {
        let fields = self.general();
        self.address(fields.addr_format, fields.src_addr, fields.src_addrlen)
    }

    /// The client of a connection request. verbs does not say in which format, so the listener must.
    pub(crate) fn client(&self, listener: &Self) -> Option<Address> {
        let (format, fields) = (listener.general().addr_format, self.general());
        self.address(format, fields.dest_addr, fields.dest_addrlen)
    }

    fn address(&self, format: u32, field: *const c_void, len: usize) -> Option<Address> {
        // SAFETY: both callers pass an address field of `self` with its length.
        let bytes = (!field.is_null()).then(|| unsafe { slice::from_raw_parts(field.cast(), len) });
        Address::from_native(format, bytes?).ok()
    }

    pub(crate) fn set_source(&mut self, address: &Address) -> Result<()> {
        let (format, bytes) = address.to_native();
        let info = self.general_mut();
        // SAFETY: the field is null or from `malloc`.
        unsafe { replace_with_copy(&raw mut info.src_addr, &bytes)? };
        (info.addr_format, info.src_addrlen) = (format, bytes.len());
        Ok(())
    }

    pub(crate) fn set_destination(&mut self, address: &Address) -> Result<()> {
        let (_, bytes) = address.to_native();
        let info = self.general_mut();
        // SAFETY: the field is null or from `malloc`.
        unsafe { replace_with_copy(&raw mut info.dest_addr, &bytes)? };
        info.dest_addrlen = bytes.len();
        Ok(())
    }
}

pub(super) struct DomainAttributes {
    pub(super) name: String,
    pub(super) mr_mode: u32,
    pub(super) key_size: usize,
    pub(super) cq_data_size: usize,
}

unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller passes null or a C string.
    let string = unsafe { CStr::from_ptr(string) };
    string.to_string_lossy().into_owned()
}

/// Frees what `field` points to and points it at a copy of `bytes`, which `fi_freeinfo` can free.
unsafe fn replace_with_copy(field: *mut *mut c_void, bytes: &[u8]) -> Result<()> {
    // SAFETY: the caller passes a field that is null or from `malloc`, and the copy fits.
    unsafe {
        let copy = libc::malloc(bytes.len());
        if copy.is_null() {
            return Err(Error::from_code("malloc", libc::ENOMEM));
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        libc::free(field.replace(copy));
    }
    Ok(())
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the structure came from the library and is ours to free.
        unsafe { (self.library.fi_freeinfo)(self.as_ptr()) }
    }
}
