//! Tells when the process has run out of descriptors, which libfabric reports as almost anything.

use rustix::event::{EventfdFlags, eventfd};

use crate::base::error::{Error, ErrorKind, Result};

/// More than loading the library or opening any one object takes at a time.
const ENOUGH: usize = 8;

/// Fails if there are too few to rely on.
pub(crate) fn check() -> Result<()> {
    let taken = (0..ENOUGH).map(|_| eventfd(0, EventfdFlags::CLOEXEC));
    match taken.collect::<std::result::Result<Vec<_>, _>>() {
        Ok(_) => Ok(()),
        Err(_) => Err(Error::new(ErrorKind::Exhausted, HINT)),
    }
}

const HINT: &str = "the process is out of descriptors (ulimit -n)";

/// Puts a failure to open something down to a lack of descriptors, if there is one.
#[cold]
pub(crate) fn explain(error: Error) -> Error {
    let is_vague = matches!(
        error.kind(),
        ErrorKind::InvalidInput | ErrorKind::Exhausted | ErrorKind::Other
    );
    match is_vague && error.code().is_some() && check().is_err() {
        true => error.with_kind(ErrorKind::Exhausted).with_hint(HINT),
        false => error,
    }
}
