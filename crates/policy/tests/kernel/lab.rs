//! Two hosts, the near one's policy, and flows between them.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::sockopt::{Timeout, set_socket_linger, set_socket_reuseaddr, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recv, send, socket_with,
};
use shunt_netlink::Conntrack;
use shunt_netns::{Hosts, TIMEOUT, Veth, shell};
use shunt_policy::{Direction, Flow, Judge, Objection, ObjectionKind, Reader, Tracking};

pub(crate) use self::Fate::{Drops, Passes, Varies};

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
/// The near host's port. The far host's is another for each flow.
const PORT: u16 = 7000;

/// What becomes of a flow's packets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Passes,
    Drops,
    Varies,
}

pub(crate) struct Lab {
    hosts: Hosts,
    listener: TcpListener,
    pub(crate) reader: Reader,
    judge: Judge,
    conntrack: Conntrack,
}

/// A flow that the far host has begun, and that has had packets both ways.
pub(crate) struct Pair {
    pub(crate) flow: Flow,
    near: OwnedFd,
    far: OwnedFd,
}

impl Lab {
    /// Moves this thread to the near host, where connection tracking is on.
    pub(crate) fn enter() -> Self {
        let hosts = Veth::named("wire", "far").between_hosts().with_addresses();
        shell("nft 'table inet tracking { chain c { ct state new; }; }'");
        let reader = Reader::open(Box::new(|link| link.name == "wire")).unwrap();
        let listener = TcpListener::bind(("::", PORT)).unwrap();
        let (judge, conntrack) = (Judge::open().unwrap(), Conntrack::open().unwrap());
        Self { hosts, listener, reader, judge, conntrack }
    }

    pub(crate) fn pair(&self, protocol: u8, version: u8) -> Pair {
        let prefix = if version == 4 { "10.0.0." } else { "fd00::" };
        let [near, far] = [1, 2].map(|host| format!("{prefix}{host}").parse::<IpAddr>().unwrap());
        let local = SocketAddr::new(near, PORT);
        let (near_end, far_end, remote): (OwnedFd, OwnedFd, _) = if protocol == TCP {
            let mut client = self.hosts.far().run(|| TcpStream::connect(local)).unwrap();
            let (mut server, remote) = self.listener.accept().unwrap();
            server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).unwrap();
            (server.into(), client.into(), remote)
        } else {
            let client = self.hosts.far().run(|| UdpSocket::bind((far, 0))).unwrap();
            let (server, remote) = (bind_shared(local), client.local_addr().unwrap());
            client.connect(local).and_then(|()| server.connect(remote)).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                from.send(b"!").and_then(|_| to.recv(&mut [0])).unwrap();
            }
            (server.into(), client.into(), remote)
        };
        for end in [&near_end, &far_end] {
            set_socket_timeout(end, Timeout::Recv, Some(TIMEOUT)).unwrap();
            set_socket_linger(end, Some(Default::default())).unwrap();
        }
        let (remote_ip, remote_port) = (Some(far), Some(remote.port()));
        let flow = Flow { remote_ip, remote_port, ..Flow::new(protocol, local, 10) };
        Pair { flow, near: near_end, far: far_end }
    }

    /// Runs a script on the near host, and reads the policy again.
    pub(crate) fn change(&mut self, script: &str) {
        shell(script);
        self.follow(true);
    }

    /// Returns whether verdicts may have changed.
    pub(crate) fn follow(&mut self, is_thorough: bool) -> bool {
        let has_changed = self.reader.follow(is_thorough);
        if has_changed {
            self.judge.forget();
        }
        has_changed
    }

    pub(crate) fn objection(&mut self, flow: &Flow, direction: Direction) -> Option<Objection> {
        let tracking = match flow.remote_ip.zip(flow.remote_port) {
            Some(remote) => (self.conntrack.lookup(flow.protocol, flow.local, remote.into()))
                .unwrap()
                .map_or(Tracking::Missing, Tracking::Entry),
            None => Tracking::Any,
        };
        self.judge.judge(&self.reader.policy(), flow, direction, tracking).err()
    }

    pub(crate) fn fate(&mut self, flow: &Flow, direction: Direction) -> Fate {
        match self.objection(flow, direction) {
            None => Passes,
            Some(Objection { kind: ObjectionKind::Drops, .. }) => Drops,
            Some(_) => Varies,
        }
    }

    /// Checks the verdict on a new TCP and a new UDP flow after `script`, and that the kernel
    /// agrees. `undo` must let everything pass again.
    #[track_caller]
    pub(crate) fn check(
        &mut self,
        (script, undo): (&str, &str),
        (version, direction): (u8, Direction),
        fates: [Fate; 2],
    ) {
        let pairs = [TCP, UDP].map(|protocol| self.pair(protocol, version));
        self.change(script);
        for (pair, fate) in pairs.iter().zip(fates) {
            let what = format!("{script}, {direction:?}, {:?}", pair.flow);
            let objection = self.objection(&pair.flow, direction);
            assert_eq!(self.fate(&pair.flow, direction), fate, "the judge: {what}: {objection:?}");
            if fate != Varies {
                assert_eq!(pair.carries(direction, fate), fate == Passes, "the kernel: {what}");
            }
        }
        shell(undo);
    }
}

/// Another test's child may still hold the port's last socket, between its fork and its exec.
fn bind_shared(local: SocketAddr) -> UdpSocket {
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).unwrap();
    set_socket_reuseaddr(&socket, true).and_then(|()| bind(&socket, &local)).unwrap();
    socket.into()
}

impl Pair {
    /// A veth delivers within the send, so a packet that should be dropped is not waited for.
    fn carries(&self, direction: Direction, expected: Fate) -> bool {
        let (from, to) = match direction {
            Direction::In => (&self.far, &self.near),
            Direction::Out => (&self.near, &self.far),
        };
        let flags = if expected == Passes { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        send(from, b"?", SendFlags::NOSIGNAL).is_ok() && recv(to, &mut [0], flags) == Ok((1, 1))
    }
}
