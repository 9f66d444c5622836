//! The three choices that make an epoch's protocol, and what each needs of a provider.

use std::fmt;
use std::str::FromStr;

use crate::{Capabilities, Error, ErrorKind, Ordering, Provider, Result};

/// The way in which a target tells its origins that it has posted its window. This is the first choice in a
/// [`Protocol`].
///
/// Each variant is printed and parsed as the name with which its description begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ready {
    /// `am`: the target sends an untagged message, for which the origin always has receives posted.
    Am,
    /// `tag`: the target sends a tagged message.
    Tag,
    /// `atomic`: the target atomically adds to a word in the origin's memory, which the origin polls.
    Atomic,
}

/// The way in which an origin tells the target that it has made all the puts of an epoch. This signal is
/// called the *close*, and is the second choice in a [`Protocol`].
///
/// Each variant is printed and parsed as the name with which its description begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Close {
    /// `am`: the origin sends an untagged message, for which the target always has receives posted.
    Am,
    /// `tag`: the origin sends a tagged message.
    Tag,
    /// `cq_data`: the origin makes an empty write that carries immediate data. This needs [`Landing::Order`].
    CqData,
}

/// The way in which a target learns that the puts have arrived in its memory. This is the third choice in a
/// [`Protocol`].
///
/// Each variant is printed and parsed as the name with which its description begins.
///
/// ```
/// use fabric_async::job::Landing;
///
/// let landing: Landing = "cq_data".parse()?;
/// assert_eq!(landing, Landing::CqData);
/// assert_eq!(Landing::Fence.to_string(), "fence");
/// # Ok::<(), fabric_async::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Landing {
    /// `delivery`: the origin sends its close only after the provider has reported every put as delivered.
    #[doc(alias = "FI_DELIVERY_COMPLETE")]
    Delivery,
    /// `fence`: the origin fences its close, so the provider holds the close back until the puts have been
    /// delivered.
    #[doc(alias = "FI_FENCE")]
    Fence,
    /// `cq_data`: each put carries immediate data, which the target counts. The close tells the target how
    /// many puts to expect.
    #[doc(alias = "FI_REMOTE_CQ_DATA")]
    CqData,
    /// `counter`: a counter on the target's endpoint counts remote writes. The close tells the target how
    /// many puts to expect.
    #[doc(alias = "FI_RMA_EVENT")]
    Counter,
    /// `order`: the close is itself a write, and the network delivers writes in order. This needs
    /// [`Close::CqData`].
    ///
    /// The target does not count the puts. If a link breaks and is connected again, the target cannot tell
    /// whether a put was lost.
    #[doc(alias = "FI_ORDER_WAW")]
    Order,
}

/// The signals with which a [`Window`](crate::job::Window) and its origins synchronise their epochs.
///
/// A protocol is a valid combination of three choices: [`Ready`], [`Close`] and [`Landing`]. A window chooses
/// a suitable protocol by default, so you need this type only to tune or compare them. Pass your choice to
/// [`WindowBuilder::protocol`](crate::job::WindowBuilder::protocol).
///
/// A protocol is printed as `ready/close/landing`, such as `tag/tag/cq_data`.
///
/// ```
/// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
/// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
/// use fabric_async::job::{Close, Landing, Origin, Protocol, Ready, Window};
///
/// let protocol = Protocol::new(Ready::Tag, Close::Tag, Landing::Delivery)?;
/// let own = group.rank();
/// let window = Window::<u8>::builder(&group, 0, 64).origins([own]).protocol(protocol);
/// let origin = Origin::<u8>::builder(&group, 0, own);
/// let (_window, origin) = tokio::try_join!(window.open(), origin.open())?;
/// assert_eq!(origin.protocol(), protocol);
/// # Ok(()) }
/// ```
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
    /// Combines the three choices into a protocol.
    ///
    /// ```
    /// use fabric_async::job::{Close, Landing, Protocol, Ready};
    ///
    /// let protocol = Protocol::new(Ready::Atomic, Close::CqData, Landing::Order)?;
    /// assert_eq!(protocol.to_string(), "atomic/cq_data/order");
    /// assert!(Protocol::new(Ready::Atomic, Close::Tag, Landing::Order).is_err());
    /// # Ok::<(), fabric_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if you choose only one of [`Close::CqData`] and
    /// [`Landing::Order`], because each needs the other.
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

    /// Returns a protocol in which each origin makes exactly `puts` puts in every epoch.
    ///
    /// The target knows how many puts to expect, so the origins send no close. That saves each origin one
    /// message in every epoch.
    ///
    /// ```
    /// use fabric_async::job::{Landing, Protocol, Ready};
    ///
    /// let protocol = Protocol::without_close(Ready::Tag, Landing::CqData, 2)?;
    /// assert_eq!((protocol.close(), protocol.fixed_puts()), (None, Some(2)));
    /// assert_eq!(protocol.to_string(), "tag/none/cq_data");
    /// # Ok::<(), fabric_async::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns [`InvalidInput`](ErrorKind::InvalidInput) if `puts` is zero, or if `landing` is neither
    /// [`Landing::CqData`] nor [`Landing::Counter`].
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

    /// Returns all 27 protocols that have a close. Use [`check`](Self::check) to find those that a provider
    /// supports.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> fabric_async::Result<()> {
    /// # let group = fabric_async::job::Group::builder().provider("local").join().await?;
    /// use fabric_async::job::Protocol;
    ///
    /// let provider = group.domain().provider();
    /// let supported = Vec::from_iter(Protocol::all().filter(|one| one.check(provider).is_ok()));
    /// assert!(supported.contains(&Protocol::best(provider)?));
    /// # Ok(()) }
    /// ```
    pub fn all() -> impl Iterator<Item = Self> {
        let with_close = |ready, close| {
            (Landing::ALL.iter()).filter_map(move |&landing| Self::new(ready, close, landing).ok())
        };
        let with_ready =
            move |&ready| (Close::ALL.iter()).flat_map(move |&close| with_close(ready, close));
        Ready::ALL.iter().flat_map(with_ready)
    }

    /// Returns the protocol that a window on `provider` uses by default.
    ///
    /// It signals with tagged messages if the provider has them, and otherwise with untagged ones. It uses
    /// [`Landing::CqData`] where possible, and otherwise [`Landing::Delivery`]. Either way, the target gets
    /// its window back only when every put is known to have arrived.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if the provider supports no protocol, because it has
    /// no RMA.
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

    /// Checks whether a domain with this `provider` supports the protocol.
    ///
    /// # Errors
    ///
    /// Returns [`Unsupported`](ErrorKind::Unsupported) if it does not. The error says which capability is
    /// missing, and which providers have it.
    pub fn check(&self, provider: &Provider) -> Result<()> {
        let has = |capability| provider.capabilities().contains(capability);
        let (ready, landing) = (self.ready, self.landing);
        let lack = if !has(Capabilities::RMA) {
            "RMA, which local, tcp and verbs have"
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
            "four bytes of immediate data, which local, tcp and verbs have"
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

    /// Returns the way in which the target tells its origins that it has posted the window.
    pub fn ready(&self) -> Ready {
        self.ready
    }

    /// Returns the way in which an origin ends an epoch, or `None` for a protocol from
    /// [`without_close`](Self::without_close).
    #[inline]
    pub fn close(&self) -> Option<Close> {
        match self.ending {
            Ending::By(close) => Some(close),
            Ending::After(_) => None,
        }
    }

    /// Returns the way in which the target learns that the puts have arrived.
    #[inline]
    pub fn landing(&self) -> Landing {
        self.landing
    }

    /// Returns the number of puts that each origin must make in every epoch, or `None` if the protocol has a
    /// close and so allows any number.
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
