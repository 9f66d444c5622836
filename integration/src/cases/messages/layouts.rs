//! The workarounds that rely on libfabric's private structures turn themselves off when those differ.
//!
//! A verdict stands for a whole process, so each case has its own.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, ensure};
use fabric_async::raw::sys;
use fabric_async::{Access, Domain, ErrorKind};

use super::{KIB, assert_fails, deliver, numbered};
use crate::cases::streams::apart::{alone, cases_apart};
use crate::harness::{Child, End, Link, Outcome, Row, Suite, has_warned};

cases_apart! {
    rxm_or_shm, alone => [the_tested_versions_pass_every_check],
    rxm_or_shm, with(" Off ") => [traffic_works_with_the_workarounds_off],
    shm, with("of") => [a_misspelt_switch_is_refused],
    rxm, alone => [another_rxm_conn_turns_the_workarounds_off],
    |row| rxm(row) && row.suite == Suite::Software, alone => [another_rxm_tx_buf_turns_its_workaround_off],
    shm, alone => [another_smr_region_turns_its_workarounds_off],
}

const SWITCH: &str = "FABRIC_ASYNC_LAYOUT_WORKAROUNDS";
const WARNING: &str = "not using libfabric's";

fn rxm(row: &Row) -> bool {
    row.provider.ends_with("ofi_rxm")
}

fn shm(row: &Row) -> bool {
    row.provider == "shm"
}

fn rxm_or_shm(row: &Row) -> bool {
    rxm(row) || shm(row)
}

fn with(value: &'static str) -> impl AsyncFnOnce(Row, &str) -> Outcome {
    async move |row, case: &str| {
        let launcher = ["env", &format!("{SWITCH}={value}")];
        Child::launch(row, case, &launcher)?.finish().await
    }
}

/// Eager and rendezvous messages each way, an atomic, and a region that is dropped.
async fn exchange(a: &End, b: &End) -> Outcome {
    for len in [8, 4 * KIB, 40 * KIB].repeat(3) {
        for (from, to) in [(a, b), (b, a)] {
            deliver(from.peer.send(numbered(1, len)), to, &numbered(1, len)).await?;
        }
    }
    let region = b.register(vec![0_u8; 8], Access::READ_WRITE).await?;
    let word = a.peer.atomic::<u64>(region.remote());
    assert_eq!((word.fetch_add(5).await?, word.load().await?), (0, 5));
    Ok(())
}

fn has_reported_mismatch(structure: &str) -> bool {
    has_warned(&[&WARNING, &structure, &"differently"])
}

async fn the_tested_versions_pass_every_check(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    exchange(&a, &b).await?;
    ensure!(shm(&row) || !opens_in_libfabric(a.domain())?);
    a.shutdown().await?;
    b.shutdown().await?;
    ensure!(!has_warned(&[&WARNING]));
    Ok(())
}

async fn traffic_works_with_the_workarounds_off(row: Row) -> Outcome {
    let (a, b) = row.pair().await?;
    exchange(&a, &b).await?;
    ensure!(shm(&row) || opens_in_libfabric(a.domain())?);
    let structure = if shm(&row) {
        "smr_region"
    } else {
        "rxm_domain"
    };
    ensure!(has_warned(&[&WARNING, &structure, &SWITCH, &"may crash"]));
    Ok(())
}

async fn a_misspelt_switch_is_refused(row: Row) -> Outcome {
    let error = row.domain().err().context("it opened")?;
    ensure!(error.to_string().contains(SWITCH), "{error}");
    assert_fails(Err::<(), _>(error), ErrorKind::InvalidInput);
    Ok(())
}

type Open = unsafe extern "C" fn(
    *mut sys::fid_domain,
    *mut sys::fi_info,
    *mut *mut sys::fid_ep,
    *mut c_void,
) -> c_int;

static OPEN: OnceLock<Open> = OnceLock::new();

/// The operations of the core provider's domain, which rxm's points to and gives its own context.
fn core_operations(domain: &Domain) -> anyhow::Result<*mut sys::fi_ops_domain> {
    let memory = File::open("/proc/self/mem")?;
    let word = |address: usize| {
        let mut bytes = [0; 8];
        let read = memory.read_exact_at(&mut bytes, address as u64);
        read.ok().map(|()| usize::from_ne_bytes(bytes))
    };
    // SAFETY: it only takes the address.
    let own = unsafe { domain.with_raw(|raw| raw.domain.addr()) }?;
    let is_core = |&other: &usize| {
        other != own && word(other) == word(own) && word(other + 8) == word(own + 8)
    };
    let core = (0..128)
        .filter_map(|index| word(own + 8 * index))
        .find(is_core);
    let operations = core.and_then(|core| word(core + size_of::<sys::fid>()));
    Ok(operations.context("there is no core domain")? as _)
}

fn is_in_libfabric(function: *const c_void) -> bool {
    // SAFETY: `dladdr` accepts any address, and names the file where it finds one.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function, &raw mut info) != 0
            && (CStr::from_ptr(info.dli_fname).to_string_lossy()).contains("/libfabric.so")
    }
}

/// Whether rxm opens its connections with no hook of the library's in between.
fn opens_in_libfabric(domain: &Domain) -> anyhow::Result<bool> {
    // SAFETY: the table lasts as long as the domain.
    let open = unsafe { (*core_operations(domain)?).endpoint };
    Ok(is_in_libfabric(open.context("it opens nothing")? as _))
}

/// A pair whose first end opens its connections with `open`, which passes each call on to [`OPEN`].
async fn pair_through(row: Row, open: Open) -> anyhow::Result<(End, End)> {
    let (a, b) = (Link::on(row.domain()?), Link::on(row.domain()?));
    // SAFETY: the table is the library's own copy, and there is no endpoint yet to use it.
    let hook = unsafe { (*core_operations(&a.domain)?).endpoint.replace(open) };
    OPEN.get_or_init(|| hook.expect("it opens endpoints"));
    Ok(row.join(&a, &b).await?)
}

/// The library is shown each connection as it is laid out after libfabric 2.6.
async fn another_rxm_conn_turns_the_workarounds_off(row: Row) -> Outcome {
    static UNHOOKED: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn open(
        domain: *mut sys::fid_domain,
        info: *mut sys::fi_info,
        out: *mut *mut sys::fid_ep,
        conn: *mut c_void,
    ) -> c_int {
        // SAFETY: rxm's connection has these four words, and the core only stores its context.
        unsafe {
            let [_state, peer, _msg_ep, ep] = conn.cast::<[usize; 4]>().read();
            let (msg_eps, states) = ([0_usize; 8], [0_usize; 8]);
            let mut other = [
                peer,
                msg_eps.as_ptr().addr(),
                states.as_ptr().addr(),
                1,
                0,
                ep,
            ];
            let returned = OPEN.wait()(domain, info, out, other.as_mut_ptr().cast());
            if returned == 0 {
                (**out).fid.context = conn;
                let close = (*(**out).fid.ops)
                    .close
                    .map_or(ptr::null(), |close| close as _);
                UNHOOKED.fetch_add(is_in_libfabric(close).into(), Relaxed);
            }
            returned
        }
    }
    let (a, b) = pair_through(row, open).await?;
    exchange(&a, &b).await?;
    ensure!(has_reported_mismatch("rxm_conn") && UNHOOKED.load(Relaxed) > 0);
    a.shutdown().await?;
    Ok(b.shutdown().await?)
}

/// The library is shown each request in a page of its own, so that reading what is before it would fault.
async fn another_rxm_tx_buf_turns_its_workaround_off(row: Row) -> Outcome {
    const REQUESTS: [u8; 2] = [2, 4];
    static HOOKS: OnceLock<sys::fi_ops_msg> = OnceLock::new();
    unsafe fn moved(pkt: *const c_void, len: usize) -> *const c_void {
        // SAFETY: the packet has `len` bytes, of which the second is its type. The mapping is never unmapped.
        unsafe {
            if !REQUESTS.contains(&pkt.cast::<u8>().add(1).read()) {
                return pkt;
            }
            let (gap, flags) = (64 * KIB, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let copy =
                libc::mmap(ptr::null_mut(), 2 * gap, libc::PROT_NONE, flags, -1, 0).byte_add(gap);
            assert_eq!(
                libc::mprotect(copy, gap, libc::PROT_READ | libc::PROT_WRITE),
                0
            );
            libc::memcpy(copy, pkt, len)
        }
    }
    unsafe extern "C" fn send(
        ep: *mut sys::fid_ep,
        pkt: *const c_void,
        len: usize,
        desc: *mut c_void,
        peer: sys::fi_addr_t,
        context: *mut c_void,
    ) -> isize {
        // SAFETY: it passes on the same bytes.
        unsafe { HOOKS.wait().send.unwrap()(ep, moved(pkt, len), len, desc, peer, context) }
    }
    unsafe extern "C" fn inject(
        ep: *mut sys::fid_ep,
        pkt: *const c_void,
        len: usize,
        peer: sys::fi_addr_t,
    ) -> isize {
        // SAFETY: it passes on the same bytes.
        unsafe { HOOKS.wait().inject.unwrap()(ep, moved(pkt, len), len, peer) }
    }
    unsafe extern "C" fn open(
        domain: *mut sys::fid_domain,
        info: *mut sys::fi_info,
        out: *mut *mut sys::fid_ep,
        conn: *mut c_void,
    ) -> c_int {
        // SAFETY: the new endpoint's table is the library's own copy.
        unsafe {
            let returned = OPEN.wait()(domain, info, out, conn);
            if returned == 0 {
                let table = &mut *(**out).msg;
                HOOKS.get_or_init(|| *table);
                table.send = Some(send);
                table.inject = Some(inject);
            }
            returned
        }
    }
    let (a, b) = pair_through(row, open).await?;
    exchange(&a, &b).await?;
    for loss in ["a large send", "an atomic"] {
        ensure!(has_warned(&[&WARNING, &"rxm_tx_buf", &loss]));
    }
    ensure!(!has_reported_mismatch("rxm_conn"));
    Ok(())
}

/// It changes only bytes of the header that the provider does not read.
async fn another_smr_region_turns_its_workarounds_off(row: Row) -> Outcome {
    let link = Link::on(row.domain()?);
    let (a, b) = (link.endpoint().await?, link.endpoint().await?);
    let name = b.address().to_string().replace("fi_shm://", "/dev/shm/");
    let file = File::options().write(true).open(name)?;
    // Another version, and a second word that could be the region's size.
    file.write_all_at(&[0xff], 0)?;
    file.write_all_at(&file.metadata()?.len().to_ne_bytes(), 120)?;

    let (a, b) = (
        End::of_endpoint(&a, b.address())?,
        End::of_endpoint(&b, a.address())?,
    );
    exchange(&a, &b).await?;
    ensure!(has_warned(&[
        &WARNING,
        &"smr_region",
        &"closing an shm endpoint"
    ]));
    let has_spinlock = sys::load()?.version() < sys::version(1, 18);
    assert_eq!(
        has_warned(&[&WARNING, &"smr_region", &"frozen"]),
        has_spinlock
    );
    Ok(())
}
