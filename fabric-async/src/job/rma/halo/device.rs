//! A halo whose buffers are on a device.

use std::fmt;

use crate::Annotate;
use bytemuck::Pod;

use super::{Halo, Sender};
use crate::Result;
use crate::device::{Device, DeviceRegion, Work};
use crate::job::rma::lend;

/// A [`Halo`] in a device's memory, from [`HaloBuilder::open_on`](super::HaloBuilder::open_on). Its
/// neighbours' may be in either kind.
///
/// It keeps in order with the device's [kernels](Device::kernels): a send waits for those launched
/// before it, and so does the release of a message. Give a buffer to a kernel only while the same call on
/// a `Halo` would lend it; nothing checks that.
pub struct DeviceHalo<T> {
    halo: Halo<T>,
    device: Box<dyn Device>,
    /// The copy of the message that is held. One that was left behind could land on a later message.
    landing: Option<Work>,
}

impl<T: Pod> DeviceHalo<T> {
    pub(super) fn new(halo: Halo<T>, device: impl Device) -> Self {
        Self {
            halo,
            device: Box::new(device),
            landing: None,
        }
    }

    /// The send buffer.
    ///
    /// # Errors
    ///
    /// As for [`Halo::send_buffer`].
    pub fn send_buffer(&mut self) -> Result<DeviceRegion> {
        let buffer = match &self.halo.sender {
            _ if self.halo.is_sending => Err(lend::being_sent()),
            Sender::To(outbound) => outbound.device_buffer(),
            Sender::Absent(buffers) => buffers.on_device(0),
        };
        buffer.during("send_buffer")
    }

    /// Starts the write of the send buffer, which goes once the kernels launched so far have ended.
    ///
    /// # Errors
    ///
    /// As for [`Halo::start_send`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was sent.
    pub async fn start_send(&mut self) -> Result<()> {
        self.halo.start_send().await
    }

    /// Waits until the send buffer is free again.
    ///
    /// # Errors
    ///
    /// As for [`Halo::wait_send`].
    ///
    /// # Cancel safety
    ///
    /// The send goes on, and another call waits for it again.
    pub async fn wait_send(&mut self) -> Result<()> {
        self.halo.wait_send().await
    }

    /// Waits for the kernels launched so far, which may be reading the last message, and releases it.
    ///
    /// # Errors
    ///
    /// As for [`Halo::start_recv`], and if a kernel fails.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the message is still held.
    pub async fn start_recv(&mut self) -> Result<()> {
        if self.landing.is_some() {
            return Ok(());
        }
        if let Some(kernels) = self.held().and_then(|_| self.device.kernels()) {
            kernels.await.during("start_recv")?;
        }
        self.halo.start_recv()
    }

    /// Waits until the next message is on the device; see [`Halo::wait_recv`].
    ///
    /// # Errors
    ///
    /// As for [`Halo::wait_recv`], and if a kernel or the copy fails.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no message: the next call gets it.
    pub async fn wait_recv(&mut self) -> Result<Option<DeviceRegion>> {
        self.start_recv().await?;
        if let Some(inbound) = &mut self.halo.receiver {
            inbound.take().await.during("wait_recv")?;
        }
        let Some(message) = self.held() else {
            return Ok(None);
        };
        let collect = || -> Work {
            let message = message.clone();
            Box::pin(async move { message.collect().await })
        };
        let collected = self.landing.get_or_insert_with(collect).await;
        // After a failure, the next call tries again.
        self.landing = collected.is_err().then(collect);
        collected.map(|()| Some(message)).during("wait_recv")
    }

    fn held(&self) -> Option<DeviceRegion> {
        self.halo.receiver.as_ref()?.held_on_device()
    }
}

impl<T> fmt::Debug for DeviceHalo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceHalo").field(&self.halo).finish()
    }
}
