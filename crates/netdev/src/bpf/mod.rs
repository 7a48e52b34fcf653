//! Maps, programs and links: the `bpf` system call. Layouts follow `union bpf_attr`.

pub(crate) mod asm;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use shunt_sys::{Errno, HiddenFd, Result, Transient, raw};
use zerocopy::{Immutable, IntoBytes};

use self::asm::Assembler;

#[derive(Clone, Copy)]
enum Command {
    MapCreate = 0,
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    MapNextKey = 4,
    ProgramLoad = 5,
    LinkCreate = 28,
}

/// From `enum bpf_map_type`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MapKind {
    /// Allocates entries as they are added.
    Hash = 1,
    /// An array that user space can map.
    MappableArray = 2,
    PerCpuArray = 6,
    /// A hash map that drops its oldest entry when it is full.
    LeastRecentlyUsed = 9,
    XdpSockets = 17,
}

/// From `enum bpf_prog_type`.
#[derive(Clone, Copy)]
pub(crate) enum ProgramKind {
    SocketFilter = 1,
    TrafficControl = 3,
    Xdp = 6,
}

/// Where on an interface a program runs.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    /// Ahead of the other tc ingress programs.
    TcxIngress,
    /// In the driver, before the kernel builds a socket buffer.
    XdpDriver,
}

#[derive(Debug)]
pub(crate) struct Map {
    fd: HiddenFd,
    key_len: usize,
    value_len: usize,
}

impl Map {
    pub(crate) fn new<Key, Value>(kind: MapKind, entries: u32) -> Result<Self> {
        const NO_PREALLOCATION: u32 = 1;
        const MAPPABLE: u32 = 1 << 10;
        let flags = match kind {
            MapKind::Hash => NO_PREALLOCATION,
            MapKind::MappableArray => MAPPABLE,
            MapKind::PerCpuArray | MapKind::LeastRecentlyUsed | MapKind::XdpSockets => 0,
        };
        let (key_len, value_len) = (size_of::<Key>(), size_of::<Value>());
        let attributes = [kind as u32, key_len as u32, value_len as u32, entries, flags];
        // SAFETY: the attributes hold no pointer.
        let fd = unsafe { create(Command::MapCreate, &attributes) }?;
        Ok(Self { fd: HiddenFd::new(fd)?, key_len, value_len })
    }

    /// A map that another process has made with these types.
    pub(crate) fn from_fd<Key, Value>(fd: HiddenFd) -> Self {
        Self { fd, key_len: size_of::<Key>(), value_len: size_of::<Value>() }
    }

    /// Adds or replaces a 32-bit entry. Not for per-CPU maps, whose values are longer.
    pub(crate) fn insert(&self, key: &[u8], value: u32) -> Result<()> {
        self.change(Command::MapUpdate, key, Some(&value))
    }

    pub(crate) fn remove(&self, key: &[u8]) -> Result<()> {
        self.change(Command::MapDelete, key, None)
    }

    /// Removes the 32-bit entries of a hash map whose values `is_unwanted` picks.
    pub(crate) fn remove_where(&self, is_unwanted: impl Fn(u32) -> bool) {
        let (fd, mut key) = (self.fd.as_raw_fd() as u64, vec![0_u8; self.key_len]);
        let (key_at, mut unwanted) = (key.as_mut_ptr() as u64, Vec::new());
        let mut previous = 0;
        // SAFETY: the kernel reads one key and writes the next, and both have the map's size.
        let advance = |previous| unsafe { bpf(Command::MapNextKey, &[fd, previous, key_at]) };
        while self.value_len == size_of::<u32>() && advance(previous).is_ok() {
            let mut value = 0_u32;
            // SAFETY: the key and the value have the map's sizes.
            let found = unsafe { bpf(Command::MapLookup, &[fd, key_at, &raw mut value as u64]) };
            // Removing an entry now would make the walk start again.
            unwanted.extend((found.is_ok() && is_unwanted(value)).then(|| key.clone()));
            previous = key_at;
        }
        unwanted.iter().for_each(|key| _ = self.remove(key));
    }

    fn change(&self, command: Command, key: &[u8], value: Option<&u32>) -> Result<()> {
        let Self { fd, key_len, value_len } = self;
        if key.len() != *key_len || *value_len != size_of::<u32>() {
            return Err(Errno::INVAL);
        }
        let value = value.map_or(0, |value| std::ptr::from_ref(value) as u64);
        // SAFETY: the kernel only reads the key and the value, which have the map's sizes.
        unsafe { bpf(command, &[fd.as_raw_fd() as u64, key.as_ptr() as u64, value]) }.map(drop)
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Removes an entry from another process's map.
///
/// # Safety
/// If `map` is a map at all, its keys have the length of `key`.
pub(crate) unsafe fn remove_from(map: BorrowedFd<'_>, key: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads the key.
    unsafe { bpf(Command::MapDelete, &[map.as_raw_fd() as u64, key.as_ptr() as u64, 0]) }.map(drop)
}

/// A loaded program. Whatever it is attached to keeps it, and its maps, alive.
pub(crate) struct Program(Transient);

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ProgramAttributes {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    log_version_and_flags: [u32; 6],
    name: [u8; 16],
}

impl Program {
    pub(crate) fn load(kind: ProgramKind, assembler: Assembler) -> Result<Self> {
        const ATTEMPTS: usize = 8;
        let code = assembler.finish();
        let attributes = ProgramAttributes {
            kind: kind as u32,
            instruction_count: code.len() as u32,
            instructions: code.as_ptr() as u64,
            licence: c"MIT OR Apache-2.0".as_ptr() as u64,
            log_version_and_flags: [0; 6],
            name: *b"shunt\0\0\0\0\0\0\0\0\0\0\0",
        };
        // SAFETY: the kernel only reads the code and the licence, which outlive the call.
        let load = || unsafe { create(Command::ProgramLoad, &attributes) };
        // The verifier gives up when a signal is pending.
        let loaded =
            (0..ATTEMPTS).map(|_| load()).find(|result| !matches!(result, Err(Errno::AGAIN)));
        Ok(Self(loaded.ok_or(Errno::AGAIN)??.into()))
    }

    /// Its descriptor, to attach it later.
    pub(crate) fn keep(self) -> Result<HiddenFd> {
        HiddenFd::new(rustix::io::fcntl_dupfd_cloexec(&self, 0)?)
    }

    /// Runs the program on an interface until the last copy of the returned link closes.
    pub(crate) fn attach(&self, ifindex: u32, hook: Hook) -> Result<HiddenFd> {
        const TCX_INGRESS: u32 = 46;
        const BEFORE_ALL: u32 = 1 << 3;
        const XDP: u32 = 37;
        const IN_DRIVER: u32 = 1 << 2;
        let (attach_type, flags) = match hook {
            Hook::TcxIngress => (TCX_INGRESS, BEFORE_ALL),
            Hook::XdpDriver => (XDP, IN_DRIVER),
        };
        let attributes = [self.0.as_raw_fd() as u32, ifindex, attach_type, flags];
        // SAFETY: the attributes hold no pointer.
        HiddenFd::new(unsafe { create(Command::LinkCreate, &attributes) }?)
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// # Safety
/// As for [`bpf`], and `command` returns a descriptor.
unsafe fn create(command: Command, attributes: &(impl IntoBytes + Immutable)) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes; the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)? as i32)) }
}

/// # Safety
/// Every pointer among the attributes is valid for what `command` does with it.
unsafe fn bpf(command: Command, attributes: &(impl IntoBytes + Immutable)) -> Result<usize> {
    let bytes = attributes.as_bytes();
    // SAFETY: these commands only read the attributes; the caller vouches for their pointers.
    unsafe { raw::syscall(libc::SYS_bpf, [command as usize, bytes.as_ptr() as usize, bytes.len()]) }
}
