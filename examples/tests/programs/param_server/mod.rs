//! `param_server`, with its own processes and under MPICH's `mpiexec`.

mod bad_input;
mod deaths;
#[cfg(feature = "cuda")]
mod gpu;
#[cfg(feature = "cuda")]
mod kernels;
mod schedule;
mod support;
mod training;
