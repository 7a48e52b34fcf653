//! A plain packet socket, which lets a software card use an interface as its wire.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{SendFlags, send};
use shunt_device::VLAN_TYPE;
use shunt_sys::Errno;

use super::socket::PacketSocket;
use crate::OpenError;
use crate::error::Step;

/// More than the largest frame that offloads make.
const LARGEST_COPY: usize = 1 << 17;
const BUFFER_BYTES: i32 = 4 << 20;

/// Sends frames exactly as they are, and can copy arriving ones.
#[derive(Debug)]
pub struct RawSocket {
    socket: PacketSocket,
    ifindex: u32,
    buffer: Vec<u8>,
}

impl RawSocket {
    /// Opens a socket that receives nothing yet.
    pub fn open(ifindex: u32) -> Result<Self, OpenError> {
        let socket = PacketSocket::new()?;
        (socket.set(libc::PACKET_VNET_HDR, 0))
            .and_then(|()| socket.set(libc::PACKET_IGNORE_OUTGOING, 1))
            .step("set up a packet socket")?;
        socket.set_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, BUFFER_BYTES)?;
        socket.grow_receive_buffer(BUFFER_BYTES)?;
        socket.bind(ifindex, 0)?;
        Ok(Self { socket, ifindex, buffer: vec![0; LARGEST_COPY] })
    }

    /// Starts copying every arriving frame.
    pub fn listen(&self) -> Result<(), OpenError> {
        self.socket.describe_arrivals().step("set up a packet socket")?;
        self.socket.bind(self.ifindex, libc::ETH_P_ALL)
    }

    /// Returns false if there is no room yet. Any other failure loses the frame, as a wire may.
    pub fn send(&self, frame: &[u8]) -> bool {
        send(self, frame, SendFlags::empty()) != Err(Errno::AGAIN)
    }

    /// Reads a frame with its VLAN tag back in place, and says whether its checksum is unfinished.
    pub fn receive(&mut self, frame: &mut Vec<u8>) -> Option<bool> {
        let arrival = self.socket.read(&mut self.buffer).ok()?;
        self.buffer[..arrival.len].clone_into(frame);
        if arrival.status & libc::TP_STATUS_VLAN_VALID != 0 && frame.len() >= 12 {
            frame.splice(12..12, VLAN_TYPE.into_iter().chain(arrival.vlan.to_be_bytes()));
        }
        Some(arrival.status & libc::TP_STATUS_CSUMNOTREADY != 0)
    }
}

impl AsFd for RawSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
