//! A submission queue entry, and the descriptors that a request gives to a ring.
//!
//! The layouts and numbers are those of Linux's `include/uapi/linux/io_uring.h`.

use std::os::fd::RawFd;

use shunt_sockets::{SendRequest, Transport};
use shunt_sys::probe;

const OP_NOP: u8 = 0;
const OP_SENDMSG: u8 = 9;
const OP_CLOSE: u8 = 19;
const OP_FILES_UPDATE: u8 = 20;
const OP_EPOLL_CTL: u8 = 29;
const OP_SPLICE: u8 = 30;
const OP_TEE: u8 = 33;
const OP_SOCKET: u8 = 45;
const OP_SENDMSG_ZC: u8 = 48;
/// These leave the `fd` field unused, or hold a count, a domain or flags in it: no-ops, timeouts,
/// removals, `madvise`, buffer pools, `socket`, `waitid` and futexes.
const OPS_WITHOUT_FILE: [u8; 13] = [OP_NOP, 7, 11, 12, 15, 25, 31, 32, OP_SOCKET, 50, 51, 52, 53];

/// `fd` is an index among the registered files.
const FIXED_FILE: u8 = 1 << 0;
/// `IOSQE_IO_LINK` and `IOSQE_IO_HARDLINK`: the next entry waits for this one.
const LINKS: u8 = 1 << 2 | 1 << 3;
/// These also have `IOSQE_ASYNC` and `IOSQE_CQE_SKIP_SUCCESS`. None makes a request wait.
const IMMEDIATE_FLAGS: u8 = LINKS | 1 << 4 | 1 << 6;

const REGISTER_FILES: u32 = 2;
const REGISTER_FILES_UPDATE: u32 = 6;
const REGISTER_FILES2: u32 = 13;
const REGISTER_FILES_UPDATE2: u32 = 14;
/// The kernel refuses to register more (`IORING_MAX_FIXED_FILES`).
const MOST_FILES: u32 = 1 << 20;

/// `struct io_uring_sqe`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Entry {
    opcode: u8,
    flags: u8,
    priority: u16,
    fd: RawFd,
    offset: u64,
    address: u64,
    len: u32,
    operation_flags: u32,
    user_data: u64,
    buffer: u16,
    personality: u16,
    /// The source of a splice, or the registered file that a close concerns.
    second_file: RawFd,
    more: [u64; 2],
}

const _: () = assert!(size_of::<Entry>() == 64);

/// The arguments of an `epoll_ctl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EpollChange {
    pub(super) set: RawFd,
    pub(super) operation: i32,
    pub(super) fd: RawFd,
    pub(super) event: *const libc::epoll_event,
}

impl Entry {
    /// Whether the next entry runs only after this one.
    pub(super) fn is_linked_to_next(&self) -> bool {
        self.flags & LINKS != 0
    }

    /// The `epoll_ctl` that it is, if the kernel would make that call as soon as it read the entry.
    pub(super) fn immediate_epoll_change(&self) -> Option<EpollChange> {
        let is_plain = self.flags & !IMMEDIATE_FLAGS == 0
            && (self.priority, self.buffer, self.personality, self.second_file) == (0, 0, 0, 0);
        (self.opcode == OP_EPOLL_CTL && is_plain).then_some(EpollChange {
            set: self.fd,
            operation: self.len as i32,
            fd: self.offset as RawFd,
            event: self.address as _,
        })
    }

    /// The descriptor that it closes.
    pub(super) fn closed_file(&self) -> Option<RawFd> {
        (self.opcode == OP_CLOSE && self.second_file == 0).then_some(self.fd)
    }

    /// Whether it makes a TCP or UDP socket, which Shunt will not track.
    pub(super) fn makes_socket(&self) -> bool {
        self.opcode == OP_SOCKET
            && Transport::of(self.fd, self.offset as i32, self.len as i32).is_some()
    }

    /// Shows `visit` each descriptor that it gives to the ring. An operation that is newer than this
    /// code is taken to use its `fd`.
    pub(super) fn each_file(&self, mut visit: impl FnMut(RawFd)) {
        match self.opcode {
            OP_EPOLL_CTL => return visit(self.offset as RawFd),
            OP_FILES_UPDATE => return files_at(self.address, self.len).for_each(visit),
            OP_SPLICE | OP_TEE if self.operation_flags as i32 >= 0 => visit(self.second_file),
            // SAFETY: any bytes are a header, and its control messages are tested before they are read.
            OP_SENDMSG | OP_SENDMSG_ZC => unsafe {
                let header = probe::read(self.address as *const libc::msghdr);
                if let Some(header) = header.filter(|it| it.msg_controllen != 0) {
                    SendRequest::from_message(&header, 0).passed_descriptors().for_each(&mut visit);
                }
            },
            _ => {}
        }
        if self.flags & FIXED_FILE == 0 && !OPS_WITHOUT_FILE.contains(&self.opcode) {
            visit(self.fd);
        }
    }

    /// An entry that completes as this one would on success, and does nothing.
    pub(super) fn succeeding(&self) -> Self {
        let Self { flags, user_data, .. } = *self;
        Self { opcode: OP_NOP, fd: -1, flags, user_data, ..Self::default() }
    }

    /// The same `epoll_ctl`, on another set and file.
    pub(super) fn redirected(&self, set: RawFd, fd: RawFd) -> Self {
        Self { fd: set, offset: fd as u64, ..*self }
    }
}

/// The descriptors that `io_uring_register` gives to a ring.
pub(super) fn registered_files(
    opcode: u32,
    argument: usize,
    count: u32,
) -> impl Iterator<Item = RawFd> {
    // SAFETY: any bytes are a number.
    let word = |index| unsafe { probe::read((argument as *const u64).wrapping_add(index)) };
    let (list, count) = match opcode {
        REGISTER_FILES => (Some(argument as u64), Some(count.into())),
        // `struct io_uring_files_update`, `io_uring_rsrc_register` and `io_uring_rsrc_update2`.
        REGISTER_FILES_UPDATE => (word(1), Some(count.into())),
        REGISTER_FILES2 => (word(2), word(0)),
        REGISTER_FILES_UPDATE2 => (word(1), word(3)),
        _ => (None, None),
    };
    files_at(list.unwrap_or(0), count.unwrap_or(0) as u32)
}

/// Like the kernel, this stops at the first that cannot be read.
pub(super) fn files_at(list: u64, count: u32) -> impl Iterator<Item = RawFd> {
    // SAFETY: any bytes are a number.
    let read = move |index| unsafe { probe::read((list as *const RawFd).wrapping_add(index)) };
    (0..count.min(MOST_FILES) as usize).map_while(read)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OP_RECV: u8 = 27;

    fn files(entry: Entry) -> Vec<RawFd> {
        let mut files = Vec::new();
        entry.each_file(|fd| files.push(fd));
        files
    }

    fn entry(opcode: u8) -> Entry {
        Entry { opcode, fd: 10, ..Entry::default() }
    }

    #[test]
    fn a_request_gives_the_ring_only_what_is_a_descriptor() {
        let list: [RawFd; 3] = [7, -1, 8];

        assert_eq!(files(entry(OP_RECV)), [10]);
        assert_eq!(files(entry(u8::MAX)), [10]);
        assert_eq!(files(Entry { flags: FIXED_FILE, ..entry(OP_RECV) }), []);
        assert_eq!(files(entry(OP_SOCKET)), []);
        assert_eq!(files(Entry { second_file: 5, ..entry(OP_SPLICE) }), [5, 10]);
        assert_eq!(files(Entry { operation_flags: 1 << 31, ..entry(OP_TEE) }), [10]);
        let address = list.as_ptr() as u64;
        assert_eq!(files(Entry { address, len: 3, ..entry(OP_FILES_UPDATE) }), list);
    }

    #[test]
    fn an_epoll_change_that_waits_for_other_requests_is_not_immediate() {
        const DRAIN: u8 = 1 << 1;
        let change = Entry { offset: 6, ..entry(OP_EPOLL_CTL) };

        assert_eq!(change.immediate_epoll_change().map(|it| (it.set, it.fd)), Some((10, 6)));
        assert_eq!(Entry { flags: DRAIN, ..change }.immediate_epoll_change(), None);
        assert_eq!(files(change), [6]);
    }

    #[test]
    fn each_way_of_registering_files_is_read() {
        let list: [RawFd; 2] = [7, 8];
        let at = list.as_ptr() as u64;
        let read = |opcode, argument: &[u64], count| {
            Vec::from_iter(registered_files(opcode, argument.as_ptr() as usize, count))
        };

        assert_eq!(Vec::from_iter(registered_files(REGISTER_FILES, at as usize, 2)), list);
        assert_eq!(read(REGISTER_FILES_UPDATE, &[0, at], 2), list);
        assert_eq!(read(REGISTER_FILES2, &[2, 0, at, 0], 32), list);
        assert_eq!(read(REGISTER_FILES2, &[2, 0, 0, 0], 32), []);
        assert_eq!(read(REGISTER_FILES_UPDATE2, &[0, at, 0, 2], 32), list);
    }
}
