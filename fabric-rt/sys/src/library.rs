//! Opens the shared library and binds its exported functions.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::{
    FI_MAJOR_VERSION, FI_MINOR_VERSION, fi_fabric_attr, fi_info, fid, fid_fabric,
    preserving_signal_handlers, version,
};

/// The environment variable that names a file to load in place of `libfabric.so.1`.
pub const LIBRARY_VARIABLE: &str = "FABRIC_ASYNC_LIBFABRIC";

const OLDEST_VERSION: u32 = version(1, 17);

static LIBRARY: OnceLock<Result<Library, LoadError>> = OnceLock::new();

/// Loads libfabric on the first call. It is never unloaded, and a failure is final too.
///
/// # Errors
///
/// Fails if the library is missing, is not libfabric, or is older than 1.17.
pub fn load() -> Result<&'static Library, &'static LoadError> {
    LIBRARY.get_or_init(Library::open).as_ref()
}

/// The library, if [`load`] has been called and has succeeded.
pub fn loaded() -> Option<&'static Library> {
    LIBRARY.get()?.as_ref().ok()
}

/// The functions that libfabric exports. Each is described by the manual page of its name.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Library {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    pub fi_freeinfo: unsafe extern "C" fn(info: *mut fi_info),
    pub fi_dupinfo: unsafe extern "C" fn(info: *const fi_info) -> *mut fi_info,
    pub fi_fabric: unsafe extern "C" fn(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int,
    pub fi_strerror: unsafe extern "C" fn(code: c_int) -> *const c_char,
    /// A library that stands in for libfabric may lack it.
    #[allow(clippy::type_complexity)]
    pub fi_open: Option<
        unsafe extern "C" fn(
            version: u32,
            name: *const c_char,
            attr: *mut c_void,
            attr_len: usize,
            flags: u64,
            fid: *mut *mut fid,
            context: *mut c_void,
        ) -> c_int,
    >,
}

/// Why libfabric could not be loaded.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot load libfabric: {reason}. Install version 1.17 or later (`apt install libfabric1`, \
     `dnf install libfabric`, or conda-forge's `libfabric`), or set {LIBRARY_VARIABLE} to its file"
)]
pub struct LoadError {
    reason: String,
}

impl Library {
    /// Functions of this program that stand in for libfabric's.
    ///
    /// # Safety
    ///
    /// Each must behave as its manual page describes.
    #[doc(hidden)]
    pub const unsafe fn built_in(
        fi_version: unsafe extern "C" fn() -> u32,
        fi_getinfo: unsafe extern "C" fn(
            u32,
            *const c_char,
            *const c_char,
            u64,
            *const fi_info,
            *mut *mut fi_info,
        ) -> c_int,
        fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
        fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
        fi_fabric: unsafe extern "C" fn(
            *mut fi_fabric_attr,
            *mut *mut fid_fabric,
            *mut c_void,
        ) -> c_int,
        fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    ) -> Self {
        Self {
            fi_version,
            fi_getinfo,
            fi_freeinfo,
            fi_dupinfo,
            fi_fabric,
            fi_strerror,
            fi_open: None,
        }
    }

    /// The version of the loaded library, packed by [`version`].
    pub fn version(&self) -> u32 {
        // SAFETY: the function takes nothing and returns a constant.
        unsafe { (self.fi_version)() }
    }

    /// The version to pass to `fi_getinfo`: the lower of the library's and the bindings'.
    pub fn api_version(&self) -> u32 {
        self.version()
            .min(version(FI_MAJOR_VERSION, FI_MINOR_VERSION))
    }

    /// The file that the dynamic loader found it in.
    pub fn path(&self) -> Option<PathBuf> {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `dladdr` accepts any address, and all zeros is a valid `Dl_info`. The name is a C
        // string that lasts as long as the library.
        let name = unsafe {
            libc::dladdr(self.fi_version as *const c_void, info.as_mut_ptr());
            let name = info.assume_init().dli_fname;
            (!name.is_null()).then(|| CStr::from_ptr(name))?
        };
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }

    fn open() -> Result<Self, LoadError> {
        let file = std::env::var_os(LIBRARY_VARIABLE)
            .filter(|file| !file.is_empty())
            .unwrap_or_else(|| "libfabric.so.1".into());
        let library =
            preserving_signal_handlers(|| Self::bind(file)).map_err(|error| LoadError {
                reason: error.to_string(),
            })?;
        match library.version() {
            OLDEST_VERSION.. => {
                // tcp's reliable endpoints read nothing behind 64 tagged messages that have no receive,
                // which deadlocks the ranks of a job. It reads this once, at the first `fi_getinfo`.
                if library.version() >= version(1, 18) {
                    crate::set_default_variable(c"FI_TCP_MAX_SAVED=4096");
                    // A larger one waits at its sender. Otherwise those could be of any size.
                    crate::set_default_variable(c"FI_TCP_MAX_SAVED_SIZE=66000");
                }
                Ok(library)
            }
            old => Err(LoadError {
                reason: format!("version {}.{} is too old", old >> 16, old & 0xffff),
            }),
        }
    }

    fn bind(file: OsString) -> Result<Self, libloading::Error> {
        // SAFETY: the file is libfabric, as trusted as a linked library would be, and the field
        // types are the prototypes in its headers. Leaking the handle keeps the functions mapped.
        unsafe {
            let handle = std::mem::ManuallyDrop::new(libloading::Library::new(file)?);
            Ok(Self {
                fi_version: *handle.get(b"fi_version")?,
                fi_getinfo: *handle.get(b"fi_getinfo")?,
                fi_freeinfo: *handle.get(b"fi_freeinfo")?,
                fi_dupinfo: *handle.get(b"fi_dupinfo")?,
                fi_fabric: *handle.get(b"fi_fabric")?,
                fi_strerror: *handle.get(b"fi_strerror")?,
                fi_open: handle.get(b"fi_open").ok().map(|symbol| *symbol),
            })
        }
    }
}
