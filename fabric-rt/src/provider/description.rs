//! What a provider offers on one domain.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use fabric_sys as sys;

use super::{Info, PciAddress, Quirks};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result};

/// The most buffers in one operation. Few providers take more.
pub(crate) const MAX_PARTS: usize = 4;
/// psm3 says that its queues have no limit.
const MAX_DEPTH: usize = 1 << 20;

/// The kind of endpoint that a domain serves. Each domain serves only one kind.
#[doc(alias = "fi_ep_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EndpointKind {
    /// Listeners and connections, which libfabric calls `FI_EP_MSG`.
    #[doc(alias = "FI_EP_MSG")]
    Connected,
    /// Reliable connectionless endpoints, which libfabric calls `FI_EP_RDM`.
    #[doc(alias = "FI_EP_RDM")]
    Reliable,
    /// Unreliable connectionless endpoints, which libfabric calls `FI_EP_DGRAM`.
    #[doc(alias = "FI_EP_DGRAM")]
    Datagram,
}

bitflags::bitflags! {
    /// The features that a provider supports. The names and values are libfabric's, without the prefix `FI_`.
    ///
    /// ```
    /// # fn main() -> fabric_async::Result<()> {
    /// use fabric_async::Capabilities;
    ///
    /// # let domain = fabric_async::Domain::builder().provider("local").build()?;
    /// let capabilities = domain.provider().capabilities();
    /// assert!(capabilities.contains(Capabilities::RMA | Capabilities::ATOMIC));
    /// # Ok(()) }
    /// ```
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
        /// One receive buffer can hold many messages.
        const MULTI_RECV = sys::FI_MULTI_RECV;
        /// A transfer can be made to wait until the earlier transfers to the same peer have completed.
        const FENCE = sys::FI_FENCE;
        /// Counters can count the reads and writes that peers make to local memory.
        const RMA_EVENT = sys::FI_RMA_EVENT;
        /// A received message identifies its sender.
        const SOURCE = sys::FI_SOURCE;
        /// A receive can be limited to one sender.
        const DIRECTED_RECV = sys::FI_DIRECTED_RECV;
        /// The provider may be able to access a device's memory. A domain has this capability only if you ask
        /// for it explicitly, or build the domain [for a device](crate::DomainBuilder::for_device).
        const HMEM = sys::FI_HMEM;
    }

    /// The guarantees that transfers to one peer take effect in the order in which they were started.
    ///
    /// Each flag covers one pair of operations. [`Provider::ordering`] returns the flags that a domain has.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Ordering: u64 {
        /// A send does not overtake an earlier send (`FI_ORDER_SAS`).
        const SEND_AFTER_SEND = sys::FI_ORDER_SAS;
        /// A write does not overtake an earlier write (`FI_ORDER_WAW`).
        const WRITE_AFTER_WRITE = sys::FI_ORDER_WAW;
        /// A send does not overtake an earlier write (`FI_ORDER_SAW`).
        const SEND_AFTER_WRITE = sys::FI_ORDER_SAW;
        /// A read does not overtake an earlier write (`FI_ORDER_RAW`).
        const READ_AFTER_WRITE = sys::FI_ORDER_RAW;
    }
}

/// How the network should treat a domain's traffic. Providers without traffic classes ignore it.
///
/// Set it with [`DomainBuilder::traffic_class`](crate::DomainBuilder::traffic_class).
#[doc(alias = "tclass")]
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
    /// Background traffic, which uses whatever bandwidth is left over.
    Scavenger,
    /// Management of the network itself.
    NetworkControl,
    /// A differentiated-services code point, from 0 to 63.
    Dscp(u8),
}

/// Describes what one provider offers on one device or interface, for one kind of endpoint.
///
/// [`providers`](crate::providers) lists what is available, and [`Domain::provider`](crate::Domain::provider)
/// describes a domain that is open.
///
/// ```
/// # fn main() -> fabric_async::Result<()> {
/// use fabric_async::{Domain, EndpointKind};
///
/// let domain = Domain::builder().provider("tcp").address([127, 0, 0, 1]).build()?;
/// let provider = domain.provider();
/// assert_eq!(provider.name(), "tcp");
/// assert_eq!(provider.endpoint_kind(), EndpointKind::Connected);
/// assert!(!provider.is_hardware());
/// assert!(provider.inject_size() <= provider.max_message_size());
/// # Ok(()) }
/// ```
#[doc(alias = "fi_info")]
#[derive(Clone)]
pub struct Provider {
    pub(super) name: String,
    pub(super) fabric: String,
    pub(super) domain: String,
    pub(super) kind: EndpointKind,
    pub(super) address: Option<IpAddr>,
    library_version: u32,
    capabilities: Capabilities,
    ordering: Ordering,
    pub(super) max_message_size: usize,
    inject_size: usize,
    immediate_size: usize,
    /// The bits of a tag that the provider carries.
    pub(crate) tag_bits: u64,
    transmit_depth: usize,
    receive_depth: usize,
    pub(crate) transmit_parts: usize,
    /// The most remote ranges in one read or write.
    pub(crate) remote_parts: usize,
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
        let is_bare = fabric == super::quirks::BARE_FABRIC;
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
            max_message_size: endpoint
                .max_msg_size
                .saturating_sub(prefix_size)
                .clamp(1, quirks.largest_operation),
            // It injects no writes, though it names one limit for all.
            inject_size: if is_bare { 0 } else { transmit.inject_size },
            immediate_size: domain.cq_data_size.min(8),
            transmit_depth: transmit.size.clamp(2, MAX_DEPTH),
            receive_depth: receive.size.clamp(1, MAX_DEPTH),
            transmit_parts: transmit.iov_limit.clamp(1, MAX_PARTS),
            remote_parts: transmit
                .rma_iov_limit
                .min(transmit.iov_limit)
                .clamp(1, MAX_PARTS),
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

    /// Returns the provider's name, such as `tcp` or `verbs;ofi_rxm`.
    #[doc(alias = "prov_name")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name that the provider gives to the network, such as a subnet on tcp.
    pub fn fabric_name(&self) -> &str {
        &self.fabric
    }

    /// Returns the name of the interface or device, such as `eth0` or `mlx5_0`.
    pub fn domain_name(&self) -> &str {
        &self.domain
    }

    /// Returns the kind of endpoint that a domain on this provider serves.
    pub fn endpoint_kind(&self) -> EndpointKind {
        self.kind
    }

    /// Returns the local IP address, or `None` if the provider does not use IP addresses.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// Returns whether the provider is known to drive RDMA hardware.
    pub fn is_hardware(&self) -> bool {
        self.quirks.hardware
    }

    /// Returns whether the provider reaches only processes on this host, as local and shm do. The endpoints
    /// of such a provider have no IP address.
    pub fn is_host_local(&self) -> bool {
        self.quirks.local_only
    }

    /// Returns the maximum number of peers of one endpoint, if the provider has such a limit.
    ///
    /// A peer that has been removed still counts, so you must open a new endpoint to go beyond the limit.
    pub fn max_peers(&self) -> Option<usize> {
        self.quirks.max_peers
    }

    /// Returns whether a message for which no receive is posted delays the sender's other transfers.
    ///
    /// If so, a message above the [inject size](Self::inject_size) keeps the endpoint's later transfers from
    /// completing until the peer posts a matching receive. This is the case on shm before libfabric 2.
    pub fn unexpected_sends_block(&self) -> bool {
        self.quirks.unexpected_sends_block
    }

    /// Returns whether incoming traffic wakes the domain's thread when it is asleep.
    ///
    /// If it does not, the thread polls the provider at intervals that grow while the domain is idle, up to
    /// 10 ms.
    pub fn wakes_sleepers(&self) -> bool {
        self.quirks.wait_fd
    }

    /// Returns the major and minor version of the libfabric that is loaded. For the provider `local`, it
    /// returns the version of libfabric's interface that the provider implements.
    #[doc(alias = "fi_version")]
    pub fn library_version(&self) -> (u32, u32) {
        (self.library_version >> 16, self.library_version & 0xffff)
    }

    /// Returns the capabilities that the provider granted, without those that it is known to implement
    /// incorrectly.
    #[doc(alias = "caps")]
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Returns the ordering guarantees that the provider granted.
    #[doc(alias = "msg_order")]
    pub fn ordering(&self) -> Ordering {
        self.ordering
    }

    /// Returns the size in bytes of the largest write for which
    /// [`WRITE_AFTER_WRITE`](Ordering::WRITE_AFTER_WRITE) holds.
    #[doc(alias = "max_order_waw_size")]
    pub fn ordered_write_size(&self) -> usize {
        self.ordered_write_size
    }

    /// Returns the size in bytes of the largest message. Reads and writes may be larger, because the library
    /// splits them.
    #[doc(alias = "max_msg_size")]
    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// Returns the size in bytes of the largest transfer that can be injected. The provider copies such a
    /// transfer immediately, so there is no completion to wait for.
    pub fn inject_size(&self) -> usize {
        self.inject_size
    }

    /// Returns how many bytes of immediate data a transfer can carry, from 0 to 8.
    #[doc(alias = "cq_data_size")]
    pub fn immediate_size(&self) -> usize {
        self.immediate_size
    }

    /// Returns how many transfers an endpoint can have in flight.
    pub fn transmit_depth(&self) -> usize {
        self.transmit_depth
    }

    /// Returns how many receives an endpoint can have posted.
    pub fn receive_depth(&self) -> usize {
        self.receive_depth
    }

    fn place(&self) -> ([&str; 3], EndpointKind, Option<IpAddr>) {
        (
            [&self.name, &self.fabric, &self.domain],
            self.kind,
            self.address,
        )
    }

    /// Whether `address`, which is no IP address, has the form that the provider gives its endpoints.
    pub(crate) fn could_have_named(&self, address: &Address) -> bool {
        // shm's names are files in one directory, and consist of numbers and colons.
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
            let cause = "the provider carries no immediate data; local, tcp and verbs do";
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

/// Two providers are equal if they have the same name, fabric, domain, address and kind of endpoint. Their
/// capabilities and limits are not compared.
impl PartialEq for Provider {
    fn eq(&self, other: &Self) -> bool {
        self.place() == other.place()
    }
}

impl Eq for Provider {}

impl Hash for Provider {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.place().hash(state);
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} with {}", self.capabilities)
    }
}
