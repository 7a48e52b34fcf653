//! The crate against the running kernel. Each test has a network namespace of its own.

mod conntrack;
mod lab;
mod links;
mod monitor;
mod neighbours;
mod routes;
