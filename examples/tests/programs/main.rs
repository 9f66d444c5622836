//! Runs the examples as a user would: as processes, on loopback, and against C programs.

mod echo;
mod jacobi;
mod memory;
mod pingpong;
mod process;
mod tour;
