//! Opens an endpoint and joins it to the other side's.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use fabric_sys::*;

use super::Wait;
use super::info::{Info, library};
use super::object::{Object, check, failure};
use super::queue::{Queue, open_cq};
use crate::case::{Case, EndpointKind, Role, name};
use crate::paths::Side;
use crate::size;

/// Room for any provider's address.
const MAX_ADDRESS: usize = 512;

/// An endpoint that can reach its peer. The fields are in the order in which they must close.
#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) ep: Object<fid_ep>,
    /// More connections to the same peer, on the same queue.
    pub(super) further: Vec<Object<fid_ep>>,
    pub(super) regions: Vec<Object<fid_mr>>,
    av: Option<Object<fid_av>>,
    pub(super) cq: Queue,
    pub(super) domain: Object<fid_domain>,
    _listener: Option<Object<fid_pep>>,
    eq: Option<Object<fid_eq>>,
    _fabric: Object<fid_fabric>,
    pub(super) info: Info,
    pub(super) peer: fi_addr_t,
    /// The provider, the library and the wait object, for the report.
    pub(super) description: String,
}

impl Endpoint {
    pub(super) fn open(case: &Case, side: &Side, wait: Wait) -> Result<Self> {
        let connected = case.endpoint == EndpointKind::Msg;
        let connects = connected && side.role == Role::Initiator;
        let server = connects.then(|| recv_address(side)).transpose()?;
        let mut info = Info::find(case, side.source, server.as_deref())?;
        let provider = info.provider();
        ensure!(
            case.size <= info.max_size(),
            "the largest message of {provider} is {}",
            size::format(info.max_size())
        );

        // SAFETY: the attributes come from `fi_getinfo`.
        let fabric = Object::open("fi_fabric", |out| unsafe {
            (library().fi_fabric)(info.get().fabric_attr, out, null_mut())
        })?;
        let eq = connected.then(|| open_eq(&fabric)).transpose()?;
        let mut listener = None;
        if let (Some(eq), Role::Target) = (&eq, side.role) {
            listener = Some(listen(&fabric, eq, &info, side)?);
            info = next_request(eq)?;
        }
        // SAFETY: rule 1, and `info` describes this fabric.
        let domain = Object::open("fi_domain", |out| unsafe {
            fi_domain(fabric.ptr(), info.ptr(), out, null_mut())
        })?;
        // The fd of net is always readable.
        let cq = open_cq(&domain, wait == Wait::Fd && provider != "net")?;
        let av = (!connected).then(|| open_av(&domain)).transpose()?;
        let ep = open_ep(&domain, &info)?;

        let (version, kind) = (library().version(), name(case.endpoint));
        let (major, minor) = (version >> 16, version & 0xffff);
        let wait = if cq.has_fd {
            "wait fd"
        } else {
            "no wait object"
        };
        let mut endpoint = Self {
            ep,
            further: Vec::new(),
            regions: Vec::new(),
            av,
            cq,
            domain,
            _listener: listener,
            eq,
            _fabric: fabric,
            info,
            peer: FI_ADDR_UNSPEC,
            description: format!("{provider} {kind}, libfabric {major}.{minor}, {wait}"),
        };
        endpoint.peer = endpoint.join(&endpoint.ep, side, server.as_deref())?;
        for _ in 1..case.setting.links {
            // The next request must not overtake the last connection's event.
            side.control.barrier()?;
            let ep = match (&endpoint.eq, side.role) {
                (Some(eq), Role::Target) => open_ep(&endpoint.domain, &next_request(eq)?)?,
                _ => open_ep(&endpoint.domain, &endpoint.info)?,
            };
            endpoint.join(&ep, side, server.as_deref())?;
            endpoint.further.push(ep);
        }
        Ok(endpoint)
    }

    /// Gives the peer's address, which a connection lacks.
    fn join(&self, ep: &Object<fid_ep>, side: &Side, server: Option<&[u8]>) -> Result<fi_addr_t> {
        let bind = |other, flags| {
            // SAFETY: rule 1, and the endpoint closes before what it is bound to.
            check("fi_ep_bind", unsafe { fi_bind(ep.fid(), other, flags) })
        };
        self.eq.iter().try_for_each(|eq| bind(eq.fid(), 0))?;
        self.av.iter().try_for_each(|av| bind(av.fid(), 0))?;
        bind(self.cq.object.fid(), FI_TRANSMIT | FI_RECV)?;
        // SAFETY: rule 1.
        check("fi_enable", unsafe { fi_enable(ep.fid()) })?;

        if let Some(eq) = &self.eq {
            match server {
                // SAFETY: rule 1, and the address is this provider's.
                Some(server) => check("fi_connect", unsafe {
                    fi_connect(ep.ptr(), server.as_ptr().cast(), null(), 0)
                }),
                // SAFETY: rule 1, and the endpoint was opened from a connection request.
                None => check("fi_accept", unsafe { fi_accept(ep.ptr(), null(), 0) }),
            }?;
            next_event(eq, FI_CONNECTED)?;
        }
        let mut peer = FI_ADDR_UNSPEC;
        if let Some(av) = &self.av {
            send_address(side, ep.ptr())?;
            let mut address = recv_address(side)?;
            // The call takes no length, so it must find a whole, terminated address in any case.
            address.resize(MAX_ADDRESS + 1, 0);
            let (address, peer) = (address.as_ptr().cast(), &mut peer);
            // SAFETY: rule 1, and there is one address and room for one result.
            let inserted = unsafe { fi_av_insert(av.ptr(), address, 1, peer, 0, null_mut()) };
            check("fi_av_insert", inserted)?;
            ensure!(inserted == 1, "the provider refused the peer's address");
        }
        Ok(peer)
    }
}

fn open_ep(domain: &Object<fid_domain>, info: &Info) -> Result<Object<fid_ep>> {
    // SAFETY: rule 1, and `info` describes this domain.
    Object::open("fi_endpoint", |out| unsafe {
        fi_endpoint(domain.ptr(), info.ptr(), out, null_mut())
    })
}

fn next_request(eq: &Object<fid_eq>) -> Result<Info> {
    // SAFETY: the `fi_info` of a connection request is the reader's to free.
    Ok(unsafe { Info::from_raw(next_event(eq, FI_CONNREQ)?) })
}

fn open_eq(fabric: &Object<fid_fabric>) -> Result<Object<fid_eq>> {
    let mut attr = fi_eq_attr {
        wait_obj: FI_WAIT_FD,
        ..Default::default()
    };
    // SAFETY: rule 1.
    Object::open("fi_eq_open", |out| unsafe {
        fi_eq_open(fabric.ptr(), &mut attr, out, null_mut())
    })
}

fn open_av(domain: &Object<fid_domain>) -> Result<Object<fid_av>> {
    let mut attr = fi_av_attr::default();
    // SAFETY: rule 1.
    Object::open("fi_av_open", |out| unsafe {
        fi_av_open(domain.ptr(), &mut attr, out, null_mut())
    })
}

fn listen(
    fabric: &Object<fid_fabric>,
    eq: &Object<fid_eq>,
    info: &Info,
    side: &Side,
) -> Result<Object<fid_pep>> {
    // SAFETY: rule 1, and `info` describes this fabric.
    let pep = Object::open("fi_passive_ep", |out| unsafe {
        fi_passive_ep(fabric.ptr(), info.ptr(), out, null_mut())
    })?;
    // SAFETY: rule 1, and the listener closes before the queue.
    unsafe {
        check("fi_pep_bind", fi_bind(pep.fid(), eq.fid(), 0))?;
        check("fi_listen", fi_listen(pep.ptr()))?;
    }
    send_address(side, pep.ptr().cast())?;
    Ok(pep)
}

/// Waits for the next event, which must be `expected`, and returns its `fi_info`, if it has one.
fn next_event(eq: &Object<fid_eq>, expected: u32) -> Result<*mut fi_info> {
    let (mut event, mut entry) = (0, fi_eq_cm_entry::default());
    loop {
        let (buffer, length) = ((&raw mut entry).cast(), size_of_val(&entry));
        // SAFETY: rule 1, and the buffer has the stated length.
        let status = unsafe { fi_eq_read(eq.ptr(), &mut event, buffer, length, 0) } as c_int;
        match (status, status.unsigned_abs()) {
            (0.., _) => break,
            (_, FI_EAGAIN) => thread::sleep(Duration::from_micros(200)),
            (_, FI_EAVAIL) => {
                let mut error = fi_eq_err_entry::default();
                // SAFETY: rule 1, and a zeroed entry offers no buffer for error data.
                unsafe { fi_eq_readerr(eq.ptr(), &mut error, 0) };
                return Err(failure("connecting", error.err));
            }
            _ => return Err(failure("fi_eq_read", status)),
        }
    }
    ensure!(event == expected, "unexpected connection event {event}");
    Ok(entry.info)
}

fn send_address(side: &Side, ep: *mut fid_ep) -> Result<()> {
    let (mut address, mut length) = ([0u8; MAX_ADDRESS], MAX_ADDRESS);
    // SAFETY: the callers pass an open endpoint, active or passive, and the buffer has that length.
    let status = unsafe { fi_getname(ep, address.as_mut_ptr().cast(), &mut length) };
    check("fi_getname", status)?;
    side.control.send(&&address[..length])
}

fn recv_address(side: &Side) -> Result<Vec<u8>> {
    let address: Vec<u8> = side.control.recv()?;
    ensure!(
        (1..=MAX_ADDRESS).contains(&address.len()),
        "the peer's address is malformed"
    );
    Ok(address)
}
