//! DevX: firmware commands sent straight to an mlx5 card, and the memory and pages that they name.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::MapFlags;
use shunt_mlx5::devx::{Command, output};
use shunt_sys::Mapping;

use crate::error::{created, provided, status};
use crate::ffi::*;
use crate::library::{Commands, Mlx5};
use crate::owned::Owned;
use crate::{Context, Error, Result};

/// A device that is open for firmware commands, and for verbs too.
#[derive(Debug)]
pub struct Firmware {
    context: Arc<Context>,
    calls: Commands,
}

/// Something that a command made.
#[derive(Debug)]
pub struct Object {
    raw: Owned<mlx5dv_devx_obj>,
    number: u32,
    firmware: Arc<Firmware>,
}

/// Zeroed, pinned pages in which a command can put a queue (a umem).
#[derive(Debug)]
pub struct QueueMemory {
    raw: Owned<mlx5dv_devx_umem>,
    pages: Mapping,
    _firmware: Arc<Firmware>,
}

/// A page of doorbell registers (a UAR).
#[derive(Debug)]
pub struct DoorbellPage {
    raw: NonNull<mlx5dv_devx_uar>,
    /// The card's number for the page.
    pub id: u32,
    /// Its first byte.
    pub start: NonNull<u8>,
    /// A send queue's register in it.
    pub register: NonNull<u8>,
    firmware: Arc<Firmware>,
}

// SAFETY: libmlx5 locks its objects itself, and ties none to a thread.
unsafe impl Send for DoorbellPage {}

impl Firmware {
    /// Opens the mlx5 device with this name.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        let (calls, mlx5) = (Commands::load()?, Mlx5::load()?);
        let mut request =
            mlx5dv_context_attr { flags: MLX5DV_CONTEXT_FLAGS_DEVX, ..Default::default() };
        let mut is_mlx5 = true;
        // SAFETY: the device is in a live list, and libmlx5 opens only its own.
        let context = Context::open_with(name, |_, device| unsafe {
            is_mlx5 = (mlx5.mlx5dv_is_supported)(device);
            if is_mlx5 { (calls.mlx5dv_open_device)(device, &mut request) } else { ptr::null_mut() }
        });
        const ACTION: &str = "open the RDMA device for DevX";
        provided(ACTION, is_mlx5.then_some(()))?;
        match context {
            Err(Error::Call { errno, .. }) => Err(Error::Call { action: ACTION, errno }),
            context => Ok(Arc::new(Self { context: context?, calls })),
        }
    }

    /// The same device, for verbs.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The number of an event queue, which every completion queue must name.
    pub fn event_queue(&self) -> Result<u32> {
        let mut number = 0;
        // SAFETY: the context is open for DevX.
        status("find an event queue", unsafe {
            (self.calls.mlx5dv_devx_query_eqn)(self.context.raw.as_ptr(), 0, &mut number)
        })?;
        Ok(number)
    }

    /// Runs a command that concerns no object, and returns its reply.
    pub fn query(&self, command: &Command) -> Result<Vec<u8>> {
        let (call, context) = (self.calls.mlx5dv_devx_general_cmd, self.context.raw.as_ptr());
        let ((), reply) = run(command, |input, reply| {
            // SAFETY: the context is open for DevX, and the lengths are the buffers' own.
            status("query the firmware", unsafe {
                call(context, input.as_ptr(), input.len(), reply.as_mut_ptr(), reply.len())
            })
        })?;
        Ok(reply)
    }
}

impl Object {
    /// Runs a command that makes an object. Drop the object before anything that it names.
    pub fn new(firmware: &Arc<Firmware>, command: &Command) -> Result<Self> {
        let (call, context) =
            (firmware.calls.mlx5dv_devx_obj_create, firmware.context.raw.as_ptr());
        let (raw, reply) = run(command, |input, reply| {
            // SAFETY: the context is open for DevX, and the lengths are the buffers' own.
            created("create a DevX object", unsafe {
                call(context, input.as_ptr(), input.len(), reply.as_mut_ptr(), reply.len())
            })
        })?;
        let destroy = firmware.calls.mlx5dv_devx_obj_destroy;
        // SAFETY: the object is new.
        let raw = unsafe { Owned::new(raw, destroy, "destroy a DevX object") };
        Ok(Self { raw, number: output::NUMBER.get(&reply), firmware: Arc::clone(firmware) })
    }

    /// The queue's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Runs a command that changes it.
    pub fn modify(&self, command: &Command) -> Result<()> {
        let (call, object) = (self.firmware.calls.mlx5dv_devx_obj_modify, self.raw.as_ptr());
        let outcome = run(command, |input, reply| {
            // SAFETY: the object is live, and the lengths are the buffers' own.
            status("change a DevX object", unsafe {
                call(object, input.as_ptr(), input.len(), reply.as_mut_ptr(), reply.len())
            })
        });
        outcome.map(drop)
    }
}

impl QueueMemory {
    /// Maps and registers at least `len` bytes.
    pub fn new(firmware: &Arc<Firmware>, len: usize) -> Result<Self> {
        const ACTION: &str = "register queue memory";
        let len = len.checked_next_multiple_of(rustix::param::page_size()).unwrap_or(len);
        let pages = Mapping::anonymous(len, MapFlags::empty()).map_err(Error::during(ACTION))?;
        let (call, context) = (firmware.calls.mlx5dv_devx_umem_reg, firmware.context.raw.as_ptr());
        // SAFETY: the context is open for DevX, and the pages outlast the registration.
        let raw = unsafe { call(context, pages.as_ptr(), len, IBV_ACCESS_LOCAL_WRITE) };
        let destroy = firmware.calls.mlx5dv_devx_umem_dereg;
        // SAFETY: the registration is new.
        let raw = unsafe { Owned::new(created(ACTION, raw)?, destroy, "deregister queue memory") };
        Ok(Self { raw, pages, _firmware: Arc::clone(firmware) })
    }

    /// The number that names it in a command.
    pub fn id(&self) -> u32 {
        // SAFETY: the registration is live.
        unsafe { self.raw.as_ref().umem_id }
    }

    /// Its first byte, at the start of a page.
    pub fn start(&self) -> NonNull<u8> {
        self.pages.memory().cast()
    }
}

impl DoorbellPage {
    /// A write-combining page with a register for this owner alone, or else the context's one
    /// uncached page, whose register all owners share.
    pub fn new(firmware: &Arc<Firmware>, write_combining: bool) -> Result<Self> {
        const ACTION: &str = "map a doorbell page";
        let kind =
            if write_combining { MLX5DV_UAR_ALLOC_TYPE_BF } else { MLX5DV_UAR_ALLOC_TYPE_NC };
        let context = firmware.context.raw.as_ptr();
        // SAFETY: the context is open for DevX, and libmlx5 has filled in what it returns.
        let (raw, page) = unsafe {
            let raw = created(ACTION, (firmware.calls.mlx5dv_devx_alloc_uar)(context, kind))?;
            (raw, raw.read())
        };
        Ok(Self {
            raw,
            id: page.page_id,
            start: created(ACTION, page.base_addr)?,
            register: created(ACTION, page.reg_addr)?,
            firmware: Arc::clone(firmware),
        })
    }
}

impl Drop for DoorbellPage {
    fn drop(&mut self) {
        // SAFETY: the page is live, and this owner does not use it again.
        unsafe { (self.firmware.calls.mlx5dv_devx_free_uar)(self.raw.as_ptr()) }
    }
}

/// Makes the call, and prefers the firmware's reason for a failure to the kernel's.
fn run<T>(
    command: &Command,
    call: impl FnOnce(&[u8], &mut [u8]) -> Result<T>,
) -> Result<(T, Vec<u8>)> {
    let mut reply = vec![0; command.opcode().lengths().1];
    match (call(command.as_bytes(), &mut reply), output::STATUS.get(&reply) as u8) {
        (Ok(outcome), _) => Ok((outcome, reply)),
        (Err(error), 0) => Err(error),
        (Err(_), status) => Err(Error::Firmware {
            command: command.opcode().name(),
            status,
            syndrome: output::SYNDROME.get(&reply),
        }),
    }
}
