//! Serialises addresses and remote handles as their text, which carries its own version, and metrics as a map.

use ::serde::de::Error as _;
use ::serde::ser::SerializeMap;
use ::serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Address, Metrics, RemoteRegion};

macro_rules! as_text {
    ($($Type:ty),*) => {$(
        impl Serialize for $Type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $Type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}

as_text!(Address, RemoteRegion);

/// A map of `domain_id`, `provider` and [each figure](Metrics::iter).
impl Serialize for Metrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(2 + self.iter().count()))?;
        map.serialize_entry("domain_id", &self.domain_id())?;
        map.serialize_entry("provider", self.provider().name())?;
        for metric in self.iter() {
            map.serialize_entry(metric.name(), &metric.value())?;
        }
        map.end()
    }
}
