//! Opening a device, and keeping its descriptors out of the program's way.

use std::ffi::CStr;
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use shunt_sys::{hidden, raw};

use crate::error::{created, provided, status};
use crate::ffi::*;
use crate::library::{Mlx5, Verbs};
use crate::owned::Owned;
use crate::{Error, Result};

const KEEP_DESCRIPTORS: &str = "keep the RDMA device's descriptors";

/// An open RDMA device. Each has doorbell registers of its own.
#[derive(Debug)]
pub struct Context {
    pub(crate) raw: Owned<ibv_context>,
    pub(crate) verbs: Verbs,
    /// Present if libmlx5 drives this device.
    pub(crate) mlx5: Option<Mlx5>,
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
        // Before Linux 5.12, copy-on-write after a fork would leave the card using the old pages of
        // libmlx5's queues.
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
        // SAFETY: the context is new, and every object made from it holds it alive.
        let raw = unsafe { Owned::new(raw, verbs.ibv_close_device, "close the device") };
        let context = Self { raw, verbs, mlx5 };
        let [commands, events] = context.descriptors();
        // SAFETY: libibverbs reads these fields at each use, and the context's drop unprotects them.
        unsafe {
            hidden::protect(commands).map_err(Error::during(KEEP_DESCRIPTORS))?;
            adopt_event_descriptor(events)?;
        }
        Ok(Arc::new(context))
    }

    /// Whether its queues can be driven directly.
    pub fn is_mlx5(&self) -> bool {
        self.mlx5.is_some()
    }

    /// The interrupt for a new queue's events. Each has its own CPU, so queues take them in turn,
    /// and processes start at different ones.
    pub(crate) fn next_vector(&self) -> u32 {
        static TURN: AtomicU32 = AtomicU32::new(0);
        // SAFETY: the context is open, and this field does not change.
        let vectors = unsafe { (*self.raw.as_ptr()).num_comp_vectors }.max(1) as u32;
        let process = rustix::process::getpid().as_raw_nonzero().get() as u32;
        TURN.fetch_add(1, Relaxed).wrapping_add(process) % vectors
    }

    /// The descriptor that the kernel ties all objects to. Rules last while any copy is open.
    pub fn command_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open.
        unsafe { BorrowedFd::borrow_raw(self.descriptors()[0].read()) }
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

    /// Has libmlx5 describe an object, whose `kind` says which part of `request` counts.
    ///
    /// # Safety
    /// That part points at a live object of this context, and at room for its description.
    pub(crate) unsafe fn expose(
        &self,
        action: &'static str,
        kind: u64,
        mut request: mlx5dv_obj,
    ) -> Result<()> {
        let mlx5 = provided(action, self.mlx5.as_ref())?;
        // SAFETY: this function's contract.
        status(action, unsafe { (mlx5.mlx5dv_init_obj)(&mut request, kind) })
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
            .map_err(Error::during(KEEP_DESCRIPTORS))
    }
}
