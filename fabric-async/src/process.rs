//! The process that the library runs in, for protocols that are built on it as [`job`](crate::job) is.

use std::net::IpAddr;

use fabric_rt::internal::{LocalAddresses, Scope};
#[doc(inline)]
pub use fabric_rt::internal::{before_exit, is_forked_child, postpone_wakes};

/// The addresses at which another host may reach this one, each with the length of its subnet's prefix.
///
/// The likeliest come first, and container bridges last. Loopback, IPv6 link-local addresses and interfaces
/// that are down are left out. It blocks briefly, and sends nothing.
pub fn local_addresses() -> Vec<(IpAddr, u8)> {
    let all = LocalAddresses::read();
    let usable = all.iter().filter(|own| own.scope <= Scope::Guests);
    usable.map(|own| (own.ip, own.prefix_len)).collect()
}
