//! The pages that libmlx5 maps from the device: two for the clock, the doorbell pages (UARs), and
//! then the device memory.

use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::param::page_size;
use shunt_model::Card;
use shunt_sys::{Errno, HiddenFd, Mapping, Result, Transient};

/// What `/proc/self/maps` shows for the pages, as it would show a device file's path.
const FILE_NAME: &str = "infiniband/uverbs";
const CLOCK_INFO: usize = 0;
const CORE_CLOCK: usize = 1;
const FIRST_UAR: usize = 2;
const PAGES: usize = 256;
pub(crate) const LARGEST_DEVICE_MEMORY: usize = 256 << 10;
/// `mmap` offsets, in pages. The first three are fixed by `mlx5_ib_mmap_cmd`.
const CLOCK_INFO_OFFSET: usize = 7 << 8;
const CORE_CLOCK_OFFSET: usize = 5 << 8;
const DEVICE_MEMORY_OFFSET: usize = 8 << 8;
const UAR_OFFSET: usize = 1 << 16;
const CLOCK_SHIFT: u64 = 23;
const CLOCK_MASK: u64 = (1 << 41) - 1;

/// Where a doorbell page's first send register lies, and the size of each of its halves.
const SEND_REGISTER: usize = 0x800;
const BLUEFLAME_SIZE: u32 = 256;

/// A doorbell page.
#[derive(Clone, Copy)]
pub(crate) struct Uar {
    pub(crate) start: NonNull<u8>,
    /// Whether it combines writes, as BlueFlame needs.
    pub(crate) blueflame: bool,
}

pub(crate) struct Pages {
    /// The `/proc` path by which threads with another descriptor table can open the pages.
    pub(crate) path: String,
    memory: Mapping,
    uars: [Option<Uar>; PAGES],
    _file: HiddenFd,
}

impl Pages {
    pub(crate) fn new() -> Result<Self> {
        let (file, len) = (
            HiddenFd::new(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC)?)?,
            PAGES * page_size() + LARGEST_DEVICE_MEMORY,
        );
        rustix::fs::ftruncate(&file, len as u64)?;
        let thread = rustix::fs::readlink("/proc/thread-self", Vec::new())?;
        let path = format!("/proc/{}/fd/{}", thread.to_string_lossy(), file.as_raw_fd());
        let memory = Mapping::shared(&file, 0, len, MapFlags::empty())?;
        Ok(Self { path, memory, uars: [None; PAGES], _file: file })
    }

    /// Allocates a doorbell page, and returns its number and its `mmap` offset.
    pub(crate) fn allocate(&mut self, blueflame: bool) -> Result<(u32, u64)> {
        let page =
            (FIRST_UAR..PAGES).find(|page| self.uars[*page].is_none()).ok_or(Errno::NOMEM)?;
        self.uars[page] = Some(Uar { start: self.start(page), blueflame });
        Ok((page as u32, ((UAR_OFFSET + page) * page_size()) as u64))
    }

    pub(crate) fn free(&mut self, page: u32) {
        self.uars.get_mut(page as usize).and_then(Option::take);
    }

    pub(crate) fn uar(&self, page: u32) -> Option<Uar> {
        *self.uars.get(page as usize)?
    }

    /// The first send register of a doorbell page, and the size of its halves.
    pub(crate) fn send_register(&self, page: u32) -> Option<(NonNull<u8>, u32)> {
        let uar = self.uar(page)?;
        Some((
            uar.start.map_addr(|start| start.saturating_add(SEND_REGISTER)),
            if uar.blueflame { BLUEFLAME_SIZE } else { 0 },
        ))
    }

    /// The part of the device memory at `offset`.
    pub(crate) fn device_memory(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(
            self.start(PAGES).map_addr(|it| it.saturating_add(offset)),
            len,
        )
    }

    pub(crate) fn any_allocated(&self) -> bool {
        self.uars.iter().any(Option::is_some)
    }

    /// Writes a new `mlx5_ib_clock_info`. Its first word is odd meanwhile.
    pub(crate) fn refresh_clock_info(&self, card: &Card) {
        let [sign, nanos, cycles, _fraction, scale, mask, overflow_period] = self.words(CLOCK_INFO);
        let ticks = card.ticks();
        sign.fetch_add(1, SeqCst);
        nanos.store(card.system_time(ticks), SeqCst);
        cycles.store(ticks, SeqCst);
        scale.store(CLOCK_SHIFT << 32 | ((1_000_000 << CLOCK_SHIFT) / Card::CLOCK_KHZ), SeqCst);
        mask.store(CLOCK_MASK, SeqCst);
        overflow_period.store(1000, SeqCst);
        sign.fetch_add(1, SeqCst);
    }

    fn start(&self, page: usize) -> NonNull<u8> {
        self.memory.memory().cast::<u8>().map_addr(|start| start.saturating_add(page * page_size()))
    }

    fn words(&self, page: usize) -> &[AtomicU64; 7] {
        // SAFETY: the page lies within the mapping, and is only ever accessed atomically here.
        unsafe { self.start(page).cast().as_ref() }
    }
}

/// Makes a second mapping of the page at `offset`, for the program to own.
pub(crate) fn map_again(path: &str, offset: u64, len: usize) -> Result<usize> {
    let page = match offset as usize / page_size() {
        CLOCK_INFO_OFFSET => CLOCK_INFO,
        CORE_CLOCK_OFFSET => CORE_CLOCK,
        offset if (UAR_OFFSET + FIRST_UAR..UAR_OFFSET + PAGES).contains(&offset) => {
            offset - UAR_OFFSET
        }
        offset if offset >> 8 == DEVICE_MEMORY_OFFSET >> 8 => PAGES + offset - DEVICE_MEMORY_OFFSET,
        _ => return Err(Errno::INVAL),
    };
    if page < PAGES && len != page_size() {
        return Err(Errno::INVAL);
    }
    let file =
        Transient::from(rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
    let (access, offset) = (ProtFlags::READ | ProtFlags::WRITE, (page * page_size()) as u64);
    // SAFETY: the mapping is new. Like the kernel's, it passes to a forked child.
    let copy = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, offset) }?;
    Ok(copy as usize)
}
