//! Runs the examples as a user would: as processes, on loopback, and against C programs.

mod collectives;
mod echo;
mod frameworks;
mod gateway;
mod grpc;
mod jacobi;
mod kv;
mod memory;
mod pages;
mod param_server;
mod pingpong;
mod process;
mod prometheus;
mod tour;
mod transports;
