//! The life of an operation: posted, perhaps held back, submitted, completed.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::mem;
use std::time::{Duration, Instant};

use fabric_sys::*;

use crate::domain::Domain;
use crate::error;
use crate::object::Id;
use crate::queue::Completion;
use crate::request::{Kind, Request};
use crate::schedule::{fate, has_fault};

/// Bounds the copies that held writes take; further writes go straight through.
const MAX_HELD: usize = 64;
/// How many released multi-receive buffers stay known.
const MAX_SPENT: usize = 1024;
/// How long a close or a removal waits for held writes to a peer that is not reading.
const SETTLE_LIMIT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Flights {
    /// By real context.
    all: HashMap<*mut c_void, Flight>,
    held: Vec<Held>,
    /// rxm can report a large message after it has released the multi-receive buffer that holds it.
    spent: VecDeque<*mut c_void>,
}

struct Flight {
    endpoint: Id,
    peer: fi_addr_t,
    kind: Kind,
    flags: u64,
    /// The application's, or null once only a failure is left to report.
    context: *mut c_void,
    /// The real provider gets its own, because it keeps a claimed message there.
    real_context: Box<fi_context2>,
    reports_success: bool,
    delay: u64,
    /// The size of a receive that has the overflow area behind it.
    room: Option<usize>,
    stage: Stage,
    _payload: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// A held write that the application takes to have left.
    Owed,
    /// A multi-receive buffer that the application has back.
    Spent,
}

struct Held {
    real_context: *mut c_void,
    request: Request,
    reads_left: u64,
}

impl Flights {
    /// The real context of an operation that can still be cancelled.
    pub(crate) fn real_context(&self, endpoint: Id, context: *mut c_void) -> Option<*mut c_void> {
        let matches =
            |f: &Flight| (f.endpoint, f.context, f.stage) == (endpoint, context, Stage::Open);
        self.all
            .iter()
            .find_map(|(&real, flight)| matches(flight).then_some(real))
    }
}

impl Domain {
    /// # Safety
    ///
    /// The request must be valid as rule 1 says.
    pub(crate) unsafe fn post(&mut self, id: Id, mut request: Request) -> isize {
        let (profile, endpoint) = (self.profile, &self.endpoints[&id]);
        let Request {
            kind,
            flags,
            peer,
            context,
            ..
        } = request;
        request.check(self, endpoint);
        for buffer in &mut request.buffers {
            buffer.start = crate::region::on_host(buffer.start);
        }
        let side = endpoint.side(kind.receives());
        let Some(queue) = side.queue else {
            return error(FI_ENOCQ) as isize;
        };
        // rxm carries an atomic as a message, which a later write would overtake.
        if kind == Kind::Write && profile.orders_writes() && endpoint.atomics.contains_key(&peer) {
            return error(FI_EAGAIN) as isize;
        }
        let reports = !request.silent && (!side.selective || request.has(FI_COMPLETION));
        let fate = fate(profile, &request, endpoint.posts);
        // Until a peer is connected, the application should see the real provider's refusals.
        let hold =
            fate.hold > 0 && endpoint.reached.contains(&peer) && self.flights.held.len() < MAX_HELD;
        let early = hold && (fate.early || request.silent);
        let len: usize = request.buffers.iter().map(|buffer| buffer.len).sum();
        let corrupts =
            has_fault("corrupt") && len > 4096 && matches!(kind, Kind::Send | Kind::Write);
        demand!(
            !has_fault("crash") || flags & FI_REMOTE_CQ_DATA == 0,
            "it was told to crash"
        );

        // SAFETY: the caller's contract, and `check` has seen room for the prefix.
        let mut payload = unsafe {
            self.translate_targets(&mut request, endpoint.addresses);
            request.consume_prefix(profile.prefix_size);
            if reports && profile.mode & FI_CONTEXT2 != 0 {
                self.contexts.take(context, id);
            }
            let copy = early || corrupts || (request.has(FI_INJECT) && !kind.is_atomic());
            if copy {
                request.copy_payload()
            } else {
                Vec::new()
            }
        };
        if corrupts {
            payload[4096] ^= 1;
        }
        let room = request.add_overflow(side.iov_limit);
        let endpoint = self.endpoints.get_mut(&id).expect("it is open");
        let mut flight = Flight {
            endpoint: id,
            peer,
            kind,
            flags,
            context,
            real_context: Box::default(),
            reports_success: reports && !(kind == Kind::Read && has_fault("lose-reads")),
            delay: fate.delay,
            room,
            stage: Stage::Open,
            _payload: payload,
        };
        let claim = kind == Kind::TaggedRecv && flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM;
        if claim {
            demand!(
                endpoint.claims.contains_key(&context),
                "FI_CLAIM without a peek that claimed"
            );
            *flight.real_context = endpoint.claims[&context];
        }
        let real_context = (&raw mut *flight.real_context).cast();

        if hold {
            self.flights.held.push(Held {
                real_context,
                request,
                reads_left: fate.hold,
            });
        } else {
            // SAFETY: the caller's contract and rule 3; the flight keeps its context and payload.
            let status = unsafe { request.submit(endpoint.real, real_context) };
            if status != 0 {
                if !kind.receives() {
                    endpoint.reached.remove(&peer);
                }
                if reports {
                    self.contexts.give_back(context, id);
                }
                return status;
            }
        }

        endpoint.posts += 1;
        if claim {
            endpoint.claims.remove(&context);
        }
        if !kind.receives() {
            endpoint.reached.insert(peer);
        }
        if kind.is_atomic() {
            *endpoint.atomics.entry(peer).or_default() += 1;
        }
        if early {
            flight.stage = Stage::Owed;
            let entry = write_entry(mem::take(&mut flight.context), 0);
            if mem::take(&mut flight.reports_success) {
                let queue = self.queues.get_mut(&queue).expect("it is bound");
                queue.push(
                    Completion {
                        entry,
                        last_of: Some(id),
                    },
                    0,
                );
            }
        }
        self.flights.all.insert(real_context, flight);
        0
    }

    /// Counts one read against each held write, and submits those that are due.
    pub(crate) fn release_writes(&mut self) {
        for mut held in mem::take(&mut self.flights.held) {
            held.reads_left = held.reads_left.saturating_sub(1);
            if held.reads_left > 0 {
                self.flights.held.push(held);
                continue;
            }
            let id = self.flights.all[&held.real_context].endpoint;
            let endpoint = self
                .endpoints
                .get_mut(&id)
                .expect("closing it settles its writes");
            // SAFETY: rule 3. The payload is the flight's copy or, by rule 1, still valid.
            match unsafe { held.request.submit(endpoint.real, held.real_context) } {
                0 => {}
                status if status == error(FI_EAGAIN) as isize => {
                    endpoint.reached.remove(&held.request.peer);
                    self.flights.held.push(held);
                }
                status => self.fail(&held, status.unsigned_abs() as u32),
            }
        }
    }

    /// Turns an entry of the real queue into the application's.
    pub(crate) fn complete(&mut self, queue: Id, mut entry: fi_cq_err_entry) {
        let queue = self.queues.get_mut(&queue).expect("it is open");
        let real_context = mem::take(&mut entry.op_context);
        let Some(flight) = self.flights.all.get_mut(&real_context) else {
            // A peer's write with CQ data, or a failure that belongs to no operation.
            return queue.push(
                Completion {
                    entry,
                    last_of: None,
                },
                0,
            );
        };
        entry.op_context = flight.context;
        if let Some(room) = flight
            .room
            .filter(|&room| entry.err == 0 && entry.len > room)
        {
            (entry.err, entry.olen, entry.len) = (FI_ETRUNC as i32, entry.len - room, room);
        }
        if flight.kind.receives() && entry.err == 0 {
            entry.len += self.profile.prefix_size;
        }
        let multi = flight.kind.receives() && flight.flags & FI_MULTI_RECV != 0;
        let released = entry.flags & FI_MULTI_RECV != 0 || entry.err == FI_ECANCELED as i32;
        let last = !multi || (released && flight.stage == Stage::Open);
        if flight.reports_success || entry.err != 0 {
            let last_of = (last && flight.reports_success).then_some(flight.endpoint);
            queue.push(Completion { entry, last_of }, flight.delay);
        }

        if multi && last {
            flight.stage = Stage::Spent;
            self.flights.spent.push_back(real_context);
            if self.flights.spent.len() > MAX_SPENT
                && let Some(oldest) = self.flights.spent.pop_front()
            {
                self.flights.all.remove(&oldest);
            }
        } else if last && let Some(flight) = self.flights.all.remove(&real_context) {
            let endpoint = self
                .endpoints
                .get_mut(&flight.endpoint)
                .expect("it has a flight");
            let claiming = FI_PEEK | FI_CLAIM;
            if flight.kind == Kind::TaggedRecv
                && flight.flags & claiming == claiming
                && entry.err == 0
            {
                endpoint.claims.insert(flight.context, *flight.real_context);
            } else if flight.kind.is_atomic()
                && let Some(count @ 2..) = endpoint.atomics.remove(&flight.peer)
            {
                endpoint.atomics.insert(flight.peer, count - 1);
            }
        }
    }

    /// Sends off the held writes whose endpoint or peer is about to go, as `leaving` tells.
    /// Otherwise the layer would lose writes that it has reported complete.
    pub(crate) fn settle(&mut self, leaving: impl Fn(Id, fi_addr_t) -> bool) {
        let deadline = Instant::now() + SETTLE_LIMIT;
        let owed = |f: &Flight| f.stage == Stage::Owed && leaving(f.endpoint, f.peer);
        while self.flights.all.values().any(owed) && Instant::now() < deadline {
            self.release_writes();
            for queue in self.queues.keys().copied().collect::<Vec<_>>() {
                self.pull(queue);
            }
        }
        for held in mem::take(&mut self.flights.held) {
            if leaving(
                self.flights.all[&held.real_context].endpoint,
                held.request.peer,
            ) {
                self.fail(&held, FI_ECANCELED);
            } else {
                self.flights.held.push(held);
            }
        }
    }

    /// Drops the records of an endpoint whose real one was just closed. Its entries stay queued.
    pub(crate) fn forget(&mut self, id: Id) {
        // Whatever the real queues hold of it must be translated while its flights are known.
        let endpoint = &self.endpoints[&id];
        for queue in [endpoint.tx.queue, endpoint.rx.queue].into_iter().flatten() {
            while self.pull(queue) > 0 {}
        }
        let Flights { all, spent, .. } = &mut self.flights;
        all.retain(|_, flight| flight.endpoint != id);
        spent.retain(|real_context| all.contains_key(real_context));
        self.contexts.give_back_all(id);
        self.endpoints.remove(&id);
    }

    fn fail(&mut self, held: &Held, code: u32) {
        let endpoint = &self.endpoints[&self.flights.all[&held.real_context].endpoint];
        let queue = endpoint.tx.queue.expect("the post was accepted");
        self.complete(queue, write_entry(held.real_context, code));
    }
}

fn write_entry(op_context: *mut c_void, code: u32) -> fi_cq_err_entry {
    fi_cq_err_entry {
        op_context,
        flags: FI_RMA | FI_WRITE,
        err: code as i32,
        src_addr: FI_ADDR_NOTAVAIL,
        ..Default::default()
    }
}
