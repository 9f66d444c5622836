//! The three choices that make an epoch's protocol, and what each needs of a provider.

use std::fmt;
use std::str::FromStr;

use crate::{Capabilities, Error, ErrorKind, Ordering, Provider, Result};

/// How a target says that its window is exposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ready {
    /// `am`: a plain message into receives that are always posted.
    Am,
    /// `tag`: a tagged message.
    Tag,
    /// `atomic`: a remote add, which the origin polls for.
    Atomic,
}

/// How an origin says that it has made all of an epoch's puts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Close {
    /// `am`: a plain message into receives that are always posted.
    Am,
    /// `tag`: a tagged message.
    Tag,
    /// `cq_data`: immediate data on a write of nothing. It needs [`Landing::Order`].
    CqData,
}

/// How a target learns that the puts have landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Landing {
    /// `delivery`: the origin closes only once each put is reported as delivered.
    Delivery,
    /// `fence`: the provider holds the close back until they are.
    Fence,
    /// `cq_data`: each put carries immediate data, and the close their number.
    CqData,
    /// `counter`: the target's endpoint counts remote writes, and the close carries their number.
    Counter,
    /// `order`: the network keeps writes in order, and the close is one. It needs [`Close::CqData`].
    ///
    /// The target counts nothing, so it cannot tell if a link that broke and was made anew has lost a put.
    Order,
}

/// A valid combination of the three choices. It prints as `ready/close/landing`, such as
/// `tag/tag/cq_data`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Protocol {
    ready: Ready,
    ending: Ending,
    landing: Landing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ending {
    By(Close),
    /// This many puts.
    After(usize),
}

/// Gives a choice its names. A variant's position is its code on the wire.
macro_rules! choices {
    ($($Choice:ident, $what:literal: $($Variant:ident = $name:literal),+;)+) => {$(
        impl $Choice {
            const ALL: &[Self] = &[$(Self::$Variant),+];
        }

        impl fmt::Display for $Choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$Variant => $name),+
                })
            }
        }

        impl FromStr for $Choice {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $($name => Ok(Self::$Variant),)+
                    _ => {
                        let names = [$($name),+].join(", ");
                        Err(invalid(format!("{text:?} is no way to {}; there are {names}", $what)))
                    }
                }
            }
        }
    )+};
}

choices! {
    Ready, "say ready": Am = "am", Tag = "tag", Atomic = "atomic";
    Close, "close": Am = "am", Tag = "tag", CqData = "cq_data";
    Landing, "learn of landing":
        Delivery = "delivery", Fence = "fence", CqData = "cq_data", Counter = "counter", Order = "order";
}

impl Protocol {
    /// Combines the three choices.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if only one of [`Close::CqData`] and
    /// [`Landing::Order`] is chosen.
    pub fn new(ready: Ready, close: Close, landing: Landing) -> Result<Self> {
        match (close == Close::CqData, landing == Landing::Order) {
            (true, false) => Err(invalid(format!(
                "a cq_data close is a write with no room for a count, and needs order, not {landing}"
            ))),
            (false, true) => Err(invalid(format!(
                "order holds only among writes, so it needs a cq_data close, not {close}"
            ))),
            _ => Ok(Self {
                ready,
                ending: Ending::By(close),
                landing,
            }),
        }
    }

    /// A protocol with no close, in which each origin makes exactly `puts` puts in every epoch.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `puts` is zero, or `landing` is neither
    /// [`CqData`](Landing::CqData) nor [`Counter`](Landing::Counter).
    pub fn without_close(ready: Ready, landing: Landing, puts: usize) -> Result<Self> {
        if !landing.is_counted() {
            return Err(invalid(format!(
                "with no close the target must count the puts, by cq_data or counter, not {landing}"
            )));
        }
        if puts == 0 {
            return Err(invalid(
                "with no close, an epoch needs at least one put".into(),
            ));
        }
        Ok(Self {
            ready,
            ending: Ending::After(puts),
            landing,
        })
    }

    /// The 27 protocols that have a close.
    pub fn all() -> impl Iterator<Item = Self> {
        let with_close = |ready, close| {
            (Landing::ALL.iter()).filter_map(move |&landing| Self::new(ready, close, landing).ok())
        };
        let with_ready =
            move |&ready| (Close::ALL.iter()).flat_map(move |&close| with_close(ready, close));
        Ready::ALL.iter().flat_map(with_ready)
    }

    /// The protocol that a window on `provider` has by default. Its target gets the window back only
    /// with proof that every put has landed.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider supports none.
    pub fn best(provider: &Provider) -> Result<Self> {
        // Tags need no endpoint of their own.
        let (ready, close) = match provider.capabilities().contains(Capabilities::TAGGED) {
            true => (Ready::Tag, Close::Tag),
            false => (Ready::Am, Close::Am),
        };
        let on = |landing| {
            let protocol = Self::new(ready, close, landing)?;
            protocol.check(provider).map(|()| protocol)
        };
        on(Landing::CqData).or_else(|_| on(Landing::Delivery))
    }

    /// Says whether a domain with this `provider` supports the protocol.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported), with what is missing and who has it.
    pub fn check(&self, provider: &Provider) -> Result<()> {
        let has = |capability| provider.capabilities().contains(capability);
        let (ready, landing) = (self.ready, self.landing);
        let lack = if !has(Capabilities::RMA) {
            "RMA, which tcp, shm and verbs have"
        } else if (ready == Ready::Tag || self.close() == Some(Close::Tag))
            && !has(Capabilities::TAGGED)
        {
            "tags, which tcp;ofi_rxm, verbs;ofi_rxm and shm have"
        } else if ready == Ready::Atomic && !has(Capabilities::ATOMIC) {
            "atomics, which tcp;ofi_rxm, verbs;ofi_rxm and shm have"
        } else if landing == Landing::Fence && !has(Capabilities::FENCE) {
            "fences, which sockets has"
        } else if landing == Landing::Counter && !has(Capabilities::RMA_EVENT) {
            "remote counters, which shm and sockets have"
        } else if matches!(landing, Landing::CqData | Landing::Order)
            && provider.immediate_size() < size_of::<u32>()
        {
            "four bytes of immediate data, which tcp, shm and verbs have"
        } else if landing == Landing::Order
            && !provider.ordering().contains(Ordering::WRITE_AFTER_WRITE)
        {
            "ordered writes, which shm has, and rxm on a domain without atomics"
        } else {
            return Ok(());
        };
        let cause = format!(
            "{self} does not work on this {} domain: it needs {lack}",
            provider.name()
        );
        Err(Error::new(ErrorKind::Unsupported, cause))
    }

    /// How the target says that it is ready.
    pub fn ready(&self) -> Ready {
        self.ready
    }

    /// How the origin closes, if it does.
    #[inline]
    pub fn close(&self) -> Option<Close> {
        match self.ending {
            Ending::By(close) => Some(close),
            Ending::After(_) => None,
        }
    }

    /// How the target learns that the puts have landed.
    #[inline]
    pub fn landing(&self) -> Landing {
        self.landing
    }

    /// The number of puts that each origin makes in an epoch, if there is no close.
    #[inline]
    pub fn fixed_puts(&self) -> Option<usize> {
        match self.ending {
            Ending::By(_) => None,
            Ending::After(puts) => Some(puts),
        }
    }

    pub(super) fn has_plain_messages(&self) -> bool {
        self.ready == Ready::Am || self.close() == Some(Close::Am)
    }

    pub(super) fn encode(&self) -> [u64; 4] {
        let close = self.close().map_or(0, |close| close as u64);
        let puts = self.fixed_puts().unwrap_or(0) as u64;
        [self.ready as u64, close, self.landing as u64, puts]
    }

    pub(super) fn decode([ready, close, landing, puts]: [u64; 4]) -> Option<Self> {
        fn at<T: Copy>(all: &[T], code: u64) -> Option<T> {
            all.get(usize::try_from(code).ok()?).copied()
        }
        let (ready, landing) = (at(Ready::ALL, ready)?, at(Landing::ALL, landing)?);
        match puts {
            0 => Self::new(ready, at(Close::ALL, close)?, landing).ok(),
            _ => Self::without_close(ready, landing, puts.try_into().ok()?).ok(),
        }
    }
}

impl Landing {
    fn is_counted(self) -> bool {
        matches!(self, Self::CqData | Self::Counter)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let close = self
            .close()
            .map_or("none".to_owned(), |close| close.to_string());
        f.pad(&format!("{}/{close}/{}", self.ready, self.landing))
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn there_are_27_and_each_survives_the_wire() {
        assert_eq!(Protocol::all().collect::<HashSet<_>>().len(), 27);
        let fixed = Protocol::without_close(Ready::Atomic, Landing::Counter, 5).unwrap();
        assert_eq!(fixed.encode(), [2, 0, 3, 5]);
        for protocol in Protocol::all().chain([fixed]) {
            assert_eq!(Protocol::decode(protocol.encode()), Some(protocol));
        }
        for bad in [
            [3, 0, 0, 0],
            [0, 3, 0, 0],
            [0, 0, 5, 0],
            [0, 2, 0, 0],
            [0, 0, 0, 1],
        ] {
            assert_eq!(Protocol::decode(bad), None);
        }
    }

    #[test]
    fn invalid_choices_say_why() {
        for (refused, reason) in [
            (
                Protocol::new(Ready::Am, Close::CqData, Landing::Fence),
                "needs order, not fence",
            ),
            (
                Protocol::new(Ready::Am, Close::Tag, Landing::Order),
                "needs a cq_data close, not tag",
            ),
            (
                Protocol::without_close(Ready::Am, Landing::Order, 1),
                "must count the puts",
            ),
            (
                Protocol::without_close(Ready::Am, Landing::CqData, 0),
                "at least one put",
            ),
        ] {
            let error = refused.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn names_are_read_in_any_spelling() {
        assert_eq!(" CQ-data ".parse::<Close>().unwrap(), Close::CqData);
        let error = "fence".parse::<Ready>().unwrap_err().to_string();
        assert!(error.ends_with("there are am, tag, atomic"), "{error}");
    }
}
