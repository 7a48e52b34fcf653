//! Descriptors that the program closed without passing through Shunt.
//!
//! Such a number may already name another file, so Shunt must neither serve calls on it nor make
//! any. It is found when libc gives it out again, before each adoption and hand-back, and otherwise
//! by the service thread's audit.

use std::os::fd::RawFd;

use shunt_stats::Reason;
use shunt_sys::{option, raw};
use smallvec::SmallVec;

use super::{Path, Socket};
use crate::{SocketId, Stack};

/// `TCP_FIN_WAIT1`, as the first byte of `TCP_INFO` gives it.
const FIN_WAIT1: u8 = 4;

/// What tells one socket from every other open file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

impl FileId {
    /// That of the file behind `fd`, or zeros if it is closed.
    pub(crate) fn of(fd: RawFd) -> Self {
        let status = rustix::fs::fstat(raw::program_fd(fd));
        status.map(|it| Self { device: it.st_dev, inode: it.st_ino }).unwrap_or_default()
    }
}

impl Socket {
    /// The frozen socket's FIN has an old sequence number, so the peer ignores it.
    fn note_unseen_shutdown(&mut self) {
        let (fd, mut state) = (self.fd(), [0]);
        if let Path::Stream(connection) = &mut self.path
            && option::get_bytes(fd, libc::SOL_TCP, libc::TCP_INFO, &mut state).is_ok()
            && state == [FIN_WAIT1]
        {
            connection.shut_down_later(libc::SHUT_WR);
        }
    }
}

impl Stack {
    /// `fd` no longer names the socket. If nothing else does, the kernel closes it now.
    pub fn lose_descriptor(&mut self, id: SocketId, fd: RawFd) {
        self.detach_descriptor(id, fd);
        self.finish_unseen_close(id);
    }

    /// Completes whatever `close` of the socket Shunt has missed. Returns whether it is still open.
    pub fn catch_up_with_closes(&mut self, id: SocketId) -> bool {
        self.verify_descriptors(id);
        if self.sockets.get(id).is_some_and(|socket| socket.has_lost_descriptor) {
            self.finish_unseen_close(id);
        }
        self.sockets.get(id).is_some()
    }

    /// Makes sure that the socket's `fd()` is the socket, or else is no file. It hands nothing back,
    /// but has the next hand-back complete a `shutdown` that was made without libc.
    pub(crate) fn verify_descriptors(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get(id) else { return };
        let mut stale: SmallVec<[RawFd; 2]> = socket.descriptors.clone();
        stale.retain(|fd| FileId::of(*fd) != socket.file);
        stale.into_iter().for_each(|fd| self.detach_descriptor(id, fd));
        self.sockets.get_mut(id).into_iter().for_each(Socket::note_unseen_shutdown);
    }

    fn detach_descriptor(&mut self, id: SocketId, fd: RawFd) {
        (self.host.untrack)(fd);
        let Some(socket) = self.sockets.get_mut(id) else { return };
        tracing::debug!(fd, "closed without passing through Shunt");
        socket.descriptors.retain(|other| *other != fd);
        socket.has_lost_descriptor = true;
        if let Some(&survivor) = socket.descriptors.first() {
            // The kernel keeps an epoll entry until the last descriptor closes.
            if socket.interests.iter().any(|interest| interest.fd == fd) {
                let entries = socket.interests.iter_mut().filter(|interest| interest.fd == fd);
                entries.for_each(|interest| interest.fd = survivor);
                socket.disable(Reason::Epoll);
            }
            return socket.publish_names();
        }
        socket.interests.clear();
        if let Path::Stream(connection) = &socket.path {
            socket.pinned_fd = self
                .host
                .fetch_socket(&connection.stream)
                .inspect_err(|error| tracing::error!("cannot recover descriptor {fd}: {error}"))
                .ok();
        }
        self.discard_unshared_datagrams(id);
    }

    fn finish_unseen_close(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        socket.has_lost_descriptor = false;
        if socket.descriptors.is_empty() && socket.pins == 0 {
            self.close(id);
        } else if socket.is_disabled()
            || socket.descriptors.is_empty() && socket.pinned_fd.is_none()
        {
            self.hand_back(id, Reason::RawCalls);
        }
    }
}
