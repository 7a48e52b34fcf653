//! A library for tests that presents the model as the kernel's uverbs interface, so that the real
//! libibverbs and libmlx5 run on it. `scripts/with-model` preloads it; README.md has its controls.
//!
//! Each open of `/dev/infiniband/uverbsN` starts a thread that plays the kernel and the card. That
//! thread has a descriptor table of its own, so the program cannot close its descriptors and a
//! forked child does not inherit them. The program gets one end of a socket pair. The port's
//! keep-alive descriptors wait unread in that socket, so steering lasts as long as any process
//! holds a duplicate of it.
//!
//! Like a kernel, it checks every command. Unlike one, it trusts the pointers inside them.

mod abi;
mod capture;
mod clock;
mod context;
mod control;
mod devx;
mod drops;
mod events;
mod fabric;
mod hooks;
mod identity;
mod mailbox;
mod objects;
mod pages;
mod request;
mod status;
mod verbs;
mod worker;

/// Most failures are the error number that the kernel would give.
type Result<T, E = shunt_sys::Errno> = std::result::Result<T, E>;
