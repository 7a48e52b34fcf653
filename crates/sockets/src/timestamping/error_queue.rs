//! The part of a socket's error queue that Shunt holds. It comes before the kernel's part.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6};
use shunt_device::{Checksum, Received};
use shunt_ring::{Ip, Packet};
use shunt_sys::{Result, realtime_nanos};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::flags::{Flags, NUMBERED, WITH_IP_MESSAGES};
use super::keys::Keys;
use super::stamp::{Stamp, Time};
use crate::RecvRequest;
use crate::carrier::datagram::Wanted;
use crate::request::{Controls, Name, OwnedMessage, control_messages};

/// What an entry is charged beyond its bytes. The kernel charges more.
const OVERHEAD: usize = 512;
/// `struct sock_extended_err` as words: the error, the origin and two codes, the info and the data.
type ExtendedError = [u32; 4];
const KEY_AT: usize = 12;

#[derive(Debug)]
pub(super) enum Entry {
    Own(Stamp),
    Kernel(Box<OwnedMessage>),
}

/// What decides the control messages of Shunt's own entries.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Format {
    pub(super) flags: Flags,
    pub(super) wanted: Wanted,
    pub(super) family: u16,
}

impl Entry {
    /// Takes the kernel's first entry.
    pub(super) fn take(fd: BorrowedFd<'_>, flags: Flags, keys: &mut Keys) -> Result<Self> {
        let mut message = OwnedMessage::receive(fd, libc::MSG_ERRQUEUE)?;
        let is_stamp = |&(level, kind, value): &(i32, i32, &[u8])| {
            matches!((level, kind), (SOL_IP, libc::IP_RECVERR) | (SOL_IPV6, libc::IPV6_RECVERR))
                && value.get(4) == Some(&libc::SO_EE_ORIGIN_TIMESTAMPING)
        };
        let start = message.control.as_ptr().addr();
        let error = control_messages(&message.control).flatten().find(is_stamp);
        if let Some(at) = error.map(|(.., value)| value.as_ptr().addr() - start + KEY_AT)
            && let Some(key) = message.control.get_mut(at..).and_then(<[u8]>::first_chunk_mut)
            && flags.has(NUMBERED)
        {
            *key = keys.correct(u32::from_ne_bytes(*key)).to_ne_bytes();
        }
        Ok(Self::Kernel(Box::new(message)))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(stamp) => &stamp.packet,
            Self::Kernel(message) => &message.data,
        }
    }

    /// Gives the entry to a receive, and returns the call's result.
    pub(super) fn put(&self, request: &mut RecvRequest<'_>, format: Format) -> usize {
        let (len, room) = (self.bytes().len(), request.pieces.remaining);
        request.put(self.bytes());
        request.put_source(|| if let Self::Kernel(message) = self { message.source } else { None });
        let flags = libc::MSG_ERRQUEUE | if len > room { libc::MSG_TRUNC } else { 0 };
        request.put_details(flags, |controls| match self {
            Self::Own(stamp) => describe(stamp, controls, format),
            Self::Kernel(message) => control_messages(&message.control)
                .flatten()
                .for_each(|(level, kind, value)| controls.add(level, kind, value)),
        });
        len.min(room)
    }
}

/// Adds the control messages of Linux's `ip_recv_error` and `ipv6_recv_error`.
fn describe(stamp: &Stamp, controls: &mut Controls<'_>, Format { flags, wanted, family }: Format) {
    match stamp.time {
        Time::System(nanos) => wanted.fill_stamps(controls, nanos, None),
        Time::Hardware(nanos) => {
            wanted.without_software_stamp().fill_stamps(controls, realtime_nanos(), Some(nanos))
        }
        Time::Ticks(_) | Time::Ticket(_) => {}
    }
    let is_ipv6 = i32::from(family) == libc::AF_INET6;
    let (mut offender, offender_len) = Name { family, ..Name::default() }.to_c();
    offender.fill(0);
    let frame = Received {
        bytes: &stamp.packet,
        checksum: Checksum::Trusted,
        tag: 0,
        segment_size: 0,
        system_time: 0,
        hardware_time: 0,
    };
    if stamp.interface != 0
        && (is_ipv6 || flags.has(WITH_IP_MESSAGES))
        && let Ok(packet) = Packet::parse(&frame)
    {
        offender = Name { ip: packet.source(), scope: stamp.interface, port: 0, family }.to_c().0;
        let reply_from = if is_ipv6 { Ip::v4([0; 4]) } else { packet.source() };
        wanted.fill_for_packet(controls, &packet, (stamp.interface, reply_from));
    }
    let origin = libc::SO_EE_ORIGIN_TIMESTAMPING.into();
    let error: ExtendedError = [libc::ENOMSG as u32, origin, stamp.moment as u32, stamp.key];
    let mut value = SmallVec::<[u8; 64]>::from_slice(error.as_bytes());
    value.extend_from_slice(&offender[..offender_len]);
    let (level, kind) =
        if is_ipv6 { (SOL_IPV6, libc::IPV6_RECVERR) } else { (SOL_IP, libc::IP_RECVERR) };
    controls.add(level, kind, &value);
}

#[derive(Debug, Default)]
pub(super) struct ErrorQueue {
    entries: VecDeque<Entry>,
    charged: usize,
    /// `SO_RCVBUF`. As in the kernel, a stamp that finds the queue full is lost.
    pub(super) limit: usize,
}

impl ErrorQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn push(&mut self, entry: Entry) {
        if self.charged < self.limit {
            self.charged += OVERHEAD + entry.bytes().len();
            self.entries.push_back(entry);
        }
    }

    pub(super) fn pop(&mut self) -> Option<Entry> {
        self.entries.pop_front().inspect(|entry| self.charged -= OVERHEAD + entry.bytes().len())
    }
}
