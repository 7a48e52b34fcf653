//! What an open device reports: its limits, its ports, its events and its clock.

use std::ffi::c_int;
use std::ptr;

use shunt_mlx5::ClockSnapshot;

use crate::error::{provided, status};
use crate::ffi::*;
use crate::{Context, Error, Moderation, Mtu, Result};

/// What a device offers.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most requests in one queue.
    pub queue_depth: u32,
    /// The most pieces in one request.
    pub pieces: u32,
    /// The most entries in a completion queue.
    pub completions: u32,
    /// Whether it computes and checks checksums on raw packets.
    pub ethernet_checksums: bool,
    /// Whether it does so for IPoIB.
    pub ipoib_checksums: bool,
    /// The largest raw packet that it cuts into segments; 0 if it cannot.
    pub segmentation: u32,
    /// The lowest and highest rate limit of a raw queue in kbit/s, if it has any.
    pub pacing: Option<(u32, u32)>,
    /// The clock that it stamps completions with, if it has one.
    pub clock: Option<TickRate>,
    /// The most RDMA READs that a queue pair can have under way, at either end.
    pub reads: u32,
    /// The longest that it can delay a completion event, if it can.
    pub moderation: Option<Moderation>,
    /// The bytes of its own memory that programs can have, all together.
    pub device_memory: usize,
}

/// How a device's clock counts.
#[derive(Clone, Copy, Debug)]
pub struct TickRate {
    /// Its nominal frequency.
    pub kilohertz: u64,
    /// The counter's significant bits.
    pub mask: u64,
}

/// A port as it stands.
#[derive(Clone, Copy, Debug)]
pub struct PortStatus {
    /// Whether it carries traffic.
    pub active: bool,
    /// Whether it is Ethernet, not InfiniBand.
    pub ethernet: bool,
    /// Its InfiniBand address.
    pub lid: u16,
    /// Whether InfiniBand peers must address it by GID as well.
    pub needs_gid: bool,
    /// The largest payload of a packet.
    pub mtu: Mtu,
}

/// Something that happened to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// This port lost its link.
    PortDown(u8),
    /// This port has its link again.
    PortUp(u8),
    /// This InfiniBand port's subnet has changed, so its paths may have.
    SubnetChanged(u8),
    /// A queue pair entered the error state.
    QueueError,
    /// The device, or a completion queue, is lost for good.
    Fatal,
}

impl Event {
    fn decode(event: &ibv_async_event) -> Option<Self> {
        let port = event.element as u8;
        Some(match event.event_type {
            IBV_EVENT_PORT_ERR => Self::PortDown(port),
            IBV_EVENT_PORT_ACTIVE => Self::PortUp(port),
            IBV_EVENT_LID_CHANGE
            | IBV_EVENT_PKEY_CHANGE
            | IBV_EVENT_SM_CHANGE
            | IBV_EVENT_CLIENT_REREGISTER => Self::SubnetChanged(port),
            IBV_EVENT_QP_FATAL => Self::QueueError,
            IBV_EVENT_CQ_ERR | IBV_EVENT_DEVICE_FATAL => Self::Fatal,
            _ => return None,
        })
    }
}

impl Context {
    /// What the device offers.
    pub fn limits(&self) -> Result<Limits> {
        const ACTION: &str = "query the RDMA device";
        let query = provided(ACTION, self.extended().and_then(|table| table.query_device_ex))?;
        let mut device = ibv_device_attr_ex::default();
        // SAFETY: the context is open, and the driver writes no more than the size given.
        status(ACTION, unsafe {
            query(self.raw.as_ptr(), ptr::null(), &mut device, size_of_val(&device))
        })?;
        let count = |value: c_int| value.max(0) as u32;
        let raw_packets = |types: u32| types & 1 << IBV_QPT_RAW_PACKET != 0;
        let (kilohertz, mask) = (device.hca_core_clock, device.completion_timestamp_mask);
        Ok(Limits {
            queue_depth: count(device.max_qp_wr),
            pieces: count(device.max_sge),
            completions: count(device.max_cqe),
            ethernet_checksums: device.device_cap_flags & IBV_DEVICE_RAW_IP_CSUM != 0,
            ipoib_checksums: device.device_cap_flags & IBV_DEVICE_UD_IP_CSUM != 0,
            segmentation: if raw_packets(device.tso_qp_types) { device.max_tso } else { 0 },
            pacing: (raw_packets(device.rate_limit_qp_types) && device.rate_limit_max != 0)
                .then_some((device.rate_limit_min, device.rate_limit_max)),
            clock: (kilohertz != 0 && mask != 0).then_some(TickRate { kilohertz, mask }),
            reads: count(device.max_qp_rd_atom.min(device.max_qp_init_rd_atom)),
            moderation: (device.max_cq_period != 0)
                .then_some(Moderation { count: device.max_cq_count, micros: device.max_cq_period }),
            device_memory: device.max_dm_size as usize,
        })
    }

    /// How many physical ports an mlx5 card can bond behind one device; 0 if it does not say.
    pub fn lag_ports(&self) -> u8 {
        self.abilities(MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS).map_or(0, |it| it.num_lag_ports)
    }

    /// What libmlx5 reports, if that includes all of the optional parts in `wanted`.
    pub(crate) fn abilities(&self, wanted: u64) -> Option<mlx5dv_context> {
        let mut abilities = mlx5dv_context { comp_mask: wanted, ..Default::default() };
        // SAFETY: the context is libmlx5's, which writes only the parts that are asked for.
        let read =
            unsafe { (self.mlx5.as_ref()?.mlx5dv_query_device)(self.raw.as_ptr(), &mut abilities) };
        (read == 0 && abilities.comp_mask & wanted == wanted).then_some(abilities)
    }

    /// Whether the card takes enhanced multi-packet WQEs.
    pub fn has_multi_packet_sends(&self) -> bool {
        self.abilities(0)
            .is_some_and(|it| it.flags & crate::ffi::MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW != 0)
    }

    /// How a port stands. Ports count from 1.
    pub fn port(&self, number: u8) -> Result<PortStatus> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and `port` is as large as the C struct.
        status("query the RDMA port", unsafe {
            (self.verbs.ibv_query_port)(self.raw.as_ptr(), number, &mut port)
        })?;
        Ok(PortStatus {
            active: port.state == IBV_PORT_ACTIVE,
            ethernet: port.link_layer == IBV_LINK_LAYER_ETHERNET,
            lid: port.lid,
            needs_gid: port.flags & IBV_QPF_GRH_REQUIRED != 0,
            mtu: Mtu::from_code(port.active_mtu),
        })
    }

    /// The next event that matters to a packet queue. Never blocks.
    pub fn next_event(&self) -> Option<Event> {
        let mut event = ibv_async_event::default();
        loop {
            // SAFETY: the context is open.
            let read = unsafe { (self.verbs.ibv_get_async_event)(self.raw.as_ptr(), &mut event) };
            match status("read an event", read) {
                // SAFETY: the event was just read, and is acknowledged once.
                Ok(()) => unsafe { (self.verbs.ibv_ack_async_event)(&mut event) },
                // The kernel gives this error once the device has been removed.
                Err(Error::Call { errno: libc::EIO, .. }) => return Some(Event::Fatal),
                Err(_) => return None,
            }
            if let Some(event) = Event::decode(&event) {
                return Some(event);
            }
        }
    }

    /// Reads the counter that stamps completions, if the driver can. The read crosses PCIe, so its
    /// answer follows every completion that the card has written.
    pub fn ticks(&self) -> Option<u64> {
        let query = self.extended()?.query_rt_values?;
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is open.
        let read = unsafe { query(self.raw.as_ptr(), &mut values) };
        // Drivers put the whole count in this field.
        (read == 0 && values.comp_mask != 0).then_some(values.raw_clock.tv_nsec as u64)
    }

    /// The kernel's latest reading of an mlx5 card's clock, with no system call. `None` if there is
    /// none, or while the kernel is updating it.
    pub fn clock(&self) -> Option<ClockSnapshot> {
        let mut clock = mlx5dv_clock_info::default();
        // SAFETY: the context is open, and is libmlx5's.
        let read =
            unsafe { (self.mlx5.as_ref()?.mlx5dv_get_clock_info)(self.raw.as_ptr(), &mut clock) };
        (read == 0).then_some(ClockSnapshot {
            nanos: clock.nsec,
            ticks: clock.last_cycles,
            fraction: clock.frac,
            multiplier: clock.mult,
            shift: clock.shift,
            mask: clock.mask,
        })
    }
}
