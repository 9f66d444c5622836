//! Registered memory on the host or on a GPU, and the bytes that the cases put into it.

use anyhow::{Context, Result, bail, ensure};
use fabric_async::device::{Device, DeviceRegion};
use fabric_async::{Region, RemoteRegion, Target};

use super::side::Side;

/// The bytes on each side of a range, which must stay zero. They also make its address odd.
const GUARD: usize = 3;

pub(super) trait Memory: Target + Clone + Unpin {
    async fn holding(side: &Side, bytes: Vec<u8>) -> Result<Self>;
    fn part(&self, start: usize, len: usize) -> Result<Self>;
    fn remote(&self) -> RemoteRegion;
    fn revoke(&self);
    /// With `by_peer`, it shows what the peer's writes have left there.
    async fn bytes(&self, by_peer: bool) -> Result<Vec<u8>>;
    fn note(&self) -> String;
}

/// A range within a larger region.
pub(super) struct Guarded<M> {
    whole: M,
    pub(super) range: M,
}

impl<M: Memory> Guarded<M> {
    pub(super) async fn new(side: &Side, bytes: &[u8]) -> Result<Self> {
        let whole = M::holding(side, guarded(bytes)).await?;
        Ok(Self {
            range: whole.part(GUARD, bytes.len())?,
            whole,
        })
    }

    pub(super) async fn expect(&self, bytes: &[u8], by_peer: bool) -> Result<()> {
        compare(&self.whole.bytes(by_peer).await?, &guarded(bytes))
    }
}

fn guarded(bytes: &[u8]) -> Vec<u8> {
    [&[0; GUARD], bytes, &[0; GUARD]].concat()
}

/// Bytes that differ with the seed and with their position. None is zero.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 4093;
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut bytes =
        Vec::from_iter((0..PERIOD).map(|_| random.u8(1..))).repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

pub(super) fn compare(actual: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(
        actual.len() == expected.len(),
        "{} bytes came in place of {}",
        actual.len(),
        expected.len()
    );
    if actual != expected {
        let wrong = || (0..actual.len()).filter(|&at| actual[at] != expected[at]);
        bail!(
            "{} bytes are wrong, from offset {}",
            wrong().count(),
            wrong().next().unwrap_or(0)
        );
    }
    Ok(())
}

impl Memory for Region {
    async fn holding(side: &Side, bytes: Vec<u8>) -> Result<Self> {
        let region = side.register(bytes.len()).await?;
        region.copy_from(0, &bytes)?;
        Ok(region)
    }

    fn part(&self, start: usize, len: usize) -> Result<Self> {
        Ok(self.slice(start..start + len)?)
    }

    fn remote(&self) -> RemoteRegion {
        self.remote()
    }

    fn revoke(&self) {
        self.revoke();
    }

    async fn bytes(&self, _: bool) -> Result<Vec<u8>> {
        Ok(self.to_vec())
    }

    fn note(&self) -> String {
        String::new()
    }
}

impl Memory for DeviceRegion {
    async fn holding(side: &Side, bytes: Vec<u8>) -> Result<Self> {
        let gpu = side.gpu.as_ref().context("there is no GPU")?;
        let region = side.register(gpu.allocate(bytes.len())?).await?;
        region.upload(&bytes).await?;
        Ok(region)
    }

    fn part(&self, start: usize, len: usize) -> Result<Self> {
        Ok(self.slice(start..start + len)?)
    }

    fn remote(&self) -> RemoteRegion {
        self.remote()
    }

    fn revoke(&self) {
        self.revoke();
    }

    async fn bytes(&self, by_peer: bool) -> Result<Vec<u8>> {
        if by_peer {
            self.collect().await?;
        }
        Ok(self.download().await?)
    }

    fn note(&self) -> String {
        format!("{} path", self.path())
    }
}
