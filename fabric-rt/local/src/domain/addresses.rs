//! Address vectors, and keeping the sources of messages in step with them.

use std::collections::HashMap;
use std::rc::{Rc, Weak};

use fabric_sys::{FI_ADDR_NOTAVAIL, fi_addr_t};
use slab::Slab;

use super::Domain;
use crate::error::{Error, Result};
use crate::matching::Origin;
use crate::name::Name;

#[derive(Default)]
pub(crate) struct AddressVector {
    /// Each name, with the number of its insertions.
    entries: Slab<(Name, usize)>,
    places: HashMap<Name, usize>,
}

impl AddressVector {
    pub(crate) fn name(&self, address: fi_addr_t) -> Result<&Name> {
        let entry = usize::try_from(address)
            .ok()
            .and_then(|place| self.entries.get(place));
        Ok(&entry.ok_or(Error::INVALID)?.0)
    }

    pub(super) fn address(&self, name: &Name) -> fi_addr_t {
        (self.places.get(name)).map_or(FI_ADDR_NOTAVAIL, |&place| place as fi_addr_t)
    }
}

impl Domain {
    pub(crate) fn insert_address(&mut self, vector: usize, name: Name) -> fi_addr_t {
        let AddressVector { entries, places } = &mut self.vectors[vector];
        let place =
            *(places.entry(name.clone())).or_insert_with(|| entries.insert((name.clone(), 0)));
        entries[place].1 += 1;
        // Its messages may have come first.
        for (endpoint, origin) in self.origins_named(vector, &name) {
            origin.source.set(place as fi_addr_t);
            self.match_again(endpoint, &origin);
        }
        place as fi_addr_t
    }

    /// Nothing names the place afterwards, so the next peer can have it. The link stays, since the peer may
    /// still be using it.
    pub(crate) fn remove_address(&mut self, vector: usize, address: fi_addr_t) -> Result {
        let name = self.vectors[vector].name(address)?.clone();
        let (AddressVector { entries, places }, place) =
            (&mut self.vectors[vector], address as usize);
        entries[place].1 -= 1;
        if entries[place].1 > 0 {
            return Ok(());
        }
        entries.remove(place);
        places.remove(&name);
        for (_, origin) in self.origins_named(vector, &name) {
            origin.source.set(FI_ADDR_NOTAVAIL);
        }
        for (_, endpoint) in &mut self.endpoints {
            if endpoint.vector != Some(vector) {
                continue;
            }
            if let Some(route) = endpoint.routes.get_mut(place) {
                *route = None;
            }
            if let Some(queue) = endpoint.bindings.receive {
                let entries = self.completions.queues[queue].entries.iter_mut();
                (entries.filter(|entry| entry.source == address && entry.vector == vector as u32))
                    .for_each(|entry| entry.source = FI_ADDR_NOTAVAIL);
            }
        }
        Ok(())
    }

    fn origins_named(&self, vector: usize, name: &Name) -> Vec<(usize, Rc<Origin>)> {
        let bound = (self.endpoints.iter()).filter(|(_, endpoint)| endpoint.vector == Some(vector));
        let all = bound.flat_map(|(id, endpoint)| {
            (endpoint.origins.iter().filter_map(Weak::upgrade)).map(move |origin| (id, origin))
        });
        all.filter(|(_, origin)| origin.name == *name).collect()
    }
}
