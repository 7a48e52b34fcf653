//! Whether loopback delays, drops or shapes its packets, as `tc qdisc add dev lo root netem` makes it.
//!
//! That is the one part of the host's policy that any user may read.

use shunt_netlink::message::{self, Request};
use shunt_netlink::socket::{self, Socket};
use shunt_sys::Result;

const RTM_GETLINK: u16 = 18;
const IFLA_QDISC: u16 = 6;
/// `struct ifinfomsg` for loopback, which is every namespace's first interface.
const LOOPBACK: [u32; 4] = [0, 1, 0, 0];

/// Asks about one network namespace's loopback. It can wait for the kernel's RTNL lock.
pub struct Loopback(Socket);

impl Loopback {
    /// That of the calling thread's namespace.
    pub fn open() -> Result<Self> {
        Socket::open(socket::ROUTE).map(Self)
    }

    /// Whether it has a queueing discipline.
    pub fn is_shaped(&mut self) -> Result<bool> {
        self.0.get(&mut Request::new(RTM_GETLINK, 0, LOOPBACK), |body| {
            let (_, attributes) = message::split::<[u32; 4]>(body)?;
            Some(attributes.text(IFLA_QDISC).is_some_and(|name| name != b"noqueue"))
        })
    }
}
