//! A window whose memory is on a device.

use std::fmt;

use crate::Annotate;
use bytemuck::Pod;

use super::{Exposure, Protocol, Window};
use crate::Result;
use crate::device::DeviceRegion;

/// A [`Window`] in a device's memory, from [`WindowBuilder::open_on`](super::WindowBuilder::open_on).
///
/// On the staged path, each epoch copies the whole window from the device and back.
pub struct DeviceWindow<T> {
    window: Window<T>,
    memory: DeviceRegion,
}

/// A [`DeviceWindow`] while its origins may put into it. Dropping it drops the window.
#[must_use = "waiting gives the window back"]
pub struct DeviceExposure<T> {
    exposure: Exposure<T>,
    memory: DeviceRegion,
}

impl<T: Pod> DeviceWindow<T> {
    pub(super) fn new(window: Window<T>, memory: DeviceRegion) -> Self {
        Self { window, memory }
    }

    /// Its elements. Launch no kernel on them during an exposure; nothing checks that.
    pub fn memory(&self) -> &DeviceRegion {
        &self.memory
    }

    /// The protocol of its epochs.
    pub fn protocol(&self) -> Protocol {
        self.window.protocol()
    }

    /// Waits for the kernels launched so far, and [exposes](Window::post) the window.
    ///
    /// # Errors
    ///
    /// Fails if a kernel or a copy does. The window is then lost.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the window.
    pub async fn post(self) -> Result<DeviceExposure<T>> {
        self.memory.publish().await.during("post a window")?;
        Ok(DeviceExposure {
            exposure: self.window.post(),
            memory: self.memory,
        })
    }
}

impl<T> DeviceExposure<T> {
    /// Waits until all puts are on the device, and gives the window back.
    ///
    /// # Errors
    ///
    /// As for [`Exposure::wait`], and if a copy fails.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the window. To keep it, race [`landed`](Self::landed) instead.
    pub async fn wait(self) -> Result<DeviceWindow<T>> {
        let (window, memory) = (self.exposure.wait().await?, self.memory);
        memory.collect().await.during("wait for an epoch")?;
        Ok(DeviceWindow { window, memory })
    }

    /// Waits until [`wait`](Self::wait) has nothing left to do but copy.
    ///
    /// # Errors
    ///
    /// As for [`Exposure::landed`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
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
