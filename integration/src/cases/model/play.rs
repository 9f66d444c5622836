//! Plays a script through the public API. A future is polled only when the script or its waker says so.

use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use fabric_async::{Access, Domain, Error, ReceiveBuffers, Region};
use fabric_test_faults::Injector;
use tokio::runtime::Handle;

use super::buffers::Buffers;
use super::operation::{Ending, Kind, Operation, State, Value};
use super::script::{Close, FLOOD, LARGEST, Script, Side, Start, Step, Touch, Verb};
use crate::cases::pattern;
use crate::harness::{End, Link, Outcome, Row, connected};

/// Set in the label of a message, and in no address.
pub(super) const MESSAGE: u64 = 1 << 63;

pub(super) struct Play<'a> {
    pub(super) row: Row,
    pub(super) script: &'a Script,
    pub(super) operations: Vec<Operation>,
    pub(super) parties: [Party; 2],
    pub(super) buffers: Buffers,
}

pub(super) struct Party {
    /// `None` once it is dropped.
    pub(super) end: Option<End>,
    domain: Domain,
    pub(super) injector: Injector,
    /// Each of the other end's writes, reads and atomics has a range of its own here.
    pub(super) region: Region,
    pub(super) next_offset: usize,
    pub(super) is_closing: bool,
}

/// Counts the faults that were injected.
pub(super) fn run(row: Row, script: &Script) -> anyhow::Result<usize> {
    let buffers = Buffers::default();
    let parties = Handle::current().block_on(connect_pair(row, script, &buffers))?;
    let mut play = Play {
        row,
        script,
        operations: Vec::new(),
        parties,
        buffers,
    };
    (script.steps.iter()).try_for_each(|&step| play.step(step))?;
    play.finish()
}

/// What part `label` of an operation carries.
pub(super) fn payload(label: u64, len: usize) -> Vec<u8> {
    let mut bytes = pattern(usize::from(label as u16), len);
    bytes[..8].copy_from_slice(&(label | MESSAGE).to_le_bytes());
    bytes
}

async fn connect_pair(row: Row, script: &Script, buffers: &Buffers) -> anyhow::Result<[Party; 2]> {
    let open = |side: Side| {
        let domain = row.domain_builder().policy(script.policy).build()?;
        let buffers = buffers.clone();
        // SAFETY: the domain is alone on its fabric and locked, and goes on working as it did.
        let injector = unsafe {
            domain.with_raw(|raw| {
                Injector::install(raw.fabric, raw.domain, move |range| {
                    buffers.is_released(range)
                })
            })?
        };
        let mut link = Link::on(domain);
        link.timeout = script.weather.time_limit();
        link.receives = match script.is_pooled[side] {
            true => ReceiveBuffers::pooled(LARGEST, 4),
            false => ReceiveBuffers::caller_posted(),
        };
        anyhow::Ok((link, injector))
    };
    let ((link_a, injector_a), (link_b, injector_b)) = (open(0)?, open(1)?);
    let (a, b) = row.join(&link_a, &link_b).await?;
    let party = async |side: u64, end: End, injector: Injector| {
        let len = 3 * LARGEST * (script.steps.len() + 1);
        let region = end.register(len, Access::READ_WRITE).await?;
        let mut rates = script.rates;
        // These complete one sender's messages in order, and the library relies on that.
        rates.keeps_message_order = matches!(
            (row.provider, row.kind),
            ("local" | "tcp", fabric_async::EndpointKind::Reliable)
        );
        injector.arm(script.fault_seed ^ side, rates);
        anyhow::Ok(Party {
            domain: end.domain().clone(),
            end: Some(end),
            injector,
            region,
            next_offset: 0,
            is_closing: false,
        })
    };
    Ok([
        party(0, a, injector_a).await?,
        party(1, b, injector_b).await?,
    ])
}

impl Play<'_> {
    pub(super) fn step(&mut self, step: Step) -> Outcome {
        match step {
            Step::Transfer(side, verb, start) => self.transfer(side, verb, start)?,
            Step::Flood(side) => {
                let verb = Verb::Send { tag: None, len: 8 };
                (0..FLOOD).try_for_each(|_| self.transfer(side, verb, Start::Polled))?;
            }
            Step::Receive(side, tag) => self.receive(side, tag)?,
            Step::Peek(side, tag) => self.peek(side, tag)?,
            Step::Touch(which, touch) => self.touch(which, touch)?,
            Step::Run(micros) => {
                let end = Instant::now() + Duration::from_micros(micros);
                while let Some(left) = end.checked_duration_since(Instant::now()) {
                    self.poll_woken(left)?;
                }
            }
            Step::Relent(side) => self.parties[side].injector.relent(),
            Step::Close(side, close) => self.close(side, close)?,
        }
        Ok(())
    }

    /// Polls each future that is woken, or else waits up to `limit` for one to be.
    pub(super) fn poll_woken(&mut self, limit: Duration) -> Outcome {
        if !self.operations.iter().any(Operation::is_woken) {
            thread::park_timeout(limit);
        }
        for id in 0..self.operations.len() {
            if self.operations[id].is_woken() {
                self.poll(id)?;
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self, id: usize) -> Outcome {
        match self.operations[id].poll() {
            Poll::Ready(result) => self.end(id, result),
            Poll::Pending => Ok(()),
        }
    }

    /// Whether this end has begun to close, of its own accord or for a fault.
    pub(super) fn is_ending(&self, side: Side) -> bool {
        let party = &self.parties[side];
        party.is_closing
            || party.injector.journal(|journal| {
                journal.refused_receives > 0 || connected(&self.row) && !journal.cut_off.is_empty()
            })
    }

    pub(super) fn is_disrupted(&self) -> bool {
        self.is_ending(0) || self.is_ending(1)
    }

    pub(super) fn end(&mut self, id: usize, result: Result<Value, Error>) -> Outcome {
        self.operations[id].state = State::Ended(Ending {
            result,
            at: Instant::now(),
            was_disrupted: self.is_disrupted(),
        });
        let operation = &self.operations[id];
        (self.check_ending(operation)).with_context(|| operation.to_string())
    }

    pub(super) fn add(&mut self, operation: Operation) -> usize {
        self.operations.push(operation);
        self.operations.len() - 1
    }

    fn touch(&mut self, which: usize, touch: Touch) -> Outcome {
        let is_touchable = |&id: &usize| {
            let operation = &self.operations[id];
            operation.is_live() && !matches!(operation.kind, Kind::Shutdown)
        };
        let left: Vec<_> = (0..self.operations.len())
            .rev()
            .filter(is_touchable)
            .collect();
        let Some(&id) = left.iter().cycle().nth(which) else {
            return Ok(());
        };
        match touch {
            Touch::Poll => self.poll(id)?,
            Touch::Drop => self.operations[id].state = State::Dropped(Instant::now()),
            Touch::Forget => self.operations[id].is_forgotten = true,
            Touch::Cancel => {
                self.operations[id].cancel();
                self.poll(id)?;
            }
        }
        Ok(())
    }

    fn close(&mut self, side: Side, close: Close) -> Outcome {
        let party = &mut self.parties[side];
        party.is_closing = true;
        let (domain, end) = (party.domain.clone(), party.end.clone());
        let (kind, state) = match (close, end) {
            (Close::StopDomain, _) => {
                let stop = async move {
                    domain.shutdown().await;
                    Ok(Value::Nothing)
                };
                (Kind::StopDomain, State::Running(Box::pin(stop)))
            }
            (Close::Shutdown, Some(end)) => {
                let shutdown = async move { end.shutdown().await.map(|()| Value::Nothing) };
                (Kind::Shutdown, State::Running(Box::pin(shutdown)))
            }
            (Close::DropHandle, _) | (Close::Shutdown, None) => {
                party.end = None;
                return Ok(());
            }
        };
        let id = self.add(Operation::new(side, kind, state));
        self.poll(id)
    }
}
