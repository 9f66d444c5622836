//! One future of a script, and all that the model knows of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;
use std::{fmt, mem};

use bytes::BytesMut;
use fabric_async::{Cancelled, Error, PostedReceive, Received};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::buffers::Watch;
use super::script::{Side, Verb};

pub(super) struct Operation {
    pub(super) side: Side,
    pub(super) kind: Kind,
    pub(super) state: State,
    /// What the injector calls its parts.
    pub(super) labels: Vec<u64>,
    /// Where its parts are in the other end's region.
    pub(super) offsets: Vec<usize>,
    pub(super) buffers: Vec<Arc<Watch>>,
    pub(super) started: Option<Instant>,
    pub(super) is_forgotten: bool,
    pub(super) is_detached: bool,
    pub(super) is_cancelled: bool,
    alarm: Arc<Alarm>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Transfer(Verb),
    /// From the pool.
    Recv,
    RecvInto(Option<u64>),
    Peek(u64),
    Shutdown,
    StopDomain,
}

pub(super) enum State {
    Running(LocalBoxFuture<'static, Result<Value, Error>>),
    /// Kept apart, so that it can be cancelled.
    Receiving(PostedReceive<BytesMut>),
    Dropped(Instant),
    Ended(Ending),
}

pub(super) struct Ending {
    pub(super) result: Result<Value, Error>,
    pub(super) at: Instant,
    /// Either end had begun to close by then.
    pub(super) was_disrupted: bool,
}

pub(super) enum Value {
    Nothing,
    Size(usize),
    Bytes { tag: Option<u64>, bytes: Vec<u8> },
}

struct Alarm {
    has_rung: AtomicBool,
    thread: Thread,
}

impl Operation {
    pub(super) fn new(side: Side, kind: Kind, state: State) -> Self {
        Self {
            side,
            kind,
            state,
            labels: Vec::new(),
            offsets: Vec::new(),
            buffers: Vec::new(),
            started: None,
            is_forgotten: false,
            is_detached: false,
            is_cancelled: false,
            alarm: Alarm::new(),
        }
    }

    pub(super) fn is_pending(&self) -> bool {
        matches!(self.state, State::Running(_) | State::Receiving(_))
    }

    pub(super) fn is_live(&self) -> bool {
        self.is_pending() && !self.is_forgotten
    }

    pub(super) fn is_woken(&self) -> bool {
        self.is_live() && self.alarm.has_rung.load(Ordering::Acquire)
    }

    pub(super) fn ending(&self) -> Option<&Ending> {
        match &self.state {
            State::Ended(ending) => Some(ending),
            _ => None,
        }
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.ending().is_some_and(|ending| ending.result.is_ok())
    }

    pub(super) fn is_released(&self) -> bool {
        self.buffers.iter().all(|buffer| buffer.is_released())
    }

    /// The tag, or the lack of one, that it receives.
    pub(super) fn receives(&self) -> Option<Option<u64>> {
        match self.kind {
            Kind::Recv => Some(None),
            Kind::RecvInto(tag) => Some(tag),
            _ => None,
        }
    }

    /// Each poll has a new waker, and only that one counts from then on.
    pub(super) fn poll(&mut self) -> Poll<Result<Value, Error>> {
        self.started.get_or_insert_with(Instant::now);
        self.alarm = Alarm::new();
        let waker = Waker::from(Arc::clone(&self.alarm));
        let cx = &mut Context::from_waker(&waker);
        match &mut self.state {
            State::Running(future) => future.poll_unpin(cx),
            State::Receiving(receive) => {
                receive.poll_unpin(cx).map(|result| Ok(Value::of(result?)))
            }
            State::Dropped(_) | State::Ended(_) => Poll::Pending,
        }
    }

    pub(super) fn cancel(&mut self) {
        self.state = match mem::replace(&mut self.state, State::Dropped(Instant::now())) {
            State::Receiving(receive) => {
                self.is_cancelled = true;
                State::Running(Box::pin(async {
                    Ok(match receive.cancel().await? {
                        Cancelled::Unused(_) => Value::Nothing,
                        Cancelled::TooLate(received) => Value::of(Some(received)),
                    })
                }))
            }
            other => other,
        };
    }
}

impl Value {
    pub(super) fn untagged(bytes: &[u8]) -> Self {
        let (tag, bytes) = (None, bytes.to_vec());
        Self::Bytes { tag, bytes }
    }

    fn of(received: Option<Received<BytesMut>>) -> Self {
        received.map_or(Self::Nothing, |received| Self::Bytes {
            tag: received.envelope().tag(),
            bytes: received.buffer().to_vec(),
        })
    }
}

impl Alarm {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            has_rung: AtomicBool::new(false),
            thread: thread::current(),
        })
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} {:x?} on end {}, ",
            self.kind, self.labels, self.side
        )?;
        match &self.state {
            State::Running(_) | State::Receiving(_) => f.write_str("pending"),
            State::Dropped(_) => f.write_str("dropped"),
            State::Ended(Ending {
                result: Err(error), ..
            }) => write!(f, "failed ({error})"),
            State::Ended(_) if self.is_detached => f.write_str("detached"),
            State::Ended(_) => f.write_str("done"),
        }
    }
}
