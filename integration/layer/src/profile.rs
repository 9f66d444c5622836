//! What each made-up provider offers and demands.

use fabric_sys::*;

/// One endpoint type of a made-up provider.
pub(crate) struct Profile {
    pub(crate) name: &'static str,
    /// Ends the fabric's name, which is all `fi_fabric` has to tell a provider's profiles apart.
    pub(crate) fabric_suffix: &'static str,
    pub(crate) endpoint: fi_ep_type,
    pub(crate) protocol: u32,
    pub(crate) real_name: &'static str,
    pub(crate) real_protocol: u32,
    pub(crate) caps: u64,
    pub(crate) mode: u64,
    pub(crate) mr_mode: u32,
    /// Provider flags that registration accepts and ignores.
    pub(crate) mr_flags: u64,
    /// Writes are placed out of order unless this has `FI_ORDER_WAW`.
    pub(crate) order: u64,
    pub(crate) cq_data_size: usize,
    pub(crate) max_msg_size: usize,
    pub(crate) prefix_size: usize,
    /// It asks for a prefix if it may, though it needs none, and then does not skip it.
    pub(crate) takes_any_prefix: bool,
    /// `fi_writemsg` takes `FI_REMOTE_CQ_DATA`.
    pub(crate) writemsg_has_data: bool,
    pub(crate) tag_bits: u64,
    /// Whether receives complete out of order, as transmits always do. They still match in order.
    pub(crate) late_receives: bool,
    /// The least size of a completion queue that leaves room for the card's own events.
    pub(crate) least_queue_size: usize,
    pub(crate) takes_dma_buf: bool,
    /// It needs an event queue, and reaches its own host through shm unless it is told not to.
    pub(crate) is_efa_rdm: bool,
}

pub(crate) static PROFILES: [Profile; 3] = [EFA, EFA_DATAGRAM, CXI];

/// Where peers may be: granted on request, if the real provider grants it.
pub(crate) const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;

const EFA_MR_NO_CACHE: u64 = 1 << 60;
const MESSAGES: u64 = FI_MSG | FI_SEND | FI_RECV | FI_SOURCE;
const MATCHING: u64 = FI_TAGGED | FI_DIRECTED_RECV | FI_MULTI_RECV;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

const EFA: Profile = Profile {
    name: "efa",
    fabric_suffix: "",
    endpoint: FI_EP_RDM,
    protocol: FI_PROTO_EFA,
    real_name: "tcp;ofi_rxm",
    real_protocol: FI_PROTO_RXM,
    caps: MESSAGES | MATCHING | ONE_SIDED | FI_HMEM,
    mode: FI_CONTEXT2,
    mr_mode: FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
    mr_flags: EFA_MR_NO_CACHE,
    order: FI_ORDER_SAS,
    cq_data_size: 4,
    max_msg_size: 8 << 20,
    prefix_size: 0,
    takes_any_prefix: true,
    writemsg_has_data: true,
    tag_bits: u64::MAX,
    late_receives: false,
    least_queue_size: 0,
    takes_dma_buf: true,
    is_efa_rdm: true,
};

const EFA_DATAGRAM: Profile = Profile {
    fabric_suffix: "-dgram",
    endpoint: FI_EP_DGRAM,
    real_name: "udp",
    real_protocol: FI_PROTO_UDP,
    caps: MESSAGES,
    mode: FI_CONTEXT2 | FI_MSG_PREFIX,
    order: FI_ORDER_NONE,
    cq_data_size: 0,
    max_msg_size: 1472,
    prefix_size: 40,
    is_efa_rdm: false,
    takes_any_prefix: false,
    ..EFA
};

const CXI: Profile = Profile {
    name: "cxi",
    protocol: FI_PROTO_CXI,
    // The real one has multi-receive, but the rxm underneath reorders and invents messages there.
    caps: EFA.caps & !FI_MULTI_RECV,
    mode: 0,
    mr_mode: FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
    mr_flags: 0,
    order: FI_ORDER_SAS | FI_ORDER_WAW | FI_ORDER_RMA_WAW | FI_ORDER_ATOMIC_WAW,
    cq_data_size: 8,
    max_msg_size: 1 << 30,
    takes_any_prefix: false,
    writemsg_has_data: false,
    tag_bits: (1 << 48) - 1,
    late_receives: true,
    least_queue_size: 131_072,
    takes_dma_buf: false,
    is_efa_rdm: false,
    ..EFA
};

impl Profile {
    /// The profile that a fabric belongs to, and the real fabric's name.
    pub(crate) fn of_fabric<'a>(
        provider: &str,
        fabric: &'a str,
    ) -> Option<(&'static Self, &'a str)> {
        PROFILES
            .iter()
            .filter(|profile| profile.name.eq_ignore_ascii_case(provider))
            .filter_map(|profile| Some((profile, fabric.strip_suffix(profile.fabric_suffix)?)))
            .min_by_key(|(_, real)| real.len())
    }

    pub(crate) fn has_mr_mode(&self, bit: u32) -> bool {
        self.mr_mode & bit != 0
    }

    pub(crate) fn orders_writes(&self) -> bool {
        self.order & FI_ORDER_WAW != 0
    }

    pub(crate) fn max_ordered_write(&self) -> usize {
        if self.orders_writes() {
            self.max_msg_size
        } else {
            0
        }
    }
}
