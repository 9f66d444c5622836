//! The far end of a link, for a peer on another host.
//!
//! Two relays that pass each other their records, in order, join two endpoints as one link would. Only reads,
//! writes and atomics pass. On its way a record is its label and its length, each a little-endian `u32`, and
//! then its body. The endpoint trusts a relayed record no more than any other.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::error::{Error, Result};
use crate::link::{Channel, MAX_BODY, Side};
use crate::name::Name;
use crate::record::{self, Label};
use crate::shared::Mapping;
use crate::socket::{self, Hello};
use crate::span::Span;
use crate::wake::{self, DOORBELL_LEN, Doorbell};

const PREFIX: usize = 8;

/// Stands in for an endpoint on another host.
pub struct Relay {
    channel: Channel,
    name: Name,
}

// SAFETY: it owns its mappings, and shares nothing within the process.
unsafe impl Send for Relay {}

impl Relay {
    /// Connects to the endpoint at `address`.
    ///
    /// # Errors
    ///
    /// Fails if there is none, or descriptors or memory have run out.
    pub fn connect(address: &str) -> io::Result<Self> {
        let socket =
            socket::connect(&Name::from_address(address.as_bytes()).ok_or(Error::INVALID)?)?;
        let (memory, file) = Mapping::create(Channel::MEMORY_LEN)?;
        // A relay never polls its doorbell, so each wake-up must go through the socket.
        let (page, doorbell) = Mapping::create(DOORBELL_LEN)?;
        Doorbell(page).sleep();
        let (key, name) = (getrandom::u64().map_err(Error::from)?, Name::random()?);
        let hello = Hello { bit: 0, key, name };
        hello.send(&socket, [file.as_fd(), doorbell.as_fd()])?;
        Ok(Self {
            channel: Channel::new(socket, memory, key, Side::Connecting),
            name: hello.name,
        })
    }

    /// The address under which the endpoint reaches its peer.
    pub fn address(&self) -> String {
        let address = self.name.to_address();
        String::from_utf8_lossy(&address[..address.len() - 1]).into_owned()
    }

    /// A descriptor that becomes readable when the relay has news.
    ///
    /// # Errors
    ///
    /// Fails if descriptors have run out.
    pub fn wait_fd(&self) -> io::Result<OwnedFd> {
        self.channel.socket.try_clone()
    }

    /// Has the descriptor fire for the endpoint's next record, or for room, where the caller wants those. It
    /// must then try once more.
    ///
    /// # Errors
    ///
    /// Fails once the endpoint has closed the link.
    pub fn arm(&mut self, wants_records: bool, wants_room: bool) -> io::Result<()> {
        Error::RESET.unless(self.channel.hear())?;
        let news = u64::from(wants_records) * wake::RECORD + u64::from(wants_room) * wake::ROOM;
        self.channel.set_interest(news);
        Ok(())
    }

    /// Adds the endpoint's records to `out`, until there are no more or it has `enough` bytes.
    ///
    /// # Errors
    ///
    /// Fails if the ring is corrupt.
    pub fn read(&mut self, out: &mut Vec<u8>, enough: usize) -> io::Result<()> {
        while out.len() < enough
            && let Some((label, slot)) = self.channel.peek()?
        {
            out.reserve(PREFIX + slot.len);
            out.extend(
                [label.encode(), slot.len as u32]
                    .map(u32::to_le_bytes)
                    .as_flattened(),
            );
            (self.channel.memory.span(slot.body, slot.len)).append_to(out);
            self.channel.advance(slot);
        }
        self.channel.notify();
        Ok(())
    }

    /// Gives the endpoint the whole records at the start of `bytes` that fit, and says how many bytes those took.
    ///
    /// # Errors
    ///
    /// Fails if a record is too long, or is a message.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut rest = bytes;
        while let Some((label, body)) = first_record(rest)? {
            let fill = |room: Span<'_>| _ = room.copy_from(Span::of_source(body));
            if !self.channel.write(label, [], body.len(), fill) {
                break;
            }
            rest = &rest[PREFIX + body.len()..];
        }
        self.channel.notify();
        Ok(bytes.len() - rest.len())
    }
}

fn first_record(bytes: &[u8]) -> Result<Option<(Label, &[u8])>> {
    let Some((prefix, rest)) = bytes.split_first_chunk::<PREFIX>() else {
        return Ok(None);
    };
    let prefix = u64::from_le_bytes(*prefix);
    let (label, len) = (Label::decode(prefix as u32), (prefix >> 32) as usize);
    Error::CORRUPT
        .unless((record::WRITE..=record::REPLY).contains(&label.kind) && len <= MAX_BODY)?;
    Ok(rest.get(..len).map(|body| (label, body)))
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Relay").field(&self.address()).finish()
    }
}
