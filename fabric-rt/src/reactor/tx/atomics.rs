//! Asks which atomics an endpoint has, and posts them.

use std::ffi::c_void;
use std::ptr;

use fabric_sys as sys;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ids::EndpointId;
use crate::mem::Span;
use crate::provider::Capabilities;
use crate::reactor::Core;
use crate::reactor::wire::{Answer, Wire, answer};

/// Which of libfabric's three atomic calls is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AtomicForm {
    /// `fi_atomic`.
    Plain,
    /// `fi_fetch_atomic`.
    Fetching,
    /// `fi_compare_atomic`.
    Comparing,
}

/// An atomic operation on one type of element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AtomicKind {
    /// The call.
    pub(crate) form: AtomicForm,
    /// An `fi_datatype`.
    pub(crate) datatype: sys::fi_datatype,
    /// An `fi_op`.
    pub(crate) op: sys::fi_op,
}

impl AtomicKind {
    /// The size of an element, if this is a pair that libfabric defines on an integer or a float.
    /// Providers index tables with both numbers.
    pub(crate) fn element_size(&self) -> Option<usize> {
        let defined = match self.form {
            AtomicForm::Plain => self.op <= sys::FI_ATOMIC_WRITE && self.op != sys::FI_ATOMIC_READ,
            AtomicForm::Fetching => self.op <= sys::FI_ATOMIC_WRITE,
            AtomicForm::Comparing => (sys::FI_CSWAP..=sys::FI_MSWAP).contains(&self.op),
        };
        let size = match self.datatype {
            sys::FI_INT8 | sys::FI_UINT8 => 1,
            sys::FI_INT16 | sys::FI_UINT16 => 2,
            sys::FI_INT32 | sys::FI_UINT32 | sys::FI_FLOAT => 4,
            sys::FI_INT64 | sys::FI_UINT64 | sys::FI_DOUBLE => 8,
            sys::FI_INT128 | sys::FI_UINT128 => 16,
            _ => return None,
        };
        defined.then_some(size)
    }
}

pub(crate) fn check_atomic(
    core: &Core,
    endpoint: EndpointId,
    kind: AtomicKind,
    count: usize,
) -> Result<()> {
    let most = atomic_limit(core, endpoint, kind)?;
    if count <= most {
        return Ok(());
    }
    let cause = format!("{count} elements exceed the provider's limit of {most}");
    Err(Error::new(ErrorKind::MessageTooLarge, cause))
}

/// The most elements that one such atomic can take.
pub(crate) fn atomic_limit(core: &Core, endpoint: EndpointId, kind: AtomicKind) -> Result<usize> {
    core.provider.require(Capabilities::ATOMIC)?;
    let endpoint = core.cm[endpoint].raw()?;
    let ask = match kind.form {
        AtomicForm::Plain => sys::fi_atomicvalid,
        AtomicForm::Fetching => sys::fi_fetch_atomicvalid,
        AtomicForm::Comparing => sys::fi_compare_atomicvalid,
    };
    let mut count = 0;
    // SAFETY: the lock; the endpoint has atomics, and the pair is one that libfabric defines.
    let mut is_valid = || unsafe { ask(endpoint, kind.datatype, kind.op, &raw mut count) == 0 };
    let is_mistaken = core.provider.quirks.mistakes_floats
        && matches!(kind.datatype, sys::FI_FLOAT | sys::FI_DOUBLE);
    if kind.element_size().is_some() && !is_mistaken && is_valid() && count > 0 {
        return Ok(count);
    }
    let cause = "the provider lacks this atomic for this type; `atomic_limit` tells which it has";
    Err(Error::new(ErrorKind::Unsupported, cause))
}

/// # Safety
///
/// As for [`Wire::transmit`]. `span` holds three arrays of `target.count` elements each.
pub(super) unsafe fn post(
    wire: Wire,
    kind: AtomicKind,
    span: Span,
    target: sys::fi_rma_ioc,
    flags: u64,
    context: *mut c_void,
) -> Result<Answer> {
    let third = span.len / 3;
    let [operands, compares, mut results] = [0, 1, 2].map(|position| sys::fi_ioc {
        addr: span.part(position * third, third).start.cast(),
        count: target.count,
    });
    let mut descriptor = span.descriptor;
    let desc = if descriptor.is_null() {
        ptr::null_mut()
    } else {
        &raw mut descriptor
    };
    let message = sys::fi_msg_atomic {
        msg_iov: &operands,
        desc,
        iov_count: 1,
        addr: wire.peer,
        rma_iov: &target,
        rma_iov_count: 1,
        datatype: kind.datatype,
        op: kind.op,
        context,
        data: 0,
    };
    let (endpoint, results) = (wire.endpoint, &raw mut results);
    // SAFETY: passed on from the caller; the structures outlive the call.
    let returned = unsafe {
        match kind.form {
            AtomicForm::Plain => sys::fi_atomicmsg(endpoint, &message, flags),
            AtomicForm::Fetching => {
                sys::fi_fetch_atomicmsg(endpoint, &message, results, desc, 1, flags)
            }
            AtomicForm::Comparing => sys::fi_compare_atomicmsg(
                endpoint, &message, &compares, desc, 1, results, desc, 1, flags,
            ),
        }
    };
    answer("fi_atomicmsg", returned)
}
