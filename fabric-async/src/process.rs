//! Facts about the current process and hooks into it, for protocols that are built on this library.
//!
//! [`job`](crate::job) is one such protocol. Ordinary applications do not need this module.

use std::net::IpAddr;

use fabric_rt::internal::{LocalAddresses, Scope};
pub use fabric_rt::{before_exit, is_forked_child, postpone_wakes};

/// Returns the addresses at which another host may reach this one, each with the length of its subnet's
/// prefix.
///
/// The addresses that are most likely to work come first, and those of container bridges come last. The list
/// leaves out loopback addresses, IPv6 link-local addresses and interfaces that are down. This function
/// blocks briefly, and sends nothing.
///
/// ```
/// let addresses = fabric_async::process::local_addresses();
/// assert!(addresses.iter().all(|(ip, _prefix_len)| !ip.is_loopback()));
/// ```
pub fn local_addresses() -> Vec<(IpAddr, u8)> {
    let all = LocalAddresses::read();
    let usable = all.iter().filter(|own| own.scope <= Scope::Guests);
    usable.map(|own| (own.ip, own.prefix_len)).collect()
}
