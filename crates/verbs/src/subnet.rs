//! Asking the subnet for the path to an IP neighbour, through the kernel's connection manager.
//!
//! librdmacm would do the same, but opens every card and keeps descriptors that a program can see.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::ptr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use shunt_sys::{Errno, HiddenFd, raw};

use crate::ffi::*;
use crate::{Error, Result};

/// How datagrams reach a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubnetPath {
    /// Its port's GID.
    pub gid: Ipv6Addr,
    /// Its port's LID; 0 on RoCE.
    pub lid: u16,
    /// The path's service level.
    pub service_level: u8,
    /// Whether the path leaves the subnet, so that each packet needs a global route header.
    pub is_routed: bool,
    /// On IPoIB, the Q_Key of the link's broadcast group.
    pub queue_key: u32,
}

/// A request for the path to one neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathQuery {
    /// The interface that the neighbour is on.
    pub interface: u32,
    /// Whether that is IPoIB, not RoCE.
    pub infiniband: bool,
    /// An address of the interface.
    pub source: IpAddr,
    /// The neighbour.
    pub destination: IpAddr,
}

impl PathQuery {
    /// Waits for the answer, for `timeout` at most.
    pub fn ask(&self, timeout: Duration) -> Result<SubnetPath> {
        const OPEN: &str = "open /dev/infiniband/rdma_cm, which the rdma_ucm module makes";
        // The kernel takes commands only with the credentials that opened it, so it is not kept.
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let device = rustix::fs::open("/dev/infiniband/rdma_cm", flags, Mode::empty())
            .and_then(HiddenFd::new)
            .map_err(Error::during(OPEN))?;
        let manager = Manager { device, deadline: Instant::now() + timeout };
        let timeout_ms = timeout.as_millis().clamp(1, i32::MAX as u128) as u32;
        let id = self.find_port(&manager, timeout_ms);
        let id = id.map_err(Error::during("find the neighbour's port"))?;
        let path = manager.find_path(id, timeout_ms);
        path.map_err(Error::during("get a path from the subnet manager"))
    }

    /// Returns an identifier that is bound to the interface and addressed to the neighbour.
    fn find_port(&self, manager: &Manager, timeout_ms: u32) -> shunt_sys::Result<u32> {
        let (ps, qp_type) =
            (if self.infiniband { RDMA_PS_IPOIB } else { RDMA_PS_UDP }, IBV_QPT_UD as u8);
        let id = manager.query(RDMA_USER_CM_CMD_CREATE_ID, |response| rdma_ucm_create_id {
            // The kernel reports no events for an identifier whose owner is 0.
            uid: 1,
            response,
            ps,
            qp_type,
            ..Default::default()
        })?;
        let [src_addr, dst_addr] =
            [self.source, self.destination].map(|address| socket_address(address, self.interface));
        let request = rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms };
        manager.write(RDMA_USER_CM_CMD_RESOLVE_IP, request, 0)?;
        manager.await_event(RDMA_CM_EVENT_ADDR_RESOLVED).map(|()| id)
    }
}

/// The kernel's connection manager, opened for one request.
struct Manager {
    device: HiddenFd,
    deadline: Instant,
}

impl Manager {
    fn find_path(&self, id: u32, timeout_ms: u32) -> shunt_sys::Result<SubnetPath> {
        self.write(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route { id, timeout_ms }, 0)?;
        self.await_event(RDMA_CM_EVENT_ROUTE_RESOLVED)?;
        let request = |response| rdma_ucm_query { response, id, option: 0 };
        let route: rdma_ucm_query_route_resp = self.query(RDMA_USER_CM_CMD_QUERY_ROUTE, request)?;
        let request = |response| rdma_ucm_init_qp_attr { response, id, qp_state: IBV_QPS_INIT };
        let queue: ib_uverbs_qp_attr = self.query(RDMA_USER_CM_CMD_INIT_QP_ATTR, request)?;
        let path = SubnetPath {
            gid: route.dgid.into(),
            lid: u16::from_be(route.dlid),
            service_level: route.sl,
            is_routed: route.hop_limit > 1,
            queue_key: queue.qkey,
        };
        (route.num_paths != 0).then_some(path).ok_or(Errno::HOSTUNREACH)
    }

    fn await_event(&self, expected: u32) -> shunt_sys::Result<()> {
        loop {
            let request = |response| rdma_ucm_get_event { response };
            match self.query(RDMA_USER_CM_CMD_GET_EVENT, request) {
                Ok(rdma_ucm_event_resp { event, status: 0, .. }) if event == expected => {
                    return Ok(());
                }
                Ok(rdma_ucm_event_resp { status: status @ -4095..0, .. }) => {
                    return Err(Errno::from_raw_os_error(-status));
                }
                Ok(_) => return Err(Errno::HOSTUNREACH),
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
            let left =
                self.deadline.checked_duration_since(Instant::now()).ok_or(Errno::TIMEDOUT)?;
            let left = Timespec::try_from(left).map_err(|_| Errno::INVAL)?;
            // The result of the wait does not matter, because the next query shows whether the path
            // has come.
            let _ = poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&left));
        }
    }

    /// Runs the command that `request` makes from the address of its answer.
    fn query<Q, A: Default>(
        &self,
        command: u32,
        request: impl FnOnce(u64) -> Q,
    ) -> shunt_sys::Result<A> {
        let mut answer = A::default();
        let address = (&raw mut answer).expose_provenance() as u64;
        self.write(command, request(address), size_of::<A>()).map(|()| answer)
    }

    fn write<Q>(&self, cmd: u32, request: Q, answer_len: usize) -> shunt_sys::Result<()> {
        #[repr(C)]
        struct Message<Q>(rdma_ucm_cmd_hdr, Q);
        let header = rdma_ucm_cmd_hdr { cmd, size: size_of::<Q>() as u16, out: answer_len as u16 };
        let message = Message(header, request);
        let start = ptr::from_ref(&message).expose_provenance();
        let arguments = [self.device.as_raw_fd() as usize, start, size_of_val(&message)];
        // The kernel stores the answer during this write. rustix's `write` tells the compiler that
        // no memory changes, so it cannot be used.
        // SAFETY: the kernel reads the message, and writes only to the answer that it names.
        unsafe { raw::syscall(libc::SYS_write, arguments) }.map(drop)
    }
}

/// A `sockaddr_in` or `sockaddr_in6` with no port.
fn socket_address(address: IpAddr, interface: u32) -> [u8; 28] {
    let mut bytes = [0; 28];
    let family = match address.to_canonical() {
        IpAddr::V4(address) => {
            bytes[4..8].copy_from_slice(&address.octets());
            libc::AF_INET
        }
        IpAddr::V6(address) => {
            bytes[8..24].copy_from_slice(&address.octets());
            bytes[24..].copy_from_slice(&interface.to_ne_bytes());
            libc::AF_INET6
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes
}
