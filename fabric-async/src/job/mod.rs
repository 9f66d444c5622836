//! Parallel jobs: several processes, on one host or many, that exchange messages and run collectives.
//!
//! Each process of a job is called a *rank*, and has a number from 0 upwards. A launcher such as `mpiexec`,
//! `mpirun`, `srun` or torchrun starts the ranks, and each of them calls [`Group::join`] to find the others.
//! The program does not link to MPI.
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
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | join a job, with a launcher or without one | [`Group::join`], [`GroupBuilder`] |
//! | send a message to one rank | [`Group::send`], [`Group::recv`] |
//! | distribute or collect data | [`Group::broadcast`], [`Group::scatter`], [`Group::all_gather`], [`Group::all_to_all`] |
//! | combine the data of all ranks | [`Group::all_reduce`], [`Group::reduce_scatter`], [`Reduction`] |
//! | run collectives on a GPU's memory | [`Group::on_device`] |
//! | work with some of the ranks | [`Group::split`], [`Group::split_by_host`] |
//! | notice that a rank has died, and go on without it | [`Group::failed`], [`Group::shrink`] |
//! | exchange boundary data with neighbours at every step | [`Halo`] |
//! | let other ranks write anywhere in a buffer, in epochs | [`Window`], [`Origin`] |
//! | stream messages in one direction | [`Ring`] |
//!
//! The page of [`Group`] explains the rules that all collectives share, and what happens when a rank fails.
//! If you know MPI, you can search this documentation for its names, such as `MPI_Allreduce`.
//!
//! # Halos, windows and rings
//!
//! These three move data by RMA write, directly into memory that the receiving rank then reads as a slice.
//! The borrow checker and the types ensure that you never hold such a slice while a write may change it.
//!
//! Each has two ends, which are matched by their ranks and by an id that you choose. Opening one end waits
//! for the other. If a rank opens several, either open them in the same order on every rank, or open them
//! concurrently with `tokio::try_join!`.

mod bootstrap;
mod collective;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod group;
mod rma;
mod subgroups;
mod tags;
mod wire;

pub use self::bootstrap::builder::GroupBuilder;
pub use self::collective::{DeviceCollectives, Located, Number, Reduce, Reduction};
pub use self::group::Group;
pub use self::rma::epoch::{
    Close, DeviceExposure, DeviceWindow, Epoch, Exposure, Landing, Origin, OriginBuilder,
    PreparedPut, Protocol, Ready, Window, WindowBuilder,
};
pub use self::rma::halo::{DeviceHalo, Halo, HaloBuilder};
pub use self::rma::ring::{Ring, RingBuilder, RingReceiver, RingSender};
