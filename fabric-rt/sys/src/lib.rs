//! Bindings to [libfabric](https://ofiwg.github.io/libfabric/), loaded at run time.
//!
//! Building needs neither the library nor its headers. The types are those of the 1.22 headers, and
//! one binary runs on 1.17 and on every later version. [`load`] opens the library and gives its
//! exported functions; the calls that the headers define inline are free functions here.
//!
//! The library's newest ABI may have longer structures than these types. So take every
//! [`fi_info`] and its attributes from [`Library::fi_dupinfo`], take their strings and addresses
//! from `malloc`, and touch a field only if [`Library::api_version`] has it.

#[allow(
    missing_debug_implementations,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod bindings;
mod calls;
mod environment;
mod library;
mod signals;

pub use bindings::*;
pub use calls::*;
pub use library::{LIBRARY_VARIABLE, Library, LoadError, load};
// For fabric-rt, and no part of the interface.
#[doc(hidden)]
pub use {environment::set_default_variable, library::loaded, signals::preserving_signal_handlers};

/// Stands for any peer in a receive.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
/// The source of a message whose sender is not in the address vector.
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
/// The key of a region that has none.
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

/// Packs a version as the `FI_VERSION` macro does.
pub const fn version(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}
