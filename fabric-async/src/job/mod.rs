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

mod builder;
mod card;
mod collective;
mod group;
mod health;
mod joining;
mod launch;
mod placement;
mod setup;
mod tags;
mod watch;
mod wire;

pub use self::builder::GroupBuilder;
pub use self::collective::{Number, Reduction};
pub use self::group::Group;
