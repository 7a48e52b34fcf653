//! The host's side of a meeting, with a guest that sends anything.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType,
};
use shunt_local::{Address, Meeting, Peer, Refusal, Segment, meeting_place};

use crate::input::Input;

/// The host never waits, and gives its memory only to a guest that shows the other end first.
pub fn meeting(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    // Any sockets will do for the two ends, and their ports make the meeting's name unique.
    let [own, other, stranger] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let ends = [own.local_addr().unwrap(), SocketAddr::from(([127, 0, 0, 1], 1))];
    let inode = rustix::fs::fstat(&other).unwrap().st_ino;
    let peer = Peer { inode, owner: rustix::process::geteuid().as_raw() };
    let mut host = match Meeting::begin(ends) {
        // The threads that close earlier guests' descriptors have yet to run.
        Err(Refusal::System(Errno::BUSY)) => return false,
        host => host.unwrap(),
    };
    let guest = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::connect(&guest, &meeting_place(ends).unwrap().1).unwrap();
    assert_eq!(host.make_contact(|| Ok(peer)), Ok(true));

    let mut message =
        [&b"SHNT"[..], &1_u16.to_ne_bytes(), &1_u16.to_ne_bytes(), &[b'x'; 8]].concat();
    input.damage(&mut message);
    let file = Segment::create().unwrap();
    let path = |socket: &UdpSocket| {
        let name = format!("/proc/self/fd/{}", socket.as_raw_fd());
        rustix::fs::open(name, OFlags::PATH, Mode::empty()).unwrap()
    };
    let [shown, own_path, strangers] = [&other, &own, &stranger].map(path);
    let choices = [shown.as_fd(), own_path.as_fd(), strangers.as_fd(), file.as_fd(), other.as_fd()];
    let picks: Vec<_> = (0..input.below(5)).map(|_| input.pick(&[0, 0, 0, 1, 2, 3, 4])).collect();
    let fds: Vec<_> = picks.iter().map(|&pick| choices[pick]).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    net::sendmsg(&guest, &[IoSlice::new(&message)], &mut control, SendFlags::empty()).unwrap();

    let has_agreed = matches!(host.advance(own.as_fd(), Address::default()), Ok(Some(_)));
    let is_answered = net::recv(&guest, &mut [0; 64], net::RecvFlags::DONTWAIT).is_ok();
    assert_eq!(is_answered, has_agreed);
    assert!(!has_agreed || picks.first() == Some(&0) && message.starts_with(b"SHNT"));
    has_agreed
}
