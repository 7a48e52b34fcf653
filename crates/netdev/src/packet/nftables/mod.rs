//! Keeping frames from the kernel with nftables, where there is no tcx.
//!
//! nftables cannot read a socket filter's verdict, so here nftables decides and the filter follows.
//! nftables gives an exclusive flow's frame this device's mark and the packet type "for another
//! host", which makes IP discard it. Packet sockets that ask for one protocol run after nftables
//! and still get such a frame, so there is a ring for each IP version. Shared flows need only the
//! filter.

mod table;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use shunt_device::{Commands, Delivery, FlowKey, wake};
use shunt_sys::{Errno, HiddenFd, Lock};

use self::table::Table;
pub(crate) use self::table::remove_through;
use super::filter::{self, PACKET_TYPE};
use super::ring::ReceiveRing;
use super::socket::PacketSocket;
use crate::bpf::asm::Condition::{Equal, NotEqual};
use crate::bpf::asm::Register::{R0, R1, Stack};
use crate::bpf::asm::Width::U32;
use crate::bpf::asm::{Assembler, Label};
use crate::classifier::{CONTEXT, SCRATCH};
use crate::error::Step;
use crate::rules::{Key, Rules, SHARED};
use crate::{Config, OpenError};

// Offsets in `struct __sk_buff`.
const MARK: i16 = 8;
const INTERFACE: i16 = 40;

/// All that a device needs beside its IPv4 ring.
#[derive(Debug)]
pub(super) struct Nftables {
    pub(super) commands: TableCommands,
    /// A copy of the table's socket.
    keep_alive: HiddenFd,
    pub(super) wake: HiddenFd,
    pub(super) ipv6_ring: ReceiveRing,
    /// Sending has a socket of its own, because a ring's socket would label every frame with its
    /// one protocol.
    pub(super) send_socket: PacketSocket,
}

/// The table and the filter's rules, which change together.
#[derive(Clone, Debug)]
pub(super) struct TableCommands {
    table: Arc<Lock<Table>>,
    rules: Arc<Rules>,
}

impl Nftables {
    /// Also returns the IPv4 ring, which it builds on `socket`.
    pub(super) fn new(
        socket: PacketSocket,
        interface: &str,
        config: &Config,
        rules: &Arc<Rules>,
    ) -> Result<(Self, ReceiveRing), OpenError> {
        let table = match Table::new(interface) {
            Err(Errno::OPNOTSUPP | Errno::PROTONOSUPPORT | Errno::NOENT | Errno::INVAL) => {
                Err(OpenError::NoHook)
            }
            table => table.privileged_step("create an nftables table", "CAP_NET_ADMIN"),
        }?;
        let choice =
            |asm: &mut _, reject| emit_choice(asm, rules, config.ifindex, table.mark, reject);
        let half = Config { receive_memory: config.receive_memory / 2, ..*config };
        let ipv4_ring = ReceiveRing::new(socket, &half, libc::ETH_P_IP, &choice)?;
        let ipv6_ring = ReceiveRing::new(PacketSocket::new()?, &half, libc::ETH_P_IPV6, &choice)?;
        ipv4_ring.listen()?;
        ipv6_ring.listen()?;
        let wake = wake::any_of([ipv4_ring.socket.as_fd(), ipv6_ring.socket.as_fd()])
            .step("create an epoll set")?;
        let send_socket = PacketSocket::new()?;
        send_socket.bind(config.ifindex, 0)?;
        let keep_alive = HiddenFd::duplicate(&table).step("copy a netlink socket")?;
        let commands =
            TableCommands { table: Arc::new(Lock::new(table)), rules: Arc::clone(rules) };
        Ok((Self { commands, keep_alive, wake, ipv6_ring, send_socket }, ipv4_ring))
    }

    pub(super) fn keep_alive(&self) -> BorrowedFd<'_> {
        self.keep_alive.as_fd()
    }
}

impl Commands for TableCommands {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, _tag: u32) -> io::Result<()> {
        let (key, rules, mut table) = (&Key::new(flow)?, &self.rules, self.table.lock());
        let old = table.get(key.into());
        // While the table changes, the filter must keep taking a flow that was or will be shared.
        rules.insert(key, old.filter(|&old| old == Delivery::Shared).unwrap_or(delivery))?;
        let outcome = table.set(key.into(), Some(delivery));
        match table.get(key.into()) {
            Some(in_force) => rules.insert(key, in_force)?,
            None => rules.remove(key)?,
        }
        Ok(outcome?)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        let key = &Key::new(flow)?;
        self.table.lock().set(key.into(), None)?;
        self.rules.remove(key)
    }
}

/// Emits the rings' choice of frames: those that the table has marked, and those of shared flows.
fn emit_choice(asm: &mut Assembler, rules: &Rules, ifindex: u32, mark: u32, reject: Label) {
    let [not_diverted, accept] = asm.labels();
    asm.load(U32, R0, CONTEXT, PACKET_TYPE);
    asm.jump_if(R0, NotEqual, i32::from(libc::PACKET_OTHERHOST), not_diverted);
    // The mark is loaded through the stack, because a constant in a comparison would be
    // sign-extended.
    asm.store(U32, Stack, SCRATCH, mark as i32);
    asm.load(U32, R1, Stack, SCRATCH);
    asm.load(U32, R0, CONTEXT, MARK);
    asm.jump_if(R0, Equal, R1, accept);
    asm.place(not_diverted);
    // A socket for one protocol also sees the frames of VLANs on top of the interface, so those are
    // rejected here.
    asm.load(U32, R0, CONTEXT, INTERFACE);
    asm.jump_if(R0, NotEqual, ifindex as i32, reject);
    filter::emit_match(asm, rules, None, reject);
    asm.jump_if(R0, NotEqual, SHARED, reject);
    asm.place(accept);
}
