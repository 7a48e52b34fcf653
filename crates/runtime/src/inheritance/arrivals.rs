//! Tracking the sockets that come from other processes, over `exec` or with `SCM_RIGHTS`.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, RawFd};

use shunt_handover::is_frozen;
use shunt_sockets::{Arrival, Identity, Inheritance, Origin, Sharing, Transport};
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_sys::raw::program_fd;

use super::heir;
use crate::descriptors::Descriptors;
use crate::process::Process;
use crate::status::open_descriptors;

/// Tracks `fd` if it is a TCP or UDP socket. `how` says how it came.
pub(crate) fn take_up(process: &'static Process, fd: RawFd, how: Reason) {
    let (socket, table) = (program_fd(fd), process.descriptors());
    if process.is_retired() || table.is_tracked(fd) {
        return;
    }
    let Some(transport) = Transport::ask(socket) else { return };
    if !transport.is_tcp() {
        // Linux does not tell all of a UDP socket's options and groups, so it stays with the kernel.
        process.track(fd, transport, Origin::Accepted(Some(how), None));
        if process.host().has_parked_datagrams() {
            process.stacks().find(fd).into_iter().for_each(|mut it| it.handle().take_up_parked());
        }
        return;
    }
    if option::get(socket, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok(1) {
        return process.track(fd, transport, Origin::Accepted(Some(Reason::Listening), None));
    }
    let arrival = Arrival::announce(socket.as_fd());
    if is_frozen(socket) {
        // An earlier receiver has adopted it, and hands it back on seeing the announcement.
        table.put_loan(fd);
        heir::settle(table, fd);
    }
    process.track(fd, transport, Origin::Accepted(arrival.is_none().then_some(how), None));
    if let Some((arrival, mut socket)) = arrival.zip(process.stacks().find(fd)) {
        socket.handle().arrived(arrival, &Sharing::new(process.host()));
    }
}

/// Keeps the `files` of which this process has no copy that Shunt takes for another socket. Two copies
/// that arrived separately are not known to be one.
pub(super) fn retain_undivided(files: &mut Vec<Inheritance>, descriptors: &Descriptors) {
    if !files.iter().any(Inheritance::has_arrived) {
        return;
    }
    let (mut places, mut divided) = (HashMap::new(), HashSet::new());
    for fd in open_descriptors() {
        let Ok(status) = rustix::fs::fstat(program_fd(fd)) else { continue };
        let (place, is_socket) =
            (descriptors.socket(fd), status.st_mode & libc::S_IFMT == libc::S_IFSOCK);
        if is_socket && *places.entry(status.st_ino).or_insert(place) != place {
            divided.insert(status.st_ino);
        }
    }
    files.retain(
        |file| !matches!(file.identity, Identity::Socket { inode } if divided.contains(&inode)),
    );
}
