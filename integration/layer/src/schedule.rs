//! Every random choice that the layer makes.
//!
//! An operation's fate depends only on the seed and on how many posts its endpoint accepted before
//! it, so retries and thread timing do not change it. Delays are counted in reads, not in time.

use std::env;
use std::sync::LazyLock;

use fabric_sys::{FI_COMMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MULTI_RECV};

use crate::profile::Profile;
use crate::request::{Kind, Request};

/// What is done to one operation.
pub(crate) struct Fate {
    /// The reads for which it is kept from the real provider.
    pub(crate) hold: u64,
    /// Whether, if held, it completes before it is placed.
    pub(crate) early: bool,
    /// The reads for which its completion is kept from the application.
    pub(crate) delay: u64,
}

static SEED: LazyLock<u64> = LazyLock::new(|| {
    env::var("FABRIC_LAYER_SEED").map_or(0, |seed| {
        seed.parse().expect("FABRIC_LAYER_SEED is a number")
    })
});

/// Whether this misbehaviour is asked for.
pub(crate) fn has_fault(name: &str) -> bool {
    static FAULT: LazyLock<String> =
        LazyLock::new(|| env::var("FABRIC_LAYER_FAULT").unwrap_or_default());
    *FAULT == name
}

/// Delays are short because an idle application reads only once in each back-off.
pub(crate) fn fate(profile: &Profile, request: &Request, ordinal: u64) -> Fate {
    let mut state = mix(*SEED) ^ ordinal;
    let mut below = |limit: u64| {
        state = mix(state);
        state % limit
    };
    let may_hold = request.kind == Kind::Write && !profile.orders_writes();
    // The entry that releases a multi-receive buffer has to stay behind those of its messages.
    let may_delay =
        !request.kind.receives() || (profile.late_receives && !request.has(FI_MULTI_RECV));
    Fate {
        hold: if may_hold && below(3) == 0 {
            2 + below(7)
        } else {
            0
        },
        early: !request.has(FI_DELIVERY_COMPLETE | FI_COMMIT_COMPLETE) && below(4) != 0,
        delay: if may_delay && below(2) == 0 {
            1 + below(3)
        } else {
            0
        },
    }
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
