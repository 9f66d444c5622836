//! Every random choice. Delays are counted in calls, not in time.

use fastrand::Rng;

/// How many in a hundred operations suffer each kind of fault.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    /// The post is refused with `EAGAIN`, up to 24 times.
    pub storms: u8,
    /// The completion misses up to 24 reads, so that later ones overtake it.
    pub late: u8,
    /// A transmit is refused or fails, or a message is cut off.
    pub errors: u8,
    /// A transmit's completion is withheld or missing, or its storm lasts until the injector relents.
    pub silences: u8,
    /// A receive is refused with an error.
    pub refused_receives: u8,
    /// No receive's completion is late, for a provider that promises their order.
    pub keeps_message_order: bool,
}

/// What is done to an operation, besides a storm and a delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The post returns an error.
    Refused,
    /// The post succeeds, but the provider never sees it, and an error entry follows.
    Discarded,
    /// It happens, but its entry is an error.
    Failed,
    /// It happens, but its entry waits until the injector relents or the endpoint closes.
    Withheld,
    /// It happens, and has no entry.
    Missing,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Fate {
    /// How many more times the post is refused.
    pub(crate) refusals: u32,
    pub(crate) fault: Option<Fault>,
    /// The error, if the fault is one.
    pub(crate) code: i32,
    /// The reads that its entry misses.
    pub(crate) delay: u32,
}

/// The fates of the next transmit, receive and message. Each has its own sequence, so that the order
/// in which the three interleave changes none.
pub(crate) struct Fates {
    rates: Rates,
    generators: [Rng; 3],
    pub(crate) transmit: Fate,
    pub(crate) receive: Fate,
}

const LONGEST_DELAY: u32 = 24;
/// The refusals of a storm that only relenting ends.
const STALL: u32 = u32::MAX;

impl Fault {
    /// Whether the program must hear of it as an error.
    pub fn is_error(self) -> bool {
        matches!(self, Self::Refused | Self::Discarded | Self::Failed)
    }
}

impl Fate {
    /// Counts one attempt to post, and says whether it is refused.
    pub(crate) fn refuses(&mut self) -> bool {
        let refuses = self.refusals > 0;
        if self.refusals != STALL {
            self.refusals -= u32::from(refuses);
        }
        refuses
    }
}

impl Fates {
    pub(crate) fn new(seed: u64, rates: Rates) -> Self {
        let mut parent = Rng::with_seed(seed);
        let mut fates = Self {
            rates,
            generators: [(); 3].map(|()| parent.fork()),
            transmit: Fate::default(),
            receive: Fate::default(),
        };
        fates.next_transmit();
        fates.next_receive();
        fates
    }

    pub(crate) fn next_transmit(&mut self) {
        let (rates, rng) = (self.rates, &mut self.generators[0]);
        let mut fate = Fate {
            refusals: delay(rng, rates.storms),
            fault: None,
            code: [libc::EIO, libc::ECANCELED, libc::EACCES, libc::ENOMEM][rng.usize(..4)],
            delay: delay(rng, rates.late),
        };
        if strikes(rng, rates.errors) {
            fate.fault = rng.choice([Fault::Refused, Fault::Discarded, Fault::Failed]);
        } else if strikes(rng, rates.silences) {
            match rng.u8(..5) {
                0 => fate.refusals = STALL,
                1 | 2 => fate.fault = Some(Fault::Withheld),
                _ => fate.fault = Some(Fault::Missing),
            }
        }
        self.transmit = fate;
    }

    pub(crate) fn next_receive(&mut self) {
        let (rates, rng) = (self.rates, &mut self.generators[1]);
        self.receive = Fate {
            refusals: delay(rng, rates.storms),
            fault: strikes(rng, rates.refused_receives).then_some(Fault::Refused),
            code: libc::EIO,
            delay: 0,
        };
    }

    /// The fate of the entry of a receive that has completed.
    pub(crate) fn message(&mut self) -> Fate {
        let (rates, rng) = (self.rates, &mut self.generators[2]);
        Fate {
            refusals: 0,
            fault: strikes(rng, rates.errors / 2).then_some(Fault::Failed),
            code: libc::EIO,
            delay: delay(
                rng,
                if rates.keeps_message_order {
                    0
                } else {
                    rates.late
                },
            ),
        }
    }
}

fn strikes(rng: &mut Rng, percent: u8) -> bool {
    rng.u8(..100) < percent
}

/// Most are short, since each call may cost the program a nap.
fn delay(rng: &mut Rng, percent: u8) -> u32 {
    let longest = if strikes(rng, 20) { LONGEST_DELAY } else { 3 };
    let length = rng.u32(1..=longest);
    if strikes(rng, percent) { length } else { 0 }
}
