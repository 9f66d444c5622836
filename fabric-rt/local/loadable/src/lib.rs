//! The `local` provider for C programs. Name the directory of `liblocal_fi.so` in `FI_PROVIDER_PATH`.

/// The entry point that `fi_provider(3)` describes.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut std::ffi::c_void {
    fabric_local::provider()
}
