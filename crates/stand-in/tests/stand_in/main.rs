//! Debian's RDMA programs, and scenarios written against libibverbs, on the stand-in.

mod host;
mod programs;
mod scenarios;
