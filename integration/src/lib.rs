//! Runs each case on each row of the matrix that it applies to.
//!
//! The rows, and what each is expected to support, are the book's table of capabilities. One case
//! checks that table against the providers, so no other can drop out unnoticed.

// It has no unit tests, so `cargo test --lib` and clippy need not compile it a second time.
#![cfg(not(test))]
#![allow(missing_debug_implementations, reason = "nothing prints the harness")]
#![warn(
    clippy::mem_forget,
    reason = "`harness::forget` keeps the leak checker quiet"
)]

mod cases;
mod harness;

pub use harness::{Suite, main};
