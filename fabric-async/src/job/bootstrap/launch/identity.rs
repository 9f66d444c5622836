//! Tells one job from another, by what its user and its launchers call it.

use bytes::BufMut;

use crate::job::wire::{self, Reader};
use crate::{Error, ErrorKind, Result};

pub(super) const JOB_ID_VARIABLE: &str = "FABRIC_ASYNC_JOB_ID";

/// What is known of a rank's job. Each part is text for people to read, and empty if it is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct JobIdentity {
    /// From the user, and from the launcher that gave the rank its number. All ranks have the same.
    pub(super) name: String,
    /// From a launcher whose task took its number through a script.
    pub(super) step: String,
    /// From the batch system. A rank that was started over ssh lacks it.
    pub(super) allocation: String,
}

/// A [`JobIdentity`] as it travels. An unknown part is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct JobDigest {
    name: u64,
    step: u64,
    allocation: u64,
}

impl JobIdentity {
    /// What the user gave to the builder, or else in the environment.
    pub(crate) fn given(to_builder: Option<&str>) -> Result<Self> {
        let variable = std::env::var_os(JOB_ID_VARIABLE).unwrap_or_default();
        let variable = variable.to_string_lossy();
        let name = match to_builder.unwrap_or(&variable).trim() {
            "" if to_builder.is_some() => {
                return Err(Error::new(ErrorKind::InvalidInput, "the job id is empty"));
            }
            "" => String::new(),
            id => format!("id {id:?}"),
        };
        Ok(Self {
            name,
            ..Self::default()
        })
    }

    /// Adds what the launchers say to what the user gave. The user's id replaces the parts that are
    /// only inferred, so that one job can span several allocations.
    pub(super) fn with(self, launched: Self) -> Self {
        if self.name.is_empty() {
            return launched;
        }
        let name = format!("{} {}", self.name, launched.name).trim_end().into();
        Self { name, ..self }
    }

    pub(crate) fn digest(&self) -> JobDigest {
        let digest = |part: &str| match part {
            "" => 0,
            _ => wire::digest(part.as_bytes()).max(1),
        };
        JobDigest {
            name: digest(&self.name),
            step: digest(&self.step),
            allocation: digest(&self.allocation),
        }
    }
}

impl std::fmt::Display for JobIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut parts = vec![&*self.name, &self.step, &self.allocation];
        parts.retain(|part| !part.is_empty());
        match parts.is_empty() {
            true => f.write_str("a job with no id"),
            false => write!(f, "the job with {}", parts.join(" ")),
        }
    }
}

impl JobDigest {
    /// Whether the two are known to be different jobs.
    pub(crate) fn differs_from(self, other: Self) -> bool {
        let conflict = |ours, theirs| ours != theirs && ours != 0 && theirs != 0;
        self.name != other.name
            || conflict(self.step, other.step)
            || conflict(self.allocation, other.allocation)
    }

    pub(crate) fn put(self, message: &mut Vec<u8>) {
        for part in [self.name, self.step, self.allocation] {
            message.put_u64_le(part);
        }
    }

    pub(crate) fn take(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            name: reader.u64()?,
            step: reader.u64()?,
            allocation: reader.u64()?,
        })
    }
}
