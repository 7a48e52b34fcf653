//! libvma's extra API: the table that `vma_get_api` returns, which `preload/include/shunt_extra.h`
//! declares.
//!
//! It is built on the calls that a program would make, and runs outside Shunt except for short
//! steps, so the program's callback may make any call. A program that does not use it pays only for
//! [`has_callbacks`].

mod backlog;
mod callback;
mod calls;
mod completions;
mod lending;
mod readiness;
mod ring;
mod ring_choice;
mod socket;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libc::socklen_t;
use shunt_interpose::enter::{fail, inside, on_socket, to_c};
use shunt_interpose::{PROCESS, thread};
use shunt_sys::{Errno, Result, probe};

pub use self::callback::{has_callbacks, is_filtered, receive_filtered};
use self::completions::{Buffer, Completion};
pub use self::readiness::{poll_filtered, select_filtered, wait_on_set_filtered};
use self::ring::RingDescriptor;
use self::socket::with_state;

const SO_VMA_GET_API: c_int = 2800;
const SO_VMA_USER_DATA: c_int = 2801;
const SO_VMA_RING_ALLOC_LOGIC: c_int = 2810;
/// The length of the first two options' values.
const WORD_LEN: socklen_t = size_of::<u64>() as socklen_t;
/// The callback, zero-copy receive, `free_packets`, rules, `thread_offload` and `dump_fd_stats`;
/// the number of rings and their descriptors; `vma_modify_ring`.
const SUPPORTED: u64 = 0x3f | 0b11 << 10 | 1 << 20;
const SOCKETXTREME: u64 = 0b1111 << 6;
const ARM_RING: u32 = 2;
/// libvma's log levels.
const LEVEL_NONE: c_int = -1;
const LEVEL_INFO: c_int = 3;

/// An entry that fails whatever its arguments are.
type Absent = extern "C" fn() -> c_int;

/// An entry of SocketXtreme's, which is absent unless `VMA_SOCKETXTREME` is on.
#[repr(C)]
union Optional<F: Copy> {
    present: F,
    absent: Absent,
}

/// `vma_api_t`.
#[repr(C)]
struct Api {
    register_recv_callback: extern "C" fn(c_int, Option<callback::Callback>, *mut c_void) -> c_int,
    recvfrom_zcopy: unsafe extern "C-unwind" fn(
        c_int,
        *mut c_void,
        usize,
        *mut c_int,
        *mut libc::sockaddr,
        *mut socklen_t,
    ) -> c_int,
    free_packets: unsafe extern "C" fn(c_int, *const lending::Packet, usize) -> c_int,
    add_conf_rule: unsafe extern "C" fn(*const c_char) -> c_int,
    thread_offload: unsafe extern "C" fn(c_int, libc::pthread_t) -> c_int,
    socketxtreme_poll:
        Optional<unsafe extern "C-unwind" fn(c_int, *mut Completion, c_uint, c_int) -> c_int>,
    get_socket_rings_num: extern "C" fn(c_int) -> c_int,
    get_socket_rings_fds: unsafe extern "C" fn(c_int, *mut c_int, c_int) -> c_int,
    get_socket_tx_ring_fd: Absent,
    socketxtreme_free_vma_packets:
        Optional<unsafe extern "C" fn(*const completions::Packet, c_int) -> c_int>,
    socketxtreme_ref_vma_buff: Optional<unsafe extern "C" fn(*mut Buffer) -> c_int>,
    socketxtreme_free_vma_buff: Optional<unsafe extern "C" fn(*mut Buffer) -> c_int>,
    dump_fd_stats: extern "C" fn(c_int, c_int) -> c_int,
    profiles_and_direct_access: [Absent; 5],
    vma_modify_ring: unsafe extern "C" fn(*const RingChange) -> c_int,
    supported: u64,
    ioctl: Absent,
}

const _: () = {
    assert!(size_of::<Api>() == 168);
    assert!(std::mem::offset_of!(Api, dump_fd_stats) == 96);
    assert!(std::mem::offset_of!(Api, supported) == 152);
};

/// The start of `vma_modify_ring_attr`.
#[repr(C)]
struct RingChange {
    what: u32,
    ring_fd: c_int,
}

static API: Api = PLAIN;
static API_WITH_SOCKETXTREME: Api = Api {
    socketxtreme_poll: Optional { present: completions::poll },
    socketxtreme_free_vma_packets: Optional { present: completions::free_packets },
    socketxtreme_ref_vma_buff: Optional { present: completions::hold_buffer },
    socketxtreme_free_vma_buff: Optional { present: completions::free_buffer },
    supported: SUPPORTED | SOCKETXTREME,
    ..PLAIN
};

const PLAIN: Api = Api {
    register_recv_callback: callback::register,
    recvfrom_zcopy: lending::recvfrom_zcopy,
    free_packets: lending::free_packets,
    add_conf_rule,
    thread_offload,
    socketxtreme_poll: Optional { absent },
    get_socket_rings_num,
    get_socket_rings_fds,
    get_socket_tx_ring_fd: absent,
    socketxtreme_free_vma_packets: Optional { absent },
    socketxtreme_ref_vma_buff: Optional { absent },
    socketxtreme_free_vma_buff: Optional { absent },
    dump_fd_stats,
    profiles_and_direct_access: [absent; 5],
    vma_modify_ring,
    supported: SUPPORTED,
    ioctl: absent,
};

/// Answers a `getsockopt` that asks for the table or for user data. Returns false for any other.
///
/// # Safety
/// As for getsockopt(2).
pub unsafe fn give_api(
    fd: c_int,
    option: (c_int, c_int),
    value: *mut c_void,
    len: *mut socklen_t,
) -> bool {
    let word = match option {
        (libc::SOL_SOCKET, SO_VMA_GET_API) if fd == -1 => {
            let api = if offers_completions() { &API_WITH_SOCKETXTREME } else { &API };
            Some(std::ptr::from_ref(api).expose_provenance() as u64)
        }
        (libc::SOL_SOCKET, SO_VMA_USER_DATA) => {
            with_state(fd, |state, _| state.user_data.unwrap_or(fd as u64))
        }
        _ => None,
    };
    // SAFETY: the caller vouches for the length, and for that many bytes of value.
    unsafe {
        let fits = |_: &u64| !value.is_null() && len.as_ref().is_some_and(|&len| len >= WORD_LEN);
        let Some(word) = word.filter(fits) else { return false };
        value.cast::<u64>().write_unaligned(word);
        *len = WORD_LEN;
    }
    true
}

/// Serves a `setsockopt` of one of libvma's options, in libc's convention. `None` for any other.
///
/// # Safety
/// As for setsockopt(2).
#[inline]
pub unsafe fn take_option(
    fd: c_int,
    option: (c_int, c_int),
    value: *const c_void,
    len: socklen_t,
) -> Option<c_int> {
    match option {
        (libc::SOL_SOCKET, SO_VMA_USER_DATA) if !value.is_null() && len == WORD_LEN => {
            // SAFETY: the caller vouches for that many bytes.
            let data = unsafe { value.cast::<u64>().read_unaligned() };
            with_state(fd, |state, _| state.user_data = Some(data)).map(|()| 0)
        }
        (libc::SOL_SOCKET, SO_VMA_RING_ALLOC_LOGIC) => choose_ring(fd, value.cast(), len as usize),
        _ => None,
    }
}

#[cold]
fn choose_ring(fd: c_int, value: *const u8, len: usize) -> Option<c_int> {
    let choice = if len != size_of::<ring_choice::Attributes>() || value.is_null() {
        Err(Errno::INVAL)
    } else if probe::readable_count(value, len) != len {
        Err(Errno::FAULT)
    } else {
        // SAFETY: that many bytes have just been found readable.
        ring_choice::read(unsafe { value.cast::<ring_choice::Attributes>().read_unaligned() })
    };
    on_socket(fd, |mut socket| choice.ok().flatten().map(|choice| socket.choose_ring(choice)))?;
    Some(answer(Some(choice.map(|_| 0))))
}

fn offers_completions() -> bool {
    inside(|_| PROCESS.host().settings().vma_options.completions) == Some(true)
}

/// In libc's convention. `None` is a call that Shunt has no part in.
fn answer(result: Option<Result<usize>>) -> c_int {
    to_c(result.unwrap_or(Err(Errno::INVAL))) as c_int
}

extern "C" fn absent() -> c_int {
    fail(Errno::OPNOTSUPP) as c_int
}

unsafe extern "C" fn add_conf_rule(line: *const c_char) -> c_int {
    // SAFETY: the caller vouches for the string.
    let line = (!line.is_null()).then(|| unsafe { CStr::from_ptr(line) });
    let add = |line: &CStr| {
        let added = PROCESS.host().with_rules(|rules| rules.add(&line.to_string_lossy()));
        added.map_err(|error| tracing::warn!("add_conf_rule: {error}")).ok().map(|()| Ok(0))
    };
    answer(line.and_then(|line| inside(|_| add(line))?))
}

unsafe extern "C" fn thread_offload(offload: c_int, id: libc::pthread_t) -> c_int {
    if id == 0 {
        return answer(None);
    }
    // SAFETY: the caller vouches for the thread.
    unsafe { thread::of(id) }.prefer(offload != 0);
    0
}

extern "C" fn get_socket_rings_num(fd: c_int) -> c_int {
    on_socket(fd, |socket| socket.view().is_some_and(|it| it.may_accelerate()))
        .unwrap_or(false)
        .into()
}

unsafe extern "C" fn get_socket_rings_fds(fd: c_int, ring_fds: *mut c_int, room: c_int) -> c_int {
    if ring_fds.is_null() || room < 1 {
        return answer(None);
    } else if get_socket_rings_num(fd) == 0 {
        return 0;
    }
    if offers_completions()
        && let Err(error) = completions::enrol(fd)
    {
        return answer(Some(Err(error)));
    }
    answer(inside(|_| {
        // SAFETY: the caller vouches for `room` entries.
        RingDescriptor::subscribe(fd).map(|ring_fd| unsafe { *ring_fds = ring_fd }).map(|()| 1)
    }))
}

unsafe extern "C" fn vma_modify_ring(change: *const RingChange) -> c_int {
    // SAFETY: the caller vouches for the record.
    match unsafe { change.as_ref() } {
        Some(&RingChange { what: ARM_RING, ring_fd }) => {
            answer(inside(|_| RingDescriptor::arm(ring_fd).map(|quiet| usize::from(!quiet))))
        }
        Some(_) => absent(),
        None => answer(None),
    }
}

/// libvma shows everything up to its `info` level by default, as Shunt does its warnings.
extern "C" fn dump_fd_stats(fd: c_int, level: c_int) -> c_int {
    answer(inside(|_| {
        let (only, mut lines) = ((fd != 0).then_some(fd), Vec::new());
        PROCESS.stacks().each_socket(|it| lines.extend(it.view().and_then(|it| it.describe(only))));
        for line in &lines {
            match level {
                ..=LEVEL_NONE => {}
                0..=LEVEL_INFO => tracing::warn!("{line}"),
                _ => tracing::debug!("{line}"),
            }
        }
        if lines.is_empty() && fd != 0 { Err(Errno::INVAL) } else { Ok(0) }
    }))
}
