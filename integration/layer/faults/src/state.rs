//! The operations in flight, and what becomes of their posts and entries.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::ops::Range;
use std::ptr;

use fabric_sys::*;

use crate::fate::{Fate, Fates};
use crate::{Fault, Journal, Rates, Transmit, error};

type IsReleased = Box<dyn Fn(&Range<usize>) -> bool + Send>;

/// Objects and contexts go by their addresses.
pub(crate) struct State {
    pub(crate) fates: Fates,
    pub(crate) journal: Journal,
    pub(crate) queues: HashMap<usize, Queue>,
    pub(crate) tables: Vec<Box<dyn Send>>,
    /// The queue of each open endpoint.
    bindings: HashMap<usize, usize>,
    flights: HashMap<usize, Flight>,
    is_released: IsReleased,
}

// SAFETY: the pointers in the entries are only handed back to the program.
unsafe impl Send for State {}

#[derive(Default)]
pub(crate) struct Queue {
    entry_size: usize,
    pub(crate) ready: VecDeque<fi_cq_err_entry>,
    /// Each with the number of reads that it has yet to miss.
    late: Vec<(u32, fi_cq_err_entry)>,
    withheld: Vec<fi_cq_err_entry>,
}

pub(crate) struct Post {
    /// `FI_SEND`, `FI_RECV`, `FI_READ`, `FI_WRITE` or `FI_ATOMIC`.
    pub(crate) kind: u64,
    /// Zero if it has no entry.
    pub(crate) context: usize,
    pub(crate) is_injected: bool,
    pub(crate) memory: Vec<Range<usize>>,
    pub(crate) target: Option<u64>,
}

struct Flight {
    /// `None` once that is closed.
    endpoint: Option<usize>,
    /// What the provider may still use.
    memory: Vec<Range<usize>>,
    /// A transmit's place in the journal, and its fate.
    transmit: Option<(usize, Fate)>,
}

impl Queue {
    /// What `fi_trywait` is to say. Relenting wakes nobody, so a withheld entry forbids sleeping.
    pub(crate) fn rest(&self) -> c_int {
        match self.ready.is_empty() && self.late.is_empty() {
            false => error(libc::EAGAIN) as c_int,
            true if self.withheld.is_empty() => 0,
            true => error(libc::ENOSYS) as c_int,
        }
    }
}

impl State {
    pub(crate) fn new(is_released: IsReleased) -> Self {
        Self {
            fates: Fates::new(0, Rates::default()),
            journal: Journal::default(),
            queues: HashMap::new(),
            tables: Vec::new(),
            bindings: HashMap::new(),
            flights: HashMap::new(),
            is_released,
        }
    }

    pub(crate) fn add_queue(&mut self, address: usize, entry_size: usize) {
        let queue = Queue {
            entry_size,
            ..Queue::default()
        };
        self.queues.insert(address, queue);
    }

    pub(crate) fn bind(&mut self, endpoint: usize, queue: usize) {
        self.bindings.insert(endpoint, queue);
    }

    /// # Safety
    ///
    /// The post's memory must be valid as rule 1 says.
    pub(crate) unsafe fn post(
        &mut self,
        endpoint: usize,
        mut post: Post,
        submit: impl FnOnce() -> isize,
    ) -> isize {
        let is_receive = post.kind == FI_RECV;
        let fate = match is_receive {
            true => &mut self.fates.receive,
            false => &mut self.fates.transmit,
        };
        if fate.refuses() {
            self.journal.refusals += 1;
            return error(libc::EAGAIN);
        }
        // Nothing can befall an entry that there is not.
        let fault = (fate.fault).filter(|&fault| post.context != 0 || fault == Fault::Refused);
        let fate = Fate { fault, ..*fate };
        let status = match fault {
            Some(Fault::Refused) => error(fate.code),
            Some(Fault::Discarded) => 0,
            _ => submit(),
        };
        if status == error(libc::EAGAIN) {
            return status;
        }

        let has_entry = status == 0 && post.context != 0;
        if is_receive {
            self.fates.next_receive();
            self.journal.refused_receives += usize::from(fault.is_some());
            // Any other part is the overflow area, which all receives share.
            post.memory.truncate(1);
        } else {
            self.fates.next_transmit();
            self.journal.transmits.push(Transmit {
                // SAFETY: the caller's contract.
                label: (post.target).or_else(|| unsafe { label_in(&post.memory) }),
                fault,
                is_injected: post.is_injected,
                is_posted: status == 0 && fault != Some(Fault::Discarded),
                has_succeeded: false,
                is_outstanding: has_entry,
            });
        }
        if has_entry {
            post.memory
                .retain(|part| !post.is_injected && !part.is_empty());
            self.check_unused(&post);
            let flight = Flight {
                endpoint: Some(endpoint),
                memory: post.memory,
                transmit: (!is_receive).then(|| (self.journal.transmits.len() - 1, fate)),
            };
            self.flights.insert(post.context, flight);
        }
        if fault == Some(Fault::Discarded) {
            let entry = fi_cq_err_entry {
                op_context: ptr::with_exposed_provenance_mut(post.context),
                flags: post.kind,
                err: fate.code,
                ..Default::default()
            };
            // SAFETY: it is no receive's.
            unsafe { self.complete(self.bindings[&endpoint], entry) };
        }
        status
    }

    /// Counts one read against the queue's late entries, and gives the size of an entry.
    pub(crate) fn age(&mut self, queue: usize) -> usize {
        let queue = self.queues.get_mut(&queue).expect("it is open");
        let due = queue.late.extract_if(.., |(reads, _)| {
            *reads -= 1;
            *reads == 0
        });
        queue.ready.extend(due.map(|(_, entry)| entry));
        queue.entry_size
    }

    /// Takes an entry from the provider.
    ///
    /// # Safety
    ///
    /// The memory of its receive must still be valid, as rule 1 says.
    pub(crate) unsafe fn complete(&mut self, queue: usize, mut entry: fi_cq_err_entry) {
        let flight = self.flights.get(&entry.op_context.addr());
        // The entry may have been left in the provider's queue when its endpoint closed.
        if let Some((place, _)) = flight.and_then(|flight| flight.transmit) {
            self.journal.transmits[place].has_succeeded = entry.err == 0;
        }
        let fate = match flight.filter(|flight| flight.endpoint.is_some()) {
            Some(&Flight {
                transmit: Some((_, fate)),
                ..
            }) => fate,
            Some(flight) if entry.err == 0 && !flight.memory.is_empty() => {
                let fate = self.fates.message();
                if fate.fault.is_some() {
                    // SAFETY: the caller's contract.
                    (self.journal.cut_off).extend(unsafe { label_in(&flight.memory) });
                }
                fate
            }
            Some(_) => Fate {
                fault: None,
                ..self.fates.message()
            },
            None => Fate::default(),
        };
        if fate.fault == Some(Fault::Failed) && entry.err == 0 {
            entry.err = fate.code;
        }
        let queue = self.queues.get_mut(&queue).expect("it is open");
        match fate.fault {
            Some(Fault::Missing) => {}
            Some(Fault::Withheld) => queue.withheld.push(entry),
            _ if fate.delay == 0 => queue.ready.push_back(entry),
            _ => {
                self.journal.delays += 1;
                queue.late.push((fate.delay, entry));
            }
        }
    }

    /// Gives the program the next entry, if it is of the sort wanted.
    pub(crate) fn take(&mut self, queue: usize, has_failed: bool) -> Option<fi_cq_err_entry> {
        let ready = &mut self.queues.get_mut(&queue)?.ready;
        let entry = *ready.front().filter(|next| (next.err != 0) == has_failed)?;
        ready.pop_front();
        if let Some(flight) = self.flights.remove(&entry.op_context.addr()) {
            self.give_back(flight.memory);
            if let Some((place, _)) = flight.transmit {
                self.journal.transmits[place].is_outstanding = false;
            }
        }
        Some(entry)
    }

    /// The endpoint has closed. Its entries stay in the queue, as they do in a provider's.
    pub(crate) fn close(&mut self, endpoint: usize) {
        let mut lent = Vec::new();
        for flight in self.flights.values_mut() {
            if flight.endpoint.take_if(|own| *own == endpoint).is_some() {
                lent.append(&mut flight.memory);
            }
        }
        self.give_back(lent);
        let queue = self.bindings.remove(&endpoint);
        if let Some(queue) = queue.and_then(|queue| self.queues.get_mut(&queue)) {
            let late = queue.late.drain(..).map(|(_, entry)| entry);
            queue.ready.extend(late.chain(queue.withheld.drain(..)));
        }
    }

    pub(crate) fn relent(&mut self) {
        self.fates.transmit.refusals = 0;
        for queue in self.queues.values_mut() {
            // One read later, so that a program that is about to sleep is still told not to.
            (queue.late).extend(queue.withheld.drain(..).map(|entry| (1, entry)));
        }
    }

    fn check_unused(&mut self, post: &Post) {
        let overlaps =
            |a: &Range<usize>| (post.memory.iter()).any(|b| a.start < b.end && b.start < a.end);
        let mut open = self
            .flights
            .iter()
            .filter(|(_, flight)| flight.endpoint.is_some());
        if open
            .any(|(&context, flight)| context == post.context || flight.memory.iter().any(overlaps))
        {
            let (context, memory) = (post.context, &post.memory);
            let breach = format!("context {context:#x} or {memory:#x?} was posted while in flight");
            self.journal.breaches.push(breach);
        }
    }

    fn give_back(&mut self, memory: Vec<Range<usize>>) {
        let released = memory.iter().filter(|part| (self.is_released)(part));
        let breach = |part: &Range<usize>| {
            format!(
                "{} bytes were released while the provider had them",
                part.len()
            )
        };
        self.journal.breaches.extend(released.map(breach));
    }
}

/// # Safety
///
/// The first range must be readable.
unsafe fn label_in(memory: &[Range<usize>]) -> Option<u64> {
    let first = memory.first().filter(|first| first.len() >= 8)?;
    // SAFETY: the caller's contract.
    let bytes = unsafe { ptr::with_exposed_provenance::<[u8; 8]>(first.start).read() };
    Some(u64::from_le_bytes(bytes))
}
