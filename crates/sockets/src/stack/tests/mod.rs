//! Stories of one socket in a stack, on a fake kernel and an in-memory device.
//!
//! The socket itself is a real one on loopback, so they need no privileges. They never sleep: time
//! passes by moving the stack's clock.

mod allowances;
mod calls;
mod commands;
mod connections;
mod datagrams;
mod detours;
mod epoll;
mod fake;
mod idle_rings;
mod ipoib;
mod processes;
mod reviews;

use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use shunt_device::Protocol;
use shunt_ring::{Envelope, Headers};
use shunt_settings::{Adopt, Settings};
use shunt_stats::Reason;
use shunt_sys::Result;

use self::fake::{FAR, Fake, INTERFACE, NEAR, WINDOW};
use crate::*;

const WARM_UP: u32 = 4;
const ACK: u8 = 0x10;
const TCP_PAYLOAD_AT: usize = 54;

/// One socket, in a stack of its own.
struct Story {
    stack: Stack,
    id: SocketId,
    host: &'static Host,
    fake: Fake,
    fd: OwnedFd,
    /// The other end, on loopback.
    peer: OwnedFd,
    /// The next byte that the fake peer of a connection sends.
    peer_seq: u32,
}

impl Story {
    fn new(fd: OwnedFd, peer: OwnedFd, adopt: Adopt) -> Self {
        let interfaces = vec![INTERFACE.into()];
        let settings = Settings {
            adopt,
            adopt_after: WARM_UP,
            interfaces,
            stats_dir: None,
            ..Settings::default()
        };
        let host = Box::leak(Box::new(Host::new(settings, Box::new(|| true), Box::new(|_| ()))));
        let fake = Fake::new();
        let mut stack = Stack::with_kernel(0, host, Box::new(fake.clone()));
        let id = stack.open(fd.as_raw_fd(), Transport::ask(&fd).unwrap(), Origin::Created).unwrap();
        let mut story = Self { stack, id, host, fake, fd, peer, peer_seq: 0 };
        story.note_connected();
        story
    }

    fn note_connected(&mut self) {
        let ticket = self.socket().enter_kernel();
        let to = crate::request::peer_of(self.fd.as_fd()).map(|it| (FAR, it.port()).into());
        self.socket().leave_kernel(ticket, KernelCall::Connected { result: Ok(0), to });
        self.socket().renamed();
    }

    fn connection() -> (OwnedFd, OwnedFd) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client.into(), listener.accept().unwrap().0.into())
    }

    fn tcp(adopt: Adopt) -> Self {
        let (fd, peer) = Self::connection();
        Self::new(fd, peer, adopt)
    }

    /// Goes on with another adopted connection in the same stack. Returns the former one's ends.
    fn turn_to_new_connection(&mut self) -> [OwnedFd; 2] {
        let (fd, peer) = Self::connection();
        let transport = Transport::ask(&fd).unwrap();
        self.id = self.stack.open(fd.as_raw_fd(), transport, Origin::Created).unwrap();
        let former = [std::mem::replace(&mut self.fd, fd), std::mem::replace(&mut self.peer, peer)];
        self.note_connected();
        assert_eq!(self.adopt(), Adoption::Adopted);
        former
    }

    fn adopted_tcp() -> Self {
        Self::tcp(Adopt::Always).adopted()
    }

    fn adopted_udp() -> Self {
        Self::udp().adopted()
    }

    fn udp() -> Self {
        let [own, peer] = ["0.0.0.0:0", "127.0.0.2:0"].map(|it| UdpSocket::bind(it).unwrap());
        peer.connect(("127.0.0.1", own.local_addr().unwrap().port())).unwrap();
        Self::new(own.into(), peer.into(), Adopt::Always)
    }

    fn adopted(mut self) -> Self {
        assert_eq!(self.adopt(), Adoption::Adopted);
        self.fake.world().log.clear();
        self
    }

    fn socket(&mut self) -> SocketHandle<'_> {
        self.stack.socket(self.id)
    }

    /// Tries an adoption, in a process that has no unseen epoll set.
    fn adopt(&mut self) -> Adoption {
        match self.socket().adopt(Occasion::Receiving) {
            Adoption::Ask(question) => {
                assert!(self.socket().take_census_answer(question, Membership::None));
                self.adopt()
            }
            Adoption::AwaitRing => {
                self.serve();
                self.adopt()
            }
            adoption => adoption,
        }
    }

    /// The service thread does all the slow work that has been asked for.
    fn serve(&mut self) {
        while let Some((_, done)) = self.host.open_wanted_with(&mut self.fake.clone()) {
            self.stack.install_ring(done);
        }
    }

    /// What `shunt stats` shows; `None` while it is accelerated.
    fn reason(&mut self) -> Option<Reason> {
        self.socket().get().unwrap().counters.reason.get()
    }

    fn pass(&mut self, time: u64) {
        let now = self.stack.cx.clock.now();
        self.stack.cx.clock.catch_up(now + time);
    }

    /// The kernel carries some messages.
    fn warm_up(&mut self, messages: u32) {
        let (ticket, direction) = (self.socket().enter_kernel(), Direction::Send);
        self.socket()
            .leave_kernel(ticket, KernelCall::Transfer { direction, result: Ok(1), messages });
    }

    fn attempt(&mut self, transfer: &mut impl Transfer) -> Progress {
        match transfer.fast_path(&mut self.socket()) {
            FastPath::Done(len) => Progress::Done(Ok(len)),
            fast => transfer.follow_up(&mut self.socket(), fast),
        }
    }

    fn send(&mut self, bytes: &[u8]) -> Progress {
        // SAFETY: the bytes outlive the request.
        self.attempt(&mut unsafe { SendRequest::new(bytes.as_ptr().cast(), bytes.len(), 0) })
    }

    /// A receive that does not wait. `None` if it is the kernel's to make.
    fn receive(&mut self) -> Option<Result<String>> {
        let mut buffer = [0_u8; 200];
        // SAFETY: the buffer outlives the request.
        let mut request =
            unsafe { RecvRequest::new(buffer.as_mut_ptr().cast(), 200, libc::MSG_DONTWAIT) };
        let Progress::Done(result) = self.attempt(&mut request) else { return None };
        Some(result.map(|len| String::from_utf8(buffer[..len].to_vec()).unwrap()))
    }

    /// Receives until there is nothing more that Shunt can give.
    fn receive_all(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.receive()?.ok()).collect()
    }

    fn headers(&self, protocol: Protocol, to: std::net::IpAddr) -> Headers {
        let port = |fd: &OwnedFd| crate::request::local_of(fd.as_fd()).unwrap().port();
        let (source, destination) =
            (SocketAddr::new(FAR, port(&self.peer)), SocketAddr::new(to, port(&self.fd)));
        let envelope = Envelope {
            protocol,
            source,
            destination,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            dont_fragment: true,
        };
        Headers::new(&envelope, fake::FAR_MAC, [2, 0, 0, 0, 0, 1], 0)
    }

    /// A segment from the peer reaches the ring.
    fn segment_arrives(&mut self, flags: u8, ack: u32, payload: &str) {
        let mut headers = self.headers(Protocol::Tcp, NEAR);
        let fields = [
            &self.peer_seq.to_be_bytes()[..],
            &ack.to_be_bytes(),
            &[0x50, flags],
            &WINDOW.to_be_bytes(),
        ];
        headers.tcp_mut()[4..16].copy_from_slice(&fields.concat());
        self.peer_seq += payload.len() as u32;
        self.frame_arrives(headers.frame(20, payload.as_bytes(), 0).headers, payload);
    }

    fn datagram_reaches_ring(&mut self, payload: &str) {
        let mut headers = self.headers(Protocol::Udp, [127, 0, 0, 1].into());
        self.frame_arrives(headers.datagram(payload.as_bytes()).headers, payload);
    }

    /// Ethernet pads a short frame.
    fn frame_arrives(&self, headers: &[u8], payload: &str) {
        let mut frame = [headers, payload.as_bytes()].concat();
        frame.resize(frame.len().max(60), 0);
        self.fake.receive(frame);
    }

    fn datagram_reaches_kernel(&self, payload: &str) {
        rustix::io::write(&self.peer, payload.as_bytes()).unwrap();
    }

    /// The payloads of the segments that have been sent since this was last asked.
    fn sent_bytes(&self) -> Vec<u8> {
        self.fake
            .world()
            .sent
            .drain(..)
            .flat_map(|frame| frame[TCP_PAYLOAD_AT..].to_vec())
            .collect()
    }

    fn log(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.fake.world().log)
    }
}

fn message_of(vectors: *const libc::iovec, count: usize) -> libc::mmsghdr {
    // SAFETY: all zeros is a valid message.
    let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
    (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (vectors.cast_mut(), count);
    message
}

/// A real epoll set that the program waits on through libc.
struct Set {
    set: &'static EpollSet,
    fd: OwnedFd,
}

impl Set {
    fn new() -> Self {
        let fd = rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC).unwrap();
        let set = Box::leak(Box::new(EpollSet::new(0)));
        EpollSet::mark(fd.as_raw_fd()).unwrap();
        set.add_descriptor(fd.as_raw_fd());
        assert!(set.enter_kernel());
        set.leave_kernel();
        Self { set, fd }
    }

    fn control(&self, story: &mut Story, operation: i32, events: i32) -> Result<usize> {
        let (fd, event) =
            (story.fd.as_raw_fd(), libc::epoll_event { events: events as u32, u64: 7 });
        let arguments = [
            self.fd.as_raw_fd() as usize,
            operation as usize,
            fd as usize,
            &raw const event as usize,
        ];
        // SAFETY: the kernel only reads the event.
        let kernel = || unsafe { shunt_sys::raw::syscall(libc::SYS_epoll_ctl, arguments) };
        story.socket().change_interest(Some(self.set), operation, fd, Some(event), kernel)
    }

    /// How many events Shunt has, and how many the kernel has.
    fn ready(&self, story: &mut Story) -> (usize, usize) {
        let mut events = [MaybeUninit::uninit(); 4];
        story.stack.poll_for_readiness();
        (
            story.stack.collect(self.set, &mut events),
            self.set.collect(self.fd.as_raw_fd(), &mut events).unwrap(),
        )
    }
}
