//! Doubly linked lists of a slab's keys, from which any key is removed in constant time.

use super::ids::put;

const NONE: u32 = u32::MAX;

/// The ends of one list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List {
    front: u32,
    back: u32,
}

/// The links of all the lists over one slab. A key is in at most one of them.
#[derive(Default)]
pub(crate) struct Links(Vec<Link>);

#[derive(Clone, Copy, Default)]
struct Link {
    previous: u32,
    next: u32,
}

impl List {
    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.front == NONE
    }

    #[inline]
    pub(crate) fn front(self) -> Option<usize> {
        key(self.front)
    }
}

impl Default for List {
    fn default() -> Self {
        let (front, back) = (NONE, NONE);
        Self { front, back }
    }
}

impl Links {
    #[inline]
    pub(crate) fn push_back(&mut self, list: &mut List, key: usize) {
        let (previous, next) = (list.back, NONE);
        put(&mut self.0, key, Link { previous, next });
        match previous {
            NONE => list.front = key as u32,
            _ => self.0[previous as usize].next = key as u32,
        }
        list.back = key as u32;
    }

    /// `key` must be in `list`.
    #[inline]
    pub(crate) fn remove(&mut self, list: &mut List, key: usize) {
        let Link { previous, next } = self.0[key];
        match previous {
            NONE => list.front = next,
            _ => self.0[previous as usize].next = next,
        }
        match next {
            NONE => list.back = previous,
            _ => self.0[next as usize].previous = previous,
        }
    }

    pub(crate) fn pop_front(&mut self, list: &mut List) -> Option<usize> {
        list.front().inspect(|&key| self.remove(list, key))
    }

    pub(crate) fn newest_first(&self, list: List) -> impl Iterator<Item = usize> {
        std::iter::successors(key(list.back), |&later| key(self.0[later].previous))
    }
}

#[inline]
fn key(link: u32) -> Option<usize> {
    (link != NONE).then_some(link as usize)
}
