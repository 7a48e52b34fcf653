//! A netlink socket that receives announcements.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{Protocol, sockopt};
use shunt_netlink::message;
use shunt_netlink::socket::Socket;
use shunt_sys::{Errno, Result};

/// Room for a burst of announcements. It takes memory only while they wait.
const RECEIVE_BUFFER: usize = 4 << 20;
/// The most datagrams that one `drain` reads, so that it returns even during a storm of changes.
const DRAIN_LIMIT: usize = 4096;

pub(crate) struct Subscription(Socket);

impl Subscription {
    /// `None` if the kernel lacks the protocol.
    pub(crate) fn open(protocol: Option<Protocol>) -> Result<Option<Self>> {
        let Some(socket) = open_if_present(protocol)? else { return Ok(None) };
        sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER))?;
        Ok(Some(Self(socket)))
    }

    pub(crate) fn join(&self, groups: &[i32]) -> Result<()> {
        groups.iter().try_for_each(|&group| self.0.join(group))
    }

    pub(crate) fn leave(&self, groups: &[i32]) -> Result<()> {
        groups.iter().try_for_each(|&group| self.0.leave(group))
    }

    /// Passes on the kind and body of each waiting announcement. Returns whether some were lost.
    pub(crate) fn drain(&mut self, mut each: impl FnMut(u16, &[u8])) -> bool {
        let mut has_lost = false;
        for _ in 0..DRAIN_LIMIT {
            match self.0.receive() {
                Ok(datagram) => {
                    message::messages(&datagram).for_each(|(header, body)| each(header.kind, body))
                }
                Err(Errno::NOBUFS | Errno::MSGSIZE) => has_lost = true,
                Err(_) => break,
            }
        }
        has_lost
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `None` if the kernel lacks the protocol.
pub(crate) fn open_if_present(protocol: Option<Protocol>) -> Result<Option<Socket>> {
    match Socket::open(protocol) {
        Err(Errno::PROTONOSUPPORT) => Ok(None),
        opened => opened.map(Some),
    }
}
