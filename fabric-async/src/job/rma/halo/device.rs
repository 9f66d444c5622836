//! A halo whose buffers are on a device.

use std::fmt;

use crate::Annotate;
use bytemuck::Pod;

use super::{Halo, Sender};
use crate::Result;
use crate::device::{Device, DeviceRegion, Work};
use crate::job::rma::lend;

/// A [`Halo`] whose buffers are in the memory of a device, such as a GPU. Get one from
/// [`HaloBuilder::open_on`](crate::job::HaloBuilder::open_on) or
/// [`HaloBuilder::open_with_opposite_on`](crate::job::HaloBuilder::open_with_opposite_on).
///
/// The neighbours' buffers may be in host memory or in device memory.
///
/// The channel keeps in order with the device's [kernels](Device::kernels). A send waits for the kernels that
/// were launched before it, and so does the release of a received message.
///
/// Unlike the slices of a `Halo`, the regions that this type returns are not borrowed, so nothing checks when
/// you use them. Launch no kernel on the send buffer between [`start_send`](Self::start_send) and
/// [`wait_send`](Self::wait_send), and none on a received message once the next receive has started.
///
/// ```no_run
/// # use fabric_async::device::Device;
/// # use fabric_async::job::Group;
/// # async fn example(group: &Group, gpu: impl Device, left: usize, right: usize) -> fabric_async::Result<()> {
/// use fabric_async::job::Halo;
///
/// let builder = Halo::<f32>::builder(group, 0, 1024).send_to(right).recv_from(left);
/// let mut halo = builder.open_on(gpu).await?;
///
/// let outgoing = halo.send_buffer()?;
/// // Launch the kernel that fills `outgoing` here.
/// halo.start_send().await?;
/// if let Some(incoming) = halo.wait_recv().await? {
///     // Launch the kernel that reads `incoming` here.
///     assert_eq!(incoming.len(), outgoing.len());
/// }
/// halo.wait_send().await?;
/// # Ok(()) }
/// ```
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

    /// Returns the region of the device's memory that the next send transfers.
    ///
    /// # Errors
    ///
    /// Returns [`WouldBlock`](crate::ErrorKind::WouldBlock) if you have called
    /// [`start_send`](Self::start_send) and have not yet awaited [`wait_send`](Self::wait_send). If an
    /// earlier send has failed, the call returns the error of that send.
    pub fn send_buffer(&mut self) -> Result<DeviceRegion> {
        let buffer = match &self.halo.sender {
            _ if self.halo.is_sending => Err(lend::being_sent()),
            Sender::To(outbound) => outbound.device_buffer(),
            Sender::Absent(buffers) => buffers.on_device(0),
        };
        buffer.during("send_buffer")
    }

    /// Starts to write the send buffer to the neighbour. The data leaves once the kernels that were launched
    /// before this call have finished.
    ///
    /// # Errors
    ///
    /// - [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the receiver has dropped its channel.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the channel has an
    ///   [opposite](crate::job::HaloBuilder::open_with_opposite) on which you have not yet called
    ///   [`start_recv`](Self::start_recv) in this step. Nothing is sent in that case.
    /// - [The group's error](crate::job::Group::failed) if the group has failed.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future before it finishes, nothing is sent.
    pub async fn start_send(&mut self) -> Result<()> {
        self.halo.start_send().await
    }

    /// Waits until kernels may change the send buffer again. That does not prove that the message has
    /// arrived.
    ///
    /// # Errors
    ///
    /// If the group fails, the call returns [the group's error](crate::job::Group::failed). A write that
    /// fails makes the group fail. Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if a write is
    /// still unfinished when the receiver has been gone for the group's
    /// [`timeout`](crate::job::GroupBuilder::timeout).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, the send continues, and another call waits for it
    /// again.
    pub async fn wait_send(&mut self) -> Result<()> {
        self.halo.wait_send().await
    }

    /// Releases the message that was last received, so that the sender may write into its buffer again.
    ///
    /// The call first waits for the kernels that have been launched so far, because they may still be reading
    /// the message.
    ///
    /// # Errors
    ///
    /// Returns the device's error if a kernel fails. It also fails if a flow-control message has to be queued
    /// and the library cannot start its background thread.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future before it finishes, the message is not released.
    pub async fn start_recv(&mut self) -> Result<()> {
        if self.landing.is_some() {
            return Ok(());
        }
        if let Some(kernels) = self.held().and_then(|_| self.device.kernels()) {
            kernels.await.during("start_recv")?;
        }
        self.halo.start_recv()
    }

    /// Waits until the next message is in the device's memory, and returns the region that holds it. Returns
    /// `None` if the channel has no rank to receive from.
    ///
    /// This method first calls [`start_recv`](Self::start_recv) if you have not done so.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if the sender has dropped its channel
    /// without sending the message. If the group fails, the call returns
    /// [the group's error](crate::job::Group::failed). A message that is lost on its way fails the group. If
    /// a kernel or the copy to the device fails, the call returns the device's error.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, no message is lost, and the next call returns it.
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
