//! Jobs of several processes, on one host or many.
//!
//! ```
//! # #[tokio::main] async fn main() -> fabric_async::Result<()> {
//! use fabric_async::job::{Group, Reduction};
//!
//! // Under `mpiexec -n 4` there are four ranks. With no launcher there is one.
//! let group = Group::join().await?;
//! let mut count = [1_u64];
//! group.all_reduce(&mut count, Reduction::Sum).await?;
//! assert_eq!(count, [group.size() as u64]);
//! group.leave().await
//! # }
//! ```

mod bootstrap;
mod collective;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod group;
mod rma;
mod tags;
mod wire;

pub use self::bootstrap::builder::GroupBuilder;
pub use self::collective::{Number, Reduction};
pub use self::group::Group;
pub use self::rma::epoch::{
    Close, DeviceExposure, DeviceWindow, Epoch, Exposure, Landing, Origin, OriginBuilder,
    PreparedPut, Protocol, Ready, Window, WindowBuilder,
};
pub use self::rma::halo::{DeviceHalo, Halo, HaloBuilder};
pub use self::rma::ring::{RingBuilder, RingReceiver, RingSender};
