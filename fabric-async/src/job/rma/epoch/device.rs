//! A window whose memory is on a device.

use std::fmt;

use crate::Annotate;
use bytemuck::Pod;

use super::{Exposure, Protocol, Window};
use crate::Result;
use crate::device::DeviceRegion;

/// A [`Window`] in the memory of a device, such as a GPU. Get one from
/// [`WindowBuilder::open_on`](crate::job::WindowBuilder::open_on).
///
/// If the provider cannot reach the device directly, the data is staged through host memory. Each epoch then
/// copies the whole window from the device and back.
///
/// ```no_run
/// # use fabric_async::device::Device;
/// # use fabric_async::job::Group;
/// # async fn example(group: &Group, gpu: impl Device) -> fabric_async::Result<()> {
/// use fabric_async::job::Window;
///
/// let builder = Window::<f32>::builder(group, 0, 1024).origins([1]);
/// let window = builder.open_on(gpu).await?;
///
/// let exposure = window.post().await?;
/// let window = exposure.wait().await?;
/// // Kernels may now read what rank 1 has put into `window.memory()`.
/// assert_eq!(window.memory().len(), 1024 * size_of::<f32>());
/// # Ok(()) }
/// ```
pub struct DeviceWindow<T> {
    window: Window<T>,
    memory: DeviceRegion,
}

/// A [`DeviceWindow`] that has been posted, so that its origins may write into it.
///
/// Call [`wait`](Self::wait) to get the window back. Dropping the exposure drops the window.
#[must_use = "waiting gives the window back"]
pub struct DeviceExposure<T> {
    exposure: Exposure<T>,
    memory: DeviceRegion,
}

impl<T: Pod> DeviceWindow<T> {
    pub(super) fn new(window: Window<T>, memory: DeviceRegion) -> Self {
        Self { window, memory }
    }

    /// Returns the region of the device's memory that holds the window's elements.
    ///
    /// Do not launch a kernel on this region while the window is posted. Nothing checks this rule.
    pub fn memory(&self) -> &DeviceRegion {
        &self.memory
    }

    /// Returns the protocol that the window's epochs use.
    pub fn protocol(&self) -> Protocol {
        self.window.protocol()
    }

    /// Waits for the kernels that have been launched so far, and then begins an epoch by telling each origin
    /// that it may write into the window.
    ///
    /// # Errors
    ///
    /// Returns the device's error if a kernel or a copy from the device fails. The window is then lost.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. The future owns the window, so dropping the future drops the window.
    pub async fn post(self) -> Result<DeviceExposure<T>> {
        self.memory.publish().await.during("post a window")?;
        Ok(DeviceExposure {
            exposure: self.window.post(),
            memory: self.memory,
        })
    }
}

impl<T> DeviceExposure<T> {
    /// Waits until every origin has completed its epoch and all of their puts are in the device's memory, and
    /// returns the window.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if an origin was dropped before it had
    /// completed the epoch. If the group fails, the call returns
    /// [the group's error](crate::job::Group::failed). If a copy to the device fails, the call returns the
    /// device's error. After any error the window is lost.
    ///
    /// # Cancel safety
    ///
    /// This method is not cancel safe. The future owns the window, so dropping the future drops the window.
    /// To wait in `tokio::select!` or with a time limit, await [`landed`](Self::landed) first.
    pub async fn wait(self) -> Result<DeviceWindow<T>> {
        let (window, memory) = (self.exposure.wait().await?, self.memory);
        memory.collect().await.during("wait for an epoch")?;
        Ok(DeviceWindow { window, memory })
    }

    /// Waits until every origin has completed its epoch and all of their puts have arrived, without consuming
    /// the exposure.
    ///
    /// Afterwards, [`wait`](Self::wait) only has to copy any staged data to the device.
    ///
    /// # Errors
    ///
    /// Returns [`ConnectionLost`](crate::ErrorKind::ConnectionLost) if an origin was dropped before it had
    /// completed the epoch. If the group fails, the call returns
    /// [the group's error](crate::job::Group::failed).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If you drop the future, the epoch continues, and another call waits for it
    /// again.
    pub async fn landed(&mut self) -> Result<()> {
        self.exposure.landed().await
    }
}

impl<T> fmt::Debug for DeviceWindow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceWindow").field(&self.window).finish()
    }
}

impl<T> fmt::Debug for DeviceExposure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceExposure")
            .field(&self.exposure)
            .finish()
    }
}
