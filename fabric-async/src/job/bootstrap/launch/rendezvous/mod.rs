//! Ranks meet at a TCP port of rank 0's, where the launcher gives them no way to talk.
//!
//! Rank 0 refuses a rank of another job, and goes on. If it cannot tell that the rank is another job's,
//! and already has a rank of that number, it fails the join: any of its clients could be the wrong one.

mod client;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod server;

use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::identity::{JobDigest, JobIdentity};
use crate::Result;
use crate::job::wire::{self, Opening, Reader};

const OPENING: Opening = Opening {
    magic: *b"FARV",
    version: 2,
};

/// More than a rank's bytes and their framing.
const LONGEST_ENTRY: usize = 1024;
/// The longest pause between two attempts to reach rank 0.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RendezvousPoint {
    pub(crate) address: String,
    pub(crate) lookup: Lookup,
    pub(crate) job: JobIdentity,
}

/// How the address leads to rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lookup {
    Direct,
    /// Its host is the name of a Slurm node.
    SlurmNode,
    /// It is that of torchrun's store, which has rank 0's.
    TorchStore {
        is_one_host: bool,
    },
}

/// What a client sends in each round.
struct Entry {
    job: JobDigest,
    rank: usize,
    size: usize,
    bytes: Vec<u8>,
}

impl Entry {
    fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.job.put(&mut body);
        body.put_u32_le(self.rank as u32);
        body.put_u32_le(self.size as u32);
        wire::put_bytes(&mut body, &self.bytes);
        frame(&body)
    }

    async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        let body = read_frame(stream, LONGEST_ENTRY).await?;
        let mut reader = Reader(&body);
        Ok(Self {
            job: JobDigest::take(&mut reader)?,
            rank: reader.u32()?,
            size: reader.u32()?,
            bytes: reader.bytes()?.to_vec(),
        })
    }
}

fn encode_answer(outcome: &Result<Vec<Vec<u8>>>) -> Vec<u8> {
    let mut body = vec![u8::from(outcome.is_err())];
    match outcome {
        Ok(all) => all
            .iter()
            .for_each(|bytes| wire::put_bytes(&mut body, bytes)),
        Err(error) => wire::put_error(&mut body, error),
    }
    frame(&body)
}

/// The outer error is a malformed answer, and the inner one is rank 0's.
fn decode_answer(body: &[u8], size: usize) -> Result<Result<Vec<Vec<u8>>>> {
    let mut reader = Reader(body);
    if reader.u8()? != 0 {
        return reader.error().map(Err);
    }
    let all = (0..size).map(|_| reader.bytes().map(<[u8]>::to_vec));
    all.collect::<Result<_>>().map(Ok)
}

fn frame(body: &[u8]) -> Vec<u8> {
    let mut frame = OPENING.begin();
    wire::put_bytes(&mut frame, body);
    frame
}

async fn read_frame(stream: &mut (impl AsyncRead + Unpin), longest: usize) -> Result<Vec<u8>> {
    let mut opening = [0; Opening::LEN];
    stream.read_exact(&mut opening).await?;
    OPENING.read(&opening)?;
    crate::framing::read_frame::<4>(stream, longest).await
}
