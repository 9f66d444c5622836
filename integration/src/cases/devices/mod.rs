//! Device memory, on a device that is imitated in host memory. The test layer gives the direct path.

mod collectives;
mod conditions;
pub(super) mod host;
mod jobs;
mod paths;
mod staging;

use fabric_async::device::{DeviceRegion, Interface};
use fabric_async::{Access, Domain, ReceiveBuffers, Result};

use self::host::HostDevice;
use super::pattern;
use crate::harness::{Case, End, Link, Row, Suite, reliable};

pub(super) const CASES: &[&[Case]] = &[
    paths::CASES,
    staging::CASES,
    conditions::CASES,
    jobs::CASES,
    collectives::CASES,
];

/// The size of a chunk, in the transfers here.
const CHUNK: usize = 256 << 10;
/// More chunks than are copied ahead, and a short one.
const LEN: usize = 6 * CHUNK + 1003;

/// An end with a device, and its peer.
struct Rig {
    device: HostDevice,
    own: End,
    other: End,
}

fn reaches_devices(row: &Row) -> bool {
    row.suite == Suite::Layer && reliable(row)
}

impl Rig {
    /// On whichever path the row has.
    async fn new(row: Row) -> Result<Self> {
        let device = HostDevice::new(Interface::Cuda(0));
        let domain = row.domain_builder().for_device(device.clone()).build()?;
        Self::on(row, device, domain).await
    }

    async fn staged(row: Row) -> Result<Self> {
        Self::on(row, HostDevice::new(Interface::Cuda(0)), row.domain()?).await
    }

    async fn on(row: Row, device: HostDevice, domain: Domain) -> Result<Self> {
        let mut links = [Link::on(domain), Link::on(row.domain()?)];
        links[0].receives = ReceiveBuffers::caller_posted();
        links[1].receives = ReceiveBuffers::pooled(LEN, 4);
        let (own, other) = row.join(&links[0], &links[1]).await?;
        Ok(Self { device, own, other })
    }

    /// A region that holds the pattern of `seed`.
    async fn region(&self, seed: usize, len: usize, access: Access) -> Result<DeviceRegion> {
        (self
            .own
            .register(self.device.holding(&pattern(seed, len)), access))
        .await
    }

    /// Checks that all memory goes, once the case has dropped its regions.
    async fn finish(self) -> anyhow::Result<()> {
        let Self { device, own, other } = self;
        own.domain().shutdown().await;
        drop((own, other));
        device.until_empty().await;
        Ok(())
    }
}
