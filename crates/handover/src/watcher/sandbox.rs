//! Whether a sandbox that the watcher inherited would stop it from rebuilding a connection.
//!
//! Landlock, a seccomp filter or a security module may forbid `bind` or `connect`. A sandbox that
//! the program enters later does not apply to the watcher, which can then do the hand-back for it.
//! So a connection is safe to adopt exactly when the watcher may make these calls. Each is tried
//! here in a form that must fail anyway, and the error shows whether the sandbox let it through.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use shunt_sys::{Errno, Result, Transient, option};

use crate::error::is_forbidden;
use crate::kernel::{self, Repair};

/// Whether there is any sign of a sandbox. A seccomp filter may kill the watcher for these calls.
/// Then no connection is adopted, so the filter cannot kill the program during a hand-back.
pub(super) fn is_present() -> bool {
    // No host has this address, and no list of permitted ports is likely to have this port.
    let nowhere = SocketAddr::from((Ipv4Addr::new(240, 0, 0, 1), u16::MAX));
    let may_bind = scratch(nowhere).and_then(|socket| permits(net::bind(socket, &nowhere)));
    may_bind.and_then(|()| check_connect(nowhere)).is_err()
}

/// Checks the calls that rebuilding this established socket would make.
pub(super) fn check(fd: BorrowedFd<'_>, needs_bind: bool) -> Result<()> {
    if needs_bind {
        permits(net::bind(fd, &kernel::local_address(fd)?))?;
    }
    check_connect(kernel::remote_address(fd)?)
}

fn check_connect(remote: SocketAddr) -> Result<()> {
    let socket = scratch(remote)?;
    permits(net::send(&socket, &[], SendFlags::NOSIGNAL | SendFlags::DONTWAIT))?;
    permits(net::connect(&socket, &remote))
}

/// A socket that can send nothing: it is in repair mode, on an interface that does not exist.
fn scratch(like: SocketAddr) -> Result<Transient> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let socket = Transient::from(socket);
    kernel::repair(socket.as_fd(), Repair::On)?;
    option::set(&socket, libc::SOL_SOCKET, kernel::SO_BINDTOIFINDEX, i32::MAX)?;
    Ok(socket)
}

fn permits<T>(outcome: Result<T>) -> Result<()> {
    if outcome.is_err_and(is_forbidden) { Err(Errno::ACCESS) } else { Ok(()) }
}
