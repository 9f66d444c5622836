//! What the two ends are to do, and the faults under which they do it.

use std::fmt;
use std::time::Duration;

use fabric_async::Policy;
use fabric_test_faults::Rates;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

pub(super) const LARGEST: usize = 100_000;
/// More than the window, and more than an inbox keeps.
pub(super) const FLOOD: usize = 300;
pub(super) const TAGS: u64 = 2;
/// In a receive, a mask that accepts every tag.
pub(super) const ANY_TAG: u64 = TAGS;

/// Each has the faults of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weather {
    /// Storms, and late and reordered completions.
    Slow,
    Failing,
    /// Completions that do not come, and storms that do not end.
    Silent,
    /// An end closes in the midst of things.
    Closing,
}

#[derive(Clone, Debug)]
pub(super) struct Script {
    pub(super) weather: Weather,
    pub(super) fault_seed: u64,
    pub(super) rates: Rates,
    pub(super) policy: Policy,
    /// For each end, whether it keeps its own receives posted.
    pub(super) is_pooled: [bool; 2],
    pub(super) steps: Vec<Step>,
}

/// An end, as 0 or 1.
pub(super) type Side = usize;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Transfer(Side, Verb, Start),
    /// Starts very many small sends.
    Flood(Side),
    Receive(Side, Option<u64>),
    Peek(Side, u64),
    /// Does this to one of the futures that are left, counting from the latest.
    Touch(usize, Touch),
    /// Polls the futures that are woken, for this many microseconds.
    Run(u64),
    Relent(Side),
    Close(Side, Close),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Verb {
    Send {
        tag: Option<u64>,
        len: usize,
    },
    /// A batch of this many.
    Write {
        parts: usize,
        len: usize,
    },
    Read {
        len: usize,
    },
    FetchAdd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Polled,
    Later,
    /// It is polled once and dropped.
    Abandoned,
    Detached,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Touch {
    /// With a new waker.
    Poll,
    Drop,
    /// It is neither polled nor dropped until all other transfers have ended.
    Forget,
    /// Only receives into the caller's buffer can be.
    Cancel,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Close {
    Shutdown,
    DropHandle,
    StopDomain,
}

impl Verb {
    /// The size of each of its parts.
    pub(super) fn len(self) -> usize {
        match self {
            Self::Send { len, .. } | Self::Write { len, .. } | Self::Read { len } => len,
            Self::FetchAdd => 8,
        }
    }
}

impl Weather {
    /// Whether anything may time out.
    pub(super) fn is_impatient(self) -> bool {
        self >= Self::Silent
    }

    pub(super) fn time_limit(self) -> Duration {
        Duration::from_millis(if self.is_impatient() { 100 } else { 60_000 })
    }
}

pub(super) fn scripts(weather: Weather) -> impl Strategy<Value = Script> {
    let rate = |from: Weather, most: u8| 0..=if weather >= from { most } else { 0 };
    let rates = (
        rate(Weather::Slow, 60),
        rate(Weather::Slow, 90),
        rate(
            Weather::Failing,
            25 / (1 + 4 * u8::from(weather.is_impatient())),
        ),
        rate(
            Weather::Silent,
            if weather == Weather::Silent { 30 } else { 3 },
        ),
        rate(Weather::Closing, 2),
    );
    let rates = rates.prop_map(|(storms, late, errors, silences, refused_receives)| Rates {
        storms,
        late,
        errors,
        silences,
        refused_receives,
        keeps_message_order: false,
    });
    let policy = select(&[Policy::Sleeping, Policy::Adaptive]);
    let settings = (any::<u64>().no_shrink(), rates, policy, any::<[bool; 2]>());
    let close = select(&[
        Close::Shutdown,
        Close::Shutdown,
        Close::DropHandle,
        Close::StopDomain,
    ]);
    let steps = (vec(step(), 0..80), 0..2_usize, close, vec(step(), 0..20));
    (settings, steps).prop_map(move |(settings, (mut steps, side, close, rest))| {
        let (fault_seed, rates, policy, is_pooled) = settings;
        steps.extend((weather == Weather::Closing).then_some(Step::Close(side, close)));
        steps.extend(rest);
        Script {
            weather,
            fault_seed,
            rates,
            policy,
            is_pooled,
            steps,
        }
    })
}

fn step() -> impl Strategy<Value = Step> {
    // Lopsided, so that several operations meet on one end.
    let side = || prop_oneof![3 => Just(0), 1 => Just(1)];
    let tag = || proptest::option::of(0..TAGS);
    let wanted = proptest::option::weighted(0.6, 0..=ANY_TAG);
    let len = || prop_oneof![3 => 8..=64_usize, 2 => 65..=16_000_usize, 1 => 16_001..=LARGEST];
    let verb = prop_oneof![
        6 => (tag(), len()).prop_map(|(tag, len)| Verb::Send { tag, len }),
        2 => (1..=3_usize, len()).prop_map(|(parts, len)| Verb::Write { parts, len }),
        1 => len().prop_map(|len| Verb::Read { len }),
        1 => Just(Verb::FetchAdd),
    ];
    let start = {
        use Start::*;
        select(&[Polled, Polled, Polled, Later, Abandoned, Detached])
    };
    let touch = {
        use Touch::*;
        select(&[Poll, Poll, Drop, Drop, Drop, Forget, Cancel])
    };
    prop_oneof![
        80 => (side(), verb, start).prop_map(|(side, verb, start)| Step::Transfer(side, verb, start)),
        60 => (side(), wanted).prop_map(|(side, tag)| Step::Receive(1 - side, tag)),
        8 => (side(), 0..TAGS).prop_map(|(side, tag)| Step::Peek(1 - side, tag)),
        60 => (0..6_usize, touch).prop_map(|(which, touch)| Step::Touch(which, touch)),
        25 => (0..2_000_u64).prop_map(Step::Run),
        5 => side().prop_map(Step::Relent),
        1 => side().prop_map(Step::Flood),
    ]
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}, {:?}, pooled {:?}",
            self.rates, self.policy, self.is_pooled
        )?;
        self.steps
            .iter()
            .try_for_each(|step| write!(f, "\n  {step:?}"))
    }
}
