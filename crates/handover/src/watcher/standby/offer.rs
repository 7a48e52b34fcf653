//! What a program tells its watcher so that the watcher can end a connection's steering.

use std::collections::BTreeMap;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use shunt_sys::{Result, Transient};
use zerocopy::IntoBytes;

use crate::watcher::channel::{self, Deadline, Header};
use crate::watcher::{RESPONSE_TIMEOUT, Watcher};
use crate::{Heartbeat, Stream};

/// On the channel it is a list of 64-bit words, in the order of these fields.
pub(super) struct Offer {
    /// The offset of the program's heartbeat in the shared arena.
    pub(super) heartbeat: u64,
    /// The ID under which the watcher holds the device's keep-alive descriptors.
    keep_alive_fds: u64,
    /// The flow's rules on a card. The high half of each is the index of a keep-alive descriptor,
    /// and the low half is the rule's handle.
    rules: Vec<u64>,
}

impl Watcher {
    /// Lets the watcher give a guarded connection to the kernel whenever `heartbeat` shows that the
    /// program is stopped. `keep_alive_fds` is the ID of the device that steers the flow, as given
    /// to [`hold_keep_alives`](Self::hold_keep_alives). On a card, `rules` gives each flow rule as
    /// the index of a keep-alive descriptor and the rule's handle.
    pub fn offer(
        &self,
        stream: &Stream,
        heartbeat: &Heartbeat,
        keep_alive_fds: u64,
        rules: impl IntoIterator<Item = (usize, u32)>,
    ) -> Result<()> {
        let rules =
            rules.into_iter().map(|(index, handle)| (index as u64) << 32 | u64::from(handle));
        let words: Vec<u64> =
            [heartbeat.offset(), keep_alive_fds].into_iter().chain(rules).collect();
        let header = Header { kind: channel::OFFER, value: stream.record_offset() };
        let deadline = Deadline::after(RESPONSE_TIMEOUT);
        // Send the rules before marking the stream as offered. Otherwise the watcher could use
        // those of the stream that last had this record.
        channel::send(self.channel.as_fd(), header, words.as_bytes(), &[], deadline)?;
        stream.offer();
        Ok(())
    }
}

impl Offer {
    pub(super) fn decode(payload: &[u8]) -> Option<Self> {
        let mut words = payload.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        Some(Self {
            heartbeat: words.next()?,
            keep_alive_fds: words.next()?,
            rules: words.collect(),
        })
    }

    /// Removes the flow's rules. If that fails, the kernel receives nothing until the program
    /// resumes and removes them, which is no worse than not trying.
    pub(super) fn unsteer(&self, keep_alive_fds: &BTreeMap<u64, Vec<Transient>>, stream: &Stream) {
        let Some(keep_alive_fds) = keep_alive_fds.get(&self.keep_alive_fds) else { return };
        for &rule in &self.rules {
            if let Some(context) = keep_alive_fds.get((rule >> 32) as usize) {
                let _ = shunt_verbs::destroy_flow(context.as_fd(), rule as u32);
            }
        }
        let flow = stream.flow();
        let nested: Vec<_> =
            keep_alive_fds.iter().flat_map(|keep_alive| nested_in(keep_alive.as_fd())).collect();
        for keep_alive in keep_alive_fds.iter().chain(&nested) {
            let _ = shunt_netdev::unsteer_through(keep_alive.as_fd(), &flow);
        }
    }
}

/// Finds the keep-alive descriptors of the device beneath an emulated card. The stand-in keeps them
/// as an unread message in the card's descriptor, which is a Unix socket.
fn nested_in(keep_alive: BorrowedFd<'_>) -> Vec<Transient> {
    const MOST: usize = 16;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    if net::sockopt::socket_domain(keep_alive) == Ok(AddressFamily::UNIX) {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let _ = net::recvmsg(keep_alive, &mut [IoSliceMut::new(&mut [0])], &mut control, flags);
    }
    let rights = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    rights.flatten().map(Transient::from).collect()
}
