//! What each end of a stream asks of the other.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{Buf, BufMut};

use super::broke_protocol;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    /// Frames for this end must carry it. It is random, so that nobody else can send them.
    pub(crate) token: u64,
    /// The bytes that this end will keep for its reader. The smaller of the two ends' holds for both.
    pub(crate) window: u32,
    /// The largest frame that this end takes, with its header. The smaller holds for both.
    pub(crate) frame_size: u32,
    /// The silence after which this end gives up.
    pub(crate) keep_alive: Duration,
    /// The latest version of the frames that this end knows. The lower holds for both.
    pub(crate) version: u8,
}

impl Terms {
    pub(crate) const VERSION: u8 = 3;
    pub(crate) const WINDOWS: RangeInclusive<u32> = 1 << 12..=1 << 30;
    pub(crate) const LEAST_FRAME_SIZE: usize = 256;
    /// With a shorter one, a peer could keep us busy with nothing but heartbeats.
    pub(crate) const KEEP_ALIVES: RangeInclusive<Duration> =
        Duration::from_millis(100)..=Duration::from_secs(24 * 3600);

    pub(crate) fn new(window: u32, frame_size: usize, keep_alive: Duration) -> Result<Self> {
        let no_token = |error| Error::new(ErrorKind::Other, format!("no random token: {error}"));
        Ok(Self {
            token: getrandom::u64().map_err(no_token)?,
            window,
            frame_size: frame_size.try_into().unwrap_or(u32::MAX),
            keep_alive,
            version: Self::VERSION,
        })
    }

    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.put_u64_le(self.token);
        bytes.put_u32_le(self.window);
        bytes.put_u32_le(self.frame_size);
        bytes.put_u32_le(self.keep_alive.as_millis().try_into().unwrap_or(u32::MAX));
        bytes.put_u8(self.version);
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Self> {
        if bytes.len() < 20 {
            return Err(broke_protocol("its terms are cut short"));
        }
        let terms = Self {
            token: bytes.get_u64_le(),
            window: bytes.get_u32_le(),
            frame_size: bytes.get_u32_le(),
            keep_alive: Duration::from_millis(bytes.get_u32_le().into()),
            // Terms of version 1 end their message, and stop short of this byte.
            version: bytes.try_get_u8().unwrap_or(1),
        };
        let is_sane = Self::WINDOWS.contains(&terms.window)
            && terms.frame_size as usize >= Self::LEAST_FRAME_SIZE
            && Self::KEEP_ALIVES.contains(&terms.keep_alive);
        match is_sane {
            true => Ok(terms),
            false => Err(broke_protocol(
                "its window, frame size or keep-alive is out of range",
            )),
        }
    }
}
