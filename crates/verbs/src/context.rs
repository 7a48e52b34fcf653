//! An open device: its limits, its ports, its events and its clock.

use std::ffi::{CStr, c_int};
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::fs::OFlags;
use shunt_mlx5::ClockSnapshot;
use shunt_sys::{Errno, hidden, raw};

use crate::error::{created, destroyed, provided, status};
use crate::ffi::*;
use crate::library::{Mlx5, Verbs};
use crate::{Error, Mtu, Result};

/// An open RDMA device. Each has doorbell registers of its own.
#[derive(Debug)]
pub struct Context {
    pub(crate) raw: NonNull<ibv_context>,
    pub(crate) verbs: Verbs,
    /// Present if libmlx5 drives this device.
    pub(crate) mlx5: Option<Mlx5>,
}

// SAFETY: libibverbs locks its objects itself, and ties none to a thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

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

/// Something that befell a device.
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

impl Context {
    /// Opens the device with this name, such as `mlx5_0`.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        // SAFETY: the device is in a live list.
        Self::open_with(name, |verbs, device| unsafe { (verbs.ibv_open_device)(device) })
    }

    /// `open` gets the device while it is listed, and returns a new context or null.
    pub(crate) fn open_with(
        name: &str,
        open: impl FnOnce(&Verbs, *mut ibv_device) -> *mut ibv_context,
    ) -> Result<Arc<Self>> {
        let verbs = Verbs::load()?;
        // Before Linux 5.12 a fork would leave the card with the old copy of libmlx5's queues.
        // SAFETY: it takes no arguments, and may be called again.
        if let Err(error) = status("protect queues from fork", unsafe { (verbs.ibv_fork_init)() }) {
            tracing::warn!("{error}");
        }
        let unlisted = || Error::NotListed(name.to_owned());
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed; an open device outlives it.
        let (raw, mlx5) = unsafe {
            let list =
                NonNull::new((verbs.ibv_get_device_list)(&mut count)).ok_or_else(unlisted)?;
            let mut devices = (0..count as usize).map(|index| list.add(index).read());
            let device = devices.find(|&device| {
                CStr::from_ptr((*device).name.as_ptr()).to_bytes() == name.as_bytes()
            });
            let opened = device.ok_or_else(unlisted).and_then(|device| {
                let mlx5 = Mlx5::load().ok().filter(|mlx5| (mlx5.mlx5dv_is_supported)(device));
                Ok((created("open the RDMA device", open(&verbs, device))?, mlx5))
            });
            (verbs.ibv_free_device_list)(list.as_ptr());
            opened?
        };
        let context = Self { raw, verbs, mlx5 };
        let [commands, events] = context.descriptors();
        // SAFETY: libibverbs reads these fields at each use, and the context's drop unprotects them.
        unsafe {
            hidden::protect(commands).map_err(descriptor_error)?;
            adopt_event_descriptor(events)?;
        }
        Ok(Arc::new(context))
    }

    /// Whether its queues can be driven directly.
    pub fn is_mlx5(&self) -> bool {
        self.mlx5.is_some()
    }

    /// The descriptor that the kernel ties all objects to. Rules last while any copy is open.
    pub fn command_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open.
        raw::program_fd(unsafe { self.descriptors()[0].read() })
    }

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
        Ok(Limits {
            queue_depth: count(device.max_qp_wr),
            pieces: count(device.max_sge),
            completions: count(device.max_cqe),
            ethernet_checksums: device.device_cap_flags & IBV_DEVICE_RAW_IP_CSUM != 0,
            ipoib_checksums: device.device_cap_flags & IBV_DEVICE_UD_IP_CSUM != 0,
            segmentation: if raw_packets(device.tso_qp_types) { device.max_tso } else { 0 },
            pacing: (raw_packets(device.rate_limit_qp_types) && device.rate_limit_max != 0)
                .then_some((device.rate_limit_min, device.rate_limit_max)),
            clock: (device.hca_core_clock != 0 && device.completion_timestamp_mask != 0).then_some(
                TickRate {
                    kilohertz: device.hca_core_clock,
                    mask: device.completion_timestamp_mask,
                },
            ),
            reads: count(device.max_qp_rd_atom.min(device.max_qp_init_rd_atom)),
        })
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
                // The kernel answers so once the device has been removed.
                Err(Error::Call { errno: libc::EIO, .. }) => return Some(Event::Fatal),
                Err(_) => return None,
            }
            match event.event_type {
                IBV_EVENT_PORT_ERR => return Some(Event::PortDown(event.element as u8)),
                IBV_EVENT_PORT_ACTIVE => return Some(Event::PortUp(event.element as u8)),
                IBV_EVENT_LID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                | IBV_EVENT_SM_CHANGE
                | IBV_EVENT_CLIENT_REREGISTER => {
                    return Some(Event::SubnetChanged(event.element as u8));
                }
                IBV_EVENT_QP_FATAL => return Some(Event::QueueError),
                IBV_EVENT_CQ_ERR | IBV_EVENT_DEVICE_FATAL => return Some(Event::Fatal),
                _ => {}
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

    /// The functions that `verbs.h` calls inline, unless the library is too old to have them all.
    pub(crate) fn extended(&self) -> Option<verbs_context_tail> {
        // SAFETY: an extended context follows its `verbs_context`, whose last field is its size.
        unsafe {
            let needed = size_of::<verbs_context_tail>() + size_of::<ibv_context>();
            let present = (*self.raw.as_ptr()).abi_compat == usize::MAX
                && self.raw.cast::<usize>().sub(1).read() >= needed;
            present.then(|| self.raw.cast::<verbs_context_tail>().sub(1).read())
        }
    }

    fn descriptors(&self) -> [NonNull<RawFd>; 2] {
        // SAFETY: the context is open, and these are its fields.
        [offset_of!(ibv_context, cmd_fd), offset_of!(ibv_context, async_fd)]
            .map(|offset| unsafe { self.raw.byte_add(offset).cast() })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.descriptors().into_iter().for_each(hidden::unprotect);
        // SAFETY: every object made from the context held it alive, so none is left.
        destroyed("close the device", unsafe { (self.verbs.ibv_close_device)(self.raw.as_ptr()) });
    }
}

/// Hides one of rdma-core's event descriptors from the program, and makes it non-blocking.
///
/// # Safety
/// As for [`hidden::protect`].
pub(crate) unsafe fn adopt_event_descriptor(home: NonNull<RawFd>) -> Result<()> {
    // SAFETY: this function's contract.
    unsafe {
        rustix::fs::fcntl_setfl(raw::program_fd(home.read()), OFlags::NONBLOCK)
            .and_then(|()| hidden::protect(home))
            .map_err(descriptor_error)
    }
}

fn descriptor_error(errno: Errno) -> Error {
    Error::Call { action: "keep the RDMA device's descriptors", errno: errno.raw_os_error() }
}
