//! An origin whose puts come from a GPU, and are released by its stream.

use anyhow::Result;
use fabric_async::Access;
use fabric_async::cuda::{CudaBuffer, Flag, Gpu};
use fabric_async::job::{Group, Origin, PreparedPut};

pub(super) struct Triggered {
    origin: Origin<u32>,
    source: CudaBuffer<u8>,
    prepared: Vec<PreparedPut>,
    flag: Flag,
    epochs: u64,
}

impl Triggered {
    pub(super) async fn new(
        group: &Group,
        origin: Origin<u32>,
        puts: usize,
        size: usize,
    ) -> Result<Self> {
        let gpu = Gpu::open(0)?;
        let source = group
            .endpoint()
            .register(gpu.zeroed(puts * size)?, Access::empty())
            .await?;
        let prepare = |put: usize| {
            let range = source.region().slice(put * size..(put + 1) * size)?;
            origin.prepare_from_device(range, put * size / size_of::<u32>())
        };
        Ok(Self {
            prepared: (0..puts).map(prepare).collect::<Result<_, _>>()?,
            flag: Flag::new(&gpu, group.domain()).await?,
            origin,
            source,
            epochs: 0,
        })
    }

    pub(super) fn fill(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let stream = self.source.gpu().stream().clone();
        let mut whole = self.source.view_mut();
        Ok(stream.memcpy_htod(bytes, &mut whole.slice_mut(offset..offset + bytes.len()))?)
    }

    pub(super) async fn play(&mut self) -> Result<()> {
        self.epochs += 1;
        let mut epoch = self.origin.start().await?;
        for put in &self.prepared {
            epoch.put_prepared_after(put, self.flag.reached(self.epochs))?;
        }
        self.flag.set_on(self.source.gpu().stream(), self.epochs)?;
        Ok(epoch.complete().await?)
    }
}
