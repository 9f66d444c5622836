//! The two sides of an epoch, and of the tagged messages that it is compared with.
//!
//! Rank 0 receives, since only there is a round known to be over. In each it clears the last word of
//! every message, and checks that the word has come back.

use anyhow::{Context, Result, ensure};
use fabric_async::job::{Group, Origin, PreparedPut, Protocol, Window};
use fabric_async::{Access, Buffer, Endpoint, Filter, Peer, PostedReceive, Region, Transfer};

use super::trigger::Triggered;
use crate::one_sided::plan::payload;

const DATA: u64 = 1;
const READY: u64 = 2;
const ENDED: &str = "the endpoint was closed";

pub(in crate::one_sided) struct Player {
    role: Role,
    count: usize,
    /// In each message.
    words: usize,
    /// The last word of each.
    last_words: Vec<u32>,
}

#[allow(clippy::large_enum_variant, reason = "there are two")]
enum Role {
    /// `None` during an exposure.
    Target(Option<Window<u32>>),
    Origin(Origin<u32>, Region, Vec<PreparedPut>),
    Triggered(Triggered),
    Receiver(Tagged, Vec<PostedReceive<Buffer>>),
    Sender(Tagged, Vec<Transfer<Buffer>>, PostedReceive<Vec<u8>>),
}

struct Tagged {
    endpoint: Endpoint,
    peer: Peer,
    buffers: Vec<Buffer>,
}

impl Player {
    pub(in crate::one_sided) async fn open(
        group: &Group,
        protocol: Protocol,
        is_triggered: bool,
        puts: usize,
        size: usize,
    ) -> Result<Self> {
        let words = size / size_of::<u32>();
        if group.rank() == 0 {
            let window = Window::builder(group, 0, puts * words)
                .origins([1])
                .protocol(protocol);
            return Ok(Self::new(
                Role::Target(Some(window.open().await?)),
                puts,
                size,
            ));
        }
        let origin = Origin::builder(group, 0, 0).open().await?;
        if is_triggered {
            let triggered = Triggered::new(group, origin, puts, size).await?;
            return Ok(Self::new(Role::Triggered(triggered), puts, size));
        }
        let source = group
            .endpoint()
            .register(puts * size, Access::empty())
            .await?;
        let prepare =
            |put| origin.prepare(source.slice(put * size..(put + 1) * size)?, put * words);
        let prepared = (0..puts).map(prepare).collect::<Result<_, _>>()?;
        Ok(Self::new(
            Role::Origin(origin, source, prepared),
            puts,
            size,
        ))
    }

    pub(in crate::one_sided) async fn tagged(
        group: &Group,
        messages: usize,
        size: usize,
    ) -> Result<Self> {
        let buffers = (0..messages).map(|_| group.domain().try_buffer(size));
        let tagged = Tagged {
            endpoint: group.endpoint().clone(),
            peer: group.peer(1 - group.rank())?,
            buffers: buffers.collect::<Result<_, _>>()?,
        };
        let role = match group.rank() {
            0 => Role::Receiver(tagged, Vec::new()),
            _ => {
                let ready = tagged.endpoint.recv_matching(vec![0], Filter::tag(READY));
                Role::Sender(tagged, Vec::new(), ready)
            }
        };
        Ok(Self::new(role, messages, size))
    }

    fn new(role: Role, count: usize, size: usize) -> Self {
        Self {
            role,
            count,
            words: size / size_of::<u32>(),
            last_words: Vec::new(),
        }
    }

    pub(in crate::one_sided) async fn check(&mut self, seed: u32) -> Result<()> {
        let (count, words) = (self.count, self.words);
        let message = |number: usize| payload(seed, number * words..(number + 1) * words);
        let bytes =
            |number| bytemuck::pod_collect_to_vec::<u32, u8>(&Vec::from_iter(message(number)));
        self.last_words = (1..=count)
            .flat_map(|end| payload(seed, end * words - 1..end * words))
            .collect();
        for number in 0..count {
            match &mut self.role {
                Role::Origin(_, source, _) => {
                    source.copy_from(number * words * 4, &bytes(number))?
                }
                Role::Triggered(origin) => origin.fill(number * words * 4, &bytes(number))?,
                Role::Sender(tagged, ..) => tagged.buffers[number].copy_from_slice(&bytes(number)),
                Role::Target(_) | Role::Receiver(..) => {}
            }
        }
        self.play(1).await?;
        let is_right = |number: usize| match &self.role {
            Role::Target(window) => (window.iter()).all(|window| {
                message(number).eq(window[number * words..][..words].iter().copied())
            }),
            Role::Receiver(tagged, _) => *tagged.buffers[number] == bytes(number),
            Role::Origin(..) | Role::Triggered(_) | Role::Sender(..) => true,
        };
        ensure!((0..count).all(is_right), "a payload is wrong");
        Ok(())
    }

    pub(in crate::one_sided) async fn play(&mut self, rounds: u32) -> Result<()> {
        for _ in 0..rounds {
            match &mut self.role {
                Role::Target(place) => {
                    let mut window = place.take().context("an earlier round failed")?;
                    window
                        .chunks_mut(self.words)
                        .for_each(|put| put[self.words - 1] = 0);
                    let window = place.insert(window.post().wait().await?);
                    let ends = window.chunks(self.words).map(|put| &put[self.words - 1]);
                    ensure!(
                        ends.eq(&self.last_words),
                        "an epoch ended before its puts had landed"
                    );
                }
                Role::Origin(origin, _, prepared) => {
                    let mut epoch = origin.start().await?;
                    prepared
                        .iter()
                        .try_for_each(|put| epoch.put_prepared(put))?;
                    epoch.complete().await?;
                }
                Role::Triggered(origin) => origin.play().await?,
                Role::Receiver(tagged, posted) => tagged.receive(posted, &self.last_words).await?,
                Role::Sender(tagged, started, ready) => tagged.send(started, ready).await?,
            }
        }
        Ok(())
    }
}

impl Tagged {
    async fn receive(
        &mut self,
        posted: &mut Vec<PostedReceive<Buffer>>,
        last_words: &[u32],
    ) -> Result<()> {
        posted.extend(self.buffers.drain(..).map(|mut buffer| {
            buffer
                .last_chunk_mut::<4>()
                .into_iter()
                .for_each(|word| word.fill(0));
            self.endpoint.recv_matching(buffer, Filter::tag(DATA))
        }));
        self.peer.send(b"r").tag(READY).await?;
        for (receive, word) in posted.iter_mut().zip(last_words) {
            let buffer = receive.await?.context(ENDED)?.into_buffer();
            ensure!(
                buffer.ends_with(&word.to_ne_bytes()),
                "a message came without its end"
            );
            self.buffers.push(buffer);
        }
        posted.clear();
        Ok(())
    }

    async fn send(
        &mut self,
        started: &mut Vec<Transfer<Buffer>>,
        ready: &mut PostedReceive<Vec<u8>>,
    ) -> Result<()> {
        let signal = (&mut *ready).await?.context(ENDED)?.into_buffer();
        let sends = self.buffers.drain(..).map(|buffer| self.peer.send(buffer));
        started.extend(sends.map(|send| send.tag(DATA).start()));
        *ready = self.endpoint.recv_matching(signal, Filter::tag(READY));
        for send in &mut *started {
            self.buffers.push(send.await?);
        }
        started.clear();
        Ok(())
    }
}
