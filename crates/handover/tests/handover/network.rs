//! Two namespaces joined by a veth. The test's own thread lives in the near one.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use shunt_netns::{Hosts, TIMEOUT, Veth, shell};
use shunt_sys::option;

/// Both ends of the veth, each in its own namespace.
pub(crate) const IFINDEX: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    V4,
    V6,
    Mapped,
    LinkLocal,
}

impl Family {
    pub(crate) const ALL: [Self; 4] = [Self::V4, Self::V6, Self::Mapped, Self::LinkLocal];

    fn address(self, host: u8, port: u16) -> SocketAddr {
        let text = match self {
            Self::V4 => format!("10.9.0.{host}:{port}"),
            Self::V6 => format!("[fd09::{host}]:{port}"),
            Self::Mapped => format!("[::ffff:10.9.0.{host}]:{port}"),
            Self::LinkLocal => format!("[fe80::{host}%{IFINDEX}]:{port}"),
        };
        text.parse().unwrap()
    }

    fn listen(self, port: u16) -> TcpListener {
        TcpListener::bind((if self == Self::V4 { "0.0.0.0" } else { "::" }, port)).unwrap()
    }
}

pub(crate) struct Network(Hosts);

impl Network {
    pub(crate) fn new() -> Self {
        let veth = Veth { indexes: [IFINDEX; 2], link_local: false, ..Veth::named("wire", "wire") };
        let hosts = veth.between_hosts();
        hosts.on_each(|_, own, other| {
            shell(&format!(
                "ip -batch - <<END
                address add 10.9.0.{own}/24 dev wire
                address add fd09::{own}/64 dev wire nodad
                address add fe80::{own}/64 dev wire nodad
                neighbour add fd09::{other} lladdr 02:00:00:00:00:0{other} dev wire
                neighbour add fe80::{other} lladdr 02:00:00:00:00:0{other} dev wire\nEND"
            ));
        });
        hosts.await_ready("fe80::");
        Self(hosts)
    }

    /// Runs `work` in the far namespace.
    pub(crate) fn far<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.far().run(work)
    }

    /// The near and the far end of a connection that the near end accepted.
    pub(crate) fn accepted(&self, family: Family) -> (TcpStream, TcpStream) {
        self.accepted_on(family, 0)
    }

    pub(crate) fn accepted_on(&self, family: Family, port: u16) -> (TcpStream, TcpStream) {
        let listener = family.listen(port);
        let address = family.address(1, listener.local_addr().unwrap().port());
        let far = self.far(|| TcpStream::connect(address).unwrap());
        (patient(listener.accept().unwrap().0), patient(far))
    }

    /// The near and the far end of a connection that the near end opened.
    pub(crate) fn connected(&self, family: Family) -> (TcpStream, TcpStream) {
        let listener = self.far(|| family.listen(0));
        let near = TcpStream::connect(family.address(2, listener.local_addr().unwrap().port()));
        (patient(near.unwrap()), patient(listener.accept().unwrap().0))
    }

    /// Sets `net.ipv4.NAME` at both ends.
    pub(crate) fn sysctl(&self, name: &str, value: &str) {
        let set = || std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value).unwrap();
        set();
        self.far(set);
    }
}

fn patient(socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    socket
}

/// Adds a chain to the calling thread's firewall.
pub(crate) fn filter(hook: &str, rules: &str) {
    let chain = format!("chain on_{hook} {{ type filter hook {hook} priority 0; {rules}; }}");
    shell(&format!("nft 'table inet test {{ {chain}; }}'"));
}

pub(crate) fn unread(socket: &TcpStream) -> usize {
    rustix::io::ioctl_fionread(socket).unwrap() as usize
}

pub(crate) fn unacknowledged(socket: &TcpStream) -> usize {
    shunt_sys::raw::ioctl_int(socket.as_fd(), shunt_sys::raw::Query::SendQueue).unwrap() as usize
}

pub(crate) fn tcp_info(socket: &TcpStream) -> libc::tcp_info {
    let mut bytes = [0; size_of::<libc::tcp_info>()];
    option::get_bytes(socket, libc::SOL_TCP, libc::TCP_INFO, &mut bytes).unwrap();
    // SAFETY: the structure is plain integers.
    unsafe { std::mem::transmute(bytes) }
}
