//! The one table of ways in which providers differ without saying so (rule 9).

use std::ffi::CStr;

use fabric_sys::version;

use super::{Capabilities, EndpointKind};

/// The fields that are visible outside `provider` say what a provider can do. The rest turn on a workaround.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quirks {
    /// It drives RDMA hardware, so its domain is tied to a device.
    pub(super) hardware: bool,
    /// It is our own, and is reached without libfabric.
    pub(crate) built_in: bool,
    /// It reaches this host only, and has no IP address.
    pub(super) local_only: bool,
    /// Its completion queue's descriptor is quiet when idle, and fires for all that needs progress.
    pub(crate) wait_fd: bool,
    /// That descriptor stays armed through an inject, and fires if the inject could not leave at once.
    pub(crate) injects_leave_it_armed: bool,
    /// Left to itself it starts threads that spin, and that race with our reading of its queues.
    pub(super) ask_for_manual_progress: bool,
    /// Capabilities that it grants and then gets wrong.
    pub(super) broken: Capabilities,
    pub(crate) injects: Injects,
    pub(crate) truncation: Truncation,
    /// It knows `FI_PEEK`. Without this it receives the message into no buffer, and so loses it.
    pub(crate) peeks: bool,
    /// It knows ignore masks. Without this, a message that comes before its receive is matched under
    /// the mask of some earlier receive, so that one use of a mask misdirects exact tags too.
    pub(crate) masks_tags: bool,
    /// A receive from one peer works without a tag too, rather than take anybody's message.
    pub(crate) directs_untagged: bool,
    /// A new untagged receive is offered only to the domain's longest stalled connection, which may be
    /// another endpoint's. One that takes many messages is offered to all, so each is posted as such.
    pub(crate) poses_as_multi_receive: bool,
    /// Only `fi_writedata` gives a write immediate data. It takes one buffer and no flags, and so
    /// completes at the endpoint's default level.
    pub(crate) needs_writedata: bool,
    /// Counters count `fi_inject`.
    pub(crate) counts_injects: bool,
    /// The provider's own codes with which it reports a truncation in place of `FI_ETRUNC`.
    pub(crate) truncation_codes: &'static [i32],
    /// Asked to report the delivery of no bytes, it never does, and sends that peer nothing more.
    pub(crate) hangs_on_empty_delivery: bool,
    /// It reports a small send as delivered once its own socket has it. A flush behind it is the proof.
    pub(crate) delivers_sends_early: bool,
    /// While a fence waits for the endpoint's earlier transfers, it blocks its link, and so the
    /// acknowledgements that the peer's own fence waits for.
    pub(crate) fence_blocks_link: bool,
    /// Messages that came before a peer's shutdown can still be received after the event.
    pub(crate) messages_outlive_shutdown: bool,
    /// `fi_shutdown` closes a descriptor that is closed again later, when it may be somebody else's.
    /// Closing the endpoint tells the peer just as well.
    pub(super) shutdown_closes_twice: bool,
    /// Whatever goes wrong with a listener's TCP socket is reported as `EINVAL`.
    pub(super) hides_bind_errors: bool,
    /// Its listener's own thread follows a null pointer if a client's first byte is 1, 2 or 3, as tcp's is.
    pub(super) crashes_on_foreign_clients: bool,
    /// Once an endpoint is closed, nothing touches the buffers of its transfers. Without this no
    /// proof ever comes, and they are leaked.
    pub(crate) endpoint_close_lets_go: bool,
    /// Removing an address is safe while that peer is still sending. shm unmaps what it then reads.
    pub(crate) removes_addresses: bool,
    /// A removed peer's messages go on naming its place in the address vector, which the next peer takes.
    pub(super) names_removed_peers: bool,
    /// It crashes on the first reply from an endpoint of the same process that needs an answer, unless
    /// each side sends under another spelling of the name, which makes it treat the peer as foreign.
    pub(super) needs_alias_within_process: bool,
    /// Its endpoints are files that their peers map, with the faults that `workarounds::shm` guards against.
    pub(super) endpoints_are_files: bool,
    /// It waits for ever for a lock that a peer holds; see `shm::LockGuard`.
    pub(super) spins_on_peers: bool,
    /// It crashes if a new peer's file is gone by the time it looks; see `shm::Unanswered`.
    pub(super) needs_a_new_peers_file: bool,
    /// It uses a link, and its record of it, after closing them; see `workarounds::rxm`.
    pub(super) follows_ended_links: bool,
    /// When a message is cut off, it reports the receive as failed once for each part of the send.
    pub(crate) repeats_failures: bool,
    /// It refuses a post to a peer that it has no link to, and connects anew; see `reactor::tx::backoff`.
    pub(crate) connects_on_retry: bool,
    /// Unless it was asked for sources, it crashes if a peer is inserted while a message waits for a receive.
    pub(crate) needs_sources: bool,
    /// A tagged receive can get the wrong message, and rxm on the same core is a safe substitute.
    ///
    /// tcp searches the unexpected messages of the whole domain, not those of the endpoint. It also keeps the offer
    /// of a large message after its connection has ended, and answers it on the next connection.
    pub(crate) yields_to_rxm: bool,
    /// It moves everything over TCP sockets, which `tcp` can follow.
    pub(super) uses_tcp: bool,
    /// It never closes the socket of a client that had yet to send its request when the listener closed.
    /// Only the listener's event queue or an epoll set names that socket.
    pub(super) forgets_silent_clients: bool,
    /// One sender's untagged messages complete in the order in which they were sent.
    pub(crate) completes_in_order: bool,
    /// A write of no bytes needs no region, and fails if the peer's card does not answer.
    pub(crate) probes_with_writes: bool,
    /// Once a region is closed, no peer touches it. Without this, the proof is what `tcp` sees on the
    /// sockets, or else the closing of every endpoint that was open at the time.
    pub(crate) region_close_lets_go: bool,
    /// `fi_cancel` ends a read, even of a peer that is frozen.
    pub(crate) cancels_reads: bool,
    /// A peer's transfer that is under way goes on reading the object of a region that has been closed.
    pub(super) follows_closed_regions: bool,
    /// Peers can reach a device's memory. On shm, one without `FI_HMEM` takes it for the host's.
    pub(crate) exposes_devices: bool,
    /// `FI_MR_VIRT_ADDR` may be offered. Given it, shm copies between processes and checks no key.
    pub(super) virtual_addresses: bool,
    /// A plain atomic may ask for `FI_DELIVERY_COMPLETE`. Given that, both ends of shm free the same
    /// bounce buffer, and later transfers from any peer share it. Without this, the atomic fetches.
    pub(crate) delivers_plain_atomics: bool,
    /// With a registration cache, it gives peers every right to all that is registered, local buffers
    /// too, and so cannot register read-only memory. No flag prevents that.
    pub(super) cache_ignores_rights: bool,
    /// It grants atomics on floats, and then takes either width for a 64-bit integer.
    pub(crate) mistakes_floats: bool,
    /// Flags for every registration.
    pub(crate) registration_flags: u64,
    /// Its completion queues overflow fatally, so each takes endpoints only up to this many entries.
    pub(crate) queue_capacity: Option<usize>,
    /// Each read of a completion queue visits all of its endpoints; see `reactor::cq`.
    pub(crate) walks_endpoints: bool,
    /// A setting that it needs, and takes only from the environment.
    pub(super) variable: Option<&'static CStr>,
    /// What to tell a user when enabling an endpoint gives `EINVAL`.
    pub(super) enable_hint: Option<&'static str>,
    /// The most peers that an endpoint takes in its life.
    pub(super) max_peers: Option<usize>,
    /// Streams are known to work well on it, so they may use it without being asked to.
    pub(crate) suits_streams: bool,
    /// The receiver fetches a larger message from its sender, and its receive waits for that.
    pub(crate) eager_limit: Option<usize>,
    /// An endpoint's transfers complete in order, so a peer that stops taking them holds up all others.
    pub(crate) shares_transmit_queue: bool,
    /// No later transfer completes until a message that was not injected has met its receive.
    pub(super) unexpected_sends_block: bool,
    /// It serves a peer's read before that peer's next message, and serves none on a closed endpoint.
    pub(crate) serves_reads_in_order: bool,
    /// It reads a dma-buf as one. Others would take the descriptor for an address.
    pub(crate) takes_dma_buf: bool,
    /// It can promise not to call CUDA, and if it will not, it calls CUDA in every transfer of device memory.
    pub(crate) can_avoid_cuda: bool,
    /// Its own size for a completion queue allows for events that we do not know of, and an overflow aborts.
    pub(crate) sizes_own_queues: bool,
    /// It aborts on an error that belongs to no operation, unless the endpoint has an event queue.
    pub(crate) needs_event_queue: bool,
    /// It has an option against reaching peers on the same host by shm's direct copy, which checks no key.
    pub(super) can_avoid_shm: bool,
    /// Ordered writes take slower packets.
    pub(crate) orders_at_a_cost: bool,
    /// It has immediate data only if it is asked for so many bytes.
    pub(super) ask_for_immediate_size: usize,
    /// It cuts a larger write into pieces, each of which delivers the immediate data.
    pub(super) largest_operation: usize,
    /// Zero if it ignores authorization keys.
    pub(super) auth_key_size: usize,
}

/// How to learn that injected transfers, which have no completion, have left (rule 7).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Injects {
    /// They have left when the call returns.
    LeaveAtOnce,
    /// The peer's provider acknowledges a write to no region once it has all that went before, and
    /// tells its program nothing. Completions cost two system calls here, and do not prove as much.
    FlushedByEmptyWrite,
    /// There is no other way, so each asks for a completion after all.
    NeedCompletions,
}

/// What a message does when it is larger than its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Truncation {
    Reported,
    /// It is reported, and the connection ends.
    DropsLink,
    /// It hangs, spins or passes for success, so receives get a second buffer to overflow into.
    Mishandled,
}

/// The settings that a provider takes only from the environment, and as soon as any provider is asked for.
pub(super) fn early_variables(library: u32) -> impl Iterator<Item = &'static CStr> {
    // See `can_avoid_shm`.
    let efa = (library < version(1, 21)).then_some(c"FI_EFA_ENABLE_SHM_TRANSFER=0");
    // Without it, cxi has no writes with immediate data.
    let cxi = library >= version(2, 5) && std::path::Path::new("/sys/class/cxi").exists();
    efa.into_iter()
        .chain(cxi.then_some(c"FI_CXI_ENABLE_WRITEDATA=1"))
}

/// efa lists this fabric first. It has no tags, atomics or order, so it is chosen only by name.
pub(super) const BARE_FABRIC: &str = "efa-direct";

/// The workarounds for rxm depend on its structures, which are known only up to here.
const NEWEST_KNOWN_RXM: u32 = version(2, 6);

/// Keeps a region out of the registration cache, where its key would outlive its closing.
const VERBS_NO_CACHE: u64 = 1 << 60;

impl Quirks {
    /// What is safe to assume of a provider that the table does not name.
    const UNKNOWN: Self = Self {
        hardware: false,
        built_in: false,
        local_only: false,
        wait_fd: true,
        injects_leave_it_armed: false,
        ask_for_manual_progress: false,
        broken: Capabilities::empty(),
        injects: Injects::NeedCompletions,
        truncation: Truncation::Reported,
        peeks: true,
        masks_tags: true,
        directs_untagged: true,
        poses_as_multi_receive: false,
        needs_writedata: false,
        counts_injects: true,
        truncation_codes: &[],
        hangs_on_empty_delivery: false,
        delivers_sends_early: false,
        fence_blocks_link: false,
        messages_outlive_shutdown: false,
        shutdown_closes_twice: false,
        hides_bind_errors: false,
        crashes_on_foreign_clients: false,
        endpoint_close_lets_go: true,
        removes_addresses: true,
        names_removed_peers: true,
        needs_alias_within_process: false,
        endpoints_are_files: false,
        spins_on_peers: false,
        needs_a_new_peers_file: false,
        follows_ended_links: false,
        repeats_failures: false,
        connects_on_retry: false,
        needs_sources: false,
        yields_to_rxm: false,
        uses_tcp: false,
        forgets_silent_clients: false,
        completes_in_order: false,
        probes_with_writes: false,
        region_close_lets_go: false,
        cancels_reads: false,
        follows_closed_regions: false,
        exposes_devices: true,
        virtual_addresses: true,
        delivers_plain_atomics: true,
        cache_ignores_rights: false,
        mistakes_floats: false,
        registration_flags: 0,
        queue_capacity: None,
        walks_endpoints: false,
        variable: None,
        enable_hint: None,
        max_peers: None,
        suits_streams: false,
        eager_limit: None,
        shares_transmit_queue: false,
        unexpected_sends_block: false,
        serves_reads_in_order: false,
        takes_dma_buf: false,
        can_avoid_cuda: false,
        sizes_own_queues: false,
        needs_event_queue: false,
        can_avoid_shm: false,
        orders_at_a_cost: false,
        ask_for_immediate_size: 0,
        largest_operation: usize::MAX,
        auth_key_size: 0,
    };

    /// Those of the loom models' provider.
    #[cfg(all(test, fabric_loom))]
    pub(crate) const FLAWLESS: Self = Self {
        injects: Injects::LeaveAtOnce,
        ..Self::UNKNOWN
    };

    pub(super) fn of(name: &str, fabric: &str, kind: EndpointKind, library: u32) -> Self {
        let (core, layer) = name.split_once(';').unwrap_or((name, ""));
        let connected = kind == EndpointKind::Connected;
        let before_2 = library < version(2, 0);
        let mut quirks = Self::UNKNOWN;
        match core {
            "tcp" | "net" => {
                quirks.uses_tcp = true;
                quirks.injects_leave_it_armed = core == "tcp" && connected;
                quirks.forgets_silent_clients = core == "tcp";
                quirks.injects = Injects::FlushedByEmptyWrite;
                quirks.delivers_sends_early = layer == "ofi_rxm";
                // Remote counters miss the writes that carry no immediate data.
                quirks.broken = Capabilities::RMA_EVENT;
                if before_2 {
                    quirks.truncation = match connected {
                        true => Truncation::DropsLink,
                        false => Truncation::Mishandled,
                    };
                }
                quirks.counts_injects = !(connected && before_2);
                quirks.walks_endpoints = core == "tcp" && connected && library < version(1, 18);
                if !connected && layer.is_empty() {
                    quirks.connects_on_retry = true;
                    quirks.completes_in_order = true;
                    quirks.directs_untagged = false;
                    quirks.yields_to_rxm = library <= NEWEST_KNOWN_RXM;
                    quirks.poses_as_multi_receive = core == "tcp";
                }
                if core == "net" {
                    quirks.wait_fd = false;
                    quirks.broken.set(Capabilities::ATOMIC, layer.is_empty());
                }
            }
            "sockets" => {
                quirks.ask_for_manual_progress = true;
                quirks.wait_fd = false;
                quirks.fence_blocks_link = true;
                quirks.messages_outlive_shutdown = true;
                quirks.shutdown_closes_twice = true;
                quirks.hides_bind_errors = true;
                quirks.crashes_on_foreign_clients = true;
                quirks.names_removed_peers = false;
            }
            "udp" => {
                quirks.truncation = Truncation::Mishandled;
                if layer.is_empty() {
                    quirks.injects = Injects::LeaveAtOnce;
                    quirks.names_removed_peers = false;
                }
            }
            fabric_local::NAME => {
                quirks.built_in = true;
                quirks.cancels_reads = true;
                quirks.local_only = true;
                quirks.injects = Injects::LeaveAtOnce;
                quirks.names_removed_peers = false;
                quirks.completes_in_order = true;
                quirks.region_close_lets_go = true;
                quirks.eager_limit = Some(fabric_local::MAX_EAGER);
            }
            "shm" | "sm2" => {
                quirks.local_only = true;
                quirks.max_peers = Some(256);
                quirks.shares_transmit_queue = core == "shm";
                quirks.unexpected_sends_block = core == "shm" && library < version(2, 5);
                quirks.serves_reads_in_order = core == "shm";
                quirks.peeks = !before_2;
                quirks.masks_tags = library >= version(1, 19);
                quirks.hangs_on_empty_delivery = before_2;
                quirks.wait_fd = false;
                quirks.injects = Injects::LeaveAtOnce;
                quirks.truncation = Truncation::Mishandled;
                // The peer copies to and from our memory itself, whenever it gets round to it.
                quirks.endpoint_close_lets_go = false;
                quirks.removes_addresses = false;
                quirks.needs_alias_within_process = core == "shm" && !before_2;
                quirks.endpoints_are_files = core == "shm";
                quirks.spins_on_peers = core == "shm" && library < version(1, 18);
                quirks.needs_a_new_peers_file = quirks.spins_on_peers;
                quirks.follows_closed_regions = core == "shm" && library >= version(1, 18);
                quirks.exposes_devices = false;
                quirks.virtual_addresses = false;
                quirks.delivers_plain_atomics = library >= version(2, 6);
            }
            "verbs" => {
                quirks.hardware = true;
                // rxm misreads it only for GDRCopy, and goes on without that.
                quirks.takes_dma_buf = library >= version(1, 20);
                quirks.cache_ignores_rights = true;
                quirks.registration_flags = VERBS_NO_CACHE;
                quirks.region_close_lets_go = true;
                if layer.is_empty() {
                    quirks.queue_capacity = Some(16 * 1024);
                    if connected {
                        quirks.probes_with_writes = true;
                        quirks.truncation = Truncation::DropsLink;
                        // `IBV_WC_LOC_LEN_ERR`, and the `IBV_WC_LOC_QP_OP_ERR` that Soft-RoCE gives instead.
                        quirks.truncation_codes = &[1, 2];
                    }
                    quirks.mistakes_floats = true;
                } else {
                    quirks.enable_hint = Some(
                        "if the device's completion queues are small, set FI_UNIVERSE_SIZE to the \
                         number of peers",
                    );
                }
                // They report success, and add the operand's address in place of its value.
                quirks
                    .broken
                    .set(Capabilities::ATOMIC, connected && before_2);
            }
            "efa" => {
                quirks.hardware = true;
                quirks.wait_fd = false;
                quirks.takes_dma_buf = library >= version(1, 20);
                quirks.can_avoid_cuda = library >= version(1, 18);
                quirks.can_avoid_shm = library >= version(1, 21) && kind == EndpointKind::Reliable;
                quirks.needs_event_queue = kind == EndpointKind::Reliable;
                quirks.largest_operation = 1 << 30;
                // It can be told to reach peers on the same host through shm.
                quirks.endpoint_close_lets_go = false;
                quirks.removes_addresses = false;
            }
            "cxi" => {
                quirks.hardware = true;
                quirks.needs_writedata = true;
                quirks.can_avoid_cuda = !before_2;
                quirks.sizes_own_queues = true;
                quirks.orders_at_a_cost = true;
                quirks.auth_key_size = 8;
                // It binds such a counter to an endpoint, but counts only on a region.
                quirks.broken = Capabilities::RMA_EVENT;
                quirks.wait_fd = false;
            }
            "psm2" | "psm3" | "opx" => {
                // psm3 also runs on sockets or on shared memory alone, and names its fabric after its first network.
                let network = fabric
                    .trim_start_matches("autoselect_one:")
                    .trim_start_matches("autoselect:");
                quirks.hardware = core != "psm3"
                    || network.starts_with("RoCE-")
                    || network.starts_with("IB/OPA-");
                quirks.auth_key_size = if core == "opx" { 0 } else { 16 };
                quirks.ask_for_immediate_size = if core == "opx" { 0 } else { 4 };
                // At the end of a write it looks for the counter in the region, which may be closed.
                quirks.broken.set(Capabilities::RMA_EVENT, core != "opx");
                quirks.wait_fd = false;
            }
            _ => {}
        }
        quirks.suits_streams = matches!(core, "shm" | "tcp")
            || quirks.built_in
            || quirks.hardware && layer != "ofi_rxd";
        // These write past a shared buffer when a message is larger than what is left of it, or hand the
        // buffer back while a message is still arriving in it.
        if !layer.is_empty() || matches!(core, "net" | "shm" | "sm2" | "efa") {
            quirks.broken |= Capabilities::MULTI_RECV;
        }
        if layer == "ofi_rxm" {
            // It would cut messages of 16 to 128 KiB into pieces. The receiver crashes or loops for ever
            // if the link ends between two of them, or if they overflow the receive.
            quirks.variable = Some(c"FI_OFI_RXM_SAR_LIMIT=0");
            quirks.eager_limit = Some(16 << 10);
            quirks.repeats_failures = true;
            quirks.connects_on_retry = true;
            quirks.needs_sources = (version(2, 1)..version(2, 5)).contains(&library);
            quirks.follows_ended_links = library <= NEWEST_KNOWN_RXM;
        }
        if layer == "ofi_rxd" {
            quirks.wait_fd = false;
            quirks.truncation = Truncation::Mishandled;
        }
        quirks
    }
}

/// Providers on which `capability` works, for the error that refuses it elsewhere.
pub(super) fn known_to_have(capability: Capabilities) -> &'static str {
    match capability {
        Capabilities::FENCE => "local and sockets",
        Capabilities::RMA_EVENT => "local, shm and sockets",
        Capabilities::MULTI_RECV => "local, sockets, and tcp from libfabric 2",
        Capabilities::RMA => "local, tcp and verbs",
        _ => "the reliable endpoints of local, tcp;ofi_rxm, verbs;ofi_rxm and shm",
    }
}
