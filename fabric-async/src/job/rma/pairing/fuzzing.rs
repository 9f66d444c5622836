//! The check of a pairing's notices.

use super::notice::Notice;
use crate::job::fuzzing::reprint;

pub(crate) fn notice(bytes: &[u8]) {
    reprint(bytes, Notice::decode, Notice::encode);
}
