//! The library on the stand-in. The `shunt rdma` tests in crates/cli have two processes.

mod card;
mod connection;
mod write_ring;
