//! Lists attached BPF programs. Layouts follow `union bpf_attr`.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use shunt_sys::{Errno, Result, Transient, raw};

const BPF_PROG_GET_FD_BY_ID: usize = 13;
const BPF_OBJ_GET_INFO_BY_FD: usize = 15;
const BPF_PROG_QUERY: usize = 16;
const BPF_F_QUERY_EFFECTIVE: u32 = 1;

/// The most programs that Linux attaches to one hook.
const MOST_PROGRAMS: usize = 64;

/// From `enum bpf_attach_type`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attachment {
    CgroupIngress = 0,
    CgroupEgress = 1,
    TcxIngress = 46,
    TcxEgress = 47,
}

/// The kernel writes to the later fields whatever size it is told, so all of them are here.
#[derive(Default)]
#[repr(C)]
struct Query {
    target: u32,
    attachment: u32,
    flags: u32,
    attach_flags: u32,
    ids: u64,
    count: u32,
    padding: u32,
    rest: [u64; 4],
}

#[repr(C)]
struct InfoRequest {
    fd: u32,
    len: u32,
    info: u64,
}

/// The IDs of the programs on an interface, or of those in effect for a cgroup's descriptor. There
/// are none if the kernel lacks the hook or will not tell.
pub(crate) fn attached(target: u32, attachment: Attachment) -> Vec<u32> {
    let is_cgroup = matches!(attachment, Attachment::CgroupIngress | Attachment::CgroupEgress);
    let mut ids = [0u32; MOST_PROGRAMS];
    let mut query = Query {
        target,
        attachment: attachment as u32,
        flags: if is_cgroup { BPF_F_QUERY_EFFECTIVE } else { 0 },
        ids: ids.as_mut_ptr() as u64,
        count: MOST_PROGRAMS as u32,
        ..Query::default()
    };
    // SAFETY: `ids` has room for `count` numbers, and the other pointers are null.
    match unsafe { bpf(BPF_PROG_QUERY, &mut query) } {
        Ok(_) | Err(Errno::NOSPC) => ids.into_iter().take(query.count as usize).collect(),
        Err(_) => Vec::new(),
    }
}

/// A program's name. Needs `CAP_SYS_ADMIN`.
pub(crate) fn name(id: u32) -> Result<String> {
    /// `struct bpf_prog_info` up to the end of the name.
    const INFO_LEN: usize = 80;
    const NAME_OFFSET: usize = 64;
    // SAFETY: the attributes hold no pointer, and the new descriptor has no other owner.
    let program =
        unsafe { OwnedFd::from_raw_fd(bpf(BPF_PROG_GET_FD_BY_ID, &mut [id, 0, 0])? as i32) };
    let (fd, _program) = (program.as_raw_fd() as u32, Transient::from(program));
    let mut info = [0u8; INFO_LEN];
    let mut request = InfoRequest { fd, len: INFO_LEN as u32, info: info.as_mut_ptr() as u64 };
    // SAFETY: `info` has room for `len` bytes, and the pointers inside it are null.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut request) }?;
    let name = info[NAME_OFFSET..].split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(name).into_owned())
}

/// # Safety
/// `attributes` has no padding, covers all that `command` writes, and its pointers are valid for
/// what `command` does with them.
unsafe fn bpf<T>(command: usize, attributes: &mut T) -> Result<usize> {
    let arguments = [command, std::ptr::from_mut(attributes) as usize, size_of::<T>()];
    // SAFETY: the caller vouches for the attributes.
    unsafe { raw::syscall(libc::SYS_bpf, arguments) }
}
