//! What can be registered, and what each kind of memory then becomes.

use crate::api::device::{DeviceMemory, DeviceRegion};
use crate::api::memory::{Access, Region, RegionMemory};
use crate::api::{Domain, EndpointHandle};
use crate::base::error::Result;

/// Memory that can be passed to [`Domain::register`]. The type of the memory decides the type of the result.
///
/// | You pass | You get |
/// |---|---|
/// | A length, a `Vec<u8>`, `Bytes` or [`ForeignMemory`](crate::ForeignMemory) | A [`Region`] |
/// | [`DeviceMemory`] | A [`DeviceRegion`] |
/// | cudarc's `CudaSlice`, or a `cuda::Allocation` | A `cuda::CudaBuffer` |
///
/// The last row needs the `cuda` feature. The trait is sealed, so other crates cannot implement it.
pub trait Registrable: Send + Sized {
    /// The type that registering this memory returns.
    type Registered;

    #[doc(hidden)]
    fn register(self, site: Site<'_>) -> impl Future<Output = Result<Self::Registered>> + Send;
}

/// Where and how to register. No other crate can name it, which seals the trait.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    pub(crate) domain: &'a Domain,
    /// Needed only where the provider ties regions to endpoints.
    pub(crate) endpoint: Option<&'a EndpointHandle>,
    pub(crate) access: Access,
}

impl<M: Into<RegionMemory> + Send> Registrable for M {
    type Registered = Region;

    fn register(self, site: Site<'_>) -> impl Future<Output = Result<Region>> + Send {
        Region::create(site.domain, site.endpoint, self.into(), site.access)
    }
}

impl Registrable for DeviceMemory {
    type Registered = DeviceRegion;

    fn register(self, site: Site<'_>) -> impl Future<Output = Result<DeviceRegion>> + Send {
        DeviceRegion::create(site.domain, site.endpoint, self, site.access)
    }
}
