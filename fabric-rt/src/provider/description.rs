//! What a provider offers on one domain.

use std::fmt;
use std::net::IpAddr;

use fabric_sys as sys;

use super::{Info, PciAddress, Quirks};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result};

/// The most buffers in one operation. Few providers take more.
pub(crate) const MAX_PARTS: usize = 4;

/// The kind of endpoint that a domain serves. A domain serves one kind only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EndpointKind {
    /// Listeners and connections: `FI_EP_MSG`.
    Connected,
    /// Reliable and connectionless: `FI_EP_RDM`.
    Reliable,
    /// Unreliable and connectionless: `FI_EP_DGRAM`.
    Datagram,
}

bitflags::bitflags! {
    /// What a provider can do. The names and values are libfabric's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// Messages without a tag.
        const MSG = sys::FI_MSG;
        /// Reading and writing a peer's memory.
        const RMA = sys::FI_RMA;
        /// Messages with a tag.
        const TAGGED = sys::FI_TAGGED;
        /// Atomic operations on a peer's memory.
        const ATOMIC = sys::FI_ATOMIC;
        /// One receive buffer takes many messages.
        const MULTI_RECV = sys::FI_MULTI_RECV;
        /// A transfer can be made to wait for the earlier ones to its peer.
        const FENCE = sys::FI_FENCE;
        /// Counters count what peers read and write.
        const RMA_EVENT = sys::FI_RMA_EVENT;
        /// A received message tells who sent it.
        const SOURCE = sys::FI_SOURCE;
        /// A receive can ask for one sender.
        const DIRECTED_RECV = sys::FI_DIRECTED_RECV;
        /// It may be able to reach a device's memory. A domain has it only if it is named, or the domain
        /// is built [for a device](crate::DomainBuilder::for_device).
        const HMEM = sys::FI_HMEM;
    }

    /// Which transfers to one peer take effect in the order in which they were started.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Ordering: u64 {
        /// A send after a send.
        const SEND_AFTER_SEND = sys::FI_ORDER_SAS;
        /// A write after a write.
        const WRITE_AFTER_WRITE = sys::FI_ORDER_WAW;
        /// A send after a write.
        const SEND_AFTER_WRITE = sys::FI_ORDER_SAW;
        /// A read after a write.
        const READ_AFTER_WRITE = sys::FI_ORDER_RAW;
    }
}

/// How the network should treat a domain's traffic. Providers without classes ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TrafficClass {
    /// No special treatment.
    BestEffort,
    /// Small messages that must arrive soon.
    LowLatency,
    /// The highest priority that a user may ask for.
    DedicatedAccess,
    /// Large transfers. On tcp this turns Nagle's algorithm on.
    BulkData,
    /// Whatever bandwidth is left over.
    Scavenger,
    /// Management of the network itself.
    NetworkControl,
    /// A differentiated-services code point, from 0 to 63.
    Dscp(u8),
}

/// One provider on one domain, for one kind of endpoint, with its capabilities and limits.
#[derive(Clone)]
pub struct Provider {
    pub(super) name: String,
    pub(super) fabric: String,
    domain: String,
    kind: EndpointKind,
    address: Option<IpAddr>,
    library_version: u32,
    capabilities: Capabilities,
    ordering: Ordering,
    max_message_size: usize,
    inject_size: usize,
    immediate_size: usize,
    /// The bits of a tag that the provider carries.
    pub(crate) tag_bits: u64,
    transmit_depth: usize,
    receive_depth: usize,
    pub(crate) transmit_parts: usize,
    pub(crate) receive_parts: usize,
    pub(crate) ordered_write_size: usize,
    pub(crate) prefix_size: usize,
    pub(crate) key_size: usize,
    pub(crate) address_format: u32,
    pub(crate) immediates_use_receives: bool,
    pub(super) pci_address: Option<PciAddress>,
    mr_mode: u32,
    pub(crate) quirks: Quirks,
}

impl Provider {
    pub(super) fn describe(info: &Info, kind: EndpointKind) -> Self {
        let (name, fabric) = (info.provider_name(), info.fabric_name());
        let library_version = info.library().version();
        let mut quirks = Quirks::of(&name, &fabric, kind, library_version);
        let (general, domain, endpoint) = (info.general(), info.domain(), info.endpoint());
        let (transmit, receive) = (info.transmit(), info.receive());
        let tells_senders_apart = general.caps & (sys::FI_SOURCE | sys::FI_DIRECTED_RECV) != 0;
        quirks.removes_addresses &= !(quirks.names_removed_peers && tells_senders_apart);
        let prefixed = general.mode & sys::FI_MSG_PREFIX != 0;
        let prefix_size = if prefixed {
            endpoint.msg_prefix_size
        } else {
            0
        };
        let source = info.source().and_then(|source| source.socket_addr());
        Self {
            name,
            fabric,
            domain: domain.name,
            kind,
            address: source.map(|source| source.ip()),
            library_version,
            capabilities: Capabilities::from_bits_truncate(general.caps) - quirks.broken,
            ordering: Ordering::from_bits_truncate(transmit.msg_order & receive.msg_order),
            max_message_size: endpoint.max_msg_size.saturating_sub(prefix_size).max(1),
            inject_size: transmit.inject_size,
            immediate_size: domain.cq_data_size.min(8),
            transmit_depth: transmit.size.max(2),
            receive_depth: receive.size.max(1),
            transmit_parts: transmit.iov_limit.clamp(1, MAX_PARTS),
            tag_bits: match endpoint.mem_tag_format {
                0 => u64::MAX,
                format => u64::MAX >> format.leading_zeros(),
            },
            receive_parts: receive.iov_limit,
            ordered_write_size: endpoint.max_order_waw_size,
            prefix_size,
            key_size: domain.key_size,
            address_format: general.addr_format,
            immediates_use_receives: (general.mode | receive.mode) & sys::FI_RX_CQ_DATA != 0,
            pci_address: info.pci_address(),
            mr_mode: domain.mr_mode,
            quirks,
        }
    }

    /// The provider's name, such as `tcp` or `verbs;ofi_rxm`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the network.
    pub fn fabric_name(&self) -> &str {
        &self.fabric
    }

    /// The name of the interface or device.
    pub fn domain_name(&self) -> &str {
        &self.domain
    }

    /// The kind of endpoint that it serves.
    pub fn endpoint_kind(&self) -> EndpointKind {
        self.kind
    }

    /// The local IP address, on providers that have one.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// Whether it is known to drive RDMA hardware.
    pub fn is_hardware(&self) -> bool {
        self.quirks.hardware
    }

    /// Whether it reaches only processes on this host, as shm does. Its endpoints have no IP address.
    pub fn is_host_local(&self) -> bool {
        self.quirks.local_only
    }

    /// The most peers that one endpoint takes, if the provider has such a limit. A peer that was removed
    /// still counts, so open a new endpoint to go beyond it.
    pub fn max_peers(&self) -> Option<usize> {
        self.quirks.max_peers
    }

    /// Whether a message above the [inject size](Self::inject_size) keeps the endpoint's later transfers
    /// from completing until it has met its receive, as on shm before libfabric 2.
    pub fn unexpected_sends_block(&self) -> bool {
        self.quirks.unexpected_sends_block
    }

    /// Whether traffic wakes a sleeping domain. Otherwise its thread looks at growing intervals, of
    /// up to 10 ms.
    pub fn wakes_sleepers(&self) -> bool {
        self.quirks.wait_fd
    }

    /// The major and minor version of the libfabric that is loaded. For `local`, it is that of
    /// the interface which the provider implements.
    pub fn library_version(&self) -> (u32, u32) {
        (self.library_version >> 16, self.library_version & 0xffff)
    }

    /// What it granted, less what it is known to do wrongly.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// The ordering that it granted.
    pub fn ordering(&self) -> Ordering {
        self.ordering
    }

    /// The size of the largest write that [`WRITE_AFTER_WRITE`](Ordering::WRITE_AFTER_WRITE) holds for.
    pub fn ordered_write_size(&self) -> usize {
        self.ordered_write_size
    }

    /// The size of the largest message. Larger reads and writes are split.
    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// The size up to which the provider copies a transfer at once, so that it needs no completion.
    pub fn inject_size(&self) -> usize {
        self.inject_size
    }

    /// The number of bytes of immediate data that a transfer can carry.
    pub fn immediate_size(&self) -> usize {
        self.immediate_size
    }

    /// The number of transfers that an endpoint can have in flight.
    pub fn transmit_depth(&self) -> usize {
        self.transmit_depth
    }

    /// The number of receives that an endpoint can have posted.
    pub fn receive_depth(&self) -> usize {
        self.receive_depth
    }

    /// Whether both describe the same provider on the same domain, whatever each was granted.
    pub(crate) fn is_same_place(&self, other: &Self) -> bool {
        (&self.name, self.kind, self.address) == (&other.name, other.kind, other.address)
            && (&self.fabric, &self.domain) == (&other.fabric, &other.domain)
    }

    /// Whether `address`, which is no IP address, has the form that the provider gives its endpoints.
    pub(crate) fn could_have_named(&self, address: &Address) -> bool {
        // shm's names are files in one directory, which it names `process:user:number`.
        let is_file_name = |name: &str| name.chars().all(|c| c.is_ascii_digit() || c == ':');
        if self.quirks.built_in {
            return fabric_local::is_address(&address.to_string());
        }
        !self.quirks.endpoints_are_files
            || (address.to_string().strip_prefix("fi_shm://")).is_some_and(is_file_name)
    }

    /// Whether the provider demands this `FI_MR_*` mode.
    pub(crate) fn demands(&self, mr_mode: u32) -> bool {
        self.mr_mode & mr_mode != 0
    }

    /// Whether one registration serves local buffers on all of the domain's endpoints.
    pub(crate) fn registers_buffers_once(&self) -> bool {
        self.demands(sys::FI_MR_LOCAL) && !self.demands(sys::FI_MR_ENDPOINT)
    }

    #[inline]
    pub(crate) fn require(&self, capability: Capabilities) -> Result<()> {
        if self.capabilities.contains(capability) {
            return Ok(());
        }
        Err(self.lacks(capability))
    }

    #[cold]
    fn lacks(&self, capability: Capabilities) -> Error {
        let reason = if self.quirks.broken.contains(capability) {
            "this provider is known to get it wrong"
        } else {
            "the provider lacks it, or the domain was built without it"
        };
        let able = super::quirks::known_to_have(capability);
        let cause = format!("{capability} is not available: {reason}; it works on {able}");
        Error::new(ErrorKind::Unsupported, cause)
    }

    /// Providers would refuse a wider tag, or cut it short and so mistake it for another.
    #[inline]
    pub(crate) fn check_tag(&self, tag: u64) -> Result<()> {
        self.require(Capabilities::TAGGED)?;
        if tag & !self.tag_bits != 0 {
            let bits = self.tag_bits.count_ones();
            let cause = format!("the tag {tag:#x} is wider than the provider's {bits} bits");
            return Err(Error::invalid(cause));
        }
        Ok(())
    }

    /// An offset this large would wrap round in the target's check of its range.
    #[inline]
    pub(crate) fn check_remote_address(&self, address: u64) -> Result<()> {
        if address >> 63 != 0 && !self.demands(sys::FI_MR_VIRT_ADDR) {
            let cause = format!("{address:#x} is no offset into a region");
            return Err(Error::invalid(cause));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_immediate(&self, value: u64) -> Result<()> {
        let size = self.immediate_size;
        if size == 0 {
            let cause = "the provider carries no immediate data; tcp, shm and verbs do";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        if size < 8 && value >> (8 * size) != 0 {
            let cause =
                format!("immediate data {value:#x} is wider than the provider's {size} bytes");
            return Err(Error::invalid(cause));
        }
        Ok(())
    }
}

impl EndpointKind {
    pub(super) const ALL: [Self; 3] = [Self::Connected, Self::Reliable, Self::Datagram];

    pub(super) fn to_raw(self) -> sys::fi_ep_type {
        match self {
            Self::Connected => sys::FI_EP_MSG,
            Self::Reliable => sys::FI_EP_RDM,
            Self::Datagram => sys::FI_EP_DGRAM,
        }
    }
}

impl TrafficClass {
    pub(super) fn to_raw(self) -> Result<u32> {
        Ok(match self {
            Self::BestEffort => sys::FI_TC_BEST_EFFORT,
            Self::LowLatency => sys::FI_TC_LOW_LATENCY,
            Self::DedicatedAccess => sys::FI_TC_DEDICATED_ACCESS,
            Self::BulkData => sys::FI_TC_BULK_DATA,
            Self::Scavenger => sys::FI_TC_SCAVENGER,
            Self::NetworkControl => sys::FI_TC_NETWORK_CTRL,
            Self::Dscp(point @ ..64) => sys::FI_TC_DSCP | u32::from(point),
            Self::Dscp(point) => return Err(Error::invalid(format!("DSCP {point} is above 63"))),
        })
    }
}

impl fmt::Display for EndpointKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Connected => "connected",
            Self::Reliable => "reliable",
            Self::Datagram => "datagram",
        })
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}) on {}", self.name, self.kind, self.domain)?;
        self.address.map_or(Ok(()), |ip| write!(f, " at {ip}"))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} with {}", self.capabilities)
    }
}
