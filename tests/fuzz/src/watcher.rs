//! The memory that a dead program leaves its watcher, and the hand-back of a real socket from it.
//!
//! The thread moves to a network namespace of its own that has only loopback, so this needs root.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::sockopt;
use shunt_handover::{Handover, Origin, SharedArena, Stream, freeze};
use shunt_sys::{Clock, option};

use crate::input::Input;

/// Longer than any stall of a loaded machine, so that only lost bytes reach it.
const PATIENCE: Duration = Duration::from_secs(60);
const RECORD_LEN: usize = 256;

struct Lab {
    handover: Handover,
    listeners: [TcpListener; 2],
    programs: SharedArena,
    watchers: SharedArena,
}

thread_local! {
    static LAB: RefCell<Lab> = RefCell::new(Lab::new());
}

/// An undamaged record delivers every byte both ways. A damaged one is refused, or leaves a socket
/// that is the kernel's again: out of repair mode and without its filter.
pub fn watcher(bytes: &[u8]) -> bool {
    LAB.with_borrow_mut(|lab| lab.run(&mut Input::new(bytes)))
}

impl Lab {
    fn new() -> Self {
        shunt_netns::isolate();
        Self {
            handover: Handover::open().unwrap(),
            listeners: ["127.0.0.1:0", "[::1]:0"].map(|at| TcpListener::bind(at).unwrap()),
            programs: SharedArena::new().unwrap(),
            watchers: SharedArena::new().unwrap(),
        }
    }

    fn run(&mut self, input: &mut Input) -> bool {
        let (mut near, mut far) = self.connect(input.below(2));
        let (incoming, outgoing) = (pattern(input.below(5000)), pattern(input.below(20_000)));
        far.write_all(&incoming).unwrap();
        while !incoming.is_empty() && near.peek(&mut [0; 5000]).unwrap() < incoming.len() {}
        let (fd, read) = (near.as_fd(), input.below(incoming.len() + 1));
        let stream = self.borrow(fd, read, &outgoing);

        let damaged = damage(self.programs.file(), &stream, input);
        let (file, offset) = (self.programs.file(), stream.record_offset());
        let cookie = sockopt::socket_cookie(fd).unwrap();
        let Ok(Some(mut copy)) = self.watchers.import(file, offset, cookie) else {
            assert!(damaged);
            return false;
        };
        assert!(self.watchers.import(file, offset, cookie + 1).is_err());
        let restored = self.handover.restore(fd, &mut copy);
        if let Err(failure) = restored.and_then(|()| self.handover.resume(fd, &copy)) {
            assert!(damaged, "{failure}");
            self.handover.reset(fd, &copy);
        }

        assert_eq!(option::get(fd, libc::SOL_TCP, libc::TCP_REPAIR), Ok(0));
        assert_eq!(option::get_bytes(fd, libc::SOL_SOCKET, libc::SO_GET_FILTER, &mut []), Ok(0));
        if !damaged {
            assert_arrives(&mut near, &incoming[read..]);
            assert_arrives(&mut far, &outgoing);
        }
        !damaged
    }

    fn connect(&self, family: usize) -> (TcpStream, TcpStream) {
        let listener = &self.listeners[family];
        let far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let near = listener.accept().unwrap().0;
        for socket in [&near, &far] {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            // TIME_WAIT would use up the ports.
            sockopt::set_socket_linger(socket, Some(Duration::ZERO)).unwrap();
        }
        (near, far)
    }

    /// Adopts the socket as a program would, which then reads `read` bytes and writes `outgoing`.
    fn borrow(&mut self, fd: BorrowedFd<'_>, read: usize, outgoing: &[u8]) -> Stream {
        let mut stream = self.programs.stream().unwrap();
        let facts = self.handover.inspect(fd).unwrap();
        let start = freeze(fd, &facts, Origin::Accepted, &mut stream, Clock::exact()).unwrap();
        stream.publish_read(start.read_seq + read as u32);
        stream.reserve_send(outgoing.len()).unwrap();
        stream.send_ring_mut().write(start.write_end, outgoing);
        stream.publish_written(start.write_end + outgoing.len() as u32);
        stream
    }
}

/// Changes words of the record, and returns whether it did.
fn damage(file: BorrowedFd<'_>, stream: &Stream, input: &mut Input) -> bool {
    let count = input.pick(&[0, 1, 1, 2, 8]);
    for _ in 0..count {
        let offset = stream.record_offset() + 4 * input.below(RECORD_LEN / 4) as u64;
        let mut word = [0; 4];
        rustix::io::pread(file, &mut word, offset).unwrap();
        let nearby = u32::from_ne_bytes(word).wrapping_add(input.any::<i8>() as u32);
        let changed = input.mostly(&[nearby, nearby, nearby ^ 1 << 31, 0, 1, 3, 4, u32::MAX]);
        rustix::io::pwrite(file, &changed.to_ne_bytes(), offset).unwrap();
    }
    count > 0
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn assert_arrives(socket: &mut TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    socket.read_exact(&mut bytes).unwrap();
    assert!(bytes == expected);
}
