//! Two namespaces joined by a veth. The test's own thread lives in the near one.

use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use shunt_sys::option;

/// Far more than anything here takes, even on a loaded machine.
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// Both ends of the veth, each in its own namespace.
pub(crate) const IFINDEX: u32 = 7;
pub(crate) const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub(crate) const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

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

pub(crate) struct Network {
    far: File,
}

impl Network {
    pub(crate) fn new() -> Self {
        let isolate = || shunt_sys::netns::isolate().expect("these tests need root");
        isolate();
        let far = File::open("/proc/thread-self/ns/net").unwrap();
        isolate();
        let path = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
        shell(&format!(
            "ip link add wire index {IFINDEX} type veth peer name wire index {IFINDEX} netns {path}"
        ));
        let configure = |host: u8, other: u8| {
            shell(&format!(
                "ip -batch - <<END
                link set lo up
                link set wire address 02:00:00:00:00:0{host} addrgenmode none
                link set wire up
                address add 10.9.0.{host}/24 dev wire
                address add fd09::{host}/64 dev wire nodad
                address add fe80::{host}/64 dev wire nodad
                neighbour add fd09::{other} lladdr 02:00:00:00:00:0{other} dev wire
                neighbour add fe80::{other} lladdr 02:00:00:00:00:0{other} dev wire\nEND"
            ));
            let is_local = || output(&format!("ip -6 route show table local fe80::{host}"));
            wait_until("the addresses are usable", || !is_local().is_empty());
        };
        let network = Self { far };
        configure(1, 2);
        network.far(|| configure(2, 1));
        let is_up = || output("ip link show wire").contains("state UP");
        wait_until("the link is up", || is_up() && network.far(is_up));
        network
    }

    /// Runs `work` in the far namespace.
    pub(crate) fn far<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            move_into_link_name_space(self.far.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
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
    socket.set_read_timeout(Some(RESPONSE_TIMEOUT)).unwrap();
    socket.set_write_timeout(Some(RESPONSE_TIMEOUT)).unwrap();
    socket
}

pub(crate) fn shell(script: &str) {
    output(script);
}

pub(crate) fn output(script: &str) -> String {
    let ran = Command::new("sh").args(["-ec", script]).stdin(Stdio::null()).output().unwrap();
    assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap()
}

/// Adds a chain to the calling thread's firewall.
pub(crate) fn filter(hook: &str, rules: &str) {
    let chain = format!("chain on_{hook} {{ type filter hook {hook} priority 0; {rules}; }}");
    shell(&format!("nft 'table inet test {{ {chain}; }}'"));
}

pub(crate) fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < RESPONSE_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(100));
    }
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
