//! The echo, as one loop over all links.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Result, ensure};
use fabric_sys::*;

use super::endpoint::Endpoint;
use super::memory::Buffers;
use super::object::{AGAIN, Object, failure};
use crate::case::{BLANK, Case, PAYLOAD, Role};
use crate::meter::{Meter, Samples};
use crate::paths::Side;

struct Echo {
    endpoint: Endpoint,
    links: Vec<*mut fid_ep>,
    injects: bool,
    message: Buffers,
    /// Each link has `depth` of these in a row.
    receives: Buffers,
    depth: usize,
    /// One for each receive, then those for sends.
    contexts: *mut fi_context2,
    receive_count: usize,
    free_for_sends: Vec<usize>,
    /// Receives to post again.
    spent: Vec<usize>,
    /// The links on which a message is to be sent, once for each.
    owed: VecDeque<usize>,
}

pub(super) fn run(endpoint: Endpoint, case: &Case, side: &Side) -> Result<Samples> {
    let mut echo = Echo::new(endpoint, case, side.role)?;
    let (mut meter, mut times) = (Meter::new(case, side.role), Vec::new());
    echo.turn(|_, _| {})?;
    side.control.barrier()?;
    for (rounds, gap) in case
        .phases()
        .into_iter()
        .zip([Duration::ZERO, case.setting.gap])
    {
        meter.start();
        match side.role {
            Role::Initiator => times = echo.ask(rounds, case.setting.tasks, gap)?,
            Role::Target => echo.answer(rounds)?,
        }
    }
    let samples = meter.finish_with(&echo.endpoint.description, times);
    side.control.barrier_with(|| drop(echo.turn(|_, _| {})))?;
    Ok(samples)
}

impl Echo {
    fn new(mut endpoint: Endpoint, case: &Case, role: Role) -> Result<Self> {
        let links = iter::once(&endpoint.ep).chain(&endpoint.further);
        let links: Vec<_> = links.map(Object::ptr).collect();
        let (depth, size) = case.receive_buffers(role);
        let receive_count = links.len() * depth;
        // An answer can come before its request's completion.
        let context_count = receive_count + 2 * case.setting.tasks;
        Ok(Self {
            injects: size <= endpoint.info.inject_size(),
            message: endpoint.local(1, size, PAYLOAD)?,
            receives: endpoint.local(receive_count, size, BLANK)?,
            contexts: vec![fi_context2::default(); context_count]
                .leak()
                .as_mut_ptr(),
            free_for_sends: (receive_count..context_count).collect(),
            spent: (0..receive_count).collect(),
            owed: VecDeque::new(),
            endpoint,
            links,
            depth,
            receive_count,
        })
    }

    /// Keeps `tasks` requests under way, and gives the time of each of `rounds` in nanoseconds.
    fn ask(&mut self, rounds: u64, tasks: usize, gap: Duration) -> Result<Vec<u64>> {
        let mut starts = vec![VecDeque::new(); self.links.len()];
        let (mut times, mut unasked) = (Vec::with_capacity(rounds as usize), rounds);
        let mut begin = |link, starts: &mut VecDeque<Instant>, owed: &mut VecDeque<usize>| {
            if unasked > 0 {
                unasked -= 1;
                thread::sleep(gap);
                starts.push_back(Instant::now());
                owed.push_back(link);
            }
        };
        for link in (0..self.links.len()).cycle().take(tasks) {
            begin(link, &mut starts[link], &mut self.owed);
        }
        while (times.len() as u64) < rounds {
            self.turn(|link, owed| {
                let start = starts[link].pop_front();
                times.extend(start.map(|start| start.elapsed().as_nanos() as u64));
                begin(link, &mut starts[link], owed);
            })?;
        }
        Ok(times)
    }

    fn answer(&mut self, rounds: u64) -> Result<()> {
        let mut answered = 0;
        while answered < rounds {
            self.turn(|link, owed| {
                answered += 1;
                owed.push_back(link);
            })?;
        }
        self.post()
    }

    /// Posts as much as the provider takes.
    #[inline]
    fn post(&mut self) -> Result<()> {
        while let Some(&link) = self.owed.front()
            && self.send(link)?
        {
            self.owed.pop_front();
        }
        while let Some(&slot) = self.spent.last()
            && self.post_receive(slot)?
        {
            self.spent.pop();
        }
        Ok(())
    }

    /// Posts, reads the queue once, and tells `arrived` the link of each message.
    #[inline]
    fn turn(&mut self, mut arrived: impl FnMut(usize, &mut VecDeque<usize>)) -> Result<()> {
        self.post()?;
        let mut is_whole = true;
        self.endpoint.cq.read(|context, _, len| {
            let index = (context - self.contexts.addr()) / size_of::<fi_context2>();
            if index >= self.receive_count {
                return self.free_for_sends.push(index);
            }
            is_whole &= len == self.message.size;
            self.spent.push(index);
            arrived(index / self.depth, &mut self.owed);
        })?;
        ensure!(is_whole, "a message has the wrong size");
        Ok(())
    }

    #[inline]
    fn send(&mut self, link: usize) -> Result<bool> {
        let (ep, peer) = (self.links[link], self.endpoint.peer);
        let (data, size) = (self.message.slot(0), self.message.size);
        if self.injects {
            // SAFETY: rules 1 and 2, and the size is within the limit.
            return was_taken("injecting", unsafe { fi_inject(ep, data, size, peer) });
        }
        let Some(&index) = self.free_for_sends.last() else {
            return Ok(false);
        };
        let (descriptor, context) = (self.message.descriptor, self.context(index));
        // SAFETY: rules 1 to 3, except that sends share a buffer, which none of them writes.
        let returned = unsafe { fi_send(ep, data, size, descriptor, peer, context) };
        self.free_for_sends.pop_if(|_| returned == 0);
        was_taken("sending", returned)
    }

    #[inline]
    fn post_receive(&self, slot: usize) -> Result<bool> {
        let (ep, data) = (self.links[slot / self.depth], self.receives.slot(slot));
        let (size, descriptor) = (self.receives.size, self.receives.descriptor);
        // SAFETY: rules 1 to 3.
        was_taken("posting a receive", unsafe {
            fi_recv(
                ep,
                data,
                size,
                descriptor,
                FI_ADDR_UNSPEC,
                self.context(slot),
            )
        })
    }

    #[inline]
    fn context(&self, index: usize) -> *mut c_void {
        self.contexts.wrapping_add(index).cast()
    }
}

#[inline]
fn was_taken(what: &str, returned: isize) -> Result<bool> {
    match returned {
        0 => Ok(true),
        AGAIN => Ok(false),
        code => Err(failure(what, code as c_int)),
    }
}
