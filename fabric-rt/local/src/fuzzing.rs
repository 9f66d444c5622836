//! A peer that breaks the protocol, for the fuzzer and for the tests.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use fabric_sys::{FI_ADDR_UNSPEC, FI_REMOTE_READ, FI_REMOTE_WRITE};

use crate::completion::{Queue, Report};
use crate::domain::{AddressVector, Domain};
use crate::link::{Channel, Options, Side, Verb};
use crate::matching::{Filter, Receive};
use crate::name::Name;
use crate::record::{self, Label};
use crate::region::Target;
use crate::shared::{Mapping, Words};
use crate::socket::{self, Hello};
use crate::span::{Span, Spans};
use crate::wake::DOORBELL_LEN;

/// The victim's memory: a part that peers may write, one that they may only read, and one for its operations.
/// A guard of the same size lies on either side of each.
const PART: usize = 256;
const WRITABLE: usize = PART;
const READ_ONLY: usize = 3 * PART;
const BUFFER: usize = 5 * PART;
const FILL: u8 = 0xa5;
pub(crate) const REPORT: Report = Report {
    context: std::ptr::null_mut(),
    wants_entry: true,
};

/// A domain with one enabled endpoint. That, its queue and its address vector each have the number 0.
pub(crate) fn open_domain() -> Domain {
    let mut domain = Domain::new().unwrap();
    let queue = domain.completions.queues.insert(Queue::new(0));
    let id = domain.open_endpoint(Name::random().unwrap());
    let endpoint = &mut domain.endpoints[id];
    endpoint.vector = Some(domain.vectors.insert(AddressVector::default()));
    (endpoint.bindings.transmit, endpoint.bindings.receive) = (Some(queue), Some(queue));
    domain.enable(id).unwrap();
    domain
}

/// Makes a link to the domain's endpoint, and gives our end of it and its address there.
pub(crate) fn connect(domain: &mut Domain) -> (Channel, u64) {
    let socket = socket::connect(&domain.endpoints[0].name).unwrap();
    let (memory, file) = Mapping::create(Channel::MEMORY_LEN).unwrap();
    let (_, doorbell) = Mapping::create(DOORBELL_LEN).unwrap();
    let name = Name::random().unwrap();
    let hello = Hello {
        bit: 0,
        key: 0,
        name,
    };
    (hello.send(&socket, [file.as_fd(), doorbell.as_fd()])).unwrap();
    // It is what looks at the sockets at once.
    let _ = domain.prepare_to_sleep();
    let channel = Channel::new(socket, memory, hello.key, Side::Connecting);
    (channel, domain.insert_address(0, hello.name))
}

pub(crate) fn post_receive(domain: &mut Domain, span: Span<'static>, tag: Option<u64>) {
    let (source, ignore) = (FI_ADDR_UNSPEC, u64::MAX);
    let receive = Receive {
        filter: Filter {
            source,
            tag,
            ignore,
        },
        spans: Spans::from_buf([span]),
        report: REPORT,
        multi: None,
    };
    domain.receive(0, receive).unwrap();
}

/// Has a peer write any records and any words of a link's memory, while its victim uses the link.
///
/// # Panics
///
/// If the victim's memory changes where it must not, or another link stops working.
pub fn link(input: &[u8]) {
    let mut memory = [FILL; 7 * PART];
    // SAFETY: the memory outlives the domain, and is not used otherwise until that is gone.
    let whole = unsafe { Span::new(memory.as_mut_ptr(), memory.len()) };
    let [writable, read_only, buffer] =
        [WRITABLE, READ_ONLY, BUFFER].map(|at| whole.skip(at).take(PART));
    let mut victim = open_domain();
    (victim
        .regions
        .insert(0, writable, FI_REMOTE_READ | FI_REMOTE_WRITE))
    .unwrap();
    (victim.regions.insert(1, read_only, FI_REMOTE_READ)).unwrap();
    let ((mut peer, address), (mut bystander, bystander_address)) =
        (connect(&mut victim), connect(&mut victim));

    // Small numbers reach deepest, and those near the top show overflows.
    let word = |byte: u8| i64::from(byte.cast_signed()).cast_unsigned();
    for step in input.chunks_exact(12) {
        let words: [u64; 6] = std::array::from_fn(|index| word(step[6 + index]));
        let (len, tag) = (usize::from(step[4]), (step[5] % 2 == 0).then_some(0));
        let options = Options {
            report: REPORT,
            data: None,
            ack: step[2] & (record::ACK | record::ACK_MATCH),
            is_injected: false,
            is_fenced: false,
        };
        let (to, target) = ((0, address), Target { key: 0, offset: 0 });
        let label = Label::new(step[1] % 10, step[2], u16::from(step[3] % 4));
        match step[0] % 12 {
            0..=2 => _ = peer.write(label, words, len, |_| ()),
            3 => _ = peer.write(label, [words[0], words[1]], len, |_| ()),
            4 => {
                _ = peer.write(
                    label,
                    [
                        words[0],
                        words[1],
                        words[2],
                        0,
                        u64::from_le_bytes([
                            step[9] % 3,
                            step[10] % 12,
                            step[11] % 20,
                            0,
                            0,
                            0,
                            0,
                            0,
                        ]),
                    ],
                    len,
                    |_| (),
                )
            }
            // The words of the header, and the stamps and heads of the first records.
            5 => (peer.memory).store(
                256 * (len % 4) + 8 * usize::from(step[1] % 3),
                words[0],
                Relaxed,
            ),
            6 => (peer.memory).store(
                4096 + 8 * len,
                u64::from_le_bytes(step[4..].try_into().unwrap()),
                Relaxed,
            ),
            7 => post_receive(&mut victim, buffer.take(len), tag),
            8 => _ = victim.send(to, tag, &[buffer.take(len)], options),
            9 => _ = victim.access(to, Verb::Read(target), (&[buffer.take(len)], len), options),
            10 => _ = victim.prepare_to_sleep(),
            _ => _ = victim.progress(),
        }
        peer.notify();
    }

    let label = Label::new(record::WRITE, record::HAS_DATA, 0);
    assert!(bystander.write(label, [0, 0, 0, 7, 0, 0], 0, |_| ()));
    bystander.notify();
    let is_served = (0..1000).any(|_| {
        victim.progress();
        let mut entries = victim.completions.queues[0].entries.drain(..);
        entries.any(|one| one.source == bystander_address && one.entry.data == 7)
    });
    assert!(is_served, "another link is not served");
    drop(victim);
    for (start, part) in (0..).step_by(PART).zip(memory.chunks(PART)) {
        let may_change = start == WRITABLE || start == BUFFER;
        assert!(
            may_change || part == [FILL; PART],
            "the bytes from {start} have changed"
        );
    }
}
